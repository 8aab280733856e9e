// Multiplies copied stages with mma.sync.
#pragma once
#include "matmul_copied.cuh"

// The block's warps stand in WARP_ROWS rows and WARP_COLS columns over the tile, and each has M × N
// fragments.
template <class Program, int ROWS, int COLS, int WARP_ROWS, int WARP_COLS, int M = ROWS / WARP_ROWS / 16,
          int N = COLS / WARP_COLS / 8>
struct MmaProduct : CopiedProduct<Program, ROWS, COLS, N, 1> {
  using T = typename Program::Element;
  static constexpr int THREADS = 32 * WARP_ROWS * WARP_COLS;
  static_assert(N % 2 == 0);
  const int lane = lane_id(), first_row = warp_id() / WARP_COLS * (16 * M),
            first_col = warp_id() % WARP_COLS * (8 * N);
  float sum[M][N][4] = {};

  INLINE int slot(int n) const { return first_col + 8 * n + lane / 4; }
  INLINE void prepare(const Program& program, int col) { this->load_factors(program, col + lane % 4 * 16); }
  INLINE void publish_copies() const {}

  INLINE void multiply(u32 stage) {
    if constexpr (MmaProduct::WIDENS)
      multiply_codes(stage);
    else
      multiply_alike(shared_address(dynamic_shared) + stage);
  }

  INLINE void multiply_alike(u32 stage) {
    unrolled_for (int k = 0; k < 8; k += 2) {
      uint4 inputs[M];
      unrolled_for (int m = 0; m < M; ++m)
        inputs[m] = load_matrices(stage + swizzled<128>(first_row + 16 * m + lane % 16, k + lane / 16));
      unrolled_for (int n = 0; n < N; n += 2) {
        const int row = first_col + 8 * n + lane / 16 * 8 + lane % 8;
        const uint4 weights = load_matrices(stage + this->INPUT_BYTES + swizzled<128>(row, k + lane / 8 % 2));
        unrolled_for (int m = 0; m < M; ++m) {
          mma<T>(sum[m][n], inputs[m], weights.x, weights.y);
          mma<T>(sum[m][n + 1], inputs[m], weights.z, weights.w);
        }
      }
    }
  }

  // Each lane takes sixteen neighbouring columns of both factors.
  INLINE void multiply_codes(u32 stage) {
    unrolled_for (int half = 0; half < 2; ++half) {
      const int run = lane % 4 * 2 + half;
      uint4 inputs[2 * M];
      unrolled_for (int i = 0; i < 2 * M; ++i)
        inputs[i] = *reinterpret_cast<const uint4*>(dynamic_shared + stage +
                                                    swizzled<128>(first_row + 8 * i + lane / 4, run));
      unrolled_for (int n = 0; n < N; ++n) {
        const uint4 weights =
            widen_eight<T>(fetch<8>(advance(this->codes(stage, slot(n)), 8 * run)), this->factors[n][0]);
        unrolled_for (int m = 0; m < M; ++m)
          mma_rows<T>(sum[m][n], inputs[2 * m], inputs[2 * m + 1], weights);
      }
    }
  }

  INLINE void write(StagedTile<f32, COLS> tile) const {
    unrolled_for (int m = 0; m < M; ++m)
      unrolled_for (int n = 0; n < N; ++n)
        tile.template write<ROWS>(first_row + 16 * m, first_col + 8 * n, sum[m][n]);
  }
};
