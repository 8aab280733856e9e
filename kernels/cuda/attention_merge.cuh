// Merges attention over the parts of a context, always in the same order.
#pragma once
#include "attention.cuh"

// LANES columns of one query head's attention over some keys.
template <int LANES> struct Partial {
  Vec<LANES> weighted;
  float peak, mass;

  INLINE Vec<LANES> normalised() const {
    return op::mul(weighted, Vec<1>{mass == 0 ? 0.0f : fast_reciprocal(mass)});
  }

  // Absorbs the first `count` of a batch.
  template <int BATCH> INLINE void absorb(const Partial (&batch)[BATCH], int count = BATCH) {
    float top = peak;
    unrolled_for (int i = 0; i < BATCH; ++i) top = fmaxf(top, batch[i].peak);
    const Vec<1> kept{fast_exp2(peak - top)};
    *this = {op::mul(weighted, kept), top, mass * kept[0]};
    unrolled_for (int i = 0; i < BATCH; ++i) {
      const Vec<1> share{i < count ? fast_exp2(batch[i].peak - top) : 0.0f};
      weighted = op::add(weighted, op::mul(batch[i].weighted, share));
      mass += batch[i].mass * share[0];
    }
  }
};

// Blocks pass partials through a mailbox in global memory. Each letter is one column's value and the log of
// its mass, in a single word, so it shows by itself that it has arrived and needs no fence. A fence would
// wait microseconds for all the weights that the multiprocessor is prefetching. No arithmetic gives EMPTY's
// bits.
constexpr u64 EMPTY = ~0ull;

INLINE u64 letter(float value, float peak, float mass) {
  return u64(__float_as_uint(fmaxf(peak + __log2f(mass), NO_PEAK))) << 32 | __float_as_uint(value);
}

template <int LANES> struct Letters {
  u64 at[LANES];

  INLINE void put(u64* to) const {
    if constexpr (LANES == 1)
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(at[0]) : "memory");
    unrolled_for (int i = 0; i + 1 < LANES; i += 2)
      asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(to + i), "l"(at[i]), "l"(at[i + 1])
                   : "memory");
  }

  INLINE void get(const u64* from) {
    if constexpr (LANES == 1)
      asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(at[0]) : "l"(from) : "memory");
    unrolled_for (int i = 0; i + 1 < LANES; i += 2)
      asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(at[i]), "=l"(at[i + 1])
                   : "l"(from + i)
                   : "memory");
  }

  static INLINE Letters all(u64 letter) {
    Letters letters;
    unrolled_for (u64& each : letters.at) each = letter;
    return letters;
  }

  INLINE bool is_missing() const {
    bool is_missing = false;
    unrolled_for (u64 each : at) is_missing |= each == EMPTY;
    return is_missing;
  }
};

template <int LANES> INLINE void post(u64* to, const Partial<LANES>& partial) {
  const Vec<LANES> values = partial.normalised();
  Letters<LANES> letters;
  unrolled_for (int i = 0; i < LANES; ++i) letters.at[i] = letter(values[i], partial.peak, partial.mass);
  letters.put(to);
}

// Waits for `count` partials that lie `stride` apart, absorbs them, and leaves their places empty. Their
// senders must already be running.
template <int BATCH, int LANES> INLINE void collect(Partial<LANES>& into, u64* from, int count, int stride) {
  rolled_for (; count > 0; count -= BATCH, from += BATCH * stride) {
    Letters<LANES> letters[BATCH];
    unrolled_for (auto& each : letters) each = each.all(letter(0.0f, NO_PEAK, 1.0f));
    for (bool is_missing = true; is_missing;) {
      is_missing = false;
      unrolled_for (int i = 0; i < BATCH; ++i)
        if (i < count) letters[i].get(from + i * stride);
      unrolled_for (const auto& each : letters) is_missing |= each.is_missing();
    }
    Partial<LANES> batch[BATCH];
    unrolled_for (int i = 0; i < BATCH; ++i) {
      batch[i] = {tabulate<LANES>([&](int lane) { return __uint_as_float(letters[i].at[lane]); }),
                  __uint_as_float(letters[i].at[0] >> 32), 1.0f};
      if (i < count) letters[i].all(EMPTY).put(from + i * stride);
    }
    into.absorb(batch, count);
  }
}
