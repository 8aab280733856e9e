// How a dense matmul's rows divide into tiles. experts.cuh has the same for a mixture.
#pragma once
#include "rows.cuh"

// Every thread of a block must make one, before all else. That lets the next kernel start.
template <int ROWS, class Program> struct DenseTiles {
  static constexpr bool GATHERS = false;
  int total, count;

  INLINE DenseTiles(const Step& step, const Program& program) {
    release_successor();
    total = program.rows(step), count = ceil_div(total, ROWS);
  }

  // How many tiles read the same weights as this one.
  INLINE int readers(int) const { return count; }

  // A tile's rows, or one of its parts of SHARE rows.
  template <int THREADS, int SHARE = ROWS> INLINE auto rows(int tile, int part = 0) const {
    const int first = tile * ROWS + part * SHARE;
    return Rows<THREADS, SHARE, Program::STATISTICS>{first,
                                                     least(SHARE, least(total, (tile + 1) * ROWS) - first)};
  }
};
