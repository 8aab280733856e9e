// Hopper's copy engine, transaction barriers, clusters and warpgroup MMA.
#pragma once
#include "ptx.cuh"

// Describes a row-major matrix to the copy engine. The driver fills it in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Completes a phase when its threads have arrived and the bytes that they announced have landed.
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in the cluster's block of this rank.
  INLINE void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
        "[twin]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  // Arrives once this thread's cp.async copies so far have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Phases count from zero.
  INLINE void await_phase(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Picks one lane of a whole warp. Under any other condition, ptxas wraps each use of the copy engine in a
// loop.
INLINE bool is_elected() {
  u32 is_chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_chosen));
  return is_chosen;
}

// Tells the compiler that all of a warp's lanes agree, so that wgmma's operands can stay in uniform
// registers.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Orders this thread's ordinary shared-memory accesses before later ones by the copy engine or by wgmma.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts copying the map's box at this row and column. It lands swizzled.
INLINE void copy_box(u32 to, const TensorMap& map, int row, int col, Barrier& landed,
                     u64 policy = KEEP_IN_L2) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

// The same, to the same place and barrier in both blocks of a cluster of two.
INLINE void copy_box_to_pair(u32 to, const TensorMap& map, int row, int col, Barrier& landed, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(shared_address(&landed)), "h"(u16(0b11)), "l"(policy)
      : "memory");
}

// Publishes only this block's shared memory. A full release would wait on global memory for a microsecond.
INLINE void cluster_arrive() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
}

INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The same place in the shared memory of the cluster's block of this rank.
template <class T> INLINE T* in_block(T* local, int rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(local), "r"(rank));
  return remote;
}

// The reverse of `load_matrices`.
INLINE void store_matrices(u32 to, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(m.x),
               "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

// Describes swizzled rows of 128 bytes to wgmma. Adding `bytes / 16` moves it on by that many bytes.
// A transposed operand that is wider than one row continues `next_box_bytes` further on.
INLINE u64 describe(u32 address, u32 next_box_bytes = 16) {
  constexpr u64 EIGHT_ROWS = 1024, SWIZZLE_128 = 1;
  return (address & 0x3ffff) >> 4 | u64(next_box_bytes >> 4) << 16 | (EIGHT_ROWS >> 4) << 32 |
         SWIZZLE_128 << 62;
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of registers across a wgmma fence or wait.
template <int N> INLINE void pin(float (&registers)[N]) {
  unrolled_for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

INLINE uint4 pinned(uint4 registers) {
  asm volatile("" : "+r"(registers.x), "+r"(registers.y), "+r"(registers.z), "+r"(registers.w));
  return registers;
}
