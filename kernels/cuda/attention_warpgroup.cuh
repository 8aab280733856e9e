// One warpgroup's pass over a unit's tiles, on Hopper.
//
// It starts the next tile's scores together with adding the last tile's values, and the warpgroups take turns
// at starting their products, so that one's softmax runs while another has the tensor cores.
//
// Over an FP8 cache, queries and probabilities are FP8 too, each scaled to fill that type's range. Its tensor
// cores keep few bits of a sum, so they sum only one tile at a time.
#pragma once
#include "attention_supply.cuh"

// A warpgroup's queries in shared memory, and later its output: a box of 64 swizzled rows for each 64
// columns.
template <class Program> struct QueryBuffer {
  static constexpr int BOX_BYTES = 64 * 128, BYTES = AttentionShape<Program>::RUNS * BOX_BYTES;
  char* start;

  // Eight columns of one of this warp's rows.
  INLINE auto operator()(int row, int chunk) const {
    char* const box = start + chunk / 8 * BOX_BYTES;
    return reinterpret_cast<typename Program::Element*>(box +
                                                        swizzled<128>(warp_id() % 4 * 16 + row, chunk % 8));
  }
};

// A unit's tiles, by the ring's numbers. The context's first would have been `origin`.
struct TileRange {
  u32 origin, first, last;
};

// Scores::run is the instruction for 64 × KEYS from shared memory, and Weigh::run that for 64 × COLS from
// registers.
template <class Supply_, class Scores, class Weigh, int COLS> struct Attender {
  using Supply = Supply_;
  using Program = typename Supply::Program;
  static constexpr bool IS_FP8 = Supply::TURNS;
  static constexpr int GROUPS = Supply::GROUPS, KEYS = Supply::KEYS, HEAD = Program::HEAD,
                       DEPTH = IS_FP8 ? 32 : 16, TURN_BARRIERS = 2, GROUP_BARRIERS = TURN_BARRIERS + GROUPS;
  using Softmax = RunningSoftmax<Program, KEYS, IS_FP8>;
  Supply& supply;
  int group;
  Softmax softmax;
  float weighted[COLS / 2] = {};

  // The first warpgroup has the first turn, and takes back the last one at the end.
  static INLINE void begin(int group) {
    if (group == GROUPS - 1) pass_barrier(TURN_BARRIERS, 256);
  }
  static INLINE void end(int group) {
    if (group == 0) await_barrier(TURN_BARRIERS, 256);
  }

  INLINE void sync_group() const {
    fence_async();
    await_barrier(GROUP_BARRIERS + group, 128);
  }

  // Replaces this warp's queries with their codes. Four lanes take each row, and sixteen columns at a time.
  INLINE void quantise(QueryBuffer<Program> buffer) {
    constexpr float LEAST_PEAK = 1e-12f;
    constexpr int RUNS = ceil_div(HEAD, 64);
    __syncwarp();
    unrolled_for (int lower = 0; lower < 2; ++lower) {
      const int row = lane_id() / 4 + 8 * lower;
      const auto chunk = [&](int i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; };
      Vec<8> values[2 * RUNS];
      float peak = LEAST_PEAK;
      unrolled_for (int i = 0; i < 2 * RUNS; ++i) {
        values[i] = HEAD % 64 == 0 || 8 * chunk(i) < HEAD ? widen(fetch<8>(buffer(row, chunk(i)))) : Vec<8>{};
        peak = across_vector<op::peak>(peak, op::abs(values[i]));
      }
      const float scale = across_lanes<op::peak, 4>(peak) * (1.0f / LARGEST_FP8);
      softmax.scale[lower] *= scale;
      __syncwarp();
      unrolled_for (int i = 0; i < 2 * RUNS; ++i)
        store<8>(reinterpret_cast<e4m3*>(buffer(row, chunk(i) / 2)) + i % 2 * 8,
                 op::mul(values[i], Vec<1>{fast_reciprocal(scale)}));
    }
  }

  INLINE auto& values() const {
    if constexpr (IS_FP8)
      return supply.turned;
    else
      return supply.values;
  }

  // Calls back shortly before its end.
  template <class F>
  INLINE void attend(const PrefillItem item, QueryBuffer<Program> buffer, TileRange tiles, F nearly_done) {
    auto& keys = supply.keys;
    float scores[KEYS / 2], tile_sums[COLS / 2];
    auto& sums = IS_FP8 ? tile_sums : weighted;
    uint4 probabilities[KEYS / DEPTH];
    const auto start_scores = [&](u32 tile) {
      const u64 queries = describe(shared_address(buffer.start)), tile_keys = describe(keys.address(tile));
      wgmma_begin();
      unrolled_for (int k = 0; k < ceil_div(HEAD, DEPTH); ++k)
        Scores::run(scores, queries + k / 4 * (buffer.BOX_BYTES / 16) + k % 4 * 2,
                    tile_keys + k / 4 * (keys.BOX_BYTES / 16) + k % 4 * 2, k > 0);
      wgmma_commit();
    };
    const auto start_weighing = [&](u32 tile) {
      const u64 tile_values = describe(values().address(tile), IS_FP8 ? 16 : values().BOX_BYTES);
      if constexpr (!IS_FP8) pin(sums);
      wgmma_begin();
      unrolled_for (int k = 0; k < KEYS / DEPTH; ++k)
        Weigh::run(sums, probabilities[k], tile_values + k * (IS_FP8 ? 2 : 128), !IS_FP8 || k > 0);
      wgmma_commit();
    };
    const auto finish_scores = [&](u32 tile) {
      pin(scores);
      keys.release(tile);
      Softmax::mask(scores, item, 16 * warp_id(), (tile - tiles.origin) * KEYS);
      return softmax.next_peaks(scores);
    };
    const auto finish_weighing = [&](u32 tile) {
      pin(sums);
      values().release(tile);
      unrolled_for (int i = 0; IS_FP8 && i < COLS / 2; ++i)
        weighted[i] = fmaf(weighted[i], softmax.kept[i / 2 % 2], sums[i]);
    };
    const auto keep_probabilities = [&] {
      unrolled_for (int k = 0; k < KEYS / DEPTH; ++k) probabilities[k] = Softmax::operand(scores, k);
    };

    if constexpr (IS_FP8) quantise(buffer);
    sync_group();
    keys.await(tiles.first);
    start_scores(tiles.first);
    wgmma_await<0>();
    softmax.update(scores, finish_scores(tiles.first));
    keep_probabilities();
    int present = values().await(tiles.first);
    for (u32 tile = tiles.first + 1; tile <= tiles.last; ++tile) {
      keys.await(tile);
      await_barrier(TURN_BARRIERS + group, 256);
      start_scores(tile);
      start_weighing(tile - 1);
      pass_barrier(TURN_BARRIERS + (group + 1) % GROUPS, 256);
      wgmma_await<1>();
      Vec<2> peaks = finish_scores(tile);
      pin(peaks.at);
      // In FP8, a tile's own sums leave no registers for this until they have been added.
      if constexpr (!IS_FP8) softmax.update(scores, peaks), pin(scores);
      // This early, it also stops ptxas from lifting the next wait above the softmax.
      present = values().await(tile);
      wgmma_await<0>();
      finish_weighing(tile - 1);
      if constexpr (IS_FP8)
        softmax.update(scores, peaks);
      else
        softmax.rescale(weighted);
      keep_probabilities();
    }

    if constexpr (!IS_FP8) {
      // Every warpgroup clears the missing values, since it may be the first to read them.
      for (int i = present * 8 + threadIdx.x % 128; i < KEYS * 8; i += 128)
        values().clear(tiles.last, i / 8, i % 8);
      sync_group();
    }
    start_weighing(tiles.last);
    nearly_done();
    wgmma_await<0>();
    finish_weighing(tiles.last);
  }
};
