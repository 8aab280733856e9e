// Matmul for up to eight rows, where reading the weights is all that costs.
//
// A block owns a few whole weight rows, and each of its warps queues every WARPS-th step of their depth. The
// first steps are on their way before the previous kernel ends.
#pragma once
#include "epilogue.cuh"
#include "matmul_queue.cuh"
#include "row_tiles.cuh"

// Each warp's sums, at the start of its own shared memory. They are added in a fixed order as they are read.
template <class Queue> struct WarpSums {
  int first_row;

  static INLINE auto& of(int warp) {
    return *reinterpret_cast<float (*)[Queue::ROWS][Queue::COLS]>(dynamic_shared + warp * Queue::WARP_BYTES);
  }

  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    Vec<LANES> total = {};
    unrolled_for (int warp = 0; warp < Queue::WARPS; ++warp)
      total = op::add(total, widen(fetch<LANES>(&of(warp)[row - first_row][slot])));
    return total;
  }
};

// Runs the prologue into shared memory, in rows STRIDE apart.
template <int STRIDE, class Program, class R, class T>
INLINE void stage_inputs(const Step& step, const Program& program, const R& rows, T* staged) {
  program.statistics(step, rows);
  if (Program::STATISTICS > 0) rows.sync();
  for_each<Program::K, Program::INPUT_LANES>(rows, [&](int row, int col) {
    store<Program::INPUT_LANES>(staged + row * STRIDE + col, program.input(step, row, col)(rows));
  });
  rows.sync();
}

template <class Queue, class Program> INLINE void narrow_matmul(const Step& step, const Program& program) {
  using T = typename Program::Element;
  constexpr int K = Program::K, THREADS = 32 * Queue::WARPS, STAGED_STRIDE = K + 32;
  T* const staged = reinterpret_cast<T*>(dynamic_shared + Queue::BYTES);

  // A dense matmul has one tile of rows, so its weights need not wait to hear how many.
  const typename Program::template RowTiles<Queue::ROWS> tiles(step, program);
  const u32 row_tile = tiles.GATHERS ? blockIdx.x / Program::TILES : 0;
  if (tiles.GATHERS && row_tile >= tiles.count) return sit_out(step);
  const auto rows = tiles.template rows<THREADS>(row_tile);

  program.with_section(blockIdx.x - row_tile * Program::TILES, [&](auto section) {
    Queue queue(program);
    queue.start(section, rows.first_weight_row());
    program.prefetch();
    await_predecessor(step);
    const auto multiply = [&](const T* inputs, u64 stride, auto meanwhile) {
      queue.multiply([&](int row) { return inputs + rows.input_row(row) * stride; }, rows.count, meanwhile);
    };

    if constexpr (Program::HAS_PROLOGUE) stage_inputs<STAGED_STRIDE>(step, program, rows, staged);
    const WarpSums<Queue> tile{rows.first};
    run_epilogue<Queue::ROWS * Queue::COLS>(
        step, program, rows, section, tile, {int(threadIdx.x), THREADS}, [&] {
          if constexpr (Program::HAS_PROLOGUE)
            multiply(staged, STAGED_STRIDE, [] {});
          else
            multiply(program.input(), K, [&] { program.statistics(step, rows); });
          queue.write(tile.of(warp_id()));
          rows.sync();
        });
  });
}
