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
template <class T, int HEAD> struct SlabWalker {
  static constexpr int SLAB = 16;
  const int g = lane_id() / 4, t = lane_id() % 4;
  uint4 queries[HEAD / 32], keys[2][HEAD / 32], values[4][HEAD / 64];
  float weighted[HEAD / 16][4] = {};
  float peak = NO_PEAK, mass = 0.0f;

  // `read(token, col, held)` gives eight columns of one of the slab's tokens.
  template <class Read> INLINE void set_keys(Read read) {
    unrolled_for (int i = 0; i < 2; ++i)
      unrolled_for (int c = 0; c < HEAD / 32; ++c) keys[i][c] = read(g + 8 * i, 32 * c + 8 * t, keys[i][c]);
  }

  template <class Read> INLINE void set_values(Read read) {
    unrolled_for (int i = 0; i < 4; ++i)
      unrolled_for (int c = 0; c < HEAD / 64; ++c)
        values[i][c] = read(token_of(i), 64 * c + 8 * g, values[i][c]);
  }

  // The token of a lane's score `i`, and of its values `i`.
  INLINE int token_of(int i) const { return 2 * t + i % 2 + i / 2 * 8; }

  // Only the slab's tokens from `begin` to `end` count.
  INLINE Vec<4> score(float scale, int begin, int end) const {
    // There are only eight queries, so the fragment's lower rows hold the second half of each one's columns.
    float upper[2][4] = {}, lower[2][4] = {};
    unrolled_for (int c = 0; c < HEAD / 32; ++c)
      unrolled_for (int i = 0; i < 2; ++i) {
        const uint4 both = {queries[c].x, queries[c].z, queries[c].y, queries[c].w};
        mma<T>(upper[i], both, keys[i][c].x, keys[i][c].y);
        mma<T>(lower[i], both, keys[i][c].z, keys[i][c].w);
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
    unrolled_for (int f = 0; f < HEAD / 16; ++f) {
      unrolled_for (int i = 0; i < 4; ++i) weighted[f][i] *= kept_by_head[i % 2];
      const auto word = [&](int i) {
        const uint4 v = values[i][f / 4];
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
      unrolled_for (int f = 0; f < HEAD / 16; ++f)
        if (2 * t + i < HEADS)
          store<2>(results[2 * t + i].weighted + f / 4 * 64 + 8 * g + f % 4 * 2,
                   Vec<2>{weighted[f][i], weighted[f][2 + i]});
  }
};

// Stages WIDTH columns of a row function's value, starting with the threads of warp WARP.
template <int LANES, int WARP, int THREADS, class T, class F>
INLINE void stage_columns(T* to, int width, F function) {
  for (int col = (threadIdx.x + THREADS - 32 * WARP) % THREADS * LANES; col < width; col += THREADS * LANES)
    store<LANES>(to + col, function(col)(NoInputs{}));
}

// Each warp asks L2 for AHEAD more slabs while it waits.
template <int WARPS, int AHEAD, class Program, class Wait>
INLINE void attend_item(const Step& step, const Program& program, int index, Wait wait) {
  using T = typename Program::Element;
  using Shape = AttentionShape<Program>;
  constexpr int HEAD = Shape::HEAD, HEADS = least(Shape::GROUP, 8), RUNS = ceil_div(Shape::GROUP, 8);
  constexpr int THREADS = 32 * WARPS, SLAB = SlabWalker<T, HEAD>::SLAB, STRIDE = SLAB * WARPS,
                LANES = Program::OUTPUT_LANES;
  __shared__ alignas(16) T queries[HEADS * HEAD], newest_key[HEAD], newest_value[HEAD];
  __shared__ WarpResult<HEAD> results[WARPS][HEADS];

  const DecodeItem item = step.decode_items[index];
  const int kv_head = blockIdx.x / RUNS, first_head = kv_head * Shape::GROUP + blockIdx.x % RUNS * 8;
  const int heads = RUNS == 1 ? HEADS : least(HEADS, (kv_head + 1) * Shape::GROUP - first_head);
  const int newest = item.length - 1, stored_end = least(item.end, newest);

  const auto locate = [&](int token) {
    return token < stored_end ? Shape::cache_row(step.pages + item.pages, token, kv_head) : 0;
  };
  const auto stored = [&](const T* cache, u32 row, int token) {
    const T* slab = cache + u64(row) * HEAD;
    return [=](int i, int col, uint4) {
      return load_streaming(slab + i * HEAD + col, token + i < stored_end, RUNS > 1 ? KEEP_IN_L2 : READ_ONCE);
    };
  };
  SlabWalker<T, HEAD> walker;
  const int first_seen = Shape::first_seen(newest);
  int token = most(item.begin, first_seen / SLAB * SLAB) + SLAB * warp_id();
  const u32 first = locate(token);
  u32 next = locate(token + STRIDE);
  walker.set_keys(stored(program.keys(), first, token));
  walker.set_values(stored(program.values(), first, token));
  unrolled_for (int ahead = 1; ahead <= AHEAD; ++ahead) {
    const u64 line = u64(locate(token + ahead * STRIDE)) * HEAD + lane_id() * 64;
    if (token + ahead * STRIDE < stored_end && lane_id() * 64 < SLAB * HEAD)
      prefetch_to_l2(program.keys() + line), prefetch_to_l2(program.values() + line);
  }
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
  const auto sixteen_bytes = [](const T* from) { return *reinterpret_cast<const uint4*>(from); };
  unrolled_for (int c = 0; c < HEAD / 32; ++c)
    walker.queries[c] =
        walker.g < heads ? sixteen_bytes(queries + walker.g * HEAD + 32 * c + 8 * walker.t) : uint4{};

  for (; token < item.end; token += STRIDE) {
    if (token + SLAB > newest) {
      walker.set_keys([&](int i, int col, uint4 held) {
        return token + i == newest ? sixteen_bytes(newest_key + col) : held;
      });
      walker.set_values([&](int i, int col, uint4 held) {
        return token + i == newest ? sixteen_bytes(newest_value + col) : held;
      });
    }
    const Vec<4> scores =
        walker.score(Shape::SCALE, Program::WINDOW > 0 ? first_seen - token : 0, item.end - token);
    const bool goes_on = token + STRIDE < item.end;
    if (goes_on) walker.set_keys(stored(program.keys(), next, token + STRIDE));
    walker.accumulate(scores);
    if (!goes_on) break;
    walker.set_values(stored(program.values(), next, token + STRIDE));
    next = locate(token + 2 * STRIDE);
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
      collect(all, step.mailbox + u64(item.first_place) * Shape::WIDTH + col, item.place - item.first_place,
              Shape::WIDTH);
      program.output(step, item.row, col)(Attended<LANES>{all.normalised()});
    }
  }
}

// The grid is cached heads (times their runs of eight query heads) by items. If it may have fewer rows than
// there are items, its blocks CLAIM them instead.
template <int WARPS, int AHEAD, bool CLAIM, class Program>
INLINE void decode_attention(const Step& step, const Program& program) {
  release_successor();
  const int items = step.header->decode_items;
  if (blockIdx.y >= items) return sit_out(step);
  if constexpr (!CLAIM) {
    attend_item<WARPS, AHEAD>(step, program, blockIdx.y, [&] { await_predecessor(step); });
  } else {
    __shared__ int claimed;
    await_predecessor(step);
    while (true) {
      // Each block's last claim fails, and the last of all wraps the counter back to zero.
      if (threadIdx.x == 0)
        claimed = atomicInc(step.counters + blockIdx.x, items + least(items, gridDim.y) - 1);
      __syncthreads();
      const int index = claimed;
      if (index >= items) return;
      attend_item<WARPS, AHEAD>(step, program, index, [] {});
    }
  }
}
