// Matmul for up to 16 rows, where reading the weights is all that costs.
//
// A block owns a few whole weight rows, and its warps share out their depth. Weights go from memory straight
// into tensor-core fragments, and the first DEPTH steps of them are on their way before the previous kernel ends.
#pragma once
#include "epilogue.cuh"

// Each warp's share of the product, summed in a fixed order as it is read.
template <int WARPS, int ROWS, int COLS> struct WarpSums {
  float (*sums)[ROWS][COLS];

  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    Vec<LANES> total = {};
    UNROLL for (int warp = 0; warp < WARPS; ++warp) total = op::add(total, widen(fetch<LANES>(&sums[warp][row][slot])));
    return total;
  }
};

template <int ROWS, int COLS, int WARPS, int DEPTH, class Program>
INLINE void stream_matmul(const Step& step, const Program& program) {
  using T = typename Program::Element;
  // A step is 128 bytes of each row, in two loads of sixteen bytes a lane.
  constexpr int K = Program::K, STEP = 64, STRIDE = WARPS * STEP, STEPS = ceil_div(K, STRIDE), FRAGMENTS = COLS / 8;
  constexpr int INPUT_STRIDE = Program::HAS_PROLOGUE ? K + 32 : K;
  const int g = lane_id() / 4, first_k = warp_id() * STEP + lane_id() % 4 * 8;
  const auto in_range = [&](int index, int half) {
    return index < STEPS && (K % STRIDE == 0 || first_k + index * STRIDE + half * 32 < K);
  };
  const auto sums = reinterpret_cast<float (*)[ROWS][COLS]>(dynamic_shared);
  T* const staged = reinterpret_cast<T*>(sums + WARPS);

  release_successor();
  program.with_section(blockIdx.x, [&](auto section) {
    const T* weight_rows[FRAGMENTS];
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) weight_rows[f] = program.weight() + u64(section.weight_row(8 * f + g)) * K + first_k;
    uint4 weights[DEPTH][FRAGMENTS][2];
    const auto load_weights = [&](int buffer, int index) {
      UNROLL for (int f = 0; f < FRAGMENTS; ++f)
        UNROLL for (int half = 0; half < 2; ++half)
          weights[buffer][f][half] = load_streaming(weight_rows[f] + index * STRIDE + half * 32, in_range(index, half));
    };
    UNROLL for (int index = 0; index < DEPTH; ++index) load_weights(index, index);
    program.prefetch();
    const Rows<32 * WARPS, ROWS, Program::STATISTICS> rows{0, program.rows(step)};
    await_predecessor(step);

    const T* input = staged;
    if constexpr (Program::HAS_PROLOGUE) {
      program.statistics(step, rows);
      if (Program::STATISTICS > 0) rows.sync();
      for_each<K, Program::INPUT_LANES>(rows, [&](int row, int col) {
        store<Program::INPUT_LANES>(staged + row * INPUT_STRIDE + col, program.input(step, row, col)(rows));
      });
      rows.sync();
    } else {
      input = program.input();
    }

    run_epilogue<ROWS * COLS>(step, program, rows, section, WarpSums<WARPS, ROWS, COLS>{sums}, [&] {
      uint4 inputs[DEPTH][2][2];
      const auto load_inputs = [&](int buffer, int index) {
        UNROLL for (int half = 0; half < 2; ++half)
          UNROLL for (int lower = 0; lower < 2; ++lower) {
            const int row = g + 8 * lower;
            const T* from = input + row * INPUT_STRIDE + first_k + index * STRIDE + half * 32;
            const bool wanted = 8 * lower < ROWS && row < rows.count && in_range(index, half);
            inputs[buffer][half][lower] = wanted ? *reinterpret_cast<const uint4*>(from) : uint4{};
          }
      };
      UNROLL for (int index = 0; index < DEPTH; ++index) load_inputs(index, index);
      if constexpr (!Program::HAS_PROLOGUE) program.statistics(step, rows);

      float sum[FRAGMENTS][4] = {};
      _Pragma("unroll 1") for (int base = 0; base < STEPS; base += DEPTH) {
        UNROLL for (int buffer = 0; buffer < DEPTH; ++buffer) {
          UNROLL for (int half = 0; half < 2; ++half)
            UNROLL for (int f = 0; f < FRAGMENTS; ++f)
              mma_rows<T>(sum[f], inputs[buffer][half][0], inputs[buffer][half][1], weights[buffer][f][half]);
          if constexpr (STEPS > DEPTH) {
            load_weights(buffer, base + DEPTH + buffer);
            load_inputs(buffer, base + DEPTH + buffer);
          }
        }
      }

      UNROLL for (int f = 0; f < FRAGMENTS; ++f)
        UNROLL for (int lower = 0; lower < 2; ++lower)
          if (g + 8 * lower < ROWS)
            store<2>(&sums[warp_id()][g + 8 * lower][8 * f + lane_id() % 4 * 2], Vec<2>{sum[f][2 * lower], sum[f][2 * lower + 1]});
      rows.sync();
    });
  });
}
