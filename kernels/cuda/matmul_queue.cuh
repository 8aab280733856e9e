// A narrow matmul's weights, through a queue in shared memory that each warp has to itself.
//
// The queue takes no registers, which leaves them for widening codes. The weights are the left factor, and a
// group's scale and zero apply to its sums instead of to each of its codes.
#pragma once
#include "codes.cuh"
#include "ptx.cuh"

// The scales and zeros of a tile's rows, in shared memory: a word for each SPAN columns of the DEPTH.
template <class Program, int COLS, int DEPTH, int THREADS> struct FactorTable {
  using T = typename Program::Element;
  static constexpr bool IS_FP8 = same<typename Program::Weight, e4m3>;
  // An odd pitch spreads neighbouring rows over the banks.
  static constexpr int SPAN = Program::FACTOR_SPAN, SPANS = DEPTH / SPAN, PITCH = SPANS | 1,
                       BYTES = Program::HAS_FACTORS ? ceil_div(COLS * PITCH, 4) * 16 : 0,
                       HELD = ceil_div(COLS * SPANS, THREADS);
  u32* words;
  decltype(Program{}.factors(0, 0)) held[HELD];

  static INLINE u32 entry(int i) { return least(i * THREADS + threadIdx.x, COLS * SPANS - 1); }

  template <class Row> INLINE void load(const Program& program, Row weight_row) {
    unrolled_for (int i = 0; i < HELD; ++i)
      held[i] = program.factors(weight_row(entry(i) / SPANS), entry(i) % SPANS * SPAN);
  }

  INLINE void publish() const {
    unrolled_for (int i = 0; i < HELD; ++i) {
      const float scale = value_or(held[i].scale, 1.0f);
      if (i * THREADS + threadIdx.x < COLS * SPANS)
        words[entry(i) / SPANS * PITCH + entry(i) % SPANS] =
            IS_FP8 ? __float_as_uint(scale) : pack<T>(scale, -raised_zero<T>(held[i]));
    }
    __syncthreads();
  }

  // What a span adds to a sum, given that of its raised codes' products and that of its inputs.
  INLINE float apply(int slot, int span, float products, float inputs) const {
    const u32 word = words[slot * PITCH + span];
    return IS_FP8 ? __uint_as_float(word) * products
                  : unpack<T>(word, 0) * fmaf(unpack<T>(word, 1), inputs, products);
  }
};

// The queue holds DEPTH steps.
template <class Program, int ROWS_, int COLS_, int WARPS_, int DEPTH> struct WeightQueue {
  using T = typename Program::Element;
  using Weight = typename Program::Weight;
  static constexpr int ROWS = ROWS_, COLS = COLS_, WARPS = WARPS_, K = Program::K;
  // A step is eight chunks of sixteen bytes from each weight row. A lane takes a word of each: PAIRS of
  // columns.
  static constexpr int PAIRS = 16 / BITS<Weight>, CHUNK = 8 * PAIRS, STEP = 8 * CHUNK, STRIDE = WARPS * STEP,
                       STEPS = ceil_div(K, STRIDE);
  // A step's inputs follow its weights, unless a prologue has left them in shared memory.
  static constexpr bool COPIES_INPUTS = !Program::HAS_PROLOGUE;
  static constexpr int INPUT_PITCH = 2 * (STEP + CHUNK), INPUT_PASSES = ceil_div(ROWS * CHUNK, 32),
                       STAGE_BYTES = 128 * (COLS + (COPIES_INPUTS ? ceil_div(ROWS * INPUT_PITCH, 128) : 0));
  using Table = FactorTable<Program, COLS, STEPS * STRIDE, 32 * WARPS>;
  static constexpr int WARP_BYTES = DEPTH * STAGE_BYTES, BYTES = WARPS * WARP_BYTES + Table::BYTES;
  static constexpr int M = COLS / 16;
  static_assert(ROWS <= 8);

  const Program& program;
  const int lane = lane_id(), g = lane / 4, t = lane % 4, first_k = warp_id() * STEP;
  char* const queue = dynamic_shared + warp_id() * WARP_BYTES;
  Table table{reinterpret_cast<u32*>(dynamic_shared + WARPS * WARP_BYTES)};
  const Weight* weight_rows[COLS / 4];
  float sum[M][4] = {};

  INLINE explicit WeightQueue(const Program& program) : program(program) {}

  INLINE bool exists(int index, int col = 0) const {
    return index < STEPS && (K % STRIDE == 0 || first_k + index * STRIDE + col < K);
  }

  // The weight row of one of this lane's sums.
  INLINE int slot(int m, int i) const { return 16 * m + g + i / 2 * 8; }

  INLINE char* stage(u32 index) const { return queue + index % DEPTH * STAGE_BYTES; }

  INLINE void copy_weights(int index) const {
    const bool wanted = K % STEP == 0 || exists(index, lane % 8 * CHUNK);
    unrolled_for (int pass = 0; pass < COLS / 4; ++pass)
      copy_streaming(shared_address(stage(index)) + swizzled<128>(4 * pass + lane / 8, 0), lane % 8,
                     advance(weight_rows[pass], wanted ? index * STRIDE : 0), wanted);
  }

  template <class S> INLINE void start(S section, u32 first_row) {
    const auto weight_row = [&](u32 slot) { return first_row + section.weight_row(slot); };
    table.load(program, weight_row);
    const int col = first_k + lane % 8 * CHUNK;
    unrolled_for (int pass = 0; pass < COLS / 4; ++pass)
      weight_rows[pass] =
          advance(program.weight(), u64(weight_row(4 * pass + lane / 8)) * K + least(col, K - CHUNK));
    unrolled_for (int index = 0; index < DEPTH; ++index)
      if (exists(index)) copy_weights(index);
  }

  static INLINE u32 raised(u32 word, int pair) {
    if constexpr (same<Weight, u4>)
      return raise_pair<T>(word, pair);
    else
      return widen_pair<T>(Packed<Weight, 8>{word}, pair, factors_of());
  }

  // `inputs(col)` gives this lane's columns of its token, from `col` of the step on.
  template <class Inputs> INLINE void multiply_step(int index, Inputs inputs) {
    constexpr int SPAN = Table::SPAN;
    const u32 ones = twice<T>(1.0f), weights = shared_address(stage(index));
    // Two chunks at a time.
    uint4 codes[M];
    Packed<T, 2 * PAIRS> x[2];
    float products[M][4] = {}, input_sums[4] = {};
    unrolled_for (int k = 0; k < STEP / 16; ++k) {
      if (k % PAIRS == 0) {
        const int chunk = 2 * k / PAIRS;
        unrolled_for (int m = 0; m < M; ++m)
          codes[m] = load_matrices(weights + swizzled<128>(16 * m + lane % 16, chunk + lane / 16));
        unrolled_for (int i = 0; i < 2; ++i) x[i] = inputs((chunk + i) * CHUNK + 2 * PAIRS * t);
      }
      const int low = 2 * k % (2 * PAIRS), high = low + 1;
      const auto right = [&](int pair) { return x[pair / PAIRS].words[pair % PAIRS]; };
      unrolled_for (int m = 0; m < M; ++m) {
        const auto upper = [&](int pair) {
          return raised(pair < PAIRS ? codes[m].x : codes[m].z, pair % PAIRS);
        };
        const auto lower = [&](int pair) {
          return raised(pair < PAIRS ? codes[m].y : codes[m].w, pair % PAIRS);
        };
        mma<T>(Program::HAS_FACTORS ? products[m] : sum[m],
               {upper(low), lower(low), upper(high), lower(high)}, right(low), right(high));
      }
      if constexpr (Program::HAS_FACTORS) {
        mma<T>(input_sums, {ones, ones, ones, ones}, right(low), right(high));
        if (16 * (k + 1) % SPAN != 0) continue;
        const int span = (first_k + index * STRIDE) / SPAN + 16 * k / SPAN;
        unrolled_for (int m = 0; m < M; ++m)
          unrolled_for (int i = 0; i < 4; ++i) {
            sum[m][i] += table.apply(slot(m, i), span, products[m][i], input_sums[i % 2]);
            products[m][i] = 0.0f;
          }
        unrolled_for (float& each : input_sums) each = 0.0f;
      }
    }
  }

  // Calls `meanwhile` when the first inputs are on their way.
  template <class Row, class F> INLINE void multiply(Row row, int rows, F meanwhile) {
    const int input_col = lane % CHUNK * 8;
    const auto copied_row = [&](int pass) { return (32 * pass + lane) / CHUNK; };
    const T* input_rows[INPUT_PASSES];
    unrolled_for (int pass = 0; pass < INPUT_PASSES; ++pass) input_rows[pass] = row(copied_row(pass));
    const auto copy_inputs = [&](int index) {
      unrolled_for (int pass = 0; COPIES_INPUTS && pass < INPUT_PASSES; ++pass) {
        const bool wanted = K % STEP == 0 || exists(index, input_col);
        if (copied_row(pass) < least(rows, ROWS))
          copy_async(
              shared_address(stage(index)) + 128 * COLS + copied_row(pass) * INPUT_PITCH + 2 * input_col,
              input_rows[pass] + (wanted ? first_k + index * STRIDE + input_col : 0), wanted);
      }
    };
    unrolled_for (int index = 0; index < DEPTH; ++index) {
      if (exists(index)) copy_inputs(index);
      commit_copies();
    }
    meanwhile();
    if constexpr (Program::HAS_FACTORS) table.publish();

    rolled_for (int index = 0; exists(index); ++index) {
      await_copies<DEPTH - 1>();
      __syncwarp();
      multiply_step(index, [&](int col) {
        const int token = g % ROWS;
        if constexpr (COPIES_INPUTS)
          return fetch<2 * PAIRS>(
              reinterpret_cast<const T*>(stage(index) + 128 * COLS + token * INPUT_PITCH) + col);
        else
          return K % STEP == 0 || exists(index, col)
                     ? fetch<2 * PAIRS>(row(token) + first_k + index * STRIDE + col)
                     : Packed<T, 2 * PAIRS>{};
      });
      __syncwarp();
      if (STEPS > DEPTH && exists(index + DEPTH)) copy_weights(index + DEPTH), copy_inputs(index + DEPTH);
      commit_copies();
    }
  }

  INLINE void write(float (&to)[ROWS][COLS]) const {
    unrolled_for (int m = 0; m < M; ++m)
      unrolled_for (int i = 0; i < 4; ++i)
        if (2 * t + i % 2 < ROWS) to[2 * t + i % 2][slot(m, i)] = sum[m][i];
  }
};
