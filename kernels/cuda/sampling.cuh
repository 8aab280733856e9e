// Draws each output's token by the Gumbel-max rule that `Draw` defines.
//
// Many blocks scan a row for the winner among all its tokens. One block then checks that winner against
// top-k, top-p and min-p. These keep the likeliest tokens, so if it fails, so does every token that is no
// likelier, and the pass that found it out has also found the winner among the rest. Nothing is ever sorted.
#pragma once
#include "rows.cuh"

// What is known of some of a row's tokens.
struct Survey {
  float score = -INFINITE, logit = -INFINITE;
  int token = 0x7fffffff, count = 0;
  // The largest logit, and the sum of exp((logit - peak) / temperature). A NaN here fails the row.
  float peak = -INFINITE, mass = 0.0f;

  INLINE float mass_under(float top, float coldness) const {
    return peak == top ? mass : mass * __expf((peak - top) * coldness);
  }
};

// Unsigned integers in the same order as the floats.
INLINE u32 ordered_bits(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);  // −0 is 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

INLINE float from_ordered_bits(u32 bits) { return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits); }

INLINE Survey across_warp(Survey own, float coldness) {
  const auto largest = [](float value) {
    return from_ordered_bits(__reduce_max_sync(~0u, ordered_bits(value)));
  };
  Survey all;
  all.score = largest(own.score);
  all.token = __reduce_min_sync(~0u, own.score == all.score ? own.token : all.token);
  all.logit = largest(own.token == all.token ? own.logit : -INFINITE);
  all.count = __reduce_add_sync(~0u, own.count);
  all.peak = largest(own.peak);
  all.mass = __shfl_sync(~0u, across_lanes<op::mean, 32>(own.mass_under(all.peak, coldness)), 0);
  return all;
}

// Every thread of the block gets the survey of all their tokens.
INLINE Survey across_block(Survey survey, float coldness) {
  __shared__ alignas(Survey) char storage[32 * sizeof(Survey)];
  Survey* const warps = reinterpret_cast<Survey*>(storage);
  survey = across_warp(survey, coldness);
  __syncthreads();
  if (lane_id() == 0) warps[warp_id()] = survey;
  __syncthreads();
  return across_warp(lane_id() < blockDim.x / 32 ? warps[lane_id()] : Survey{}, coldness);
}

INLINE float gumbel_noise(u64 key, int token) {
  u64 z = key + token * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  // The largest draws round to 1, whose noise would be −∞.
  const float uniform = fminf((float(u32((z ^ z >> 31) >> 32)) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
  return -__logf(-log1pf(-uniform));
}

// Orders tokens by logit, and then by lowest id.
INLINE u64 order_key(float logit, int token) { return u64(ordered_bits(logit)) << 32 | ~u32(token); }

// The smallest logit whose tokens can reach this key.
INLINE float least_logit(u64 key) { return fmaxf(from_ordered_bits(key >> 32), -INFINITE); }

template <int VOCABULARY> struct LogitRow {
  static constexpr int LANES = VOCABULARY % 4 == 0 ? 4 : 1, BATCH = 8;
  float* logits;
  const u32* mask;
  // Zero temperature draws no noise.
  float temperature;
  u64 key;

  INLINE float coldness() const { return temperature > 0 ? 1.0f / temperature : 1.0f; }

  // Calls `visit(tokens, logits)` for batches of one of `parts` parts of the row, in the order of their
  // tokens. A token that is masked or past the end has the logit −∞.
  template <class F> INLINE void for_each_batch(F visit, int part = 0, int parts = 1) const {
    const int stride = parts * blockDim.x * LANES;
    rolled_for (int first = (part * blockDim.x + threadIdx.x) * LANES; first < VOCABULARY;
                first += BATCH / LANES * stride) {
      const auto token = [=](int i) { return first + i / LANES * stride + i % LANES; };
      Vec<LANES> loaded[BATCH / LANES];
      u32 allowed[BATCH / LANES];
      unrolled_for (int i = 0; i < BATCH; i += LANES) {
        const u32 at = least(token(i), VOCABULARY - LANES);
        loaded[i / LANES] = widen(fetch<LANES>(logits + at));
        allowed[i / LANES] = token(i) >= VOCABULARY ? 0 : mask ? mask[at / 32] >> at % 32 : ~0u;
      }
      visit(token, tabulate<BATCH>([&](int i) {
              return allowed[i / LANES] >> i % LANES & 1 ? loaded[i / LANES][i % LANES] : -INFINITE;
            }));
    }
  }

  template <class F> INLINE void for_each(F visit) const {
    for_each_batch([&](auto token, Vec<BATCH> batch) {
      unrolled_for (int i = 0; i < BATCH; ++i)
        if (token(i) < VOCABULARY) visit(token(i), batch[i]);
    });
  }

  // Surveys the tokens whose logits are not below `lowest`.
  INLINE Survey survey(float lowest, int part = 0, int parts = 1) const {
    const float cold = coldness();
    Survey own;
    for_each_batch(
        [&](auto token, Vec<BATCH> batch) {
          batch = tabulate<BATCH>([&](int i) { return batch[i] < lowest ? -INFINITE : batch[i]; });
          const float peak = across_vector<op::peak>(own.peak, batch), shift = peak > -INFINITE ? peak : 0.0f;
          own.mass = own.mass_under(peak, cold);
          own.peak = peak;
          unrolled_for (int i = 0; i < BATCH; ++i) {
            own.mass += fast_exp2((batch[i] - shift) * (cold * LOG2_E));
            own.count += batch[i] > -INFINITE;
          }
          const auto enter = [&](int i, float score) {
            if (score > own.score) own.score = score, own.logit = batch[i], own.token = token(i);
          };
          if (temperature == 0) {
            unrolled_for (int i = 0; i < BATCH; ++i) enter(i, batch[i]);
          } else {
            unrolled_for (int i = 0; i < BATCH; ++i)
              if (batch[i] > -INFINITE) enter(i, batch[i] * cold + gumbel_noise(key, token(i)));
          }
        },
        part, parts);
    return across_block(own, cold);
  }

  // One copy of `survey` for the paths that most steps never take.
  __noinline__ Survey survey_again(float lowest) const { return LogitRow(*this).survey(lowest); }

  // A key that exactly `wanted` tokens reach, or all if there are fewer: a radix select, by 1,024 threads.
  __noinline__ u64 key_reached_by(int wanted) const {
    __shared__ int counts[1024], warp_counts[32], found_digit, found_above;
    u64 prefix = 0;
    for (int known = 0; known < 64; known += 10) {
      counts[threadIdx.x] = 0;
      if (threadIdx.x == 0) found_digit = -1;
      __syncthreads();
      for_each([&](int token, float logit) {
        const u64 key = order_key(logit, token);
        if (known == 0 || (key ^ prefix) >> (64 - known) == 0) atomicAdd(&counts[key << known >> 54], 1);
      });
      __syncthreads();

      const int own = counts[threadIdx.x];
      int above = own;
      unrolled_for (int gap = 1; gap < 32; gap *= 2) {
        const int higher = __shfl_down_sync(~0u, above, gap);
        if (lane_id() + gap < 32) above += higher;
      }
      if (lane_id() == 0) warp_counts[warp_id()] = above;
      __syncthreads();
      above += __reduce_add_sync(~0u, lane_id() > warp_id() ? warp_counts[lane_id()] : 0) - own;
      const bool holds_last = above < wanted && wanted <= above + own;
      if (holds_last) found_digit = threadIdx.x, found_above = above;
      const bool settled = __syncthreads_or(holds_last && wanted == above + own);
      const int digit = found_digit;
      wanted -= found_above;
      __syncthreads();
      if (digit < 0) return 0;
      prefix |= u64(digit) << 54 >> known;
      if (settled) break;
    }
    return prefix;
  }

  // The winner among the tokens that `output` keeps, given the survey of them all.
  INLINE int draw(const Output& output, const Survey all) const {
    const float cold = coldness();
    Survey winner = all;
    if (temperature == 0 || (output.top_k == 0 && output.top_p >= 1 && output.min_p <= 0))
      return winner.token;
    if (output.top_k > 0 && output.top_p < 1)
      winner = survey_again(least_logit(key_reached_by(output.top_k)));
    const float allowed_mass = output.top_p < 1 ? output.top_p * winner.mass : INFINITE;
    while (winner.logit < all.peak) {
      const float pivot = winner.logit;
      const Survey likelier = survey_again(nextafterf(pivot, INFINITE));
      const bool is_kept = (output.top_k == 0 || likelier.count < output.top_k) &&
                           likelier.mass < allowed_mass && __expf((pivot - all.peak) * cold) >= output.min_p;
      if (is_kept || likelier.logit <= pivot) break;
      winner = likelier;
    }
    return winner.token;
  }

  // The alternatives come out in no particular order.
  INLINE void report_logprobs(int chosen, int alternatives, Report& report) const {
    __shared__ int listed;
    if (threadIdx.x == 0) listed = 0;
    const Survey all = survey_again(-INFINITE);
    const float normaliser = all.peak + __logf(all.mass), pivot = logits[chosen];
    const u64 last = alternatives > 0 ? key_reached_by(alternatives) : ~0ull;
    Survey likelier;
    for_each([&](int token, float logit) {
      likelier.count += logit > pivot;
      if (order_key(logit, token) < last) return;
      const int place = atomicAdd(&listed, 1) % MAX_TOP_LOGPROBS;
      report.top_tokens[place] = token;
      report.top_logprobs[place] = logit - normaliser;
    });
    const int rank = across_block(likelier, 1.0f).count + 1;
    if (threadIdx.x == 0) report.rank = rank, report.logprob = pivot - normaliser;
  }
};

template <int VOCABULARY> INLINE LogitRow<VOCABULARY> edited_row(const Step& step, float* logits, int index) {
  const Output& output = step.outputs[index];
  const u32* mask = output.mask < 0 ? nullptr : step.header->masks + output.mask;
  return {logits + u64(index) * VOCABULARY, mask, output.temperature, output.key};
}

// A step's first kernel. A negative id stands for an output of the previous step.
INLINE void resolve_tokens(const Step& step) {
  release_successor();
  await_predecessor(step);
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < step.header->tokens && step.token_ids[row] < 0)
    step.token_ids[row] = step.sampled[~step.token_ids[row]];
}

// One block for each output. Each edit keeps the raw logit in its `bias`, for logprobs.
template <int VOCABULARY> INLINE void edit_logits(const Step& step, float* logits) {
  release_successor();
  const Output& output = step.outputs[blockIdx.x];
  if (blockIdx.x >= step.header->outputs || output.edits == 0) return sit_out(step);
  await_predecessor(step);
  for (int i = threadIdx.x; i < output.edits; i += blockDim.x) {
    Edit& edit = step.header->edits[output.first_edit + i];
    float& logit = logits[u64(blockIdx.x) * VOCABULARY + edit.token];
    const float raw = logit;
    logit = (raw > 0 ? raw / edit.penalty : raw * edit.penalty) + edit.bias;
    edit.bias = raw;
  }
}

// Splits rows until they fill BLOCKS blocks, but into at most PARTS parts.
template <int BLOCKS, int PARTS> INLINE int parts_per_row(const Step& step) {
  return least(most(BLOCKS / most(step.header->outputs, 1), 1), PARTS);
}

template <int VOCABULARY, int BLOCKS, int PARTS> INLINE void scan_logits(const Step& step, float* logits) {
  release_successor();
  const int parts = parts_per_row<BLOCKS, PARTS>(step);
  if (blockIdx.x >= step.header->outputs * parts) return sit_out(step);
  const auto row = edited_row<VOCABULARY>(step, logits, blockIdx.x / parts);
  await_predecessor(step);
  const Survey part = row.survey(-INFINITE, blockIdx.x % parts, parts);
  if (threadIdx.x == 0) reinterpret_cast<Survey*>(step.scratch)[blockIdx.x] = part;
}

// One block of 1,024 threads for each output.
template <int VOCABULARY, int BLOCKS, int PARTS> INLINE void pick_tokens(const Step& step, float* logits) {
  if (blockIdx.x >= step.header->outputs) return sit_out(step);
  const Output output = step.outputs[blockIdx.x];
  const auto row = edited_row<VOCABULARY>(step, logits, blockIdx.x);
  Report& report = step.header->reports[blockIdx.x];
  const int parts = parts_per_row<BLOCKS, PARTS>(step);
  await_predecessor(step);

  const Survey* surveys = reinterpret_cast<const Survey*>(step.scratch) + blockIdx.x * parts;
  const Survey all = across_block(threadIdx.x < parts ? surveys[threadIdx.x] : Survey{}, row.coldness());
  const bool can_draw = all.mass > 0 && all.token < VOCABULARY;
  const int token = !can_draw ? -1 : output.forced >= 0 ? output.forced : row.draw(output, all);
  if (threadIdx.x == 0) step.sampled[blockIdx.x] = most(token, 0), report.token = token;
  if (!can_draw || output.top_logprobs < 0) return;

  for (int i = threadIdx.x; i < output.edits; i += blockDim.x) {
    const Edit& edit = step.header->edits[output.first_edit + i];
    row.logits[edit.token] = edit.bias;
  }
  __syncthreads();
  LogitRow<VOCABULARY>{row.logits, nullptr, 0.0f, 0}.report_logprobs(token, output.top_logprobs, report);
}
