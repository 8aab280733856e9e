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
template <class Program, int ROWS, int COLS, int WARPS, int DEPTH> struct WeightStream {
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

  // Loads the first DEPTH steps of a tile, and asks L2 for AHEAD more.
  template <int AHEAD, class S> INLINE void start(S section, u32 first_row) {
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

  // Calls `meanwhile` when the first inputs are on their way.
  template <class F> INLINE void multiply(Inputs inputs, F meanwhile) {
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

// `await_rows` runs when the first weights are on their way.
template <int ROWS, int COLS, int WARPS, int DEPTH, int AHEAD, class Program, class Await>
INLINE void stream_tile(const Step& step, const Program& program, u32 first_weight_row, Await await_rows) {
  using T = typename Program::Element;
  constexpr int K = Program::K, THREADS = 32 * WARPS, STAGED_STRIDE = K + 32;
  const WarpSums<WARPS, ROWS, COLS> tile{reinterpret_cast<float (*)[ROWS][COLS]>(dynamic_shared)};
  T* const staged = reinterpret_cast<T*>(tile.sums + WARPS);

  program.with_section(blockIdx.x, [&](auto section) {
    WeightStream<Program, ROWS, COLS, WARPS, DEPTH> stream(program);
    stream.template start<AHEAD>(section, first_weight_row);
    const auto rows = await_rows();
    const auto multiply = [&](const T* inputs, int stride, auto meanwhile) {
      const auto row = [&](int offset) { return inputs + rows.input_row(stream.token + offset) * stride; };
      stream.multiply({row(0), row(8), rows.count}, meanwhile);
    };

    if constexpr (Program::HAS_PROLOGUE) stage_inputs<STAGED_STRIDE>(step, program, rows, staged);
    run_epilogue<ROWS * COLS>(step, program, rows, section, tile, {int(threadIdx.x), THREADS}, [&] {
      if constexpr (Program::HAS_PROLOGUE) {
        multiply(staged, STAGED_STRIDE, [] {});
      } else {
        // Either of these stops ptxas from sinking each load to its use, where they would wait in turn.
        multiply(program.input(), K,
                 [&] { Program::STATISTICS > 0 ? program.statistics(step, rows) : rows.sync(); });
      }
      stream.write(tile.sums[warp_id()]);
      rows.sync();
    });
  });
}

template <int ROWS, int COLS, int WARPS, int DEPTH, int AHEAD, class Program>
INLINE void stream_matmul(const Step& step, const Program& program) {
  release_successor();
  stream_tile<ROWS, COLS, WARPS, DEPTH, AHEAD>(step, program, 0, [&] {
    program.prefetch();
    const Rows<32 * WARPS, ROWS, Program::STATISTICS> rows{0, program.rows(step)};
    await_predecessor(step);
    return rows;
  });
}
