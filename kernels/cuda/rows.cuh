// Runs generated row functions.
//
// A row function takes a row and a column, starts every load that it needs, and returns a closure that
// computes. That lets a kernel keep many loads in flight, or run its whole main loop between the two halves.
// The closure takes its kernel's `inputs`, which know the row statistics and the anchor's result.
#pragma once
#include "ptx.cuh"
#include "step.cuh"

// Where a row of a matmul's tile lies in the product.
struct Place {
  int row, first_col;
};

// The rows that a block's first THREADS threads work on, and the statistics of those rows.
template <int THREADS_, int ROWS_, int STATISTICS> struct Rows {
  static constexpr int THREADS = THREADS_, ROWS = ROWS_;
  // A team of threads reduces each row. A team of several warps leaves a part for each.
  static constexpr int TEAM = floor_power_of_two(THREADS / ROWS), PARTS = ceil_div(TEAM, 32);

  int first, count;

  // These count rows from the block's first.
  INLINE int input_row(int row) const { return first + row; }
  INLINE Place place(int row) const { return {first + row, 0}; }
  INLINE u32 first_weight_row() const { return 0; }

  static INLINE float& part(int statistic, int row, int index) {
    __shared__ float parts[most(STATISTICS * ROWS * PARTS, 1)];
    return parts[(statistic * ROWS + row) * PARTS + index];
  }

  static INLINE void sync() { await_barrier(1, THREADS); }
};

template <class Op, int N> INLINE float across_vector(float total, Vec<N> value) {
  unrolled_for (int i = 0; i < N; ++i) total = Op::combine(total, value[i]);
  return total;
}

// Computes a statistic of each whole row. It can be read after the next barrier. If a thread takes its row
// ALONE, the order of the sum does not depend on the block's shape.
template <class Op, int WIDTH, int LANES, bool ALONE, class R, class F>
INLINE void reduce_rows(const R& rows, int index, F function) {
  constexpr int TEAM = ALONE ? 1 : R::TEAM;
  const int member = threadIdx.x % TEAM;
  unrolled_for (int base = 0; base < R::ROWS; base += R::THREADS / TEAM) {
    const int row = base + threadIdx.x / TEAM;
    float total = Op::identity();
    if (row < rows.count) {
#pragma unroll 8
      for (int start = 0; start < WIDTH; start += TEAM * LANES) {
        const int col = start + member * LANES;
        const auto value = function(rows.first + row, least(col, WIDTH - LANES))(rows);
        if (col < WIDTH) total = across_vector<Op>(total, value);
      }
    }
    total = across_lanes<Op, least(TEAM, 32)>(total);
    if (row < R::ROWS && member % 32 == 0) R::part(index, row, member / 32) = total;
    unrolled_for (int part = 1; ALONE && part < R::PARTS; ++part)
      if (row < R::ROWS) R::part(index, row, part) = Op::identity();
  }
}

template <class Op, int WIDTH, class R> INLINE Vec<1> statistic(const R& rows, int index, int row) {
  const auto parts = tabulate<R::PARTS>([&](int part) { return R::part(index, row - rows.first, part); });
  return {Op::finish(across_vector<Op>(Op::identity(), parts), WIDTH)};
}

// Whether a row function with these inputs always runs on all of a warp's lanes. If ptxas cannot tell, it
// gives up the kernel's uniform registers.
template <class Inputs> constexpr bool IS_WHOLE_WARP = false;

// Reduces a group of columns that neighbouring lanes hold. Other groups' lanes may be elsewhere, but naming
// each group apart has them take turns.
template <class Op, int GROUP, class Inputs, int N> INLINE Vec<1> reduce_lanes(const Inputs&, Vec<N> value) {
  constexpr int LANES = GROUP / N;
  const float own = across_vector<Op>(Op::identity(), value);
  const u32 run = (~0u >> (32 - LANES)) << (lane_id() & ~(LANES - 1));
  const bool is_whole = IS_WHOLE_WARP<Inputs> || __activemask() == ~0u;
  return {Op::finish(is_whole ? across_lanes<Op, LANES>(own) : across_lanes<Op, LANES>(own, run), GROUP)};
}

// Reduces a group that does not line up with the lanes.
template <class Op, int GROUP, class F> INLINE Vec<1> reduce_serially(F member) {
  float total = Op::identity();
#pragma unroll 8
  for (int i = 0; i < GROUP; ++i) total = Op::combine(total, member(i)[0]);
  return {Op::finish(total, GROUP)};
}

template <int LAST, int N, class F> INLINE Vec<N> permute(Vec<N> order, F column) {
  return tabulate<N>([&](int i) { return column(min(__float2uint_rz(order[i]), LAST))[0]; });
}

template <int HEAD, int HALF> INLINE u32 partner(u32 col) {
  return col % HEAD < HALF ? col + HALF : col % HEAD < 2 * HALF ? col - HALF : col;
}

template <int HEAD, int HALF, int N>
INLINE Vec<N> rotate(u32 col, Vec<N> own, Vec<N> other, Vec<N> cos, Vec<N> sin) {
  if (col % HEAD >= 2 * HALF) return own;
  const float sign = col % HEAD < HALF ? -1.0f : 1.0f;
  return tabulate<N>([&](int i) { return own[i] * cos[i] + sign * other[i] * sin[i]; });
}

// Begins N items, calls `meanwhile`, and finishes them.
template <int N, class Begin, class Meanwhile>
INLINE void overlap(int item, int stride, Begin begin, Meanwhile meanwhile) {
  if constexpr (N == 0) {
    meanwhile();
  } else {
    const auto finish = begin(item);
    overlap<N - 1>(item + stride, stride, begin, meanwhile);
    finish();
  }
}

// Calls `visit(row, col)` for every LANES columns of the rows.
template <int WIDTH, int LANES, class R, class F> INLINE void for_each(const R& rows, F visit) {
  constexpr u32 PER_ROW = WIDTH / LANES;
  for (u32 item = threadIdx.x; item < rows.count * PER_ROW; item += R::THREADS)
    visit(rows.first + item / PER_ROW, item % PER_ROW * LANES);
}

// Runs a row function over a block's one row, BATCH calls at a time. `meanwhile` runs under the first loads.
template <int WIDTH, int LANES, int BATCH, class R, class Meanwhile, class F>
INLINE void for_each_result(const R& rows, Meanwhile meanwhile, F function) {
  constexpr int STRIDE = R::THREADS * LANES, IN_FLIGHT = least(BATCH, ceil_div(WIDTH, STRIDE));
  const auto begin = [&](int col) {
    const auto finish = function(rows.first, least(col, WIDTH - LANES));
    return [=, &rows] {
      if (col < WIDTH) finish(rows);
    };
  };
  rolled_for (int base = 0; base < WIDTH; base += IN_FLIGHT * STRIDE)
    overlap<IN_FLIGHT>(base + threadIdx.x * LANES, STRIDE, begin, [&] {
      if (base == 0) meanwhile();
    });
}

// Brings a weight vector into L2 before the wait, so that no dependent load goes as far as main memory.
template <int WIDTH, class T> INLINE void prefetch_vector(const T* vector) {
  if (blockIdx.x != 0 || blockIdx.y != 0) return;
  for (int col = threadIdx.x * (64 / sizeof(T)); col < WIDTH; col += blockDim.x * (64 / sizeof(T)))
    prefetch_to_l2(vector + col);
}

// A kernel with no anchor: one block for each row.
template <int THREADS, class Program> INLINE void loop_kernel(const Step& step, const Program& program) {
  release_successor();
  if (blockIdx.x >= program.rows(step)) return sit_out(step);
  program.prefetch();
  await_predecessor(step);

  const Rows<THREADS, 1, Program::STATISTICS> rows{int(blockIdx.x), 1};
  program.results(step, rows, [&] {
    program.statistics(step, rows);
    if (Program::STATISTICS > 0) rows.sync();
  });
}
