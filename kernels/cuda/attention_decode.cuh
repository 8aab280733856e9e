// Paged attention for sequences that bring one token.
//
// A block takes one cached head over part of one context, for up to eight query heads at once. Each warp
// walks its own slabs of sixteen tokens, from memory straight into tensor-core fragments, so the kernel has
// no barrier in its loop and leaves shared memory to its neighbours. The first slabs load before the previous
// kernel ends. The newest token's key and value come through the generated prologue instead.
#pragma once
#include "attention_merge.cuh"

// What one warp leaves in shared memory for one query head.
template <int HEAD> struct alignas(16) WarpResult {
  float weighted[HEAD];
  float peak, mass;
};

// One warp's running attention. Queries are the rows of the scores and the columns of the output, so the
// probabilities come out of one product laid out as the next one wants them.
template <class T, class Cached, int HEAD> struct SlabWalker {
  static constexpr int SLAB = 16, KEY_RUNS = ceil_div(HEAD, 32), VALUE_RUNS = ceil_div(HEAD, 64);
  const int g = lane_id() / 4, t = lane_id() % 4;
  // Each starts with eight columns as the cache holds them.
  uint4 keys[2][KEY_RUNS], values[4][VALUE_RUNS];
  float weighted[4 * VALUE_RUNS][4] = {};
  float peak = NO_PEAK, mass = 0.0f;

  // Columns past the head's end repeat its last ones. Their queries are zero, and their results are dropped.
  static INLINE int within_head(int col) { return HEAD % 64 == 0 ? col : least(col, HEAD - 8); }
  static INLINE uint4 widened(uint4 held) { return widen_eight<T>(eight_of<Cached>(held, 0)); }

  // `read(token, col, held)` gives eight columns of one of the slab's tokens.
  template <class Read> INLINE void set_keys(Read read) {
    unrolled_for (int i = 0; i < 2; ++i)
      unrolled_for (int c = 0; c < KEY_RUNS; ++c)
        keys[i][c] = read(g + 8 * i, within_head(32 * c + 8 * t), keys[i][c]);
  }

  template <class Read> INLINE void set_values(Read read) {
    unrolled_for (int i = 0; i < 4; ++i)
      unrolled_for (int c = 0; c < VALUE_RUNS; ++c)
        values[i][c] = read(token_of(i), within_head(64 * c + 8 * g), values[i][c]);
  }

  // The token of a lane's score `i`, and of its values `i`.
  INLINE int token_of(int i) const { return 2 * t + i % 2 + i / 2 * 8; }

  // `queries(c)` gives this lane's columns of run `c`. Only the slab's tokens from `begin` to `end` count.
  template <class Queries> INLINE Vec<4> score(Queries queries, float scale, int begin, int end) const {
    // There are only eight queries, so the fragment's lower rows hold the second half of each one's columns.
    float upper[2][4] = {}, lower[2][4] = {};
    unrolled_for (int c = 0; c < KEY_RUNS; ++c) {
      const uint4 query = queries(c), both = {query.x, query.z, query.y, query.w};
      unrolled_for (int i = 0; i < 2; ++i) {
        const uint4 key = widened(keys[i][c]);
        mma<T>(upper[i], both, key.x, key.y);
        mma<T>(lower[i], both, key.z, key.w);
      }
    }
    return tabulate<4>([&](int i) {
      return begin <= token_of(i) && token_of(i) < end
                 ? (upper[i / 2][i % 2] + lower[i / 2][2 + i % 2]) * scale
                 : -INFINITE;
    });
  }

  INLINE void accumulate(Vec<4> scores) {
    const float new_peak = across_lanes<op::peak, 4>(across_vector<op::peak>(peak, scores));
    const float kept = fast_exp2(peak - new_peak);
    const auto p = tabulate<4>([&](int i) { return fast_exp2(scores[i] - new_peak); });
    peak = new_peak;
    mass = across_vector<op::mean>(mass * kept, p);

    const float kept_by_head[2] = {__shfl_sync(~0u, kept, 8 * t), __shfl_sync(~0u, kept, 8 * t + 4)};
    unrolled_for (int f = 0; f < 4 * VALUE_RUNS; ++f) {
      unrolled_for (int i = 0; i < 4; ++i) weighted[f][i] *= kept_by_head[i % 2];
      const auto word = [&](int i) {
        const uint4 v = widened(values[i][f / 4]);
        return f % 4 == 0 ? v.x : f % 4 == 1 ? v.y : f % 4 == 2 ? v.z : v.w;
      };
      constexpr u32 LOW = 0x5410, HIGH = 0x7632;
      const uint4 transposed = {__byte_perm(word(0), word(1), LOW), __byte_perm(word(0), word(1), HIGH),
                                __byte_perm(word(2), word(3), LOW), __byte_perm(word(2), word(3), HIGH)};
      mma<T>(weighted[f], transposed, pack<T>(p[0], p[1]), pack<T>(p[2], p[3]));
    }
  }

  template <int HEADS> INLINE void finish(WarpResult<HEAD> (&results)[HEADS]) const {
    const float total = across_lanes<op::mean, 4>(mass);
    if (t == 0 && g < HEADS) results[g].peak = peak, results[g].mass = total;
    unrolled_for (int i = 0; i < 2; ++i)
      unrolled_for (int f = 0; f < 4 * VALUE_RUNS; ++f)
        if (2 * t + i < HEADS && (HEAD % 64 == 0 || f / 4 * 64 + 8 * g < HEAD))
          store<2>(results[2 * t + i].weighted + f / 4 * 64 + 8 * g + f % 4 * 2,
                   Vec<2>{weighted[f][i], weighted[f][2 + i]});
  }
};

template <class T> INLINE uint4 load_eight(const T* from) {
  if constexpr (sizeof(T) == 2) return *reinterpret_cast<const uint4*>(from);
  const uint2 codes = *reinterpret_cast<const uint2*>(from);
  return {codes.x, codes.y};
}

// Stages WIDTH columns of a row function's value, starting with the threads of warp WARP.
template <int LANES, int WARP, int THREADS, class T, class F>
INLINE void stage_columns(T* to, int width, F function) {
  for (int col = (threadIdx.x + THREADS - 32 * WARP) % THREADS * LANES; col < width; col += THREADS * LANES)
    store<LANES>(to + col, function(col)(NoInputs{}));
}

// If it STAYS_AHEAD, each warp asks L2 for the slab after each one that it loads.
template <int WARPS, int HEADS, bool STAYS_AHEAD, class Program, class Wait>
INLINE void attend_item(const Step& step, const Program& program, int index, Wait wait) {
  using T = typename Program::Element;
  using Cached = typename Program::Cached;
  using Shape = AttentionShape<Program>;
  using Walker = SlabWalker<T, Cached, Shape::HEAD>;
  constexpr int HEAD = Shape::HEAD, RUNS = ceil_div(Shape::GROUP, HEADS);
  // The blocks of a cached head's runs all read it.
  constexpr u64 POLICY = RUNS > 1 ? KEEP_IN_L2 : READ_ONCE;
  constexpr int THREADS = 32 * WARPS, SLAB = Walker::SLAB, STRIDE = SLAB * WARPS,
                LANES = Program::OUTPUT_LANES;
  __shared__ alignas(16) T queries[HEADS * HEAD];
  __shared__ alignas(16) Cached newest_key[HEAD], newest_value[HEAD];
  __shared__ WarpResult<HEAD> results[WARPS][HEADS];

  const DecodeItem item = step.decode_items[index];
  const int kv_head = blockIdx.x / RUNS, first_head = kv_head * Shape::GROUP + blockIdx.x % RUNS * HEADS;
  const int heads = RUNS == 1 ? HEADS : least(HEADS, (kv_head + 1) * Shape::GROUP - first_head);
  const int newest = item.length - 1, stored_end = least(item.end, newest);

  const auto locate = [&](int token) {
    return token < stored_end ? Shape::cache_row(step.pages + item.pages, token, kv_head) : 0;
  };
  const auto stored = [&](const Cached* cache, u32 row, int token) {
    const Cached* slab = cache + u64(row) * HEAD;
    return [=](int i, int col, uint4) {
      return load_eight_streaming(slab + i * HEAD + col, token + i < stored_end, POLICY);
    };
  };
  Walker walker;
  const int first_seen = Shape::first_seen(newest);
  int token = most(item.begin, first_seen / SLAB * SLAB) + SLAB * warp_id();
  const u32 first = locate(token);
  u32 next = locate(token + STRIDE);
  walker.set_keys(stored(program.keys(), first, token));
  walker.set_values(stored(program.values(), first, token));
  const auto prefetch = [&](u32 row, int token) {
    if (token >= stored_end) return;
    prefetch_run<SLAB * HEAD * sizeof(Cached)>(program.keys() + u64(row) * HEAD, POLICY);
    prefetch_run<SLAB * HEAD * sizeof(Cached)>(program.values() + u64(row) * HEAD, POLICY);
  };
  if constexpr (STAYS_AHEAD) prefetch(next, token + STRIDE);
  program.prefetch();
  wait();

  stage_columns<Program::QUERY_LANES, 0, THREADS>(
      queries, heads * HEAD, [&](int col) { return program.query(step, item.row, first_head * HEAD + col); });
  if (item.end == item.length) {
    stage_columns<Program::KEY_LANES, WARPS - 1, THREADS>(
        newest_key, HEAD, [&](int col) { return program.key(step, item.row, kv_head * HEAD + col); });
    stage_columns<Program::VALUE_LANES, WARPS - 2, THREADS>(
        newest_value, HEAD, [&](int col) { return program.value(step, item.row, kv_head * HEAD + col); });
  }
  __syncthreads();
  const auto staged_query = [&](int c) {
    const int col = 32 * c + 8 * walker.t;
    return walker.g < heads && (HEAD % 32 == 0 || col < HEAD) ? load_eight(queries + walker.g * HEAD + col)
                                                              : uint4{};
  };
  // The widest heads leave no registers for their queries.
  uint4 held_queries[Walker::KEY_RUNS];
  unrolled_for (int c = 0; c < Walker::KEY_RUNS; ++c) held_queries[c] = staged_query(c);
  const auto query = [&](int c) { return HEAD <= 128 ? held_queries[c] : staged_query(c); };

  for (; token < item.end; token += STRIDE) {
    const int far_token = token + 2 * STRIDE;
    const u32 far = STAYS_AHEAD ? locate(far_token) : 0;
    if (token + SLAB > newest) {
      walker.set_keys([&](int i, int col, uint4 held) {
        return token + i == newest ? load_eight(newest_key + col) : held;
      });
      walker.set_values([&](int i, int col, uint4 held) {
        return token + i == newest ? load_eight(newest_value + col) : held;
      });
    }
    const Vec<4> scores =
        walker.score(query, Shape::SCALE, Program::WINDOW > 0 ? first_seen - token : 0, item.end - token);
    const bool goes_on = token + STRIDE < item.end;
    if (goes_on) walker.set_keys(stored(program.keys(), next, token + STRIDE));
    walker.accumulate(scores);
    if (!goes_on) break;
    if constexpr (STAYS_AHEAD) prefetch(far, far_token);
    walker.set_values(stored(program.values(), next, token + STRIDE));
    next = STAYS_AHEAD ? far : locate(far_token);
  }
  walker.finish(results[warp_id()]);
  __syncthreads();

  // A context's last item collects the others, which were handed out before it.
  for (u32 at = threadIdx.x * LANES; at < heads * HEAD; at += THREADS * LANES) {
    Partial<LANES> warps[WARPS], all{{}, NO_PEAK, 0.0f};
    unrolled_for (int warp = 0; warp < WARPS; ++warp) {
      const WarpResult<HEAD>& result = results[warp][at / HEAD];
      warps[warp] = {widen(fetch<LANES>(result.weighted + at % HEAD)), result.peak, result.mass};
    }
    all.absorb(warps);
    const u32 col = first_head * HEAD + at;
    if (item.end < item.length) {
      post(step.mailbox + u64(item.place) * Shape::WIDTH + col, all);
    } else {
      // A batch is one trip to L2, but its absent letters take time too.
      constexpr int FEW = 3, MANY = least(48 / LANES, 16);
      u64* const letters = step.mailbox + u64(item.first_place) * Shape::WIDTH + col;
      const int count = item.place - item.first_place;
      count <= FEW ? collect<FEW>(all, letters, count, Shape::WIDTH)
                   : collect<MANY>(all, letters, count, Shape::WIDTH);
      program.output(step, item.row, col)(Attended<LANES>{all.normalised()});
    }
  }
}

// The grid is cached heads (times their runs of HEADS query heads) by items. If it may have fewer rows than
// there are items, its blocks CLAIM them instead.
template <int WARPS, int HEADS, bool STAYS_AHEAD, bool CLAIM, class Program>
INLINE void decode_attention(const Step& step, const Program& program) {
  const int items = step.header->decode_items;
  if (blockIdx.y >= items) return sit_out(step);
  if constexpr (!CLAIM) {
    // The next kernel's weights must not get ahead of the cache's first pages.
    attend_item<WARPS, HEADS, STAYS_AHEAD>(step, program, blockIdx.y,
                                           [&] { release_successor(), await_predecessor(step); });
  } else {
    __shared__ int claimed;
    release_successor();
    await_predecessor(step);
    while (true) {
      // Each block's last claim fails, and the last of all wraps the counter back to zero.
      if (threadIdx.x == 0)
        claimed = atomicInc(step.counters + blockIdx.x, items + least(items, gridDim.y) - 1);
      __syncthreads();
      const int index = claimed;
      if (index >= items) return;
      attend_item<WARPS, HEADS, STAYS_AHEAD>(step, program, index, [] {});
    }
  }
}
