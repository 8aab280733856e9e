// Widens quantised weights and cached values, in registers, to the 16-bit type that tensor cores multiply.
#pragma once
#include "values.cuh"

template <class T, class Count> INLINE const T* advance(const T* from, Count elements) {
  if constexpr (same<T, u4>)
    return from + elements / 2;
  else
    return from + elements;
}

// The scale and the zero of a group of codes, as memory holds them. Either may be absent.
struct Absent {};
template <class Scale, class Zero> struct Factors {
  Scale scale;
  Zero zero;
};

template <class Scale = Absent, class Zero = Absent>
INLINE Factors<Scale, Zero> factors_of(Scale scale = {}, Zero zero = {}) {
  return {scale, zero};
}

INLINE float value_or(Absent, float otherwise) { return otherwise; }
template <class T> INLINE float value_or(Packed<T, 1> packed, float) { return widen(packed)[0]; }

// What another lane of this one's four holds.
INLINE Absent from_neighbour(Absent, int) { return {}; }
template <class T> INLINE Packed<T, 1> from_neighbour(Packed<T, 1> packed, int lane) {
  packed.words[0] = __shfl_sync(~0u, u32(packed.words[0]), lane, 4);
  return packed;
}

// a · b + c, on pairs of T.
template <class T> INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (same<T, bf16>)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <class T> INLINE u32 twice(float value) { return pack<T>(value, value); }

// Columns 2i and 2i + 1 of eight FP8 codes. Their fields move to those of T, and the scale makes up for the
// other exponent bias. Shifts and masks issue several times as fast as conversions do.
template <class T, class F> INLINE u32 widen_pair(Packed<e4m3, 8> codes, int i, F factors) {
  constexpr bool IS_BF16 = same<T, bf16>;
  u32 sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(sign_extended)
      : "r"(i < 2 ? codes.words[0] : codes.words[1]), "r"(i % 2 ? 0xb3a2 : 0x9180));
  const u32 fields = IS_BF16 ? sign_extended << 4 & 0x87f087f0 : sign_extended << 7 & 0xbf80bf80;
  return multiply_add_pairs<T>(fields,
                               twice<T>(value_or(factors.scale, 1.0f) * (IS_BF16 ? 0x1p120f : 0x1p8f)), 0);
}

template <> struct Packed<u4, 8> {
  u32 words[1];
};

// Columns 2i and 2i + 1 of eight 4-bit codes, raised: as the last bits of a number whose last bit is worth
// one.
template <class T> INLINE u32 raise_pair(u32 codes, int i) {
  constexpr u32 BASES = same<T, bf16> ? 0x43004300 : 0x64006400, FIRST_AND_SECOND_OR_THIRD = 0xea;
  u32 raised;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, %3;"
      : "=r"(raised)
      : "r"(codes >> 4 * i), "n"(BASES), "n"(FIRST_AND_SECOND_OR_THIRD));
  return raised;
}

template <class T, class F> INLINE float raised_zero(F factors) {
  return (same<T, bf16> ? 128.0f : 1024.0f) + value_or(factors.zero, 8.0f);
}

template <class T, class F> INLINE u32 widen_pair(Packed<u4, 8> codes, int i, F factors) {
  const u32 centred = multiply_add_pairs<T>(raise_pair<T>(codes.words[0], i), twice<T>(1.0f),
                                            twice<T>(-raised_zero<T>(factors)));
  return multiply_add_pairs<T>(centred, twice<T>(value_or(factors.scale, 1.0f)), 0);
}

template <class T, class F> INLINE u32 widen_pair(Packed<T, 8> values, int i, F) { return values.words[i]; }

// Eight neighbouring columns, as sixteen bytes of T.
template <class T, class Code, class F = Factors<Absent, Absent>>
INLINE uint4 widen_eight(Packed<Code, 8> codes, F factors = {}) {
  const auto pair = [&](int i) { return widen_pair<T>(codes, i, factors); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// One of the runs of eight columns in sixteen bytes.
template <class Code> INLINE Packed<Code, 8> eight_of(uint4 bytes, int run) {
  constexpr int WORDS = BITS<Code> / 4;
  const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
  Packed<Code, 8> codes;
  unrolled_for (int i = 0; i < WORDS; ++i) codes.words[i] = words[run * WORDS + i];
  return codes;
}
