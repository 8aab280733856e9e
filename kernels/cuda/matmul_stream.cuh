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

template <int ROWS, int COLS, int WARPS, int DEPTH, int AHEAD, class Program>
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
    UNROLL for (int index = DEPTH; index < DEPTH + AHEAD; index += 4)
      UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        const int own = index + lane_id() % 4;
        if (own < DEPTH + AHEAD && in_range(own, 0)) prefetch_to_l2(weight_rows[f] + own * STRIDE), prefetch_to_l2(weight_rows[f] + own * STRIDE + 32);
      }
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

    run_epilogue<ROWS * COLS>(step, program, rows, section, WarpSums<WARPS, ROWS, COLS>{sums}, {int(threadIdx.x), 32 * WARPS}, [&] {
      // A fragment has eight upper rows. With fewer tokens than that, the spare ones hold other steps of the
      // depth, so one load serves SHARED steps, and each product blanks the rows that are not its own.
      constexpr int SHARED = ceil_div(8, ROWS), LOADS = ceil_div(DEPTH, SHARED);
      const int token = g % ROWS, own_step = g / ROWS;
      uint4 upper[LOADS][2], lower[LOADS][2] = {};
      const auto load_inputs = [&](int load, int base) {
        const int buffer = load * SHARED + own_step, index = base + buffer;
        UNROLL for (int half = 0; half < 2; ++half) {
          const T* from = input + token * INPUT_STRIDE + first_k + index * STRIDE + half * 32;
          const bool exists = buffer < DEPTH && in_range(index, half);
          upper[load][half] = load_if(from, exists && token < rows.count);
          if constexpr (ROWS > 8) lower[load][half] = load_if(from + 8 * INPUT_STRIDE, exists && token + 8 < rows.count);
        }
      };
      UNROLL for (int load = 0; load < LOADS; ++load) load_inputs(load, 0);
      if constexpr (!Program::HAS_PROLOGUE) program.statistics(step, rows);
      // Stops ptxas from sinking each load to its use, where they would wait one after another.
      if constexpr (!Program::HAS_PROLOGUE && Program::STATISTICS == 0) rows.sync();
      MARK(1);

      // A lone fragment gets a sum for each half, so that its products do not all wait for each other.
      constexpr int CHAINS = FRAGMENTS == 1 ? 2 : 1;
      float sum[FRAGMENTS * CHAINS][4] = {};
      ROLLED for (int base = 0; base < STEPS; base += DEPTH) {
        UNROLL for (int buffer = 0; buffer < DEPTH; ++buffer) {
          const int load = buffer / SHARED;
          UNROLL for (int half = 0; half < 2; ++half) {
            const uint4 own = DEPTH == 1 || own_step == buffer % SHARED ? upper[load][half] : uint4{};
            UNROLL for (int f = 0; f < FRAGMENTS; ++f) mma_rows<T>(sum[f + half % CHAINS], own, lower[load][half], weights[buffer][f][half]);
          }
          if constexpr (STEPS > DEPTH) {
            load_weights(buffer, base + DEPTH + buffer);
            if (buffer % SHARED == SHARED - 1 || buffer == DEPTH - 1) load_inputs(load, base + DEPTH);
          }
        }
      }

      UNROLL for (int i = 0; i < 4 * (CHAINS - 1); ++i) sum[0][i] += sum[CHAINS - 1][i];
      UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        UNROLL for (int gap = 1; gap < least(SHARED, DEPTH); gap *= 2)
          UNROLL for (int i = 0; i < 2; ++i) sum[f][i] += __shfl_xor_sync(~0u, sum[f][i], 4 * ROWS * gap);
        float* const to = &sums[warp_id()][token][8 * f + lane_id() % 4 * 2];
        if (own_step == 0) store<2>(to, Vec<2>{sum[f][0], sum[f][1]});
        if constexpr (ROWS > 8) store<2>(to + 8 * COLS, Vec<2>{sum[f][2], sum[f][3]});
      }
      MARK(2);
      rows.sync();
      MARK(3);
    });
    MARK(4);
  });
}
