// What the attention kernels share.
#pragma once
#include "codes.cuh"
#include "rows.cuh"

// The peak score before any key is seen. It is finite, so that a tile with no visible key gives no NaN.
constexpr float NO_PEAK = -1e30f;

// The inputs of attention's generated epilogue. It reads other columns only from neighbouring lanes.
template <int LANES> struct Attended {
  Vec<LANES> value;
};

template <int LANES> INLINE Vec<LANES> anchor(const Attended<LANES>& inputs, int, int, int) {
  return inputs.value;
}

// The inputs of a generated prologue, which reads only memory.
struct NoInputs {};

template <class Program> struct AttentionShape {
  static constexpr int HEAD = Program::HEAD, WIDTH = Program::QUERY_HEADS * HEAD;
  // Shared memory and fragments hold a head in runs of 64 columns, of which the last may be partly empty.
  static constexpr int RUNS = ceil_div(HEAD, 64);
  // The query heads that share a cached head.
  static constexpr int GROUP = Program::QUERY_HEADS / Program::KV_HEADS;
  // Softmax runs in base 2.
  static constexpr float SCALE = Program::SCALE * LOG2_E;

  // The first key that the token at this position sees.
  static INLINE int first_seen(int position) {
    return Program::WINDOW > 0 ? most(position + 1 - Program::WINDOW, 0) : 0;
  }

  // A token's row in a cache seen as a matrix of HEAD columns.
  static INLINE u32 cache_row(const int* pages, u32 token, int kv_head) {
    return (pages[token / PAGE_TOKENS] * Program::KV_HEADS + kv_head) * PAGE_TOKENS + token % PAGE_TOKENS;
  }
};
