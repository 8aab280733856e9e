// Hopper's paged flash attention: the copy engine fetches pages, and warpgroups of 64 rows multiply.
//
// Blocks stay resident and claim units of work in the host's order. Each warpgroup starts the next tile's
// scores before it adds the last tile's values, and the warpgroups take turns at starting their products, so
// that one's softmax runs while another has the tensor cores.
#pragma once
#include "attention_prefill.cuh"
#include "attention_tiles.cuh"

// Scores::run is the instruction for 64 × KEYS from shared memory, and Weigh::run that for 64 × 64 RUNS from
// registers and transposed shared memory. Shared memory holds the keys, the values and the queries, and then
// one tile of each cache as it lands if that is in FP8.
template <int GROUPS, int KEYS, int STAGES, class Scores, class Weigh, class Program> struct WgmmaAttention {
  using T = typename Program::Element;
  using Softmax = RunningSoftmax<Program, KEYS>;
  static constexpr int HEAD = Program::HEAD, RUNS = AttentionShape<Program>::RUNS, QUERY_BOX_BYTES = 64 * 128,
                       TURN_BARRIERS = 2, GROUP_BARRIERS = TURN_BARRIERS + GROUPS;
  using Ring = TileRing<KEYS, RUNS, STAGES>;
  using CodeRing = TileRing<KEYS, ceil_div(HEAD, 128), 1>;
  static constexpr bool WIDENS = !same<T, typename Program::Cached>;
  static constexpr int WIDENING_WARPS = 3, CODES = 2 * Ring::BYTES + GROUPS * RUNS * QUERY_BOX_BYTES;
  Ring keys, values;
  CodeRing key_codes, value_codes;

  INLINE void init() {
    keys.init(4 * GROUPS), values.init(4 * GROUPS);
    if constexpr (WIDENS) key_codes.init(WIDENING_WARPS), value_codes.init(WIDENING_WARPS);
  }

  // The last warpgroup's first thread fetches, and its other warps widen.
  INLINE void supply(const Step& step, const TensorMap& key_map, const TensorMap& value_map) {
    const int member = threadIdx.x - 128 * GROUPS;
    if constexpr (!WIDENS) {
      if (member == 0) fetch_units(step, keys, values, 0, key_map, value_map);
    } else if (member < 32) {
      if (member == 0) fetch_units(step, key_codes, value_codes, CODES, key_map, value_map);
    } else {
      const Wideners<T, 32 * WIDENING_WARPS, GROUP_BARRIERS + GROUPS> wideners{member - 32};
      u32 tile = 0;
      for (int unit; (unit = key_codes.await_unit(tile)) >= 0; ++tile) {
        wideners.widen(key_codes, CODES, keys, 0, tile, unit);
        wideners.widen(value_codes, CODES + CodeRing::BYTES, values, Ring::BYTES, tile, unit);
      }
      if (wideners.member == 0) keys.announce(tile, -1, 0);
    }
  }

  // The two rings lie together at this offset.
  template <class R>
  static INLINE void fetch_units(const Step& step, R& keys, R& values, u32 offset, const TensorMap& key_map,
                                 const TensorMap& value_map) {
    const int units = PrefillRows<Program>::units(step);
    u32 tile = 0;
    // Each unit is followed by one claim, so the last claim wraps the counter back to zero.
    rolled_for (int unit = blockIdx.x; unit < units; unit = gridDim.x + atomicInc(step.counters, units - 1)) {
      const PrefillRows<Program> rows(step, unit);
      const int last_page = (rows.length() - 1) / PAGE_TOKENS;
      rolled_for (int page = rows.template first_tile<KEYS>() * (KEYS / PAGE_TOKENS); page <= last_page;
                  page += KEYS / PAGE_TOKENS, ++tile) {
        int page_rows[KEYS / PAGE_TOKENS];
        unrolled_for (int i = 0; i < KEYS / PAGE_TOKENS; ++i)
          page_rows[i] = rows.cache_row(step.pages + rows.item.pages,
                                        least(page + i, last_page) * PAGE_TOKENS, rows.kv_head);
        keys.fill(shared_address(dynamic_shared) + offset, tile, unit, key_map, page_rows);
        values.fill(shared_address(dynamic_shared) + offset + R::BYTES, tile, unit, value_map, page_rows);
      }
    }
    keys.announce(tile, -1, 0);
  }

  // Runs one warpgroup's rows over the ring's tiles from `first` on, and returns the next unit's first tile.
  INLINE u32 attend(const Step& step, const Program& program, const PrefillRows<Program> rows, int group,
                    u32 first) {
    const int first_row = 16 * warp_id();
    // The number that the ring would have given the context's first tile.
    const u32 origin = first - rows.template first_tile<KEYS>(), last = origin + (rows.length() - 1) / KEYS;
    const u32 key_ring = shared_address(dynamic_shared), value_ring = key_ring + Ring::BYTES;
    char* const group_queries = dynamic_shared + 2 * Ring::BYTES + group * (RUNS * QUERY_BOX_BYTES);
    const auto own = [&](int row, int chunk) {
      return reinterpret_cast<T*>(group_queries + chunk / 8 * QUERY_BOX_BYTES +
                                  swizzled<128>(first_row % 64 + row, chunk % 8));
    };
    const auto sync_group = [&] {
      fence_async();
      await_barrier(GROUP_BARRIERS + group, 128);
    };
    rows.copy_queries(step, program, first_row, own);
    commit_copies();
    await_copies<0>();
    sync_group();

    Softmax softmax;
    float scores[KEYS / 2], weighted[32 * RUNS] = {};
    uint4 probabilities[KEYS / 16];
    const auto start_scores = [&](u32 tile) {
      const u64 queries = describe(shared_address(group_queries)),
                tile_keys = describe(key_ring + Ring::offset(tile));
      wgmma_begin();
      unrolled_for (int k = 0; k < HEAD / 16; ++k)
        Scores::run(scores, queries + k / 4 * (QUERY_BOX_BYTES / 16) + k % 4 * 2,
                    tile_keys + k / 4 * (Ring::BOX_BYTES / 16) + k % 4 * 2, k > 0);
      wgmma_commit();
    };
    const auto start_weighing = [&](u32 tile) {
      const u64 tile_values = describe(value_ring + Ring::offset(tile), Ring::BOX_BYTES);
      pin(weighted);
      wgmma_begin();
      unrolled_for (int k = 0; k < KEYS / 16; ++k)
        Weigh::run(weighted, probabilities[k], tile_values + k * 128, true);
      wgmma_commit();
    };
    const auto finish_scores = [&](u32 tile) {
      pin(scores);
      keys.release(tile);
      Softmax::mask(scores, rows.item, first_row, (tile - origin) * KEYS);
      softmax.update(scores);
    };
    const auto finish_weighing = [&](u32 tile) {
      wgmma_await<0>();
      pin(weighted);
      values.release(tile);
    };
    const auto keep_probabilities = [&] {
      unrolled_for (int k = 0; k < KEYS / 16; ++k) probabilities[k] = Softmax::operand(scores, k);
    };

    start_scores(first);
    wgmma_await<0>();
    finish_scores(first);
    keep_probabilities();
    for (u32 tile = first + 1; tile <= last; ++tile) {
      keys.await(tile);
      values.await(tile - 1);
      await_barrier(TURN_BARRIERS + group, 256);
      start_scores(tile);
      start_weighing(tile - 1);
      pass_barrier(TURN_BARRIERS + (group + 1) % GROUPS, 256);
      wgmma_await<1>();
      finish_scores(tile);
      finish_weighing(tile - 1);
      softmax.rescale(weighted);
      keep_probabilities();
    }

    // Rows past the end may hold anything, and a zero probability does not cancel a NaN. Every warpgroup
    // clears them, since it may be the first to read them.
    values.await(last);
    for (int i = (rows.length() - (last - origin) * KEYS) * 8 + threadIdx.x % 128; i < KEYS * 8; i += 128)
      unrolled_for (int box = 0; box < RUNS; ++box)
        reinterpret_cast<uint4*>(dynamic_shared + Ring::BYTES + Ring::offset(last) +
                                 box * Ring::BOX_BYTES)[i] = {};
    sync_group();
    start_weighing(last);
    finish_weighing(last);
    rows.write_output(step, program, first_row, weighted, softmax, own);
    return last + 1;
  }
};

// The block's last warpgroup only supplies the others.
template <int GROUPS, int KEYS, int STAGES, class Scores, class Weigh, class Program>
INLINE void wgmma_prefill_attention(const Step& step, const Program& program, const TensorMap& key_map,
                                    const TensorMap& value_map) {
  using Attention = WgmmaAttention<GROUPS, KEYS, STAGES, Scores, Weigh, Program>;
  __shared__ Attention attention;

  release_successor();
  if (blockIdx.x >= PrefillRows<Program>::units(step)) return sit_out(step);
  if (threadIdx.x == 128 * GROUPS) {
    prefetch_map(key_map);
    prefetch_map(value_map);
    attention.init();
    fence_async();
  }
  __syncthreads();
  await_predecessor(step);

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    attention.supply(step, key_map, value_map);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    // The first warpgroup has the first turn, and takes back the last one at the end.
    if (group == GROUPS - 1) pass_barrier(Attention::TURN_BARRIERS, 256);
    u32 tile = 0;
    for (int unit; (unit = attention.keys.await_unit(tile)) >= 0;)
      tile = attention.attend(step, program, {step, u32(unit)}, group, tile);
    if (group == 0) await_barrier(Attention::TURN_BARRIERS, 256);
  }
}
