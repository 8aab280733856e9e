// Multiplies copied stages with wgmma, with the weights as its left factor.
//
// Only that factor can come from registers, where codes are widened. And the right one can have any number of
// rows, which suits the few that an expert gets.
#pragma once
#include "hopper.cuh"
#include "matmul_copied.cuh"

// Each of the GROUPS warpgroups takes SLABS of 64 weight rows. Wgmma::run is the instruction for 64 × ROWS.
template <class Program, int ROWS, int COLS, int GROUPS, class Wgmma, int SLABS = COLS / GROUPS / 64>
struct SwappedProduct : CopiedProduct<Program, ROWS, COLS, 2 * SLABS, 2> {
  using T = typename Program::Element;
  using Weight = typename Program::Weight;
  static constexpr int THREADS = 128 * GROUPS;
  const int lane = lane_id(), first_col = warp_id() / 4 * (64 * SLABS) + warp_id() % 4 * 16;
  float sums[SLABS][ROWS / 2] = {};

  INLINE int slot(int i) const { return first_col + i / 2 * 64 + i % 2 * 8 + lane / 4; }
  INLINE void prepare(const Program& program, int col) { this->load_factors(program, col); }
  INLINE void publish_copies() const { fence_async(); }

  // A slab's columns from 16k on.
  INLINE uint4 fragment(u32 stage, int slab, int k) const {
    if constexpr (SwappedProduct::WIDENS) {
      const auto pair = [&](int lower, int run) {
        // Runs that share sixteen bytes share their load.
        constexpr int RUNS = 16 / BITS<Weight>;
        const int i = 2 * slab + lower;
        const uint4 bytes = reinterpret_cast<const uint4*>(this->codes(stage, slot(i)))[run / RUNS];
        return widen_pair<T>(eight_of<Weight>(bytes, run % RUNS), lane % 4, this->factors[i][k / 2]);
      };
      return {pair(0, 2 * k), pair(1, 2 * k), pair(0, 2 * k + 1), pair(1, 2 * k + 1)};
    } else {
      return load_matrices(shared_address(this->codes(stage, 0)) +
                           swizzled<128>(first_col + 64 * slab + lane % 16, 2 * k + lane / 16));
    }
  }

  // Each fragment is made while the one before it is multiplied.
  INLINE void multiply(u32 stage) {
    const u64 inputs = describe(shared_address(dynamic_shared) + stage);
    unrolled_for (auto& slab : sums) pin(slab);
    unrolled_for (int i = 0; i < 4 * SLABS; ++i) {
      const uint4 weights = pinned(fragment(stage, i % SLABS, i / SLABS));
      wgmma_begin();
      Wgmma::run(sums[i % SLABS], weights, inputs + 2 * (i / SLABS), true);
    }
    wgmma_commit();
    wgmma_await<0>();
    unrolled_for (auto& slab : sums) pin(slab);
  }

  INLINE void write(StagedTile<f32, COLS> tile) const {
    unrolled_for (int slab = 0; slab < SLABS; ++slab)
      unrolled_for (int i = 0; i < ROWS / 2; ++i)
        *tile.find(tile.first_row + i / 4 * 8 + lane % 4 * 2 + i % 2, slot(2 * slab + i / 2 % 2)) =
            sums[slab][i];
  }
};
