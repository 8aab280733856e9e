// Hopper's matmul for few tiles: a block for each, small enough to share a multiprocessor with its successor.
//
// Where there are too few tiles to fill the card, a cluster of SPLIT blocks shares out one tile's depth. Each
// block then sums some of the rows, in rank order, from all the blocks' shared memory.
#pragma once
#include "matmul_ring.cuh"

template <int COLS, int SPLIT> struct ClusterTile : StagedTile<f32, COLS> {
  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    if constexpr (SPLIT == 1) return StagedTile<f32, COLS>::template read<LANES>(row, slot);
    Vec<LANES> total = {};
    unrolled_for (int rank = 0; rank < SPLIT; ++rank)
      total = op::add(total, widen(fetch<LANES>(in_block(this->find(row, slot), rank))));
    return total;
  }
};

template <int ROWS, int COLS, int RUN, int STAGES, int SHARERS, int SPLIT, class Wgmma, class Program>
INLINE void wgmma_matmul(const Step& step, const Program& program, const TensorMap& input,
                         const TensorMap& weight) {
  constexpr int GROUPS = ceil_div(ROWS, 64), THREADS = 128 * GROUPS, SHARE = ceil_div(ROWS, SPLIT);
  using Ring = MatmulRing<ROWS, COLS, RUN, STAGES, GROUPS, SHARERS>;
  static_assert(SHARERS == 1 || SPLIT == 1);
  constexpr int ALL_STEPS = Ring::template STEPS<Program>;
  __shared__ Ring ring;

  release_successor();
  const int total_rows = program.rows(step), index = blockIdx.x / (SPLIT * SHARERS),
            rank = blockIdx.x % SPLIT;
  if (index >= Ring::tiles(total_rows, Program::TILES)) return sit_out(step);
  const TilePosition position = Ring::position(index, total_rows, Program::TILES);
  const int first_step = rank * ALL_STEPS / SPLIT, steps = (rank + 1) * ALL_STEPS / SPLIT - first_step;
  program.prefetch();
  ring.init(input, weight, threadIdx.x == THREADS);

  if (threadIdx.x >= THREADS) {
    if (threadIdx.x == THREADS) ring.feed(step, program, input, weight, position, 0, first_step, steps);
    return;
  }
  const int first_row = position.row_tile * ROWS, tile_rows = least(ROWS, total_rows - first_row);
  const Rows<THREADS, SHARE, Program::STATISTICS> rows{first_row + rank * SHARE,
                                                       least(SHARE, tile_rows - rank * SHARE)};
  await_predecessor(step);
  program.statistics(step, rows);
  typename Ring::Sums sums;
  ring.template multiply<Wgmma>(sums, threadIdx.x / 128, 0, steps, steps);

  // The tile takes over the ring's memory.
  rows.sync();
  const ClusterTile<COLS, SPLIT> tile{{reinterpret_cast<float*>(dynamic_shared), first_row}};
  Ring::write(sums, threadIdx.x / 128, tile);
  if constexpr (SPLIT > 1) cluster_arrive();
  program.with_section(position.column_tile, [&](auto section) {
    run_epilogue<(COLS > 128 ? decltype(section)::BATCH : ceil_div(decltype(section)::BATCH, 2))>(
        step, program, rows, section, tile, {int(threadIdx.x), THREADS},
        [&] { SPLIT > 1 ? cluster_wait() : rows.sync(); });
  });
  // A block's shared memory must outlive the others' reads of it.
  if constexpr (SPLIT > 1) cluster_arrive(), cluster_wait();
}
