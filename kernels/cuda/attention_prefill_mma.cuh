// Paged flash attention on mma.sync, KEYS tokens at a time. It runs on every card from sm_80 on.
#pragma once
#include "attention_prefill.cuh"

template <int WARPS, int KEYS, class Program>
INLINE void attend_rows(const Step& step, const Program& program, const PrefillRows<Program> rows) {
  using T = typename Program::Element;
  using Cached = typename Program::Cached;
  using Softmax = RunningSoftmax<Program, KEYS>;
  constexpr int HEAD = Program::HEAD, CHUNKS = HEAD / 8, ROW_BYTES = 128 * AttentionShape<Program>::RUNS,
                TILE_BYTES = KEYS * ROW_BYTES;
  // The pieces of sixteen bytes in a row of the cache.
  constexpr int PIECES = HEAD * sizeof(Cached) / 16;
  constexpr bool WIDENS = !same<T, Cached>;

  const int lane = lane_id(), first_row = 16 * warp_id(), tiles = ceil_div(rows.length(), KEYS);

  // Two stages of keys and values, then each warp's queries and later its output. An FP8 cache lands in the
  // second stage, and is widened into the first.
  const u32 ring = shared_address(dynamic_shared);
  const auto own = [&](int row, int chunk) {
    return reinterpret_cast<T*>(dynamic_shared + 4 * TILE_BYTES +
                                swizzled<ROW_BYTES>(first_row + row, chunk));
  };
  const auto for_own_pieces = [&](auto visit) {
    unrolled_for (int first = 0; first < KEYS * PIECES; first += 32 * WARPS)
      if (KEYS * PIECES % (32 * WARPS) == 0 || first + threadIdx.x < KEYS * PIECES)
        visit(first + threadIdx.x);
  };
  const auto copy_tile = [&](int tile) {
    const u64 offset = u64(rows.cache_row(step.pages + rows.item.pages, tile * KEYS, rows.kv_head)) * HEAD;
    for_own_pieces([&](int i) {
      // Rows past the end may hold anything, and a zero probability does not cancel a NaN.
      const bool wanted = tile * KEYS + i / PIECES < rows.length();
      const u32 to =
          ring + (WIDENS ? 2 * TILE_BYTES + 16 * i
                         : tile % 2 * 2 * TILE_BYTES + swizzled<ROW_BYTES>(i / PIECES, i % PIECES));
      copy_async(to, program.keys() + offset + HEAD / PIECES * i, wanted);
      copy_async(to + TILE_BYTES, program.values() + offset + HEAD / PIECES * i, wanted);
    });
    commit_copies();
  };
  // A thread widens only what it copied itself, so it can start the next copy without a barrier.
  const auto widen_piece = [&](int i) {
    unrolled_for (int cache = 0; cache < 2; ++cache) {
      char* const tile = dynamic_shared + cache * TILE_BYTES;
      const uint4 codes = reinterpret_cast<uint4*>(tile + 2 * TILE_BYTES)[i];
      unrolled_for (int run = 0; run < CHUNKS / PIECES; ++run)
        *reinterpret_cast<uint4*>(tile + swizzled<ROW_BYTES>(i / PIECES, i % PIECES * 2 + run)) =
            widen_eight<T>(eight_of<Cached>(codes, run));
    }
  };

  rows.copy_queries(step, program, first_row, own);
  const int first_tile = rows.template first_tile<KEYS>();
  copy_tile(first_tile);

  Softmax softmax;
  float weighted[HEAD / 2] = {};
  for (int tile = first_tile; tile < tiles; ++tile) {
    await_copies<0>();
    __syncthreads();
    if constexpr (WIDENS) for_own_pieces(widen_piece);
    if (tile + 1 < tiles) copy_tile(tile + 1);
    if constexpr (WIDENS) __syncthreads();
    if (first_row >= rows.count()) continue;

    const u32 keys = ring + (WIDENS ? 0 : tile % 2 * 2 * TILE_BYTES), values = keys + TILE_BYTES;
    float scores[KEYS / 2] = {};
    unrolled_for (int k = 0; k < HEAD / 16; ++k) {
      const uint4 queries = load_matrices(shared_address(own(lane % 16, 2 * k + lane / 16)));
      unrolled_for (int n = 0; n < KEYS / 8; n += 2) {
        const uint4 pair =
            load_matrices(keys + swizzled<ROW_BYTES>(8 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        mma<T>(scores + 4 * n, queries, pair.x, pair.y);
        mma<T>(scores + 4 * n + 4, queries, pair.z, pair.w);
      }
    }
    Softmax::mask(scores, rows.item, first_row, tile * KEYS);
    softmax.update(scores, softmax.next_peaks(scores));
    softmax.rescale(weighted);
    unrolled_for (int k = 0; k < KEYS / 16; ++k) {
      const uint4 probabilities = Softmax::operand(scores, k);
      unrolled_for (int n = 0; n < CHUNKS; n += 2) {
        const uint4 pair =
            load_matrices<true>(values + swizzled<ROW_BYTES>(16 * k + lane % 16, n + lane / 16));
        mma<T>(weighted + 4 * n, probabilities, pair.x, pair.y);
        mma<T>(weighted + 4 * n + 4, probabilities, pair.z, pair.w);
      }
    }
  }
  rows.write_output(step, program, first_row, weighted, softmax, own);
}

template <int WARPS, int KEYS, class Program>
INLINE void mma_prefill_attention(const Step& step, const Program& program) {
  release_successor();
  const int units = PrefillRows<Program>::units(step);
  if (blockIdx.x >= units) return sit_out(step);
  await_predecessor(step);
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    attend_rows<WARPS, KEYS>(step, program, {step, u32(unit)});
    __syncthreads();
  }
}
