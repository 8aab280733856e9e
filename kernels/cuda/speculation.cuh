// Accepts the previous step's drafts, and fills in what the host could not know about the next step.
// runtime/src/speculation defines lanes, and kernels/src/speculation.rs declares the same structs.
//
// Kernels read a step's description before they wait for their predecessors, so this one never overlaps them.
#pragma once
#include "step.cuh"

constexpr int MAX_DRAFTS = 15;

// Each of its rows is uploaded as a sequence of one token at `position`, so that it has decode items of its
// own.
struct Lane {
  int row, rows, pages, position;
  int first_output, outputs;
  int offset;
  int first_awaited, awaited;
  int first_check;
  // The draft model's output for this sequence. Negative if the drafts are guessed.
  int drafted;
  int known[2], guess[2 * MAX_DRAFTS + 1];
  // The outputs' keys start at the number of accepted drafts.
  u64 keys[2 * MAX_DRAFTS + 1];
};

struct Settling {
  u64 count;
  // In the step buffer.
  const Lane* lanes;
  const Header* header;
  const int* pages;
  int *token_ids, *positions, *slots;
  Output* outputs;
  DecodeItem* decode_items;
  // What the target model and the draft model drew last.
  const int *sampled, *drafted;
  // The draft that each output must equal, in the target's previous step and in its next. In host memory.
  const int* awaited_checks;
  int* checks;
};

INLINE int accepted_drafts(const Settling& step, const Lane& lane) {
  const int output = lane.first_awaited + lane_id();
  const bool is_right = lane_id() + 1 < lane.awaited && step.sampled[output] == step.awaited_checks[output];
  return __reduce_min_sync(~0u, is_right ? 32 : lane_id());
}

// The token of one of a lane's rows, after the previous step has added `drawn` to the known ones.
INLINE int settled_token(const Settling& step, const Lane& lane, int row, int drawn) {
  const int draft = lane.offset + row - 1, at = drawn + draft;
  if (draft < 0) return at < 0 ? lane.known[2 + at] : step.sampled[lane.first_awaited + at];
  int& check = step.checks[lane.first_check + draft];
  if (lane.drafted < 0) return check = lane.guess[at];
  return row + 1 == lane.rows ? check = step.drafted[lane.drafted] : check;
}

// One warp for each lane.
INLINE void settle_lanes(const Settling step) {
  if (blockIdx.x >= step.count) return;
  const Lane& lane = step.lanes[blockIdx.x];
  const int accepted = accepted_drafts(step, lane), row = lane_id();
  if (row < lane.rows) {
    const int position = lane.position + accepted + row,
              page = step.pages[lane.pages + position / PAGE_TOKENS];
    step.token_ids[lane.row + row] = settled_token(step, lane, row, least(accepted + 1, lane.awaited));
    step.positions[lane.row + row] = position;
    step.slots[lane.row + row] = page * PAGE_TOKENS + position % PAGE_TOKENS;
  }
  if (row < lane.outputs) step.outputs[lane.first_output + row].key = lane.keys[accepted + row];

  // The keys that a context gains all go to its last part.
  for (int index = lane_id(); index < step.header->decode_items; index += 32) {
    DecodeItem& item = step.decode_items[index];
    if (item.row < lane.row || item.row >= lane.row + lane.rows) continue;
    const int gained = accepted + item.row - lane.row;
    if (item.end == item.length) item.end += gained;
    item.length += gained;
  }
}
