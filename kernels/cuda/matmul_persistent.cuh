// Hopper's matmul for many tiles: each multiprocessor keeps one block, whose warps have fixed jobs.
//
// One warp feeds the warpgroups that multiply, and the rest finish the previous tile meanwhile. Twelve warps
// are the most that leave each enough registers for the widest wgmma. The multipliers help with the last
// tile.
#pragma once
#include "matmul_ring.cuh"

template <int ROWS, int COLS, int RUN, int STAGES, int SHARERS, class Wgmma, class Program>
INLINE void persistent_matmul(const Step& step, const Program& program, const TensorMap& input,
                              const TensorMap& weight) {
  using Product = typename Program::Product;
  constexpr int GROUPS = ROWS > 64 ? 2 : 1, THREADS = 12 * 32, FIRST_MULTIPLIER = THREADS - 128 * GROUPS,
                FINISHERS = FIRST_MULTIPLIER - 32;
  using Ring = MatmulRing<ROWS, COLS, RUN, STAGES, GROUPS, SHARERS>;
  constexpr int STEPS = Ring::template STEPS<Program>;
  __shared__ Ring ring;
  __shared__ Barrier written, consumed;

  release_successor();
  const int total_rows = program.rows(step), tiles = Ring::tiles(total_rows, Program::TILES);
  const int first_tile = blockIdx.x / SHARERS, stride = gridDim.x / SHARERS;
  if (first_tile >= tiles) return sit_out(step);
  if (threadIdx.x == FINISHERS) written.init(4 * GROUPS), consumed.init(1);
  program.prefetch();
  ring.init(input, weight, threadIdx.x == FINISHERS);

  const u32 last_round = (tiles - 1 - first_tile) / stride;
  const auto position = [&](u32 round) {
    return Ring::position(first_tile + round * stride, total_rows, Program::TILES);
  };
  Product* const staging = reinterpret_cast<Product*>(dynamic_shared + Ring::BYTES);
  const bool multiplies = __shfl_sync(~0u, threadIdx.x >= FIRST_MULTIPLIER, 0);

  if (multiplies) {
    const int group = (threadIdx.x - FIRST_MULTIPLIER) / 128;
    typename Ring::Sums sums;
    rolled_for (u32 round = 0; round <= last_round; ++round) {
      ring.template multiply<Wgmma>(sums, group, round * STEPS, STEPS, (last_round + 1) * STEPS);
      if (round > 0) consumed.await_phase(round - 1);
      Ring::write(sums, group, StagedTile<Product, COLS>{staging, 0});
      __syncwarp();
      if (lane_id() == 0) written.arrive();
    }
  } else if (threadIdx.x >= FINISHERS) {
    rolled_for (u32 round = 0; round <= last_round && lane_id() == 0; ++round)
      ring.feed(step, program, input, weight, position(round), round * STEPS, 0, STEPS);
    return;
  }

  await_predecessor(step);
  rolled_for (u32 round = multiplies ? last_round : 0; round <= last_round; ++round) {
    const TilePosition tile = position(round);
    const int first_row = tile.row_tile * ROWS;
    const Rows<FINISHERS, ROWS, Program::STATISTICS> rows{first_row, least(ROWS, total_rows - first_row)};
    const Crew crew{int(threadIdx.x) - 32 * multiplies, round == last_round ? THREADS - 32 : FINISHERS};
    if (!multiplies) program.statistics(step, rows);
    program.with_section(tile.column_tile, [&](auto section) {
      run_epilogue<decltype(section)::BATCH>(step, program, rows, section,
                                             StagedTile<Product, COLS>{staging, first_row}, crew, [&] {
                                               written.await_phase(round);
                                               await_barrier(2 + (round == last_round), crew.size);
                                             });
    });
    if (round == last_round) break;
    rows.sync();
    if (threadIdx.x == 0) consumed.arrive();
  }
}
