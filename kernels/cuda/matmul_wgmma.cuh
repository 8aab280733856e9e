// Hopper's tiled matmul: one warp drives the copy engine, and a warpgroup multiplies each 64 rows.
//
// Where there are too few tiles to fill the card, a cluster of SPLIT blocks shares out one tile's depth. Each
// block then sums some of the rows, in rank order, from all the blocks' shared memory.
#pragma once
#include "epilogue.cuh"
#include "hopper.cuh"

template <int COLS, int SPLIT> struct ClusterTile : StagedTile<COLS> {
  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    if constexpr (SPLIT == 1) return StagedTile<COLS>::template read<LANES>(row, slot);
    Vec<LANES> total = {};
    UNROLL for (int rank = 0; rank < SPLIT; ++rank) total = op::add(total, widen(fetch<LANES>(in_block(this->find(row, slot), rank))));
    return total;
  }
};

// Wgmma::run is the instruction for 64 × COLS. The weights' map has boxes of RUN rows. If ROWS is under 64,
// wgmma reads on into the weights, and the rows that it makes of them are dropped.
template <int ROWS, int COLS, int RUN, int STAGES, int SPLIT, class Wgmma, class Program>
INLINE void wgmma_matmul(const Step& step, const Program& program, const TensorMap& input, const TensorMap& weight) {
  constexpr int STEP = 64, ROW_BYTES = 2 * STEP, INPUT_BYTES = ROWS * ROW_BYTES, STAGE_BYTES = (ROWS + COLS) * ROW_BYTES;
  constexpr int GROUPS = ceil_div(ROWS, 64), THREADS = 128 * GROUPS, ALL_STEPS = ceil_div(Program::K, STEP);
  __shared__ Barrier full[STAGES], empty[STAGES];

  release_successor();
  const int total_rows = program.rows(step), row_tiles = ceil_div(total_rows, ROWS), rank = blockIdx.x % SPLIT;
  if (blockIdx.x / SPLIT >= row_tiles * Program::TILES) return sit_out(step);
  const TilePosition position(blockIdx.x / SPLIT, row_tiles, Program::TILES);
  const int first_row = position.row_tile * ROWS, tile_rows = least(ROWS, total_rows - first_row);
  const int first_step = rank * ALL_STEPS / SPLIT, steps = (rank + 1) * ALL_STEPS / SPLIT - first_step;
  const u32 ring = shared_address(dynamic_shared);

  if (threadIdx.x == THREADS) {
    prefetch_map(weight);
    prefetch_map(input);
    for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty[stage].init(GROUPS);
    fence_async();
  }
  program.prefetch();
  __syncthreads();

  if (threadIdx.x >= THREADS) {
    if (threadIdx.x > THREADS) return;
    int weight_rows[COLS / RUN];
    program.with_section(position.column_tile, [&](auto section) {
      UNROLL for (int run = 0; run < COLS / RUN; ++run) weight_rows[run] = section.weight_row(run * RUN);
    });
    const auto copy_weights = [&](int index) {
      Barrier& landed = full[index % STAGES];
      landed.arrive_expecting(STAGE_BYTES);
      const u32 to = ring + index % STAGES * STAGE_BYTES + INPUT_BYTES;
      UNROLL for (int run = 0; run < COLS / RUN; ++run)
        copy_box(to + run * RUN * ROW_BYTES, weight, weight_rows[run], (first_step + index) * STEP, landed);
    };
    for (int index = 0; index < least(STAGES, steps); ++index) copy_weights(index);
    await_predecessor(step);
    for (int index = 0; index < steps; ++index) {
      if (index >= STAGES) {
        empty[index % STAGES].await_phase(index / STAGES - 1);
        copy_weights(index);
      }
      copy_box(ring + index % STAGES * STAGE_BYTES, input, first_row, (first_step + index) * STEP, full[index % STAGES]);
    }
    return;
  }

  constexpr int SHARE = ceil_div(ROWS, SPLIT);
  const Rows<THREADS, SHARE, Program::STATISTICS> rows{first_row + rank * SHARE, least(SHARE, tile_rows - rank * SHARE)};
  await_predecessor(step);
  program.statistics(step, rows);

  float sum[COLS / 2] = {};
  for (int index = 0; index < steps; ++index) {
    const u32 stage = ring + index % STAGES * STAGE_BYTES;
    const u64 inputs = describe(stage + threadIdx.x / 128 * 64 * ROW_BYTES), weights = describe(stage + INPUT_BYTES);
    full[index % STAGES].await_phase(index / STAGES);
    pin(sum);
    wgmma_begin();
    UNROLL for (int k = 0; k < STEP / 16; ++k) Wgmma::run(sum, inputs + 2 * k, weights + 2 * k, true);
    wgmma_commit();
    wgmma_await<1>();
    if (index > 0 && threadIdx.x % 128 == 0) empty[(index - 1) % STAGES].arrive();
  }
  wgmma_await<0>();
  pin(sum);

  // The tile takes over the ring's memory.
  rows.sync();
  const ClusterTile<COLS, SPLIT> tile{{reinterpret_cast<float*>(dynamic_shared), first_row}};
  UNROLL for (int n = 0; n < COLS / 8; ++n) tile.write(16 * warp_id(), 8 * n, sum + 4 * n, tile_rows);
  if constexpr (SPLIT > 1) cluster_arrive();
  program.with_section(position.column_tile, [&](auto section) {
    run_epilogue<(COLS > 128 ? 4 : 2)>(step, program, rows, section, tile, [&] { SPLIT > 1 ? cluster_wait() : rows.sync(); });
  });
  // A block's shared memory must outlive the others' reads of it.
  if constexpr (SPLIT > 1) cluster_arrive(), cluster_wait();
}
