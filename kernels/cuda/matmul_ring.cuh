// The pipeline of Hopper's matmuls: one thread drives the copy engine, and warpgroups multiply.
#pragma once
#include "epilogue.cuh"
#include "hopper.cuh"

// A stage is 128 bytes of the depth for ROWS inputs and COLS weights, which the maps count as 64 columns
// whatever their type. The ring lies at the start of dynamic shared memory, and `index` counts stages since
// the kernel began. The weights' map has boxes of RUN rows.
//
// If SHARERS is 2, a cluster of two blocks takes neighbouring rows of the same columns, and each fetches half
// of the weights for both.
template <int ROWS, int COLS, int RUN, int STAGES, int GROUPS, int SHARERS> struct MatmulRing {
  static constexpr int STEP = 64, ROW_BYTES = 2 * STEP, INPUT_BYTES = ROWS * ROW_BYTES,
                       STAGE_BYTES = (ROWS + COLS) * ROW_BYTES;
  static constexpr int BYTES = STAGES * STAGE_BYTES;
  // Each warpgroup multiplies this many slabs of 64 rows. If ROWS is under 64, wgmma reads on into the
  // weights, and the rows that it makes of them are dropped.
  static constexpr int SLABS = ceil_div(ROWS, 64 * GROUPS);
  using Sums = float[SLABS][COLS / 2];
  Barrier full[STAGES], empty[STAGES];

  template <class Program>
  static constexpr int STEPS = ceil_div(Program::K * sizeof(typename Program::Element), ROW_BYTES);

  static INLINE u32 stage(u32 index) { return shared_address(dynamic_shared) + index % STAGES * STAGE_BYTES; }

  // How many tiles there are for each of the sharers.
  static INLINE int tiles(int rows, int column_tiles) {
    return ceil_div(rows, ROWS * SHARERS) * column_tiles;
  }

  static INLINE TilePosition position(int tile, int rows, int column_tiles) {
    TilePosition position(tile, ceil_div(rows, ROWS * SHARERS), column_tiles);
    position.row_tile = position.row_tile * SHARERS + blockIdx.x % SHARERS;
    return position;
  }

  // Every thread must call this, and one of them as the feeder.
  INLINE void init(const TensorMap& input, const TensorMap& weight, bool is_feeder) {
    if (is_feeder) {
      prefetch_map(weight);
      prefetch_map(input);
      for (int i = 0; i < STAGES; ++i) full[i].init(1), empty[i].init(GROUPS * SHARERS);
      fence_async();
    }
    __syncthreads();
    if constexpr (SHARERS > 1) cluster_arrive(), cluster_wait();
  }

  // Copies `steps` stages of one tile, from `first_step` of the depth on. For the kernel's first tile, it
  // fills the ring with weights before it waits for the inputs to exist.
  template <class Program>
  INLINE void feed(const Step& step, const Program& program, const TensorMap& input, const TensorMap& weight,
                   TilePosition position, u32 index, int first_step, int steps) {
    constexpr int RUNS = COLS / RUN / SHARERS;
    const int first_slot = blockIdx.x % SHARERS * (COLS / SHARERS);
    int weight_rows[RUNS];
    program.with_section(position.column_tile, [&](auto section) {
      unrolled_for (int run = 0; run < RUNS; ++run)
        weight_rows[run] = section.weight_row(first_slot + run * RUN);
    });
    const u64 policy = program.rows(step) > ROWS * SHARERS ? KEEP_IN_L2 : READ_ONCE;
    const auto copy_weights = [&](int i) {
      Barrier& landed = full[(index + i) % STAGES];
      if (index + i >= STAGES) empty[(index + i) % STAGES].await_phase((index + i) / STAGES - 1);
      landed.arrive_expecting(STAGE_BYTES);
      unrolled_for (int run = 0; run < RUNS; ++run) {
        const u32 to = stage(index + i) + INPUT_BYTES + (first_slot + run * RUN) * ROW_BYTES;
        const int k = (first_step + i) * STEP;
        if constexpr (SHARERS > 1)
          copy_box_to_pair(to, weight, weight_rows[run], k, landed, policy);
        else
          copy_box(to, weight, weight_rows[run], k, landed, policy);
      }
    };
    const int early = index == 0 ? least(STAGES, steps) : 0;
    rolled_for (int i = 0; i < early; ++i) copy_weights(i);
    if (index == 0) await_predecessor(step);
    rolled_for (int i = 0; i < steps; ++i) {
      if (i >= early) copy_weights(i);
      copy_box(stage(index + i), input, position.row_tile * ROWS, (first_step + i) * STEP,
               full[(index + i) % STAGES]);
    }
  }

  // Wgmma::run is the instruction for 64 × COLS. `end` is the index after the kernel's last stage.
  template <class Wgmma> INLINE void multiply(Sums& sums, int group, u32 index, int steps, u32 end) {
    const auto release = [&](u32 index) {
      // Nothing waits for the last stages, and by then the other block may be gone.
      if (threadIdx.x % 128 >= SHARERS || index + STAGES >= end) return;
      if constexpr (SHARERS > 1)
        empty[index % STAGES].arrive_in(threadIdx.x % 128);
      else
        empty[index % STAGES].arrive();
    };
    rolled_for (int i = 0; i < steps; ++i, ++index) {
      const u64 inputs = describe(stage(index) + group * SLABS * 64 * ROW_BYTES),
                weights = describe(stage(index) + INPUT_BYTES);
      full[index % STAGES].await_phase(index / STAGES);
      unrolled_for (auto& slab : sums) pin(slab);
      wgmma_begin();
      unrolled_for (int k = 0; k < STEP / 16; ++k)
        unrolled_for (int slab = 0; slab < SLABS; ++slab)
          Wgmma::run(sums[slab], inputs + slab * (64 * ROW_BYTES / 16) + 2 * k, weights + 2 * k,
                     i > 0 || k > 0);
      wgmma_commit();
      wgmma_await<1>();
      if (i > 0) release(index - 1);
    }
    wgmma_await<0>();
    unrolled_for (auto& slab : sums) pin(slab);
    release(index - 1);
  }

  template <class Tile> static INLINE void write(const Sums& sums, int group, const Tile& tile) {
    unrolled_for (int slab = 0; slab < SLABS; ++slab)
      unrolled_for (int n = 0; n < COLS / 8; ++n)
        tile.template write<ROWS>((group * SLABS + slab) * 64 + warp_id() % 4 * 16, 8 * n,
                                  sums[slab] + 4 * n);
  }
};
