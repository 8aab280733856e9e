// Matmul for up to 16 rows, where reading the weights is all that costs.
//
// A block owns a few whole weight rows, and each of its warps takes every WARPS-th step of their depth. A
// Share is one warp's part: `start` sends for its first weights before the previous kernel ends, and
// `multiply` calls back once its first inputs are on their way too.
#pragma once
#include "epilogue.cuh"
#include "row_tiles.cuh"

// Each warp's sums, at the start of its own shared memory. They are added in a fixed order as they are read.
template <class Share> struct WarpSums {
  int first_row;

  static INLINE auto& of(int warp) {
    return *reinterpret_cast<float (*)[Share::ROWS][Share::COLS]>(dynamic_shared + warp * Share::WARP_BYTES);
  }

  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    Vec<LANES> total = {};
    unrolled_for (int warp = 0; warp < Share::WARPS; ++warp)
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

template <class Share, class Program> INLINE void narrow_matmul(const Step& step, const Program& program) {
  using T = typename Program::Element;
  constexpr int K = Program::K, THREADS = 32 * Share::WARPS, STAGED_STRIDE = K + 32;
  T* const staged = reinterpret_cast<T*>(dynamic_shared + Share::BYTES);

  // A dense matmul has one tile of rows, so its weights need not wait to hear how many.
  const typename Program::template RowTiles<Share::ROWS> tiles(step, program);
  const u32 row_tile = tiles.GATHERS ? blockIdx.x / Program::TILES : 0;
  if (tiles.GATHERS && row_tile >= tiles.count) return sit_out(step);
  const auto rows = tiles.template rows<THREADS>(row_tile);

  program.with_section(blockIdx.x - row_tile * Program::TILES, [&](auto section) {
    Share share(program);
    share.start(section, rows.first_weight_row());
    program.prefetch();
    await_predecessor(step);
    const auto multiply = [&](const T* inputs, u64 stride, auto meanwhile) {
      share.multiply([&](int row) { return inputs + rows.input_row(row) * stride; }, rows.count, meanwhile);
    };

    if constexpr (Program::HAS_PROLOGUE) stage_inputs<STAGED_STRIDE>(step, program, rows, staged);
    const WarpSums<Share> tile{rows.first};
    run_epilogue<Share::ROWS * Share::COLS>(
        step, program, rows, section, tile, {int(threadIdx.x), THREADS}, [&] {
          if constexpr (Program::HAS_PROLOGUE) {
            multiply(staged, STAGED_STRIDE, [] {});
          } else {
            // Either of these stops ptxas from sinking each load to its use, where they would wait in turn.
            multiply(program.input(), K,
                     [&] { Program::STATISTICS > 0 ? program.statistics(step, rows) : rows.sync(); });
          }
          share.write(tile.of(warp_id()));
          rows.sync();
        });
  });
}
