// Hopper's paged flash attention: blocks stay resident, and warpgroups of 64 rows multiply what the last
// supplies.
#pragma once
#include "attention_warpgroup.cuh"

// Each warpgroup has BUFFERS for queries.
template <class Attender, int BUFFERS, class Supply, class Program>
INLINE void attend_units(const Step& step, const Program& program, Supply& supply, int group) {
  using Buffer = QueryBuffer<Program>;
  constexpr int KEYS = Supply::KEYS;
  const int first_row = 16 * warp_id();
  const auto buffer = [&](u32 index) {
    u32 offset = Supply::BYTES + (group * BUFFERS + index % BUFFERS) * Buffer::BYTES;
    // Otherwise every address in it would be worked out once, and held in a register.
    asm volatile("" : "+r"(offset));
    return Buffer{dynamic_shared + offset};
  };
  const auto send_for_queries = [&](u32 index) {
    const PrefillRows<Program> rows = supply.units.await(index);
    if (index == 0) await_predecessor(step);
    if (rows.count() > 0) rows.copy_queries(step, program, first_row, buffer(index));
    commit_copies();
  };

  send_for_queries(0);
  Attender::begin(group);
  for (u32 index = 0, first = 0;; ++index) {
    const PrefillRows<Program>& rows = supply.units.await(index);
    if (uniform(rows.count()) == 0) break;
    const u32 origin = first - uniform(rows.template first_tile<KEYS>()),
              last = origin + uniform(rows.length() - 1) / KEYS;
    await_copies<0>();

    // The next unit is claimed near this one's end, which for a single tile is now.
    const bool is_brief = first == last;
    if (BUFFERS > 1 && is_brief) send_for_queries(index + 1);
    Attender attender{supply, group};
    attender.attend(rows.item, buffer(index), {origin, first, last}, [&] {
      if (BUFFERS > 1 && !is_brief) send_for_queries(index + 1);
    });
    PrefillRows<Program>(rows).write_output(step, program, first_row, attender.weighted, attender.softmax,
                                            buffer(index));
    __syncwarp();
    supply.units.release(index);
    if constexpr (BUFFERS == 1) send_for_queries(index + 1);
    first = last + 1;
  }
  Attender::end(group);
}

template <class Attender, int BUFFERS, class Program>
INLINE void wgmma_prefill_attention(const Step& step, const Program& program, const TensorMap& key_map,
                                    const TensorMap& value_map) {
  using Supply = typename Attender::Supply;
  __shared__ Supply supply;

  release_successor();
  if (blockIdx.x >= PrefillRows<Program>::units(step)) return sit_out(step);
  if (threadIdx.x == 128 * Supply::GROUPS) {
    prefetch_map(key_map);
    prefetch_map(value_map);
    supply.init();
    fence_async();
  }
  __syncthreads();

  const int group = uniform(threadIdx.x / 128);
  if (group == Supply::GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    supply.run(step, key_map, value_map);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    attend_units<Attender, BUFFERS>(step, program, supply, group);
  }
}
