// How units of work, and their keys and values, reach the warpgroups of Hopper's attention.
//
// The block's last warpgroup does nothing else. One of its warps claims units, one fetches their pages, and
// two turn FP8 values on their side, since wgmma cannot.
#pragma once
#include "attention_prefill.cuh"
#include "hopper.cuh"

// Hands things from one warp to others, each with a note. They are numbered from the kernel's start.
template <class Note, int STAGES> struct Channel {
  Barrier full[STAGES], empty[STAGES];
  Note notes[STAGES];

  INLINE void init(int writers, int readers) {
    for (int stage = 0; stage < STAGES; ++stage) full[stage].init(writers), empty[stage].init(readers);
  }

  INLINE void await_free(u32 index) {
    if (index >= STAGES) empty[index % STAGES].await_phase(index / STAGES - 1);
  }

  // Its readers also wait for these bytes from the copy engine.
  INLINE Barrier& post(u32 index, const Note& note, int bytes = 0) {
    await_free(index);
    notes[index % STAGES] = note;
    full[index % STAGES].arrive_expecting(bytes);
    return full[index % STAGES];
  }

  INLINE const Note& await(u32 index) {
    full[index % STAGES].await_phase(index / STAGES);
    return notes[index % STAGES];
  }

  INLINE void release(u32 index) {
    if (lane_id() == 0) empty[index % STAGES].arrive();
  }
};

// Tiles in dynamic shared memory, each BOXES of ROWS swizzled rows of 128 bytes. A tile's note says how many
// of its keys exist.
template <int OFFSET, int ROWS, int BOXES, int STAGES> struct TileRing : Channel<int, STAGES> {
  static constexpr int BOX_BYTES = ROWS * 128, TILE_BYTES = BOXES * BOX_BYTES,
                       END = OFFSET + STAGES * TILE_BYTES;

  static INLINE u32 offset(u32 tile) { return OFFSET + tile % STAGES * TILE_BYTES; }
  static INLINE u32 address(u32 tile) { return shared_address(dynamic_shared) + offset(tile); }

  // `page_rows` are the first rows, in the map, of the tile's pages. Columns past the head's end become
  // zeros.
  INLINE void fill(u32 tile, int keys, const TensorMap& map, const int (&page_rows)[ROWS / PAGE_TOKENS]) {
    Barrier& landed = this->post(tile, keys, TILE_BYTES);
    unrolled_for (int page = 0; page < ROWS / PAGE_TOKENS; ++page)
      unrolled_for (int box = 0; box < BOXES; ++box)
        copy_box(address(tile) + box * BOX_BYTES + page * PAGE_TOKENS * 128, map, page_rows[page], 64 * box,
                 landed);
  }

  // Rows past a context's end may hold anything, and a zero probability does not cancel a NaN.
  static INLINE void clear(u32 tile, int row, int chunk) {
    unrolled_for (int box = 0; box < BOXES; ++box)
      *reinterpret_cast<uint4*>(dynamic_shared + offset(tile) + box * BOX_BYTES +
                                swizzled<128>(row, chunk)) = {};
  }
};

template <class Program_, int GROUPS_, int KEYS_, int STAGES> struct AttentionSupply {
  using Program = Program_;
  using Rows = PrefillRows<Program>;
  static constexpr bool TURNS = same<typename Program::Cached, e4m3>;
  static constexpr int GROUPS = GROUPS_, KEYS = KEYS_, HEAD = Program::HEAD, TURNERS = 2,
                       BOXES = ceil_div(HEAD * sizeof(typename Program::Cached), 128);
  // A unit with no tokens ends the block's work.
  Channel<Rows, 4> units;
  Barrier nearly_fetched;
  TileRing<0, KEYS, BOXES, STAGES> keys;
  TileRing<decltype(keys)::END, KEYS, BOXES, STAGES> values;
  // A row for each of the head's columns. These have no notes.
  TileRing<decltype(values)::END, HEAD, 1, STAGES> turned;
  static constexpr int BYTES = TURNS ? decltype(turned)::END : decltype(values)::END;

  INLINE void init() {
    units.init(1, 4 * GROUPS + 1), nearly_fetched.init(1);
    keys.init(1, 4 * GROUPS), values.init(1, TURNS ? TURNERS : 4 * GROUPS), turned.init(TURNERS, 4 * GROUPS);
  }

  INLINE void run(const Step& step, const TensorMap& key_map, const TensorMap& value_map) {
    const int warp = uniform(warp_id() % 4);
    if (warp >= 2) {
      if constexpr (TURNS) turn();
    } else if (is_elected()) {
      warp == 0 ? claim(step) : fetch(step, key_map, value_map);
    }
  }

  // Claims each unit as late as will keep the fetcher busy, so that the host's order balances the blocks.
  INLINE void claim(const Step& step) {
    const int count = Rows::units(step);
    u32 index = 0;
    rolled_for (int unit = blockIdx.x; unit < count; ++index) {
      units.post(index, Rows(step, unit));
      nearly_fetched.await_phase(index);
      // Each unit is followed by one claim, so the last claim wraps the counter back to zero.
      unit = gridDim.x + (count > gridDim.x ? atomicInc(step.counters, count - 1) : 0);
    }
    units.post(index, Rows{});
  }

  INLINE void fetch(const Step& step, const TensorMap& key_map, const TensorMap& value_map) {
    constexpr int PAGES = KEYS / PAGE_TOKENS;
    u32 tile = 0;
    rolled_for (u32 index = 0;; ++index) {
      const Rows rows = units.await(index);
      units.release(index);
      if (rows.count() == 0) break;
      const int first_page = rows.template first_tile<KEYS>() * PAGES,
                last_page = (rows.length() - 1) / PAGE_TOKENS;
      rolled_for (int page = first_page; page <= last_page; page += PAGES, ++tile) {
        int page_rows[PAGES];
        unrolled_for (int i = 0; i < PAGES; ++i)
          page_rows[i] = rows.cache_row(step.pages + rows.item.pages,
                                        least(page + i, last_page) * PAGE_TOKENS, rows.kv_head);
        if (tile == 0) await_predecessor(step);
        if (page == most(first_page, (last_page / PAGES - 1) * PAGES)) nearly_fetched.arrive();
        keys.fill(tile, 0, key_map, page_rows);
        values.fill(tile, rows.length() - page * PAGE_TOKENS, value_map, page_rows);
      }
    }
    if constexpr (TURNS) values.post(tile, 0);
  }

  // Of each sixteen keys, a turned row has them in the order in which a row's four lanes hold their scores.
  INLINE void turn() {
    const int lane = lane_id(), row = lane % 8;
    // Half of each matrix takes even columns and half odd ones, which spreads its rows over all the banks.
    const u32 own = lane < 16 ? 0x6420 : 0x7531, other = own ^ 0x1111;
    const int col = 2 * row + (row / 4 ^ lane / 8 % 2);
    for (u32 tile = 0, present; (present = uniform(values.await(tile))) > 0; ++tile) {
      rolled_for (u32 key = threadIdx.x % (32 * TURNERS); key < KEYS; key += 32 * TURNERS)
        rolled_for (int chunk = 0; key >= present && chunk < 8; ++chunk) values.clear(tile, key, chunk);
      turned.await_free(tile);
      __syncwarp();
      rolled_for (u32 first = 0; first < KEYS; first += 32 * TURNERS) {
        const u32 key = first + threadIdx.x % (32 * TURNERS);
        const u32 from = values.address(tile) + swizzled<128>(key, 0),
                  to = turned.address(tile) + swizzled<128>(col, key / 16);
        const auto begin = [&](u32 chunk) {
          const uint4 m = load_matrices<true>((from ^ chunk % 8 * 16) + chunk / 8 * values.BOX_BYTES);
          return [=] {
            store_matrices(to + chunk * 16 * 128, {__byte_perm(m.x, m.y, own), __byte_perm(m.x, m.y, other),
                                                   __byte_perm(m.z, m.w, own), __byte_perm(m.z, m.w, other)});
          };
        };
        constexpr int BATCH = HEAD % 32 == 0 ? 2 : 1;
        rolled_for (u32 chunk = 0; chunk < HEAD / 16; chunk += BATCH) overlap<BATCH>(chunk, 1, begin, [] {});
      }
      fence_async();
      __syncwarp();
      values.release(tile);
      if (lane == 0) turned.full[tile % STAGES].arrive();
    }
  }
};
