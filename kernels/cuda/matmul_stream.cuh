// Matmul for up to 16 rows, where reading the weights is all that costs.
//
// A block owns a few whole weight rows, and its warps share out their depth. Weights go from memory straight
// into tensor-core fragments, and the first DEPTH steps of them are on their way before the previous kernel
// ends.
#pragma once
#include "epilogue.cuh"

// Each warp's share of the product, summed in a fixed order as it is read.
template <int WARPS, int ROWS, int COLS> struct WarpSums {
  float (*sums)[ROWS][COLS];

  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    Vec<LANES> total = {};
    unrolled_for (int warp = 0; warp < WARPS; ++warp)
      total = op::add(total, widen(fetch<LANES>(&sums[warp][row][slot])));
    return total;
  }
};

// One warp's share of the product of ROWS inputs and COLS weight rows: every WARPS-th step of the depth.
template <class T, int K, int ROWS, int COLS, int WARPS, int DEPTH> struct WeightStream {
  // A step is 128 bytes of each row, in two halves of sixteen bytes a lane.
  static constexpr int STEP = 64, HALF = STEP / 2, STRIDE = WARPS * STEP, STEPS = ceil_div(K, STRIDE);
  static constexpr int FRAGMENTS = COLS / 8;
  // A fragment has eight upper rows. With fewer tokens than that, the spare ones hold other steps, so one
  // load of inputs serves SHARED steps, and each product blanks the rows that are not its own.
  static constexpr int SHARED = ceil_div(8, ROWS), LOADS = ceil_div(DEPTH, SHARED);
  // A lone fragment gets a sum for each half, so that its products do not all wait for each other.
  static constexpr int CHAINS = FRAGMENTS == 1 ? 2 : 1;

  const int g = lane_id() / 4, t = lane_id() % 4, first_k = warp_id() * STEP + 8 * t;
  const int token = g % ROWS, own_step = g / ROWS;
  const T* weight_rows[FRAGMENTS];
  uint4 weights[DEPTH][FRAGMENTS][2], upper[LOADS][2], lower[LOADS][2] = {};
  float sum[FRAGMENTS * CHAINS][4] = {};

  INLINE bool exists(int index, int half) const {
    return index < STEPS && (K % STRIDE == 0 || first_k + index * STRIDE + half * HALF < K);
  }

  INLINE void load_weights(int buffer, int index) {
    unrolled_for (int f = 0; f < FRAGMENTS; ++f)
      unrolled_for (int half = 0; half < 2; ++half)
        weights[buffer][f][half] =
            load_streaming(weight_rows[f] + index * STRIDE + half * HALF, exists(index, half));
  }

  // Loads the first DEPTH steps of a tile, and asks L2 for AHEAD more.
  template <int AHEAD, class S> INLINE void start(const T* weight, S section) {
    unrolled_for (int f = 0; f < FRAGMENTS; ++f)
      weight_rows[f] = weight + u64(section.weight_row(8 * f + g)) * K + first_k;
    unrolled_for (int index = 0; index < DEPTH; ++index) load_weights(index, index);
    unrolled_for (int first = DEPTH; first < DEPTH + AHEAD; first += 4) {
      if (first + t >= DEPTH + AHEAD || !exists(first + t, 0)) continue;
      unrolled_for (int i = 0; i < 2 * FRAGMENTS; ++i)
        prefetch_to_l2(weight_rows[i / 2] + (first + t) * STRIDE + i % 2 * HALF);
    }
  }

  struct Inputs {
    const T* values;
    int stride, rows;
  };

  // Fills one of the LOADS for the DEPTH steps from `base` on.
  INLINE void load_inputs(Inputs inputs, int load, int base) {
    const int buffer = load * SHARED + own_step, index = base + buffer;
    unrolled_for (int half = 0; half < 2; ++half) {
      const T* from = inputs.values + token * inputs.stride + first_k + index * STRIDE + half * HALF;
      const bool wanted = buffer < DEPTH && exists(index, half);
      upper[load][half] = load_if(from, wanted && token < inputs.rows);
      if constexpr (ROWS > 8)
        lower[load][half] = load_if(from + 8 * inputs.stride, wanted && token + 8 < inputs.rows);
    }
  }

  // Calls `meanwhile` when the first inputs are on their way.
  template <class F> INLINE void multiply(Inputs inputs, F meanwhile) {
    unrolled_for (int load = 0; load < LOADS; ++load) load_inputs(inputs, load, 0);
    meanwhile();
    rolled_for (int base = 0; base < STEPS; base += DEPTH) {
      unrolled_for (int buffer = 0; buffer < DEPTH; ++buffer) {
        const int load = buffer / SHARED;
        unrolled_for (int half = 0; half < 2; ++half) {
          const uint4 own = DEPTH == 1 || own_step == buffer % SHARED ? upper[load][half] : uint4{};
          unrolled_for (int f = 0; f < FRAGMENTS; ++f)
            mma_rows<T>(sum[f + half % CHAINS], own, lower[load][half], weights[buffer][f][half]);
        }
        if constexpr (STEPS > DEPTH) {
          load_weights(buffer, base + DEPTH + buffer);
          if (buffer % SHARED == SHARED - 1 || buffer == DEPTH - 1) load_inputs(inputs, load, base + DEPTH);
        }
      }
    }
  }

  INLINE void write(float (&to)[ROWS][COLS]) {
    unrolled_for (int i = 0; i < 4 * (CHAINS - 1); ++i) sum[0][i] += sum[CHAINS - 1][i];
    unrolled_for (int f = 0; f < FRAGMENTS; ++f) {
      unrolled_for (int gap = 1; gap < least(SHARED, DEPTH); gap *= 2)
        unrolled_for (int i = 0; i < 2; ++i) sum[f][i] += __shfl_xor_sync(~0u, sum[f][i], 4 * ROWS * gap);
      if (own_step == 0) store<2>(&to[token][8 * f + 2 * t], Vec<2>{sum[f][0], sum[f][1]});
      if constexpr (ROWS > 8) store<2>(&to[token + 8][8 * f + 2 * t], Vec<2>{sum[f][2], sum[f][3]});
    }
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

template <int ROWS, int COLS, int WARPS, int DEPTH, int AHEAD, class Program>
INLINE void stream_matmul(const Step& step, const Program& program) {
  using T = typename Program::Element;
  constexpr int K = Program::K, THREADS = 32 * WARPS, STAGED_STRIDE = K + 32;
  const WarpSums<WARPS, ROWS, COLS> tile{reinterpret_cast<float (*)[ROWS][COLS]>(dynamic_shared)};
  T* const staged = reinterpret_cast<T*>(tile.sums + WARPS);

  release_successor();
  program.with_section(blockIdx.x, [&](auto section) {
    WeightStream<T, K, ROWS, COLS, WARPS, DEPTH> stream;
    stream.template start<AHEAD>(program.weight(), section);
    program.prefetch();
    const Rows<THREADS, ROWS, Program::STATISTICS> rows{0, program.rows(step)};
    await_predecessor(step);

    if constexpr (Program::HAS_PROLOGUE) stage_inputs<STAGED_STRIDE>(step, program, rows, staged);
    run_epilogue<ROWS * COLS>(step, program, rows, section, tile, {int(threadIdx.x), THREADS}, [&] {
      if constexpr (Program::HAS_PROLOGUE) {
        stream.multiply({staged, STAGED_STRIDE, rows.count}, [] {});
      } else {
        // Either of these stops ptxas from sinking each load to its use, where they would wait in turn.
        stream.multiply({program.input(), K, rows.count},
                        [&] { Program::STATISTICS > 0 ? program.statistics(step, rows) : rows.sync(); });
      }
      stream.write(tile.sums[warp_id()]);
      rows.sync();
    });
  });
}
