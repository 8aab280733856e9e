// Tiled matmul on mma.sync, fed by a ring of cp.async stages. It runs on every card from sm_80 on.
#pragma once
#include "epilogue.cuh"

// The block's warps stand in WARP_ROWS rows and WARP_COLS columns over a tile of ROWS × COLS.
template <int ROWS, int COLS, int WARP_ROWS, int WARP_COLS, int STAGES, class Program>
INLINE void mma_matmul(const Step& step, const Program& program) {
  using T = typename Program::Element;
  constexpr int K = Program::K, STEP = 64, STEPS = ceil_div(K, STEP), THREADS = 32 * WARP_ROWS * WARP_COLS;
  constexpr int ROW_BYTES = 2 * STEP, INPUT_BYTES = ROWS * ROW_BYTES, STAGE_BYTES = (ROWS + COLS) * ROW_BYTES;
  constexpr int M = ROWS / WARP_ROWS / 16, N = COLS / WARP_COLS / 8, PASS = THREADS / 8;
  static_assert(N % 2 == 0 && ROWS % PASS == 0 && COLS % PASS == 0);

  release_successor();
  const int total_rows = program.rows(step), row_tiles = ceil_div(total_rows, ROWS);
  if (blockIdx.x >= row_tiles * Program::TILES) return sit_out(step);
  const TilePosition position(blockIdx.x, row_tiles, Program::TILES);
  const int first_row = position.row_tile * ROWS;
  const Rows<THREADS, ROWS, Program::STATISTICS> rows{first_row, least(ROWS, total_rows - first_row)};

  // Eight threads copy each row of a stage, so the block copies PASS rows at a time.
  const int copy_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  u32 weight_rows[COLS / PASS];
  program.with_section(position.column_tile, [&](auto section) {
    unrolled_for (int pass = 0; pass < COLS / PASS; ++pass)
      weight_rows[pass] = section.weight_row(pass * PASS + copy_row);
  });
  const u32 ring = shared_address(dynamic_shared);
  const auto copy = [&](int index, int stage_row, const T* row, bool wanted) {
    const int k = index * STEP + 8 * chunk;
    wanted = wanted && (K % STEP == 0 || k < K);
    copy_async(ring + index % STAGES * STAGE_BYTES + swizzled<ROW_BYTES>(stage_row + copy_row, chunk),
               row + (wanted ? k : 0), wanted);
  };
  const auto copy_weights = [&](int index) {
    unrolled_for (int pass = 0; pass < COLS / PASS; ++pass)
      copy(index, ROWS + pass * PASS, program.weight() + u64(weight_rows[pass]) * K, true);
  };
  const auto copy_inputs = [&](int index) {
    unrolled_for (int row = 0; row < ROWS; row += PASS) {
      const bool wanted = row + copy_row < rows.count;
      copy(index, row, program.input() + u64(wanted ? first_row + row + copy_row : 0) * K, wanted);
    }
  };

  unrolled_for (int index = 0; index < least(STAGES - 1, STEPS); ++index) copy_weights(index);
  program.prefetch();
  await_predecessor(step);
  unrolled_for (int index = 0; index < STAGES - 1; ++index) {
    if (index < STEPS) copy_inputs(index);
    commit_copies();
  }
  program.statistics(step, rows);

  const int lane = lane_id(), warp_row = warp_id() / WARP_COLS * (16 * M),
            warp_col = warp_id() % WARP_COLS * (8 * N);
  float sum[M][N][4] = {};
  for (int index = 0; index < STEPS; ++index) {
    await_copies<STAGES - 2>();
    rows.sync();
    if (index + STAGES - 1 < STEPS) {
      copy_weights(index + STAGES - 1);
      copy_inputs(index + STAGES - 1);
    }
    commit_copies();

    const u32 stage = ring + index % STAGES * STAGE_BYTES;
    unrolled_for (int k = 0; k < STEP / 8; k += 2) {
      uint4 inputs[M];
      unrolled_for (int m = 0; m < M; ++m)
        inputs[m] = load_matrices(stage + swizzled<ROW_BYTES>(warp_row + 16 * m + lane % 16, k + lane / 16));
      unrolled_for (int n = 0; n < N; n += 2) {
        const int row = warp_col + 8 * n + lane / 16 * 8 + lane % 8;
        const uint4 weights = load_matrices(stage + INPUT_BYTES + swizzled<ROW_BYTES>(row, k + lane / 8 % 2));
        unrolled_for (int m = 0; m < M; ++m) {
          mma<T>(sum[m][n], inputs[m], weights.x, weights.y);
          mma<T>(sum[m][n + 1], inputs[m], weights.z, weights.w);
        }
      }
    }
  }

  // The tile takes over the ring's memory.
  rows.sync();
  const StagedTile<f32, COLS> tile{reinterpret_cast<float*>(dynamic_shared), first_row};
  unrolled_for (int m = 0; m < M; ++m)
    unrolled_for (int n = 0; n < N; ++n)
      tile.template write<ROWS>(warp_row + 16 * m, warp_col + 8 * n, sum[m][n]);
  program.with_section(position.column_tile, [&](auto section) {
    run_epilogue<ceil_div(decltype(section)::BATCH, 2)>(step, program, rows, section, tile,
                                                        {int(threadIdx.x), THREADS}, [&] { rows.sync(); });
  });
}
