// Paged flash attention on mma.sync, a page at a time. It runs on every card from sm_80 on.
#pragma once
#include "attention_prefill.cuh"

template <int WARPS, class Program>
INLINE void attend_rows(const Step& step, const Program& program, const PrefillRows<Program> rows) {
  using T = typename Program::Element;
  using Softmax = RunningSoftmax<Program, PAGE_TOKENS>;
  constexpr int HEAD = Program::HEAD, CHUNKS = HEAD / 8, ROW_BYTES = 2 * HEAD,
                PAGE_BYTES = PAGE_TOKENS * ROW_BYTES;

  const int lane = lane_id(), first_row = 16 * warp_id(), pages = ceil_div(rows.length(), PAGE_TOKENS);

  // Two pages of keys and values, then each warp's queries and later its output.
  const u32 ring = shared_address(dynamic_shared);
  const auto own = [&](int row, int chunk) {
    return reinterpret_cast<T*>(dynamic_shared + 4 * PAGE_BYTES +
                                swizzled<ROW_BYTES>(first_row + row, chunk));
  };
  const auto copy_page = [&](int page) {
    const u64 offset =
        u64(rows.cache_row(step.pages + rows.item.pages, page * PAGE_TOKENS, rows.kv_head)) * HEAD;
    unrolled_for (int i = threadIdx.x; i < PAGE_TOKENS * CHUNKS; i += 32 * WARPS) {
      // Rows past the end may hold anything, and a zero probability does not cancel a NaN.
      const bool wanted = page * PAGE_TOKENS + i / CHUNKS < rows.length();
      const u32 to = ring + page % 2 * 2 * PAGE_BYTES + swizzled<ROW_BYTES>(i / CHUNKS, i % CHUNKS);
      copy_async(to, program.keys() + offset + 8 * i, wanted);
      copy_async(to + PAGE_BYTES, program.values() + offset + 8 * i, wanted);
    }
    commit_copies();
  };

  rows.copy_queries(step, program, first_row, own);
  const int first_page = rows.template first_tile<PAGE_TOKENS>();
  copy_page(first_page);

  Softmax softmax;
  float weighted[HEAD / 2] = {};
  for (int page = first_page; page < pages; ++page) {
    await_copies<0>();
    __syncthreads();
    if (page + 1 < pages) copy_page(page + 1);
    if (first_row >= rows.count()) continue;

    const u32 keys = ring + page % 2 * 2 * PAGE_BYTES, values = keys + PAGE_BYTES;
    float scores[PAGE_TOKENS / 2] = {};
    unrolled_for (int k = 0; k < HEAD / 16; ++k) {
      const uint4 queries = load_matrices(shared_address(own(lane % 16, 2 * k + lane / 16)));
      unrolled_for (int n = 0; n < PAGE_TOKENS / 8; n += 2) {
        const uint4 pair =
            load_matrices(keys + swizzled<ROW_BYTES>(8 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        mma<T>(scores + 4 * n, queries, pair.x, pair.y);
        mma<T>(scores + 4 * n + 4, queries, pair.z, pair.w);
      }
    }
    Softmax::mask(scores, rows.item, first_row, page * PAGE_TOKENS);
    softmax.update(scores);
    softmax.rescale(weighted);
    unrolled_for (int k = 0; k < PAGE_TOKENS / 16; ++k) {
      const uint4 probabilities = Softmax::operand(scores, k);
      unrolled_for (int n = 0; n < CHUNKS; n += 2) {
        const uint4 pair =
            load_matrices<true>(values + swizzled<ROW_BYTES>(16 * k + lane % 16, n + lane / 16));
        mma<T>(weighted + 4 * n, probabilities, pair.x, pair.y);
        mma<T>(weighted + 4 * n + 4, probabilities, pair.z, pair.w);
      }
    }
  }
  if (first_row < rows.count()) rows.write_output(step, program, first_row, weighted, softmax, own);
}

template <int WARPS, class Program>
INLINE void mma_prefill_attention(const Step& step, const Program& program) {
  release_successor();
  const int units = PrefillRows<Program>::units(step);
  if (blockIdx.x >= units) return sit_out(step);
  await_predecessor(step);
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    attend_rows<WARPS>(step, program, {step, u32(unit)});
    __syncthreads();
  }
}
