// What the attention kernels share.
#pragma once
#include "rows.cuh"

// The inputs of attention's generated epilogue, which is pointwise.
template <int LANES> struct Attended { Vec<LANES> value; };

template <int LANES> INLINE Vec<LANES> anchor(const Attended<LANES>& inputs, int, int, int) { return inputs.value; }

// The inputs of a generated prologue, which reads only memory.
struct NoInputs {};

template <class Program> struct AttentionShape {
  static constexpr int HEAD = Program::HEAD, KV_WIDTH = Program::KV_HEADS * HEAD, WIDTH = Program::QUERY_HEADS * HEAD;
  // The query heads that share a cached head.
  static constexpr int GROUP = Program::QUERY_HEADS / Program::KV_HEADS;
  // Softmax runs in base 2.
  static constexpr float SCALE = Program::SCALE * 1.4426950408889634f;

  static INLINE u64 offset(const int* pages, u32 token, int kv_head) {
    return cache_offset<KV_WIDTH, HEAD>(pages[token / PAGE_TOKENS] * PAGE_TOKENS + token % PAGE_TOKENS, kv_head * HEAD);
  }
};
