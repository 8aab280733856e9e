// How the slots of a mixture of experts divide into tiles, each of one expert, which any main loop can
// multiply.
//
// A small kernel first lists each expert's slots in the step's scratch memory. It never looks at padding
// tokens.
#pragma once
#include "rows.cuh"

// No token chooses an expert twice. A list's order varies, and changes no result.
template <class Program> struct SlotLists {
  int lengths[Program::EXPERTS];
  u32 slots[Program::EXPERTS][Program::TOKENS];

  static INLINE SlotLists& of(const Step& step) {
    return *reinterpret_cast<SlotLists*>(step.scratch + Program::LISTS_AT);
  }
};

template <class Program> INLINE const float* choice(const Program& program, u32 slot) {
  return program.routes() + slot / Program::SLOTS * 2 * Program::SLOTS + slot % Program::SLOTS;
}

// A block for each expert.
template <int THREADS, class Program> INLINE void list_slots(const Step& step, const Program& program) {
  constexpr int BATCH = least(8, ceil_div(Program::TOKENS * Program::SLOTS, THREADS));
  __shared__ int length;

  release_successor();
  const int slots = program.rows(step) * Program::SLOTS;
  if (threadIdx.x == 0) length = 0;
  __syncthreads();
  await_predecessor(step);
  auto& lists = SlotLists<Program>::of(step);
  rolled_for (int first = threadIdx.x; first < slots; first += BATCH * THREADS) {
    const auto chosen =
        tabulate<BATCH>([&](int i) { return *choice(program, least(first + i * THREADS, slots - 1)); });
    unrolled_for (int i = 0; i < BATCH; ++i)
      if (first + i * THREADS < slots && chosen[i] == blockIdx.x)
        lists.slots[blockIdx.x][atomicAdd(&length, 1)] = first + i * THREADS;
  }
  __syncthreads();
  if (threadIdx.x == 0) lists.lengths[blockIdx.x] = length;
}

// Rows that count from the start of an expert's list. A lone token needs no lists: each slot is a tile.
template <int THREADS, int ROWS, class Program> struct RoutedRows : Rows<THREADS, ROWS, 0> {
  static constexpr u32 SLOTS = Program::SLOTS;
  u32 expert;
  const u32* list;

  INLINE u32 slot(int row) const {
    return Program::TOKENS == 1 ? this->first : list[this->first + least(row, this->count - 1)];
  }
  INLINE int input_row(int row) const { return Program::SHARES_INPUT ? slot(row) / SLOTS : slot(row); }
  INLINE Place place(int row) const {
    return {int(slot(row) / SLOTS), int(slot(row) % SLOTS * Program::EXPERT_ROWS)};
  }
  INLINE u32 first_weight_row() const { return expert * Program::EXPERT_ROWS; }
};

// Has the interface of DenseTiles.
//
// The next kernel may start only once the lists are complete. So one that FOLLOWS another over the same
// routes can read them, past L1, and load its weights before it waits.
template <int ROWS, class Program> struct RoutedTiles {
  static constexpr bool GATHERS = true, IS_LONE = Program::TOKENS == 1;
  static constexpr int EXPERTS = Program::EXPERTS;
  // An expert's slots, and the number of the first tile after its own.
  struct Extent {
    int length, end;
  };
  const Step& step;
  const Program& program;
  int count;

  static INLINE Extent& extent(int expert) {
    __shared__ Extent extents[EXPERTS];
    return extents[expert];
  }

  INLINE RoutedTiles(const Step& step, const Program& program) : step(step), program(program) {
    const int tokens = program.rows(step);
    if constexpr (!Program::FOLLOWS) await_predecessor(step);
    release_successor();
    if constexpr (IS_LONE) {
      count = tokens * Program::SLOTS;
    } else {
      if (warp_id() == 0) number_tiles();
      __syncthreads();
      count = extent(EXPERTS - 1).end;
    }
  }

  // Each lane takes a run of experts.
  INLINE void number_tiles() const {
    constexpr int RUN = ceil_div(EXPERTS, 32);
    const volatile int* listed = SlotLists<Program>::of(step).lengths;
    const int first = lane_id() * RUN;
    int lengths[RUN], own = 0;
    unrolled_for (int i = 0; i < RUN; ++i) lengths[i] = first + i < EXPERTS ? listed[first + i] : 0;
    unrolled_for (int i = 0; i < RUN; ++i) own += ceil_div(lengths[i], ROWS);
    int through = own;
    unrolled_for (int gap = 1; gap < 32; gap *= 2) {
      const int before = __shfl_up_sync(~0u, through, gap);
      through += lane_id() >= gap ? before : 0;
    }
    int end = through - own;
    unrolled_for (int i = 0; i < RUN; ++i)
      if (first + i < EXPERTS) extent(first + i) = {lengths[i], end += ceil_div(lengths[i], ROWS)};
  }

  static INLINE int expert_of(int tile) {
    int expert = 0;
    unrolled_for (int gap = floor_power_of_two(EXPERTS - 1); gap > 0; gap /= 2)
      if (expert + gap < EXPERTS && extent(expert + gap - 1).end <= tile) expert += gap;
    return expert;
  }

  INLINE int readers(int tile) const { return IS_LONE ? 1 : ceil_div(extent(expert_of(tile)).length, ROWS); }

  template <int THREADS, int SHARE = ROWS>
  INLINE RoutedRows<THREADS, SHARE, Program> rows(int tile, int part = 0) const {
    if constexpr (IS_LONE)
      return {{tile, part == 0}, u32(*static_cast<const volatile float*>(choice(program, tile)))};
    const u32 expert = expert_of(tile);
    const auto [length, end] = extent(expert);
    const int start = (tile - end + ceil_div(length, ROWS)) * ROWS, first = start + part * SHARE;
    return {{first, least(SHARE, least(length, start + ROWS) - first)},
            expert,
            SlotLists<Program>::of(step).slots[expert]};
  }
};
