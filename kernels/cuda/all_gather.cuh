// An all-gather leaves the ranks' matrices one after another in the scratch. This sets their rows side by
// side, with a block for each row of each rank.
#pragma once
#include "rows.cuh"

template <class Word, int ROW_WORDS, class Program>
INLINE void interleave(const Step& step, const Program& program) {
  release_successor();
  if (blockIdx.x >= program.rows(step)) return sit_out(step);
  await_predecessor(step);

  const u64 row = blockIdx.x, rank = blockIdx.y;
  const Word* from = reinterpret_cast<const Word*>(step.scratch) + (rank * gridDim.x + row) * ROW_WORDS;
  Word* to = reinterpret_cast<Word*>(program.out0) + (row * gridDim.y + rank) * ROW_WORDS;
  for (u32 word = threadIdx.x; word < ROW_WORDS; word += blockDim.x) to[word] = from[word];
}
