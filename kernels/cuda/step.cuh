// What the host tells every kernel about a step. kernels/src/step.rs declares the same structs.
#pragma once
#include "values.cuh"

constexpr int PAGE_TOKENS = 64;
constexpr int MAX_TOP_LOGPROBS = 32;
// About what main memory delivers in the gap between two kernels.
constexpr int PREFETCHING_BLOCKS = 128, BLOCK_PIECES = 12, PIECE_BYTES = 4096;

// Part of one token's context.
struct alignas(16) DecodeItem {
  int row, pages, length;
  int begin, end;
  // Where it posts its result in the mailbox. The context's last item instead collects all from the first
  // place.
  int first_place, place;
};

// Consecutive tokens of a sequence that brings several, from `row` and `position` on.
//
// Or, if `part` is not negative, that part of a prefix that some tokens share: the keys from `begin` to
// `position`, for the members from `row` on. Decode items cover the rest of their keys.
struct alignas(16) PrefillItem {
  int row, pages, begin, position, tokens, part;
};

struct Member {
  int row, first_place;
};

struct Output {
  u64 key;
  float temperature, top_p, min_p;
  int top_k;
  // Each of these three is negative if unused.
  int forced, top_logprobs, mask;
  int first_edit, edits;
};

struct Edit {
  int token;
  float penalty, bias;
};

struct Report {
  // Negative if the logits allow no draw.
  int token;
  int rank;
  float logprob;
  int top_tokens[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

struct Header {
  int tokens, outputs, decode_items, prefill_items, pages;
  Edit* edits;
  const u32* masks;
  // In host memory.
  Report* reports;
};

// The next attention's caches, how many of their pages to prefetch, and this launch's first piece of those.
struct Upcoming {
  const char *keys, *values;
  u64 page_bytes;
  u32 wanted_pages, first_piece;
};

// The addresses are fixed for a bucket. All that they hold is uploaded before the step's first kernel, and
// may be read before `await_predecessor`, except for `token_ids` and those that follow `pages`.
struct Step {
  const Header* header;
  int* token_ids;
  // Each token's place in the KV pool: its page times PAGE_TOKENS, plus its row in that page.
  const int* slots;
  const Output* outputs;
  const DecodeItem* decode_items;
  const PrefillItem* prefill_items;
  const Member* members;
  const int* pages;
  // The previous step's tokens.
  int* sampled;
  float* scratch;
  // Every bit is set between kernels.
  u64* mailbox;
  // Zero between kernels.
  u32* counters;
  // Where this launch notes the time at which its predecessor had ended.
  u64* began;
  Upcoming upcoming;
};

// Where column `col` of a token lies in a cache of [page][head][PAGE_TOKENS][HEAD].
template <int WIDTH, int HEAD> INLINE u64 cache_offset(u32 slot, u32 col) {
  return u64(slot / PAGE_TOKENS) * (PAGE_TOKENS * WIDTH) +
         (col / HEAD * PAGE_TOKENS + slot % PAGE_TOKENS) * HEAD + col % HEAD;
}

// Programmatic dependent launch. Every kernel lets its successor start at once, and until it has awaited its
// own predecessor it writes nothing and reads nothing that this step computes.
INLINE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_predecessor(const Step& step) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
    u64 now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    *step.began = now;
  }
}

// For a block with no work. One block must still wait, or the successor could overtake the predecessor.
INLINE void sit_out(const Step& step) {
  if (blockIdx.x == 0 && blockIdx.y == 0) await_predecessor(step);
}
