// The three ways in which Hopper's warpgroups multiply a stage of the ring.
//
// A stage holds BOXES of 128 bytes of each input row, and then WEIGHT_BYTES of each weight row. `multiply`
// starts a stage's products, and calls back once the previous stage's have ended. The ring unrolls
// its loop UNROLLED times. Wgmma::run is the instruction.
#pragma once
#include "epilogue.cuh"
#include "hopper.cuh"

// Factors of one type, both from shared memory. Each of the GROUPS takes SLABS of 64 input rows. If ROWS is
// under 64, wgmma reads on into the weights, and the rows that it makes of them are dropped.
template <class Program, int ROWS_, int COLS_, int GROUPS_, class Wgmma> struct DirectProduct {
  static constexpr int ROWS = ROWS_, COLS = COLS_, GROUPS = GROUPS_, BOXES = 1, WEIGHT_BYTES = 128,
                       SLABS = ceil_div(ROWS, 64 * GROUPS), UNROLLED = 1;
  const int first_row;
  float sums[SLABS][COLS / 2];

  template <class R, class Row>
  INLINE DirectProduct(const Program&, int group, R, Row, int) : first_row(group * SLABS * 64) {}

  template <class F> INLINE void multiply(u32 stage, int step, F previous_ended) {
    const u64 inputs = describe(stage + first_row * 128), weights = describe(stage + ROWS * 128);
    unrolled_for (auto& slab : sums) pin(slab);
    wgmma_begin();
    unrolled_for (int k = 0; k < 4; ++k)
      unrolled_for (int slab = 0; slab < SLABS; ++slab)
        Wgmma::run(sums[slab], inputs + slab * (64 * 128 / 16) + 2 * k, weights + 2 * k, step > 0 || k > 0);
    wgmma_commit();
    wgmma_await<1>();
    previous_ended();
  }

  INLINE void finish() {
    wgmma_await<0>();
    unrolled_for (auto& slab : sums) pin(slab);
  }

  template <class Tile> INLINE void write(const Tile& tile) const {
    unrolled_for (int slab = 0; slab < SLABS; ++slab)
      unrolled_for (int n = 0; n < COLS / 8; ++n)
        tile.template write<ROWS>(first_row + slab * 64 + warp_id() % 4 * 16, 8 * n, sums[slab] + 4 * n);
  }
};

// FP8 factors whose scales change with every step. Each step is a direct product of its own, which is then
// scaled and added to the totals. Each RUN of slots has its own weight scale.
template <class Program, int ROWS, int COLS, int GROUPS, class Wgmma>
struct PromotingProduct : DirectProduct<Program, ROWS, COLS, GROUPS, Wgmma> {
  using Direct = DirectProduct<Program, ROWS, COLS, GROUPS, Wgmma>;
  // If a branch chose the steps that load scales, ptxas would wait for each load at once.
  static constexpr int UNROLLED = 4, RUN = Program::SCALE_RUN, STEP = Direct::WEIGHT_BYTES,
                       STEPS = Program::K / STEP, TURN_BARRIER = 4;
  static_assert(Direct::SLABS == 1 && RUN % 8 == 0 && COLS <= 8 * RUN);
  const Program& program;
  const int group, own_step;
  u32 input_rows[2], run_row;
  // Each four lanes hold the scales of four steps, for two input rows and for one run, and load those of the
  // next four meanwhile.
  struct {
    float inputs[2], weight;
  } held, coming;
  // Those of the step that is being multiplied.
  float input_scales[2], weight_scales[COLS / RUN];
  float totals[COLS / 2] = {};

  template <class R, class Row>
  INLINE PromotingProduct(const Program& program, int group, R rows, Row weight_row, int first_step)
      : Direct(program, group, rows, weight_row, first_step),
        program(program),
        group(group),
        own_step(first_step + lane_id() % 4),
        run_row(weight_row(lane_id() / 4 * RUN % COLS)) {
    const int row = this->first_row + warp_id() % 4 * 16 + lane_id() / 4;
    unrolled_for (int i = 0; i < 2; ++i) input_rows[i] = rows.input_row(least(row + 8 * i, rows.count - 1));
    load_weight_scale(0);
  }

  INLINE void load_weight_scale(int step) {
    coming.weight = widen(program.factors(run_row, (own_step + step) * STEP).scale)[0];
  }

  INLINE void load_input_scales(int step) {
    unrolled_for (int i = 0; i < 2; ++i)
      coming.inputs[i] = program.input_scales()[input_rows[i] * STEPS + least(own_step + step, STEPS - 1)];
  }

  // The second warpgroup starts each step behind the first, so that one multiplies while the other adds.
  INLINE void take_turn(int waiting_group) const {
    if (GROUPS == 2 && group == waiting_group) await_barrier(TURN_BARRIER, 256);
  }

  INLINE void promote() {
    unrolled_for (int i = 0; i < COLS / 2; ++i)
      totals[i] = fmaf(this->sums[0][i], input_scales[i / 2 % 2] * weight_scales[2 * i / RUN], totals[i]);
    pin(totals);
  }

  // Only the promotion lies between one step's products and the next's. All else happens under them.
  template <class F> INLINE void multiply(u32 stage, int step, F previous_ended) {
    Direct::finish();
    // Only a stage's arrival shows that the previous kernel has written the input's scales.
    if (step == 0)
      load_input_scales(0);
    else
      promote();
    take_turn(1);
    Direct::multiply(stage, 0, previous_ended);
    take_turn(0);

    // Loads share a scoreboard, so the wait for the last ones must be over before the next begin.
    if (step % 4 == 0) held = coming;
    if (step % 4 == 1) load_input_scales(step + 3), load_weight_scale(step + 3);
    unrolled_for (int i = 0; i < 2; ++i) input_scales[i] = __shfl_sync(~0u, held.inputs[i], step % 4, 4);
    unrolled_for (int run = 0; run < COLS / RUN; ++run)
      weight_scales[run] = __shfl_sync(~0u, held.weight, 4 * run + step % 4);
  }

  INLINE void finish() {
    Direct::finish();
    promote();
    unrolled_for (int i = 0; i < COLS / 2; ++i) this->sums[0][i] = totals[i];
  }
};

// Codes that must be widened. Only the left factor can come from registers, so that is the weights: 64 rows
// for each warpgroup.
template <class Program, int ROWS_, int COLS_, int GROUPS_, class Wgmma> struct WideningProduct {
  using T = typename Program::Element;
  using Weight = typename Program::Weight;
  using Factors = decltype(Program{}.factors(0, 0));
  static constexpr int ROWS = ROWS_, COLS = COLS_, GROUPS = GROUPS_, BOXES = 2, STEP = 64 * BOXES,
                       WEIGHT_BYTES = STEP * BITS<Weight> / 8, SPAN = Program::FACTOR_SPAN, UNROLLED = 1;
  static_assert(COLS == 64 * GROUPS);
  const Program& program;
  const int t = lane_id() % 4, slot, first_col;
  u32 weight_rows[2];
  // The four lanes of a row hold the factors of four spans, and load those of the next four meanwhile.
  Factors held[2], coming[2];
  float sums[ROWS / 2];

  template <class R, class Row>
  INLINE WideningProduct(const Program& program, int group, R, Row weight_row, int first_step)
      : program(program),
        slot(64 * group + warp_id() % 4 * 16 + lane_id() / 4),
        first_col(first_step * STEP),
        weight_rows{weight_row(slot), weight_row(slot + 8)} {
    load_factors(0);
  }

  INLINE void load_factors(int span) {
    unrolled_for (int i = 0; i < 2; ++i)
      coming[i] = program.factors(weight_rows[i], first_col + (span + t) * SPAN);
  }

  // Each 32 columns are widened while those before them are multiplied, and those after them are loaded.
  template <class F> INLINE void multiply(u32 stage, int step, F previous_ended) {
    constexpr int RUNS = 16 / BITS<Weight>, CHUNKS = 4 / RUNS;
    uint4 codes[2][CHUNKS];
    const auto load_codes = [&](int k) {
      const u32 row = stage + BOXES * ROWS * 128 + swizzled<WEIGHT_BYTES>(slot, 0);
      unrolled_for (int i = 0; i < 2 * CHUNKS; ++i)
        codes[i % 2][i / 2] = load_shared((row ^ 16 * (k / 32 * CHUNKS + i / 2)) + i % 2 * 8 * WEIGHT_BYTES);
    };
    load_codes(0);
    Factors factors[2];
    unrolled_for (int k = 0; k < STEP; k += 32) {
      if (k % SPAN == 0) {
        const u32 span = step * (STEP / SPAN) + k / SPAN;
        if (span % 4 == 0) held[0] = coming[0], held[1] = coming[1], load_factors(span + 4);
        unrolled_for (int i = 0; i < 2; ++i)
          factors[i] = {from_neighbour(held[i].scale, span % 4), from_neighbour(held[i].zero, span % 4)};
      }
      const auto pair = [&](int i, int run) {
        return widen_pair<T>(eight_of<Weight>(codes[i][run / RUNS], run % RUNS), t, factors[i]);
      };
      const auto fragment = [&](int run) {
        return uint4{pair(0, run), pair(1, run), pair(0, run + 1), pair(1, run + 1)};
      };
      const uint4 both[] = {pinned(fragment(0)), pinned(fragment(2))};
      if (k + 32 < STEP) load_codes(k + 32);
      const u64 inputs = describe(stage) + k / 64 * (ROWS * 128 / 16) + k % 64 / 8;
      pin(sums);
      wgmma_begin();
      unrolled_for (int i = 0; i < 2; ++i)
        Wgmma::run(sums, both[i], inputs + 2 * i, step > 0 || k > 0 || i > 0);
      wgmma_commit();
      // ptxas serialises all the products if one that reads registers outlives a turn of the loop.
      k + 32 < STEP ? wgmma_await<1>() : wgmma_await<0>();
      if (k == 0) previous_ended();
    }
  }

  INLINE void finish() {
    wgmma_await<0>();
    pin(sums);
  }

  template <class Tile> INLINE void write(const Tile& tile) const {
    unrolled_for (int i = 0; i < ROWS / 2; ++i)
      store<1>(tile.find(tile.first_row + i / 4 * 8 + 2 * t + i % 2, slot + i / 2 % 2 * 8), Vec<1>{sums[i]});
  }
};
