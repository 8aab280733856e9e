// How pages of keys and values reach the warpgroups of Hopper's attention.
#pragma once
#include "codes.cuh"
#include "hopper.cuh"
#include "step.cuh"

// A ring of tiles from one cache, numbered across all of a block's units. A tile is one box of KEYS rows for
// each run of the head's columns. The copy engine fills the rest of the last one with zeros.
template <int KEYS, int RUNS, int STAGES> struct TileRing {
  static constexpr int BOX_BYTES = KEYS * 128, TILE_BYTES = RUNS * BOX_BYTES, BYTES = STAGES * TILE_BYTES;
  Barrier full[STAGES], empty[STAGES];
  int units[STAGES];

  static INLINE u32 offset(u32 tile) { return tile % STAGES * TILE_BYTES; }

  INLINE void init(int readers) {
    for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty[stage].init(readers);
  }

  INLINE void await_free(u32 tile) {
    if (tile >= STAGES) empty[tile % STAGES].await_phase(tile / STAGES - 1);
  }

  // Waits for the tile's stage to be free, and tells its readers which unit it belongs to.
  INLINE void announce(u32 tile, int unit, int bytes) {
    await_free(tile);
    units[tile % STAGES] = unit;
    full[tile % STAGES].arrive_expecting(bytes);
  }

  // `page_rows` are the first rows, in the map, of the tile's pages.
  INLINE void fill(u32 ring, u32 tile, int unit, const TensorMap& map,
                   const int (&page_rows)[KEYS / PAGE_TOKENS]) {
    announce(tile, unit, TILE_BYTES);
    unrolled_for (int page = 0; page < KEYS / PAGE_TOKENS; ++page)
      unrolled_for (int box = 0; box < RUNS; ++box)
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

// The threads, in whole warps, that widen tiles of an FP8 cache for wgmma, which reads them from shared
// memory.
template <class T, int THREADS, int BARRIER> struct Wideners {
  int member;

  // Moves a tile from the ring at offset `codes` to the one at `widened`.
  template <int KEYS, int CODE_RUNS, int RUNS, int STAGES>
  INLINE void widen(TileRing<KEYS, CODE_RUNS, 1>& from, u32 codes, TileRing<KEYS, RUNS, STAGES>& to,
                    u32 widened, u32 tile, int unit) const {
    constexpr int PIECES = 4 * RUNS;
    const auto chunk = [&](u32 start, u32 row, u32 index) {
      return reinterpret_cast<uint4*>(dynamic_shared + start + index / 8 * to.BOX_BYTES +
                                      swizzled<128>(row, index % 8));
    };
    to.await_free(tile);
    from.await(tile);
#pragma unroll 2
    for (u32 i = member; i < KEYS * PIECES; i += THREADS) {
      const uint4 piece = *chunk(codes, i / PIECES, i % PIECES);
      unrolled_for (int run = 0; run < 2; ++run)
        *chunk(widened + to.offset(tile), i / PIECES, i % PIECES * 2 + run) =
            widen_eight<T>(eight_of<e4m3>(piece, run));
    }
    fence_async();
    await_barrier(BARRIER, THREADS);
    from.release(tile);
    if (member == 0) to.announce(tile, unit, 0);
  }
};
