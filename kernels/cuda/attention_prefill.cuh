// What the prefill attention kernels share: a block's rows, and flash attention's running softmax.
//
// A block takes one cached head. Its rows are the item's tokens times the query heads that share that head,
// so each page is read once for all of them. Each warp holds sixteen rows in MMA fragments.
#pragma once
#include "attention_merge.cuh"

template <int LANES> struct AttendedByWarp : Attended<LANES> {};
template <int LANES> constexpr bool IS_WHOLE_WARP<AttendedByWarp<LANES>> = true;

template <class Program> struct PrefillRows : AttentionShape<Program> {
  using Shape = AttentionShape<Program>;
  using T = typename Program::Element;
  static constexpr int HEAD = Shape::HEAD, GROUP = Shape::GROUP, CHUNKS = HEAD / 8;
  PrefillItem item;
  int kv_head;

  // A step's units of work are its items times the cached heads.
  static INLINE int units(const Step& step) { return step.header->prefill_items * Program::KV_HEADS; }
  PrefillRows() = default;
  INLINE PrefillRows(const Step& step, u32 unit)
      : item(step.prefill_items[unit / Program::KV_HEADS]), kv_head(unit % Program::KV_HEADS) {}

  INLINE bool is_shared() const { return item.part >= 0; }
  INLINE int count() const { return item.tokens * GROUP; }
  // How many cached tokens the last row sees.
  INLINE int length() const { return item.position + (is_shared() ? 0 : item.tokens); }
  // The first tile of KEYS keys that any row sees.
  template <int KEYS> INLINE int first_tile() const {
    return most(item.begin, Shape::first_seen(item.position)) / KEYS;
  }
  INLINE int token_row(const Step& step, u32 row) const {
    return is_shared() ? step.members[item.row + row / GROUP].row : item.row + row / GROUP;
  }
  INLINE int column(u32 row) const { return (kv_head * GROUP + row % GROUP) * HEAD; }

  // Starts copying this warp's queries to `address(row, chunk)`, for its rows 0 to 15.
  template <class Address>
  INLINE void copy_queries(const Step& step, const Program& program, int first, Address address) const {
    unrolled_for (int i = lane_id(); i < 16 * CHUNKS; i += 32) {
      const int row = least(first + i / CHUNKS, count() - 1);
      const T* from =
          program.queries() + u64(token_row(step, row)) * Shape::WIDTH + column(row) + i % CHUNKS * 8;
      copy_async(shared_address(address(i / CHUNKS, i % CHUNKS)), from, true);
    }
  }

  // Leaves this warp's fragments for the decode kernel, which runs next.
  template <class Softmax>
  INLINE void post_output(const Step& step, int first, const float* weighted, const Softmax& softmax) const {
    unrolled_for (int lower = 0; lower < 2; ++lower) {
      const float mass = across_lanes<op::mean, 4>(softmax.mass[lower]), peak = softmax.peak[lower];
      const u32 row = first + lane_id() / 4 + 8 * lower;
      if (row >= count()) continue;
      const u64 place = step.members[item.row + row / GROUP].first_place + item.part;
      const auto to =
          reinterpret_cast<ulonglong2*>(step.mailbox + place * Shape::WIDTH + column(row)) + lane_id() % 4;
      const auto posted = [&](int i) { return letter(weighted[i] * fast_reciprocal(mass), peak, mass); };
      unrolled_for (int chunk = 0; chunk < CHUNKS; ++chunk)
        to[4 * chunk] = {posted(4 * chunk + 2 * lower), posted(4 * chunk + 2 * lower + 1)};
    }
  }

  // Normalises this warp's fragments and runs the epilogue on them, by way of `address`.
  template <class Softmax, class Address>
  INLINE void write_output(const Step& step, const Program& program, int first, const float* weighted,
                           const Softmax& softmax, Address address) const {
    if (__all_sync(~0u, first >= count())) return;
    if (__all_sync(~0u, is_shared())) return post_output(step, first, weighted, softmax);
    constexpr int LANES = Program::OUTPUT_LANES;
    unrolled_for (int lower = 0; lower < 2; ++lower) {
      const float scale = fast_reciprocal(across_lanes<op::mean, 4>(softmax.mass[lower]));
      unrolled_for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const float* pair = weighted + 4 * chunk + 2 * lower;
        store<2>(address(lane_id() / 4 + 8 * lower, chunk) + lane_id() % 4 * 2,
                 Vec<2>{pair[0] * scale, pair[1] * scale});
      }
    }
    __syncwarp();
#pragma unroll 4
    for (u32 pass = 0; pass < HEAD / 2 / LANES; ++pass) {
      const u32 i = (32 * pass + lane_id()) * LANES;
      // Rows past the end repeat the last, so that the whole warp runs the epilogue.
      const u32 row = least(first + i / HEAD, count() - 1), col = i % HEAD;
      const AttendedByWarp<LANES> attended{{widen(fetch<LANES>(address(row - first, col / 8) + col % 8))}};
      program.output(step, item.row + row / GROUP, column(row) + col)(attended);
    }
    __syncwarp();
  }
};

// The softmax of a lane's two rows, over tiles of KEYS scores in fragment order.
//
// A probability is relative to `peak`, and at most HEADROOM doublings above it. So in 16 bits that seldom has
// to move. For FP8 it moves with every tile, to make the tile fill that type's range.
template <class Program, int KEYS, bool FOR_FP8 = false> struct RunningSoftmax {
  using Shape = AttentionShape<Program>;
  static_assert(Shape::SCALE > 0);
  // A tile that is further than the first below the highest adds nothing, and scaling it up could overflow
  // the rest.
  static constexpr float DEEPEST_FALL = 40.0f, HEADROOM = 8.0f;
  float scale[2] = {Shape::SCALE, Shape::SCALE}, highest[2] = {NO_PEAK, NO_PEAK},
        peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {};
  // What the output so far must be multiplied by before the latest tile is added to it.
  float kept[2];

  // Where a lane has score `i` of its upper or lower row.
  static constexpr int at(int lower, int i) { return i / 2 * 4 + 2 * lower + i % 2; }

  // Hides the keys after each row's own token, and before its window. `first_row` is the warp's.
  static INLINE void mask(float (&scores)[KEYS / 2], const PrefillItem& item, u32 first_row, int first_key) {
    if (first_key + KEYS <= item.position + 1 &&
        first_key >= Shape::first_seen(item.position + item.tokens - 1))
      return;
    unrolled_for (int lower = 0; lower < 2; ++lower) {
      const int token = least((first_row + lane_id() / 4 + 8 * lower) / Shape::GROUP, item.tokens - 1);
      const int last_seen = item.position + token - first_key - lane_id() % 4 * 2;
      unrolled_for (int i = 0; i < KEYS / 4; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (key > last_seen || (Program::WINDOW > 0 && last_seen - key >= Program::WINDOW))
          scores[at(lower, i)] = -INFINITE;
      }
    }
  }

  // The peaks that a tile's scores call for.
  INLINE Vec<2> next_peaks(const float (&scores)[KEYS / 2]) {
    return tabulate<2>([&](int lower) {
      float top = -INFINITE;
      unrolled_for (int i = 0; i < KEYS / 4; ++i) top = fmaxf(top, scores[at(lower, i)]);
      top = across_lanes<op::peak, 4>(top) * scale[lower];
      highest[lower] = fmaxf(highest[lower], top);
      // A tile that a row cannot see must not round its sums again, or they would depend on its neighbours.
      if (FOR_FP8 ? top == -INFINITE : top <= peak[lower] + HEADROOM) return peak[lower];
      return FOR_FP8 ? fmaxf(top, highest[lower] - DEEPEST_FALL) - HEADROOM : top;
    });
  }

  // Turns scores into unnormalised probabilities.
  INLINE void update(float (&scores)[KEYS / 2], Vec<2> peaks) {
    unrolled_for (int lower = 0; lower < 2; ++lower) {
      kept[lower] = fast_exp2(peak[lower] - peaks[lower]);
      peak[lower] = peaks[lower];
      float sum = 0.0f;
      unrolled_for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[at(lower, i)];
        sum += score = fast_exp2(fmaf(score, scale[lower], -peak[lower]));
      }
      mass[lower] = mass[lower] * kept[lower] + sum;
    }
  }

  template <int N> INLINE void rescale(float (&weighted)[N]) const {
    if (__all_sync(~0u, kept[0] == 1.0f && kept[1] == 1.0f)) return;
    unrolled_for (int i = 0; i < N; ++i) weighted[i] *= kept[i / 2 % 2];
  }

  // The left operand of the kth MMA over a tile's probabilities.
  static INLINE uint4 operand(const float (&p)[KEYS / 2], int k) {
    const auto word = [&](int i) {
      if constexpr (FOR_FP8) {
        const float* first = p + 16 * k + i / 2 * 8 + i % 2 * 2;
        return narrow<e4m3, 4>(Vec<4>{first[0], first[1], first[4], first[5]}).words[0];
      } else {
        return pack<typename Program::Element>(p[8 * k + 2 * i], p[8 * k + 2 * i + 1]);
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }
};
