// The matmul of a mixture of experts, around the tiles of the dense ones.
//
// A block takes some columns of one expert. It finds the slots that chose that expert by itself, among those
// of a segment of the tokens, so nothing is sorted beforehand. Rows past the step's end are never looked at.
#pragma once
#include "matmul_copied.cuh"
#include "matmul_stream.cuh"

// A tile's rows, as slots counted from the segment's start. Their order varies, and changes no result.
template <int THREADS, int ROWS, class Program> struct RoutedRows : Rows<THREADS, ROWS, 0> {
  static constexpr u32 SLOTS = Program::SLOTS;
  const u16* slots;
  u32 first_token;

  INLINE u32 slot(int row) const { return first_token * SLOTS + slots[least(row, this->count - 1)]; }
  INLINE int input_row(int row) const { return Program::SHARES_INPUT ? slot(row) / SLOTS : slot(row); }
  INLINE Place place(int row) const {
    return {int(slot(row) / SLOTS), int(slot(row) % SLOTS * Program::EXPERT_ROWS)};
  }
};

// Calls `multiply(rows, first_weight_row)` for each ROWS of the block's slots.
//
// The grid is column tiles by experts and segments. With fewer slots than experts it is BY_SLOT instead, and
// the first slot to name an expert works for all that do.
template <int THREADS, int ROWS, class Program, class Multiply>
INLINE void for_each_routed_tile(const Step& step, const Program& program, Multiply multiply) {
  constexpr u32 SLOTS = Program::SLOTS, EXPERTS = Program::EXPERTS, SEGMENT = Program::SEGMENT;
  constexpr bool BY_SLOT = Program::BY_SLOT;
  __shared__ u16 found[SEGMENT];
  __shared__ int count, is_taken;

  release_successor();
  const u32 first_token = BY_SLOT ? 0 : blockIdx.y / EXPERTS * SEGMENT;
  const int slots = least(SEGMENT, program.rows(step) - first_token) * SLOTS;
  if (slots <= (BY_SLOT ? int(blockIdx.y) : 0)) return sit_out(step);
  if (threadIdx.x == 0) count = is_taken = 0;
  program.prefetch();
  __syncthreads();
  await_predecessor(step);

  const auto chosen = [&](u32 slot) {
    return program.routes()[(first_token + slot / SLOTS) * 2 * SLOTS + slot % SLOTS];
  };
  const float expert = BY_SLOT ? chosen(blockIdx.y) : blockIdx.y % EXPERTS;
#pragma unroll 4
  for (u32 slot = threadIdx.x; slot < slots; slot += THREADS) {
    if (chosen(slot) != expert) continue;
    found[atomicAdd(&count, 1)] = slot;
    if (BY_SLOT && slot < blockIdx.y) atomicOr(&is_taken, 1);
  }
  __syncthreads();
  rolled_for (int first = 0; first < count && !is_taken; first += ROWS) {
    if (first > 0) __syncthreads();
    multiply(RoutedRows<THREADS, ROWS, Program>{{0, least(ROWS, count - first)}, found + first, first_token},
             u32(expert) * Program::EXPERT_ROWS);
  }
}

template <int ROWS, int COLS, int WARPS, int DEPTH, int AHEAD, class Program>
INLINE void stream_experts(const Step& step, const Program& program) {
  for_each_routed_tile<32 * WARPS, ROWS>(step, program, [&](auto rows, u32 first_weight_row) {
    stream_tile<ROWS, COLS, WARPS, DEPTH, AHEAD>(step, program, first_weight_row, [&] { return rows; });
  });
}

template <class Product, int STAGES, class Program>
INLINE void copied_experts(const Step& step, const Program& program) {
  for_each_routed_tile<Product::THREADS, Product::ROWS>(step, program, [&](auto rows, u32 first_weight_row) {
    copied_tile<Product, STAGES>(step, program, rows, blockIdx.x, first_weight_row, [] {});
  });
}
