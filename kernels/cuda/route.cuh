// Chooses each token's experts. A warp takes a token, and picks the best of its remaining scores in turn.
#pragma once
#include "rows.cuh"

template <int WARPS, int EXPERTS, int SLOTS, bool NORMALISE, class Program>
INLINE void route_tokens(const Step& step, const Program& program) {
  constexpr int HELD = ceil_div(EXPERTS, 32);
  // This loses every comparison, and so marks the experts that are taken.
  const float taken = __int_as_float(0x7fffffff);

  release_successor();
  const int row = blockIdx.x * WARPS + warp_id(), lane = lane_id();
  if (row >= program.rows(step)) return sit_out(step);
  await_predecessor(step);
  auto scores = tabulate<HELD>([&](int i) {
    const int expert = 32 * i + lane;
    return expert < EXPERTS ? fmaxf(widen(fetch<1>(program.scores() + row * EXPERTS + expert))[0], -INFINITE)
                            : taken;
  });
  const auto best_left = [&] {
    return across_lanes<op::peak, 32>(across_vector<op::peak>(-INFINITE, scores));
  };
  const float peak = best_left();
  const auto masses =
      tabulate<HELD>([&](int i) { return 32 * i + lane < EXPERTS ? __expf(scores[i] - peak) : 0.0f; });

  // Each lane keeps the slot of its own number.
  float own_expert, own_mass = 0.0f;
  unrolled_for (int slot = 0; slot < SLOTS; ++slot) {
    const float best = best_left();
    u32 expert = EXPERTS;
    unrolled_for (int i = HELD - 1; i >= 0; --i) expert = scores[i] == best ? 32 * i + lane : expert;
    expert = __reduce_min_sync(~0u, expert);
    unrolled_for (int i = 0; i < HELD; ++i) scores.at[i] = expert == 32 * i + lane ? taken : scores[i];
    if (lane == slot) own_expert = expert, own_mass = __expf(best - peak);
  }
  const float total =
      across_lanes<op::mean, 32>(NORMALISE ? own_mass : across_vector<op::mean>(0.0f, masses));
  if (lane >= SLOTS) return;
  float* const routes = program.out0 + row * 2 * SLOTS;
  routes[lane] = own_expert, routes[SLOTS + lane] = __fdividef(own_mass, total);
}
