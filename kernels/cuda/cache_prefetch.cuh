// Main memory would idle while a matmul ends and the next kernel starts. So in a decode step, each matmul's
// last blocks ask L2 for a little of what the next attention will read.
#pragma once
#include "ptx.cuh"
#include "step.cuh"

// One lane's piece of the cache, if it has one. The pages are spread evenly over the step's.
struct CachePiece {
  const char* start = nullptr;

  INLINE CachePiece(const Step& step, u32 block, u32 blocks) {
    const auto [keys, values, page_bytes, wanted_pages, first_piece] = step.upcoming;
    const u32 later_blocks = blocks - 1 - block;
    if (wanted_pages == 0 || later_blocks >= PREFETCHING_BLOCKS || lane_id() >= BLOCK_PIECES) return;
    const u32 piece = first_piece + later_blocks * BLOCK_PIECES + lane_id(),
              page_pieces = page_bytes / PIECE_BYTES;
    const u32 pages = step.header->pages,
              index = u64(piece / 2 / page_pieces) * most(pages, wanted_pages) / wanted_pages;
    if (index < pages)
      start = (piece % 2 ? values : keys) + step.pages[index] * page_bytes +
              piece / 2 % page_pieces * PIECE_BYTES;
  }

  INLINE void prefetch() const {
    if (start) prefetch_bulk<PIECE_BYTES>(start, KEEP_IN_L2);
  }
};
