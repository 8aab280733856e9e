// Hopper's paged flash attention: the copy engine fetches pages, and warpgroups of 64 rows multiply.
//
// Blocks stay resident and claim units of work in the host's order. Each warpgroup starts the next tile's
// scores before it adds the last tile's values, and the warpgroups take turns at starting their products, so
// that one's softmax runs while another has the tensor cores.
#pragma once
#include "attention_prefill.cuh"
#include "hopper.cuh"

// A ring of tiles from one cache, numbered across all of a block's units. A tile is one box of KEYS rows for
// each 64 columns of the head.
template <int KEYS, int HEAD, int STAGES> struct TileRing {
  static constexpr int BOX_BYTES = KEYS * 128, TILE_BYTES = HEAD / 64 * BOX_BYTES,
                       BYTES = STAGES * TILE_BYTES;
  Barrier full[STAGES], empty[STAGES];
  int units[STAGES];

  static INLINE u32 offset(u32 tile) { return tile % STAGES * TILE_BYTES; }

  INLINE void init(int readers) {
    for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty[stage].init(readers);
  }

  // Waits for the tile's stage to be free, and tells its readers which unit it belongs to.
  INLINE void announce(u32 tile, int unit, int bytes) {
    if (tile >= STAGES) empty[tile % STAGES].await_phase(tile / STAGES - 1);
    units[tile % STAGES] = unit;
    full[tile % STAGES].arrive_expecting(bytes);
  }

  // `page_rows` are the first rows, in the map, of the tile's pages.
  INLINE void fill(u32 ring, u32 tile, int unit, const TensorMap& map,
                   const int (&page_rows)[KEYS / PAGE_TOKENS]) {
    announce(tile, unit, TILE_BYTES);
    unrolled_for (int page = 0; page < KEYS / PAGE_TOKENS; ++page)
      unrolled_for (int box = 0; box < HEAD / 64; ++box)
        copy_box(ring + offset(tile) + box * BOX_BYTES + page * PAGE_TOKENS * 128, map, page_rows[page],
                 64 * box, full[tile % STAGES]);
  }

  INLINE void await(u32 tile) { full[tile % STAGES].await_phase(tile / STAGES); }
  INLINE int await_unit(u32 tile) {
    return await(tile), __shfl_sync(~0u, lane_id() == 0 ? units[tile % STAGES] : 0, 0);
  }
  INLINE void release(u32 tile) {
    if (lane_id() == 0) empty[tile % STAGES].arrive();
  }
};

// Scores::run is the instruction for 64 × KEYS from shared memory, and Weigh::run that for 64 × HEAD from
// registers and transposed shared memory. Shared memory holds the keys, the values, and the queries.
template <int GROUPS, int KEYS, int STAGES, class Scores, class Weigh, class Program> struct WgmmaAttention {
  using T = typename Program::Element;
  using Softmax = RunningSoftmax<Program, KEYS>;
  static constexpr int HEAD = Program::HEAD, QUERY_BOX_BYTES = 64 * 128, TURN_BARRIERS = 2,
                       GROUP_BARRIERS = TURN_BARRIERS + GROUPS;
  using Ring = TileRing<KEYS, HEAD, STAGES>;
  Ring keys, values;

  INLINE void fetch_units(const Step& step, const TensorMap& key_map, const TensorMap& value_map) {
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
        keys.fill(shared_address(dynamic_shared), tile, unit, key_map, page_rows);
        values.fill(shared_address(dynamic_shared) + Ring::BYTES, tile, unit, value_map, page_rows);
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
    char* const group_queries = dynamic_shared + 2 * Ring::BYTES + group * (HEAD / 64 * QUERY_BOX_BYTES);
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
    float scores[KEYS / 2], weighted[HEAD / 2] = {};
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
      unrolled_for (int box = 0; box < HEAD / 64; ++box)
        reinterpret_cast<uint4*>(dynamic_shared + Ring::BYTES + Ring::offset(last) +
                                 box * Ring::BOX_BYTES)[i] = {};
    sync_group();
    start_weighing(last);
    finish_weighing(last);
    rows.write_output(step, program, first_row, weighted, softmax, own);
    return last + 1;
  }
};

// The block's last warpgroup only fetches.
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
    attention.keys.init(4 * GROUPS);
    attention.values.init(4 * GROUPS);
    fence_async();
  }
  __syncthreads();
  await_predecessor(step);

  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 128 * GROUPS) attention.fetch_units(step, key_map, value_map);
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
