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

template <class Product, int RUN, int STAGES, int SHARERS, int SPLIT, int FEEDERS, class Program>
INLINE void wgmma_matmul(const Step& step, const Program& program, const TensorMap& input,
                         const TensorMap& weight) {
  constexpr int COLS = Product::COLS, THREADS = 128 * Product::GROUPS, SHARE = ceil_div(Product::ROWS, SPLIT);
  using Ring = MatmulRing<Program, Product, RUN, STAGES, SHARERS, FEEDERS>;
  static_assert(SHARERS == 1 || SPLIT == 1);
  __shared__ Ring ring;

  const typename Ring::RowTiles tiles(step, program);
  const int index = blockIdx.x / (SPLIT * SHARERS), rank = blockIdx.x % SPLIT;
  if (index >= Ring::count(tiles)) return sit_out(step);
  const int first_step = rank * Ring::STEPS / SPLIT;
  const typename Ring::Job job{Ring::position(tiles, index), 0, first_step,
                               (rank + 1) * Ring::STEPS / SPLIT - first_step};
  program.prefetch();
  ring.init(input, weight, threadIdx.x == THREADS);

  const int group = uniform(threadIdx.x / 128);
  if (group >= Product::GROUPS) {
    ring.feed(step, program, input, weight, tiles, job);
    return ring.end_feeding(step, job, Ring::count(tiles) * SPLIT * SHARERS);
  }
  const auto rows = tiles.template rows<THREADS, SHARE>(job.position.row_tile, rank);
  Product product = Ring::start(program, tiles, job, group);
  await_predecessor(step);
  program.statistics(step, rows);
  ring.multiply(product, job, job.steps);

  // The tile takes over the ring's memory.
  rows.sync();
  const ClusterTile<COLS, SPLIT> tile{{reinterpret_cast<float*>(dynamic_shared), rows.first - rank * SHARE}};
  product.write(tile);
  if constexpr (SPLIT > 1) cluster_arrive();
  program.with_section(job.position.column_tile, [&](auto section) {
    run_epilogue<(COLS > 128 ? decltype(section)::BATCH : ceil_div(decltype(section)::BATCH, 2))>(
        step, program, rows, section, tile, {int(threadIdx.x), THREADS},
        [&] { SPLIT > 1 ? cluster_wait() : rows.sync(); });
  });
  // A block's shared memory must outlive the others' reads of it.
  if constexpr (SPLIT > 1) cluster_arrive(), cluster_wait();
}
