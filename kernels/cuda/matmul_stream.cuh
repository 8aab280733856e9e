// A narrow matmul's weights, from memory straight into tensor-core fragments.
#pragma once
#include "matmul_narrow.cuh"

// DEPTH steps are in flight at a time. L2 is asked for AHEAD more while the previous kernel runs.
template <class Program, int ROWS_, int COLS_, int WARPS_, int DEPTH, int AHEAD> struct WeightStream {
  static constexpr int ROWS = ROWS_, COLS = COLS_, WARPS = WARPS_, WARP_BYTES = ROWS * COLS * sizeof(float),
                       BYTES = WARPS * WARP_BYTES;
  using T = typename Program::Element;
  using Weight = typename Program::Weight;
  // A step is 128 bytes of each row, in two halves of sixteen bytes a lane. Those are RUNS of eight columns.
  static constexpr int K = Program::K, RUNS = 16 / BITS<Weight>, STEP = 64 * RUNS, HALF = STEP / 2,
                       STRIDE = WARPS * STEP, STEPS = ceil_div(K, STRIDE);
  static constexpr int FRAGMENTS = COLS / 8, HELD_RUNS = DEPTH * RUNS;
  // A fragment has eight upper rows. With fewer tokens than that, the spare ones hold other runs, so one
  // load of inputs serves SHARED runs, and each product blanks the rows that are not its own.
  static constexpr int SHARED = ceil_div(8, ROWS), LOADS = ceil_div(HELD_RUNS, SHARED);
  // A lone fragment gets a sum for each half, so that its products do not all wait for each other.
  static constexpr int CHAINS = FRAGMENTS == 1 ? 2 : 1;

  const Program& program;
  const int g = lane_id() / 4, t = lane_id() % 4, first_k = warp_id() * STEP + 8 * RUNS * t;
  const int token = g % ROWS, own_run = g / ROWS;
  u32 row_numbers[FRAGMENTS];
  const Weight* weight_rows[FRAGMENTS];
  uint4 weights[DEPTH][FRAGMENTS][2], upper[LOADS][2], lower[LOADS][2] = {};
  decltype(program.factors(0, 0)) factors[DEPTH][FRAGMENTS][2];
  float sum[FRAGMENTS * CHAINS][4] = {};

  INLINE explicit WeightStream(const Program& program) : program(program) {}

  INLINE bool exists(int index, int half) const {
    return index < STEPS && (K % STRIDE == 0 || first_k + index * STRIDE + half * HALF < K);
  }

  INLINE void load_weights(int buffer, int index) {
    unrolled_for (int f = 0; f < FRAGMENTS; ++f)
      unrolled_for (int half = 0; half < 2; ++half) {
        const Weight* from = advance(advance(weight_rows[f], index * STRIDE), half * HALF);
        weights[buffer][f][half] = load_streaming(from, exists(index, half));
        factors[buffer][f][half] = program.factors(row_numbers[f], first_k + index * STRIDE + half * HALF);
      }
  }

  template <class S> INLINE void start(S section, u32 first_row) {
    unrolled_for (int f = 0; f < FRAGMENTS; ++f) {
      row_numbers[f] = first_row + section.weight_row(8 * f + g);
      weight_rows[f] = advance(advance(program.weight(), u64(row_numbers[f]) * K), first_k);
    }
    unrolled_for (int index = 0; index < DEPTH; ++index) load_weights(index, index);
    unrolled_for (int first = DEPTH; first < DEPTH + AHEAD; first += 4) {
      if (first + t >= DEPTH + AHEAD || !exists(first + t, 0)) continue;
      unrolled_for (int i = 0; i < 2 * FRAGMENTS; ++i)
        prefetch_to_l2(advance(advance(weight_rows[i / 2], (first + t) * STRIDE), i % 2 * HALF));
    }
  }

  // This lane's two rows of inputs, and how many rows there are.
  struct Inputs {
    const T *upper, *lower;
    int rows;
  };

  // Fills one of the LOADS for the DEPTH steps from `base` on.
  INLINE void load_inputs(Inputs inputs, int load, int base) {
    const int run = load * SHARED + own_run, index = base + run / RUNS;
    unrolled_for (int half = 0; half < 2; ++half) {
      const auto from = [&](const T* row) {
        return row + first_k + index * STRIDE + half * HALF + run % RUNS * 8;
      };
      const bool wanted = run < HELD_RUNS && exists(index, half);
      upper[load][half] = load_if(from(inputs.upper), wanted && token < inputs.rows);
      if constexpr (ROWS > 8)
        lower[load][half] = load_if(from(inputs.lower), wanted && token + 8 < inputs.rows);
    }
  }

  template <class Row, class F> INLINE void multiply(Row row, int rows, F meanwhile) {
    const Inputs inputs{row(token), row(token + 8), rows};
    unrolled_for (int load = 0; load < LOADS; ++load) load_inputs(inputs, load, 0);
    meanwhile();
    rolled_for (int base = 0; base < STEPS; base += DEPTH) {
      unrolled_for (int run = 0; run < HELD_RUNS; ++run) {
        const int buffer = run / RUNS, load = run / SHARED;
        unrolled_for (int half = 0; half < 2; ++half) {
          const uint4 own = HELD_RUNS == 1 || own_run == run % SHARED ? upper[load][half] : uint4{};
          unrolled_for (int f = 0; f < FRAGMENTS; ++f) {
            const auto codes = eight_of<Weight>(weights[buffer][f][half], run % RUNS);
            mma_rows<T>(sum[f + half % CHAINS], own, lower[load][half],
                        widen_eight<T>(codes, factors[buffer][f][half]));
          }
        }
        if constexpr (STEPS > DEPTH) {
          if (run % RUNS == RUNS - 1) load_weights(buffer, base + DEPTH + buffer);
          if (run % SHARED == SHARED - 1 || run == HELD_RUNS - 1) load_inputs(inputs, load, base + DEPTH);
        }
      }
    }
  }

  INLINE void write(float (&to)[ROWS][COLS]) {
    unrolled_for (int i = 0; i < 4 * (CHAINS - 1); ++i) sum[0][i] += sum[CHAINS - 1][i];
    unrolled_for (int f = 0; f < FRAGMENTS; ++f) {
      unrolled_for (int gap = 1; gap < least(SHARED, HELD_RUNS); gap *= 2)
        unrolled_for (int i = 0; i < 2; ++i) sum[f][i] += __shfl_xor_sync(~0u, sum[f][i], 4 * ROWS * gap);
      if (own_run == 0) store<2>(&to[token][8 * f + 2 * t], Vec<2>{sum[f][0], sum[f][1]});
      if constexpr (ROWS > 8) store<2>(&to[token + 8][8 * f + 2 * t], Vec<2>{sum[f][2], sum[f][3]});
    }
  }
};
