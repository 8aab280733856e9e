// How a matmul's tiles map to its columns, and the epilogue that every main loop ends with.
//
// A main loop leaves its tile of the product in shared memory, so no epilogue knows a fragment layout.
#pragma once
#include "codes.cuh"
#include "rows.cuh"

// One tile of a section: WIDTH columns from each tap, that one generated epilogue turns into results.
//
// The tile's TILE slots hold the same columns from each tap. If HALF is not zero, they are the same columns
// from both halves of a rotary head. Weights stay in the checkpoint's order: a tile just picks its rows.
// The epilogue covers LANES columns a call, and has registers enough to begin BATCH calls together.
template <int INDEX, int TILE, int WIDTH_, int LANES_, int BATCH_, int HALF, int... TAPS> struct Section {
  static constexpr u32 WIDTH = WIDTH_, LANES = LANES_, BATCH = BATCH_, COLS = TILE / sizeof...(TAPS);
  u32 tile;

  INLINE u32 column(u32 slot) const {
    if constexpr (HALF == 0) {
      return tile * COLS + slot;
    } else {
      const u32 pair = tile * (COLS / 2) + slot % (COLS / 2);
      return pair / HALF * (2 * HALF) + slot / (COLS / 2) * HALF + pair % HALF;
    }
  }

  INLINE u32 slot(u32 tap, u32 col) const {
    if constexpr (HALF == 0)
      return tap * COLS + col - tile * COLS;
    else
      return tap * COLS + col / HALF % 2 * (COLS / 2) + col / (2 * HALF) * HALF + col % HALF -
             tile * (COLS / 2);
  }

  // Slots past the section's end repeat its last row, and the epilogue ignores them.
  INLINE u32 weight_row(u32 slot) const {
    constexpr u32 taps[] = {TAPS...};
    return (slot < COLS ? taps[0] : taps[sizeof...(TAPS) - 1]) + least(column(slot % COLS), WIDTH - 1);
  }
};

template <class R, class S, class Tile> struct EpilogueInputs : R {
  S section;
  Tile tile;
  // How far the row's place in the product is from where the tile has it.
  Place shift;
};

template <int LANES, class R, class S, class Tile>
INLINE Vec<LANES> anchor(const EpilogueInputs<R, S, Tile>& inputs, int row, int tap, int col) {
  return inputs.tile.template read<LANES>(row - inputs.shift.row,
                                          inputs.section.slot(tap, col - inputs.shift.first_col));
}

// The threads that run an epilogue, in whole warps.
struct Crew {
  int member, size;
};

// `complete_tile` runs after the epilogue's first loads have started, and must end with a barrier.
template <int BATCH, class Program, class R, class S, class Tile, class Complete>
INLINE void run_epilogue(const Step& step, const Program& program, R rows, S section, Tile tile, Crew crew,
                         Complete complete_tile) {
  constexpr int PER_ROW = S::COLS / S::LANES, ITEMS = R::ROWS * PER_ROW;
  constexpr int IN_FLIGHT = least(BATCH, ceil_div(ITEMS, R::THREADS));

  const auto begin = [&](u32 item) {
    const int row = item / PER_ROW, col = section.column(item % PER_ROW * S::LANES);
    const bool wanted = row < rows.count && col < S::WIDTH;
    const Place place = rows.place(row), shift{place.row - (rows.first + row), place.first_col};
    const auto finish =
        program.epilogue(section, step, wanted ? place.row : 0, wanted ? place.first_col + col : 0);
    return [=, &rows, &section, &tile] {
      if (wanted) finish(EpilogueInputs<R, S, Tile>{rows, section, tile, shift});
    };
  };
  rolled_for (int base = 0; base < ITEMS; base += IN_FLIGHT * crew.size) {
    overlap<IN_FLIGHT>(base + crew.member, crew.size, begin, [&] {
      if (base == 0) complete_tile();
    });
    if (base + IN_FLIGHT * crew.size >= rows.count * PER_ROW) break;
  }
}

// A row-major tile in shared memory. Its padding keeps fragment stores free of bank conflicts.
template <class T, int COLS> struct StagedTile {
  static constexpr int STRIDE = COLS + 8;
  T* values;
  int first_row;

  // Stores a 16×8 fragment at this place in the tile, but only its rows before ROWS.
  template <int ROWS> INLINE void write(int row, int slot, const float* fragment) const {
    row += lane_id() / 4;
    T* to = values + row * STRIDE + slot + lane_id() % 4 * 2;
    if (ROWS % 64 == 0 || row < ROWS) store<2>(to, Vec<2>{fragment[0], fragment[1]});
    if (ROWS % 64 == 0 || row + 8 < ROWS) store<2>(to + 8 * STRIDE, Vec<2>{fragment[2], fragment[3]});
  }

  INLINE T* find(int row, int slot) const { return values + (row - first_row) * STRIDE + slot; }

  template <int LANES> INLINE Vec<LANES> read(int row, int slot) const {
    return widen(fetch<LANES>(find(row, slot)));
  }
};

// Numbers the tiles so that those which run together share their rows and their weights through L2.
struct TilePosition {
  int row_tile, column_tile;

  // Each row tile may stand for several, one for each of the sharers.
  INLINE TilePosition(int index, int row_tiles, int column_tiles, int sharers = 1) {
    const int band = 16 / sharers, band_start = index / (band * column_tiles) * band,
              within = index % (band * column_tiles);
    const int height = least(band, row_tiles - band_start);
    row_tile = band_start + within % height;
    column_tile = within / height;
  }
};
