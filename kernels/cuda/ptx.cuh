// Instructions of sm_80 and later that CUDA C++ has no header-free spelling for.
#pragma once
#include "values.cuh"

extern __shared__ __align__(1024) char dynamic_shared[];

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// L2 policies, as `createpolicy` encodes them. What is read once should not push out code and activations.
constexpr u64 KEEP_IN_L2 = 0x1000000000000000, READ_ONCE = 0x12f0000000000000;

// Eight elements of global memory that this multiprocessor reads once, or zeros, without a branch. With
// `.nc`, ptxas would sink the load below `await_predecessor`.
template <class T> INLINE uint4 load_eight_streaming(const T* from, bool wanted, u64 policy) {
  uint4 data = {};
#define LOAD(vector)                                                                                      \
  asm volatile(                                                                                           \
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::cache_hint.L2::128B" vector \
      ", [%4], %6; }"                                                                                     \
      : "+r"(data.x), "+r"(data.y), "+r"(data.z), "+r"(data.w)                                            \
      : "l"(from), "r"(int(wanted)), "l"(policy)                                                          \
      : "memory")
  if constexpr (sizeof(T) == 2)
    LOAD(".v4.u32 {%0, %1, %2, %3}");
  else
    LOAD(".v2.u32 {%0, %1}");
#undef LOAD
  return data;
}

// One thread asks L2 for these bytes, from sm_90 on.
template <int BYTES> INLINE void prefetch_bulk(const void* from, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "n"(BYTES),
               "l"(policy));
}

// A whole warp asks for them, on any card.
template <int BYTES> INLINE void prefetch_run(const void* from, u64 policy) {
#if __CUDA_ARCH__ >= 900
  if (lane_id() == 0) prefetch_bulk<BYTES>(from, policy);
#else
  for (int at = 64 * lane_id(); at < BYTES; at += 64 * 32)
    prefetch_to_l2(static_cast<const char*>(from) + at);
#endif
}

// Starts copying sixteen bytes to shared memory, or zeros.
INLINE void copy_async(u32 to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

// The same for memory that is read once, to one chunk of a swizzled row. ptxas miscompiles the cache hint if
// it can keep a term of the target's address in a uniform register, so that must end with the XOR.
INLINE void copy_streaming(u32 row, u32 chunk, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .b32 to; xor.b32 to, %0, %1;"
      " cp.async.cg.shared.global.L2::cache_hint.L2::128B [to], [%2], 16, %3, %4; }" ::"r"(row),
      "r"(16 * chunk), "l"(from), "r"(wanted ? 16 : 0), "l"(READ_ONCE)
      : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The byte offset of a row's 16-byte chunk in a tile whose eight neighbouring rows use distinct banks.
template <int ROW_BYTES> INLINE u32 swizzled(int row, int chunk) {
  return row * ROW_BYTES + ((chunk ^ (ROW_BYTES == 64 ? row / 2 % 4 : row % 8)) << 4);
}

// The compiler would split a plain load whose words are used apart.
INLINE uint4 load_shared(u32 from) {
  uint4 data;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
               : "r"(from)
               : "memory");
  return data;
}

// Four 8×8 matrices, whose rows the lanes point at in order.
template <bool TRANSPOSED = false> INLINE uint4 load_matrices(u32 from) {
  uint4 m;
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(from)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(from)
                 : "memory");
  return m;
}

// sum += a · b, for a of 16×16 and b of 16×8. With g = lane / 4 and t = lane % 4, a lane holds
//   a:   columns 2t, 2t + 1 of rows g and g + 8, then the same 8 columns on;
//   b:   rows 2t, 2t + 1 of column g, then the same 8 rows on;
//   sum: columns 2t, 2t + 1 of row g, then of row g + 8.
// In FP8 the same bytes are twice as deep.
template <class T> INLINE void mma(float* sum, uint4 a, u32 b0, u32 b1) {
#define MMA(depth, type)                                                \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type     \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (same<T, bf16>)
    MMA("16", "bf16");
  else if constexpr (same<T, f16>)
    MMA("16", "f16");
  else
    MMA("32", "e4m3");
#undef MMA
}

// The same over 32 of the depth, with all three operands as loaded from row-major memory, sixteen bytes a
// lane. That permutes the depth, but alike in both factors.
template <class T> INLINE void mma_rows(float* sum, uint4 upper, uint4 lower, uint4 b) {
  mma<T>(sum, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma<T>(sum, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

// Barriers among some of a block's warps. Barrier 0 is __syncthreads's, and 1 is that of `Rows`.
INLINE void await_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
INLINE void pass_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
