// Paged attention for sequences that bring one token.
//
// A block takes one cached head over part of one context, for up to eight query heads at once. Each warp
// walks its own slabs of sixteen tokens, from memory straight into tensor-core fragments, so the kernel has
// no barrier in its loop and leaves shared memory to its neighbours. The first slabs load before the previous
// kernel ends. The newest token's key and value come through the generated prologue instead.
#pragma once
#include "attention.cuh"

// Attention over some of a context, for one query head.
template <int HEAD> struct alignas(16) Partial {
  float weighted[HEAD];
  float peak, mass;
};

template <int LANES> struct Merged {
  Vec<LANES> weighted;
  float peak, mass;
};

// Merges `count` partials that lie `stride` apart, always in the same order.
template <int LANES, int HEAD> INLINE Merged<LANES> merge(const Partial<HEAD>* partials, int count, int stride, int col) {
  constexpr int BATCH = 8;
  Merged<LANES> merged{{}, NO_PEAK, 0.0f};
  for (int first = 0; first < count; first += BATCH) {
    Merged<LANES> batch[BATCH];
    float peak = merged.peak;
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const Partial<HEAD>& partial = partials[least(first + i, count - 1) * stride];
      batch[i] = {widen(fetch<LANES>(partial.weighted + col)), partial.peak, partial.mass};
      peak = fmaxf(peak, batch[i].peak);
    }
    const Vec<1> kept{fast_exp2(merged.peak - peak)};
    merged = {op::mul(merged.weighted, kept), peak, merged.mass * kept[0]};
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (first + i >= count) break;
      const Vec<1> share{fast_exp2(batch[i].peak - peak)};
      merged.weighted = op::add(merged.weighted, op::mul(batch[i].weighted, share));
      merged.mass += batch[i].mass * share[0];
    }
  }
  return merged;
}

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
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int c = 0; c < HEAD / 32; ++c) keys[i][c] = read(g + 8 * i, 32 * c + 8 * t, keys[i][c]);
  }

  template <class Read> INLINE void set_values(Read read) {
    UNROLL for (int i = 0; i < 4; ++i)
      UNROLL for (int c = 0; c < HEAD / 64; ++c) values[i][c] = read(token_of(i), 64 * c + 8 * g, values[i][c]);
  }

  // The token of a lane's score `i`, and of its values `i`.
  INLINE int token_of(int i) const { return 2 * t + i % 2 + i / 2 * 8; }

  // Only the slab's tokens from `begin` to `end` count.
  INLINE Vec<4> score(float scale, int begin, int end) const {
    // There are only eight queries, so the fragment's lower rows hold the second half of each one's columns.
    float upper[2][4] = {}, lower[2][4] = {};
    UNROLL for (int c = 0; c < HEAD / 32; ++c)
      UNROLL for (int i = 0; i < 2; ++i) {
        const uint4 both = {queries[c].x, queries[c].z, queries[c].y, queries[c].w};
        mma<T>(upper[i], both, keys[i][c].x, keys[i][c].y);
        mma<T>(lower[i], both, keys[i][c].z, keys[i][c].w);
      }
    return tabulate<4>([&](int i) { return begin <= token_of(i) && token_of(i) < end ? (upper[i / 2][i % 2] + lower[i / 2][2 + i % 2]) * scale : -INFINITE; });
  }

  INLINE void accumulate(Vec<4> scores) {
    const float new_peak = across_lanes<op::peak, 4>(across_vector<op::peak>(peak, scores));
    const float kept = fast_exp2(peak - new_peak);
    const auto p = tabulate<4>([&](int i) { return fast_exp2(scores[i] - new_peak); });
    peak = new_peak;
    mass = across_vector<op::mean>(mass * kept, p);

    const float kept_by_head[2] = {__shfl_sync(~0u, kept, 8 * t), __shfl_sync(~0u, kept, 8 * t + 4)};
    UNROLL for (int f = 0; f < HEAD / 16; ++f) {
      UNROLL for (int i = 0; i < 4; ++i) weighted[f][i] *= kept_by_head[i % 2];
      const auto word = [&](int i) { const uint4 v = values[i][f / 4]; return f % 4 == 0 ? v.x : f % 4 == 1 ? v.y : f % 4 == 2 ? v.z : v.w; };
      constexpr u32 LOW = 0x5410, HIGH = 0x7632;
      const uint4 transposed = {__byte_perm(word(0), word(1), LOW), __byte_perm(word(0), word(1), HIGH),
                                __byte_perm(word(2), word(3), LOW), __byte_perm(word(2), word(3), HIGH)};
      mma<T>(weighted[f], transposed, pack<T>(p[0], p[1]), pack<T>(p[2], p[3]));
    }
  }

  template <int HEADS> INLINE void finish(Partial<HEAD> (&partials)[HEADS]) const {
    const float total = across_lanes<op::mean, 4>(mass);
    if (t == 0 && g < HEADS) partials[g].peak = peak, partials[g].mass = total;
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int f = 0; f < HEAD / 16; ++f)
        if (2 * t + i < HEADS)
          store<2>(partials[2 * t + i].weighted + f / 4 * 64 + 8 * g + f % 4 * 2, Vec<2>{weighted[f][i], weighted[f][2 + i]});
  }
};

// Stages WIDTH columns of a row function's value, starting with the threads of warp WARP.
template <int LANES, int WARP, int THREADS, class T, class F> INLINE void stage_columns(T* to, int width, F function) {
  for (int col = (threadIdx.x + THREADS - 32 * WARP) % THREADS * LANES; col < width; col += THREADS * LANES)
    store<LANES>(to + col, function(col)(NoInputs{}));
}

// Whether this block is the last of `blocks` to get here, in which case it sees all that the others wrote.
INLINE bool arrives_last(u32& counter, int blocks) {
  __syncthreads();
  u32 earlier = 0;
  if (threadIdx.x == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(&counter), "r"(blocks - 1) : "memory");
  return __syncthreads_or(earlier == blocks - 1);
}

// Each warp asks L2 for AHEAD more slabs while it waits.
template <int WARPS, int AHEAD, class Program> INLINE void attend_item(const Step& step, const Program& program, int index) {
  using T = typename Program::Element;
  using Shape = AttentionShape<Program>;
  constexpr int HEAD = Shape::HEAD, HEADS = least(Shape::GROUP, 8), RUNS = ceil_div(Shape::GROUP, 8);
  constexpr int THREADS = 32 * WARPS, SLAB = SlabWalker<T, HEAD>::SLAB, STRIDE = SLAB * WARPS, LANES = Program::OUTPUT_LANES;
  __shared__ alignas(16) T queries[HEADS * HEAD], newest_key[HEAD], newest_value[HEAD];
  __shared__ Partial<HEAD> partials[WARPS][HEADS];

  const DecodeItem item = step.decode_items[index];
  const int kv_head = blockIdx.x / RUNS, first_head = kv_head * Shape::GROUP + blockIdx.x % RUNS * 8;
  const int heads = RUNS == 1 ? HEADS : least(HEADS, (kv_head + 1) * Shape::GROUP - first_head);
  const int newest = item.length - 1, stored_end = least(item.end, newest);

  const auto locate = [&](int token) { return token < stored_end ? Shape::cache_row(step.pages + item.pages, token, kv_head) : 0; };
  const auto stored = [&](const T* cache, u32 row, int token) {
    const T* slab = cache + u64(row) * HEAD;
    return [=](int i, int col, uint4) { return load_streaming(slab + i * HEAD + col, token + i < stored_end); };
  };
  SlabWalker<T, HEAD> walker;
  const int first_seen = Shape::first_seen(newest);
  int token = most(item.begin, first_seen / SLAB * SLAB) + SLAB * warp_id();
  const u32 first = locate(token);
  u32 next = locate(token + STRIDE);
  walker.set_keys(stored(program.keys(), first, token));
  walker.set_values(stored(program.values(), first, token));
  UNROLL for (int ahead = 1; ahead <= AHEAD; ++ahead) {
    const u64 line = u64(locate(token + ahead * STRIDE)) * HEAD + lane_id() * 64;
    if (token + ahead * STRIDE < stored_end && lane_id() * 64 < SLAB * HEAD)
      prefetch_to_l2(program.keys() + line), prefetch_to_l2(program.values() + line);
  }
  program.prefetch();
  if (index == blockIdx.y) await_predecessor(step);

  stage_columns<Program::QUERY_LANES, 0, THREADS>(queries, heads * HEAD, [&](int col) { return program.query(step, item.row, first_head * HEAD + col); });
  if (item.end == item.length) {
    stage_columns<Program::KEY_LANES, WARPS - 1, THREADS>(newest_key, HEAD, [&](int col) { return program.key(step, item.row, kv_head * HEAD + col); });
    stage_columns<Program::VALUE_LANES, WARPS - 2, THREADS>(newest_value, HEAD, [&](int col) { return program.value(step, item.row, kv_head * HEAD + col); });
  }
  __syncthreads();
  MARK(1);
  const auto sixteen_bytes = [](const T* from) { return *reinterpret_cast<const uint4*>(from); };
  UNROLL for (int c = 0; c < HEAD / 32; ++c)
    walker.queries[c] = walker.g < heads ? sixteen_bytes(queries + walker.g * HEAD + 32 * c + 8 * walker.t) : uint4{};

  for (; token < item.end; token += STRIDE) {
    if (token + SLAB > newest) {
      walker.set_keys([&](int i, int col, uint4 held) { return token + i == newest ? sixteen_bytes(newest_key + col) : held; });
      walker.set_values([&](int i, int col, uint4 held) { return token + i == newest ? sixteen_bytes(newest_value + col) : held; });
    }
    const Vec<4> scores = walker.score(Shape::SCALE, Program::WINDOW > 0 ? first_seen - token : 0, item.end - token);
    const bool goes_on = token + STRIDE < item.end;
    if (goes_on) walker.set_keys(stored(program.keys(), next, token + STRIDE));
    walker.accumulate(scores);
    if (!goes_on) break;
    walker.set_values(stored(program.values(), next, token + STRIDE));
    next = locate(token + 2 * STRIDE);
  }
  MARK(2);
  walker.finish(partials[warp_id()]);
  __syncthreads();
  MARK(3);

  const auto for_each_output = [&](auto visit) {
    for (u32 col = threadIdx.x * LANES; col < heads * HEAD; col += THREADS * LANES) visit(col / HEAD, col % HEAD);
  };
  const auto output = [&](int head, int col, Merged<LANES> merged) {
    const Attended<LANES> attended{op::mul(merged.weighted, Vec<1>{fast_reciprocal(merged.mass)})};
    program.output(step, item.row, (first_head + head) * HEAD + col)(attended);
  };
  Partial<HEAD>* const shared_out = reinterpret_cast<Partial<HEAD>*>(step.scratch) + first_head;
  for_each_output([&](int head, int col) {
    const auto merged = merge<LANES>(&partials[0][head], WARPS, HEADS, col);
    if (item.items == 1) return output(head, col, merged);
    Partial<HEAD>& partial = shared_out[index * Program::QUERY_HEADS + head];
    store<LANES>(partial.weighted + col, merged.weighted);
    if (col == 0) partial.peak = merged.peak, partial.mass = merged.mass;
  });
  MARK(4);
  if (item.items == 1 || !arrives_last(step.counters[item.first_item * gridDim.x + blockIdx.x], item.items)) return;
  for_each_output([&](int head, int col) {
    output(head, col, merge<LANES>(shared_out + item.first_item * Program::QUERY_HEADS + head, item.items, Program::QUERY_HEADS, col));
  });
}

// The grid is cached heads (times their runs of eight query heads) by items. If it may have fewer rows
// than there are items, each block LOOPS.
template <int WARPS, int AHEAD, bool LOOPS, class Program> INLINE void decode_attention(const Step& step, const Program& program) {
  release_successor();
  if (blockIdx.y >= step.header->decode_items) return sit_out(step);
  int index = blockIdx.y;
  do attend_item<WARPS, AHEAD>(step, program, index);
  while (LOOPS && (index += gridDim.y) < step.header->decode_items);
}
