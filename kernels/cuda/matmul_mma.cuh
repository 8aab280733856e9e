// Tiled matmul for every card from sm_80 on: a ring of cp.async stages, and mma.sync.
#pragma once
#include "epilogue.cuh"
#include "row_tiles.cuh"

// The block's warps stand in WARP_ROWS rows and WARP_COLS columns over the tile, and each has M × N
// fragments.
template <class Program, int ROWS_, int COLS_, int WARP_ROWS, int WARP_COLS> struct MmaProduct {
  using T = typename Program::Element;
  using Weight = typename Program::Weight;
  static constexpr int ROWS = ROWS_, COLS = COLS_, THREADS = 32 * WARP_ROWS * WARP_COLS,
                       M = ROWS / WARP_ROWS / 16, N = COLS / WARP_COLS / 8;
  // A stage holds 128 bytes of each input row, and then as many columns of each weight row. Rows of 128 bytes
  // are swizzled.
  static constexpr int ROW_BYTES = 128, WEIGHT_BYTES = ROW_BYTES * BITS<Weight> / BITS<T>,
                       INPUT_BYTES = ROWS * ROW_BYTES, STAGE_BYTES = INPUT_BYTES + COLS * WEIGHT_BYTES;
  static constexpr bool WIDENS = WEIGHT_BYTES < ROW_BYTES;
  static_assert(N % 2 == 0);
  const int lane = lane_id(), first_row = warp_id() / WARP_COLS * (16 * M),
            first_col = warp_id() % WARP_COLS * (8 * N);
  u32 weight_rows[N];
  decltype(Program{}.factors(0, 0)) factors[N];
  float sum[M][N][4] = {};

  INLINE int slot(int n) const { return first_col + 8 * n + lane / 4; }
  INLINE void load_factors(const Program& program, int col) {
    unrolled_for (int n = 0; n < N; ++n) factors[n] = program.factors(weight_rows[n], col + lane % 4 * 16);
  }

  INLINE void multiply(u32 stage) {
    if constexpr (WIDENS)
      multiply_codes(stage);
    else
      multiply_alike(shared_address(dynamic_shared) + stage);
  }

  INLINE void multiply_alike(u32 stage) {
    unrolled_for (int k = 0; k < 8; k += 2) {
      uint4 inputs[M];
      unrolled_for (int m = 0; m < M; ++m)
        inputs[m] = load_matrices(stage + swizzled<128>(first_row + 16 * m + lane % 16, k + lane / 16));
      unrolled_for (int n = 0; n < N; n += 2) {
        const int row = first_col + 8 * n + lane / 16 * 8 + lane % 8;
        const uint4 weights = load_matrices(stage + INPUT_BYTES + swizzled<128>(row, k + lane / 8 % 2));
        unrolled_for (int m = 0; m < M; ++m) {
          mma<T>(sum[m][n], inputs[m], weights.x, weights.y);
          mma<T>(sum[m][n + 1], inputs[m], weights.z, weights.w);
        }
      }
    }
  }

  // Each lane takes sixteen neighbouring columns of both factors.
  INLINE void multiply_codes(u32 stage) {
    unrolled_for (int half = 0; half < 2; ++half) {
      const int run = lane % 4 * 2 + half;
      uint4 inputs[2 * M];
      unrolled_for (int i = 0; i < 2 * M; ++i)
        inputs[i] = *reinterpret_cast<const uint4*>(dynamic_shared + stage +
                                                    swizzled<128>(first_row + 8 * i + lane / 4, run));
      unrolled_for (int n = 0; n < N; ++n) {
        const auto codes =
            reinterpret_cast<const Weight*>(dynamic_shared + stage + INPUT_BYTES + slot(n) * WEIGHT_BYTES);
        const uint4 weights = widen_eight<T>(fetch<8>(advance(codes, 8 * run)), factors[n]);
        unrolled_for (int m = 0; m < M; ++m)
          mma_rows<T>(sum[m][n], inputs[2 * m], inputs[2 * m + 1], weights);
      }
    }
  }

  INLINE void write(StagedTile<f32, COLS> tile) const {
    unrolled_for (int m = 0; m < M; ++m)
      unrolled_for (int n = 0; n < N; ++n)
        tile.template write<ROWS>(first_row + 16 * m, first_col + 8 * n, sum[m][n]);
  }
};

template <class Product, int STAGES, class Program>
INLINE void mma_matmul(const Step& step, const Program& program) {
  using T = typename Program::Element;
  constexpr int ROWS = Product::ROWS, COLS = Product::COLS, THREADS = Product::THREADS;
  constexpr int ROW_BYTES = Product::ROW_BYTES, WEIGHT_BYTES = Product::WEIGHT_BYTES,
                STAGE_BYTES = Product::STAGE_BYTES;
  constexpr int K = Program::K, STEP = ROW_BYTES / sizeof(T), STEPS = ceil_div(K, STEP);
  // Each thread copies sixteen bytes of a row, so the block copies a pass of rows at a time.
  constexpr int INPUT_PASS = THREADS / 8, WEIGHT_CHUNKS = WEIGHT_BYTES / 16,
                WEIGHT_PASS = least(THREADS / WEIGHT_CHUNKS, COLS);
  static_assert(ROWS % INPUT_PASS == 0 && COLS % WEIGHT_PASS == 0);

  const typename Program::template RowTiles<ROWS> tiles(step, program);
  if (blockIdx.x >= tiles.count * Program::TILES) return sit_out(step);
  const auto [row_tile, column_tile] = TilePosition(blockIdx.x, tiles.count, Program::TILES);
  const auto rows = tiles.template rows<THREADS>(row_tile);
  Product product;

  const int input_row = threadIdx.x / 8, weight_slot = threadIdx.x / WEIGHT_CHUNKS;
  u32 copied_rows[COLS / WEIGHT_PASS];
  program.with_section(column_tile, [&](auto section) {
    unrolled_for (int pass = 0; pass < COLS / WEIGHT_PASS; ++pass)
      copied_rows[pass] = rows.first_weight_row() + section.weight_row(pass * WEIGHT_PASS + weight_slot);
    unrolled_for (int n = 0; n < Product::N; ++n)
      product.weight_rows[n] = rows.first_weight_row() + section.weight_row(product.slot(n));
  });
  const u32 ring = shared_address(dynamic_shared);
  const auto copy = [&](int index, u32 offset, const auto* row, int col, bool wanted) {
    const int k = index * STEP + col;
    wanted = wanted && (K % STEP == 0 || k < K);
    copy_async(ring + index % STAGES * STAGE_BYTES + offset, advance(row, wanted ? k : 0), wanted);
  };
  const auto copy_weights = [&](int index) {
    if (WEIGHT_PASS * WEIGHT_CHUNKS < THREADS && weight_slot >= COLS) return;
    const int chunk = threadIdx.x % WEIGHT_CHUNKS;
    unrolled_for (int pass = 0; pass < COLS / WEIGHT_PASS; ++pass) {
      const int slot = pass * WEIGHT_PASS + weight_slot;
      const u32 offset = Product::INPUT_BYTES + (Product::WIDENS ? slot * WEIGHT_BYTES + 16 * chunk
                                                                 : swizzled<ROW_BYTES>(slot, chunk));
      copy(index, offset, advance(program.weight(), u64(copied_rows[pass]) * K),
           chunk * (STEP / WEIGHT_CHUNKS), true);
    }
  };
  const auto copy_inputs = [&](int index) {
    const int chunk = threadIdx.x % 8;
    unrolled_for (int pass = 0; pass < ROWS / INPUT_PASS; ++pass) {
      const int row = pass * INPUT_PASS + input_row;
      const bool wanted = row < rows.count;
      copy(index, swizzled<ROW_BYTES>(row, chunk),
           program.input() + u64(wanted ? rows.input_row(row) : 0) * K, chunk * (STEP / 8), wanted);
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

  for (int index = 0; index < STEPS; ++index) {
    product.load_factors(program, index * STEP);
    await_copies<STAGES - 2>();
    rows.sync();
    if (index + STAGES - 1 < STEPS) {
      copy_weights(index + STAGES - 1);
      copy_inputs(index + STAGES - 1);
    }
    commit_copies();

    product.multiply(index % STAGES * STAGE_BYTES);
  }

  // The tile takes over the ring's memory.
  rows.sync();
  const StagedTile<f32, COLS> tile{reinterpret_cast<float*>(dynamic_shared), rows.first};
  product.write(tile);
  program.with_section(column_tile, [&](auto section) {
    run_epilogue<ceil_div(decltype(section)::BATCH, 2)>(step, program, rows, section, tile,
                                                        {int(threadIdx.x), THREADS}, [&] { rows.sync(); });
  });
}
