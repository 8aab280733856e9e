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

INLINE void put_letter(u64* to, u64 letter) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(letter) : "memory");
}

INLINE u64 get_letter(const u64* from) {
  u64 letter;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(letter) : "l"(from) : "memory");
  return letter;
}

template <int LANES> INLINE void post(u64* to, const Partial<LANES>& partial) {
  const Vec<LANES> values = partial.normalised();
  unrolled_for (int i = 0; i < LANES; ++i) put_letter(to + i, letter(values[i], partial.peak, partial.mass));
}

// Waits for `count` partials that lie `stride` apart, absorbs them, and leaves their places empty. Their
// senders must already be running.
template <int LANES> INLINE void collect(Partial<LANES>& into, u64* from, int count, int stride) {
  constexpr int BATCH = 16 / LANES;
  rolled_for (int first = 0; first < count; first += BATCH) {
    const auto place = [&](int i) { return from + u64(least(first + i, count - 1)) * stride; };
    u64 letters[BATCH][LANES];
    for (bool is_missing = true; is_missing;) {
      is_missing = false;
      unrolled_for (int i = 0; i < BATCH * LANES; ++i)
        letters[i / LANES][i % LANES] = get_letter(place(i / LANES) + i % LANES);
      unrolled_for (int i = 0; i < BATCH * LANES; ++i) is_missing |= letters[i / LANES][i % LANES] == EMPTY;
    }
    Partial<LANES> batch[BATCH];
    unrolled_for (int i = 0; i < BATCH; ++i) {
      batch[i] = {tabulate<LANES>([&](int lane) { return __uint_as_float(letters[i][lane]); }),
                  __uint_as_float(letters[i][0] >> 32), 1.0f};
      unrolled_for (int lane = 0; lane < LANES; ++lane) put_letter(place(i) + lane, EMPTY);
    }
    into.absorb(batch, count - first);
  }
}
