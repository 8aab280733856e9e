// Hopper's matmul for many tiles: each multiprocessor keeps one block, whose warps have fixed jobs.
//
// One warp feeds the warpgroups that multiply, and the rest finish the previous tile meanwhile. Twelve warps
// are the most that leave each enough registers for the widest wgmma. The multipliers help with the last
// tile.
#pragma once
#include "matmul_ring.cuh"

template <class Product, int RUN, int STAGES, int SHARERS, class Program>
INLINE void persistent_matmul(const Step& step, const Program& program, const TensorMap& input,
                              const TensorMap& weight) {
  using Result = typename Program::Result;
  using Tile = StagedTile<Result, Product::COLS>;
  constexpr int GROUPS = Product::GROUPS, THREADS = 12 * 32, FIRST_MULTIPLIER = THREADS - 128 * GROUPS,
                FINISHERS = FIRST_MULTIPLIER - 32;
  using Ring = MatmulRing<Program, Product, RUN, STAGES, SHARERS>;
  constexpr int STEPS = Ring::STEPS;
  __shared__ Ring ring;
  __shared__ Barrier written, consumed;

  const typename Ring::RowTiles row_tiles(step, program);
  const int tiles = Ring::count(row_tiles);
  const int first_tile = blockIdx.x / SHARERS, stride = gridDim.x / SHARERS;
  if (first_tile >= tiles) return sit_out(step);
  if (threadIdx.x == FINISHERS) written.init(4 * GROUPS), consumed.init(1);
  program.prefetch();
  ring.init(input, weight, threadIdx.x == FINISHERS);

  const u32 last_round = (tiles - 1 - first_tile) / stride;
  const auto job = [&](u32 round) {
    return
        typename Ring::Job{Ring::position(row_tiles, first_tile + round * stride), round * STEPS, 0, STEPS};
  };
  Result* const staging = reinterpret_cast<Result*>(dynamic_shared + Ring::BYTES);
  const int first_thread = uniform(threadIdx.x);
  const bool multiplies = first_thread >= FIRST_MULTIPLIER;

  if (multiplies) {
    const int group = (first_thread - FIRST_MULTIPLIER) / 128;
    rolled_for (u32 round = 0; round <= last_round; ++round) {
      Product product = Ring::start(program, row_tiles, job(round), group);
      ring.multiply(product, job(round), (last_round + 1) * STEPS);
      if (round > 0) consumed.await_phase(round - 1);
      product.write(Tile{staging, 0});
      __syncwarp();
      if (lane_id() == 0) written.arrive();
    }
  } else if (first_thread >= FINISHERS) {
    rolled_for (u32 round = 0; round <= last_round; ++round)
      ring.feed(step, program, input, weight, row_tiles, job(round));
    return ring.end_feeding(step, job(last_round), least(tiles, stride) * SHARERS);
  }

  await_predecessor(step);
  rolled_for (u32 round = multiplies ? last_round : 0; round <= last_round; ++round) {
    const TilePosition tile = job(round).position;
    const auto rows = row_tiles.template rows<FINISHERS>(tile.row_tile);
    const Crew crew{int(threadIdx.x) - 32 * multiplies, round == last_round ? THREADS - 32 : FINISHERS};
    if (!multiplies) program.statistics(step, rows);
    program.with_section(tile.column_tile, [&](auto section) {
      run_epilogue<decltype(section)::BATCH>(step, program, rows, section, Tile{staging, rows.first}, crew,
                                             [&] {
                                               written.await_phase(round);
                                               await_barrier(2 + (round == last_round), crew.size);
                                             });
    });
    if (round == last_round) break;
    rows.sync();
    if (threadIdx.x == 0) consumed.arrive();
  }
}
