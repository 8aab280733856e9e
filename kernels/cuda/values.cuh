// Element types, and the short vectors of f32 that generated code computes with.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using f32 = float;
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct u4 {
  u8 two_codes;
};
struct e2m1 {
  u8 two_codes;
};

#define INLINE __forceinline__
#define unrolled_for _Pragma("unroll") for
#define rolled_for _Pragma("unroll 1") for
#define INFINITE __int_as_float(0x7f800000)

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> constexpr int BITS = same<T, u4> ? 4 : 8 * sizeof(T);

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a < b ? b : a; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int floor_power_of_two(int n) { return n < 2 ? 1 : 2 * floor_power_of_two(n / 2); }

INLINE int lane_id() { return threadIdx.x % 32; }
INLINE int warp_id() { return threadIdx.x / 32; }

// Rounds two values into one register, the first in its low half.
template <class T> INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (same<T, bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T> INLINE float unpack(u32 pair, int half) {
  if constexpr (same<T, bf16>) return __uint_as_float(half ? pair & 0xffff0000u : pair << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(half ? pair >> 16 : pair)));
  return value;
}

constexpr float LARGEST_FP8 = 448.0f;

// Rounds two values to FP8, the first in the low byte. Large ones saturate.
INLINE u32 pack_fp8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  // As ir/src/e4m3.rs does it.
  const auto encode = [](float value) {
    const float size = fminf(fabsf(value), LARGEST_FP8);
    const u32 bits = __float_as_uint(size), normal = (bits + 0x7ffff + (bits >> 20 & 1) - (120 << 23)) >> 20;
    return (size < 0x1p-6f ? __float_as_uint(size + 0x1p14f) & 0xf : normal) |
           (__float_as_uint(value) >> 24 & 0x80);
  };
  return encode(low) | encode(high) << 8;
#endif
}

// Moves the code's fields to those of an f32, and makes up for the other exponent bias.
INLINE float unpack_fp8(u32 word, int byte) {
  return __uint_as_float(i32(word << (24 - 8 * byte)) >> 4 & 0x87f00000) * 0x1p120f;
}

constexpr float LOG2_E = 1.4426950408889634f;

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// N neighbouring columns of a row. One of a single column broadcasts.
template <int N> struct Vec {
  float at[N];
  INLINE float operator[](int i) const { return at[N == 1 ? 0 : i]; }
};

template <int N, class F> INLINE Vec<N> tabulate(F element) {
  Vec<N> result;
  unrolled_for (int i = 0; i < N; ++i) result.at[i] = element(i);
  return result;
}

// N elements as memory holds them. Keeping them packed until they are used saves registers and waits.
template <class T, int N> struct alignas(least(N * sizeof(T), 16)) Packed {
  static constexpr int WORDS = N * sizeof(T) / 4;
  u32 words[WORDS];
};
template <> struct Packed<bf16, 1> {
  u16 words[1];
};
template <> struct Packed<f16, 1> {
  u16 words[1];
};
template <> struct Packed<e4m3, 2> {
  u16 words[1];
};
template <> struct Packed<e4m3, 1> {
  u8 words[1];
};

template <int N, class T> INLINE Packed<T, N> fetch(const T* from) {
  return *reinterpret_cast<const Packed<T, N>*>(from);
}

// A weight that is one number. The compiler may share and move such loads.
INLINE Packed<f32, 1> fetch_scalar(const f32* from) {
  Packed<f32, 1> packed;
  asm("ld.global.nc.u32 %0, [%1];" : "=r"(packed.words[0]) : "l"(from));
  return packed;
}

template <class T, int N> INLINE Vec<N> widen(Packed<T, N> packed) {
  return tabulate<N>([&](int i) {
    if constexpr (same<T, f32>)
      return __uint_as_float(packed.words[i]);
    else if constexpr (same<T, i32>)
      return float(i32(packed.words[i]));
    else if constexpr (same<T, e4m3>)
      return unpack_fp8(packed.words[i / 4], i % 4);
    else
      return unpack<T>(packed.words[i / 2], i % 2);
  });
}

template <class T, int N, int M> INLINE Packed<T, N> narrow(Vec<M> value) {
  Packed<T, N> packed;
  unrolled_for (int i = 0; i < N; i += 4 / sizeof(T)) {
    if constexpr (same<T, f32>)
      packed.words[i] = __float_as_uint(value[i]);
    else if constexpr (same<T, e4m3>)
      packed.words[i / 4] =
          pack_fp8(value[i], value[i + 1]) | (N > 2 ? pack_fp8(value[i + 2], value[i + 3]) << 16 : 0);
    else
      packed.words[i / 2] = pack<T>(value[i], value[i + 1]);
  }
  return packed;
}

template <int N, class T, int M> INLINE void store(T* to, Vec<M> value) {
  *reinterpret_cast<Packed<T, N>*>(to) = narrow<T, N>(value);
}

template <class T, int N> INLINE Vec<N> round_to(Vec<N> value) { return widen(narrow<T, N>(value)); }

// Unlike the wider types, FP8 loses too much for its rounding to wait until a store. It keeps its codes for
// one.
template <int N> struct Fp8Vec : Vec<N> {
  Packed<e4m3, N> codes;
};

template <int N> INLINE Fp8Vec<N> round_to_fp8(Vec<N> value) {
  const auto codes = narrow<e4m3, N>(value);
  return {widen(codes), codes};
}

template <int N> INLINE void store(e4m3* to, Fp8Vec<N> value) {
  *reinterpret_cast<Packed<e4m3, N>*>(to) = value.codes;
}

// Up to eight FP4 codes, the first in the lowest four bits.
template <int N> struct PackedFp4 {
  u32 codes;
};

template <int N> INLINE Vec<N> widen(PackedFp4<N> packed) {
  return tabulate<N>(
      [&](int i) { return __uint_as_float(i32(packed.codes << (28 - 4 * i)) >> 6 & 0x81c00000) * 0x1p126f; });
}

template <int N> struct Fp4Vec : Vec<N> {
  u32 codes;
};

// As ir/src/e2m1.rs does it. Adding 2^23 rounds each line's value into the low bits of the sum.
template <int N> INLINE Fp4Vec<N> round_to_fp4(Vec<N> value) {
  constexpr float ZERO = 0x1p23f;
  u32 codes = 0;
  unrolled_for (int i = N - 1; i >= 0; --i) {
    const float size = fabsf(value[i]);
    const auto line = [&](float slope, float start) {
      return __float_as_uint(fmaf(size, slope, ZERO + start));
    };
    const u32 code = min(min(min(line(2.0f, 0), line(1.0f, 2)), line(0.5f, 4)) - __float_as_uint(ZERO), 7u);
    codes = __funnelshift_l(__float_as_uint(value[i]), codes, 1) * 8 + code;
  }
  return {widen(PackedFp4<N>{codes}), codes};
}

// No pointer reaches half a byte.
struct Fp4Address {
  e2m1* matrix;
  u64 index;

  // The bytes of N codes, or the byte of one.
  template <int N> INLINE auto& word() const {
    return reinterpret_cast<Packed<e4m3, most(N / 2, 1)>*>(matrix + index / 2)->words[0];
  }
};

template <int N> INLINE PackedFp4<N> fetch(Fp4Address from) {
  return {u32(from.word<N>()) >> (N == 1 ? from.index % 2 * 4 : 0)};
}

template <int N> INLINE void store(Fp4Address to, Fp4Vec<N> value) {
  if constexpr (N > 1) {
    to.word<N>() = value.codes;
  } else {
    // Other threads have the rest of the word.
    u32* word = reinterpret_cast<u32*>(to.matrix) + to.index / 8;
    atomicAnd(word, ~(0xfu << to.index % 8 * 4));
    atomicOr(word, value.codes << to.index % 8 * 4);
  }
}

// The IR's elementwise ops, under the IR's names.
namespace op {

#define UNARY(name, formula)                          \
  template <int N> INLINE Vec<N> name(Vec<N> value) { \
    return tabulate<N>([&](int i) {                   \
      float x = value[i];                             \
      return formula;                                 \
    });                                               \
  }
UNARY(cast, x)
UNARY(neg, -x)
UNARY(abs, fabsf(x))
UNARY(exp, __expf(x))
UNARY(rsqrt, rsqrtf(x))
UNARY(sigmoid, fast_reciprocal(1.0f + fast_exp2(x * -LOG2_E)))
UNARY(tanh, tanhf(x))
UNARY(erf, erff(x))
UNARY(sin, sinf(x))
UNARY(cos, cosf(x))

#define BINARY(name, formula)                                                      \
  template <int N, int M> INLINE Vec<most(N, M)> name(Vec<N> left, Vec<M> right) { \
    return tabulate<most(N, M)>([&](int i) {                                       \
      float a = left[i], b = right[i];                                             \
      return formula;                                                              \
    });                                                                            \
  }
BINARY(add, a + b)
BINARY(sub, a - b)
BINARY(mul, a* b)
BINARY(div, __fdividef(a, b))
BINARY(quantise, fast_reciprocal(b) * a)
BINARY(max, fmaxf(a, b))

struct mean {
  static INLINE float identity() { return 0.0f; }
  static INLINE float combine(float a, float b) { return a + b; }
  static INLINE float finish(float total, int count) { return total * (1.0f / count); }
};

struct peak {
  static INLINE float identity() { return -INFINITE; }
  static INLINE float combine(float a, float b) { return fmaxf(a, b); }
  static INLINE float finish(float total, int) { return total; }
};

}  // namespace op

// Combines each aligned run of LANES lanes among the `present` ones, and gives all of them the result.
template <class Op, int LANES> INLINE float across_lanes(float value, u32 present = ~0u) {
  unrolled_for (int gap = LANES / 2; gap > 0; gap /= 2)
    value = Op::combine(value, __shfl_xor_sync(present, value, gap));
  return value;
}
