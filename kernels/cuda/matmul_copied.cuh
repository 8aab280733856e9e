// Tiled matmul, fed by a ring of cp.async stages. Unlike the copy engine, that can gather rows, and every
// card from sm_80 on has it. A Product multiplies the stages.
#pragma once
#include "epilogue.cuh"

// A stage holds 128 bytes of each input row, and then as many columns of each weight row. Rows of 128 bytes
// are swizzled. A thread multiplies WEIGHT_ROWS of the weight's rows, and needs SPANS factors of each in a
// stage.
template <class Program, int ROWS_, int COLS_, int WEIGHT_ROWS, int SPANS> struct CopiedProduct {
  using T = typename Program::Element;
  using Weight = typename Program::Weight;
  static constexpr int ROWS = ROWS_, COLS = COLS_, ROW_BYTES = 128,
                       WEIGHT_BYTES = ROW_BYTES * BITS<Weight> / BITS<T>, INPUT_BYTES = ROWS * ROW_BYTES,
                       STAGE_BYTES = INPUT_BYTES + COLS * WEIGHT_BYTES;
  static constexpr bool WIDENS = WEIGHT_BYTES < ROW_BYTES;
  u32 weight_rows[WEIGHT_ROWS];
  decltype(Program{}.factors(0, 0)) factors[WEIGHT_ROWS][SPANS];

  INLINE void load_factors(const Program& program, int first_col) {
    unrolled_for (int i = 0; i < WEIGHT_ROWS * SPANS; ++i)
      factors[i / SPANS][i % SPANS] =
          program.factors(weight_rows[i / SPANS], first_col + i % SPANS * (64 / SPANS));
  }

  static INLINE const Weight* codes(u32 stage, int slot) {
    return reinterpret_cast<const Weight*>(dynamic_shared + stage + INPUT_BYTES + slot * WEIGHT_BYTES);
  }
};

// `await_inputs` runs when the first weights are on their way.
template <class Product, int STAGES, class Program, class R, class Await>
INLINE void copied_tile(const Step& step, const Program& program, R rows, int column_tile,
                        u32 first_weight_row, Await await_inputs) {
  using T = typename Program::Element;
  constexpr int ROWS = Product::ROWS, COLS = Product::COLS, THREADS = Product::THREADS;
  constexpr int ROW_BYTES = Product::ROW_BYTES, WEIGHT_BYTES = Product::WEIGHT_BYTES,
                STAGE_BYTES = Product::STAGE_BYTES;
  constexpr int K = Program::K, STEP = ROW_BYTES / sizeof(T), STEPS = ceil_div(K, STEP);
  // Each thread copies sixteen bytes of a row, so the block copies a pass of rows at a time.
  constexpr int INPUT_PASS = THREADS / 8, WEIGHT_CHUNKS = WEIGHT_BYTES / 16,
                WEIGHT_PASS = least(THREADS / WEIGHT_CHUNKS, COLS);
  static_assert(ROWS % INPUT_PASS == 0 && COLS % WEIGHT_PASS == 0);

  Product product;

  const int input_row = threadIdx.x / 8, weight_slot = threadIdx.x / WEIGHT_CHUNKS;
  u32 copied_rows[COLS / WEIGHT_PASS];
  program.with_section(column_tile, [&](auto section) {
    unrolled_for (int pass = 0; pass < COLS / WEIGHT_PASS; ++pass)
      copied_rows[pass] = first_weight_row + section.weight_row(pass * WEIGHT_PASS + weight_slot);
    unrolled_for (int i = 0; i < sizeof(product.weight_rows) / sizeof(u32); ++i)
      product.weight_rows[i] = first_weight_row + section.weight_row(product.slot(i));
  });
  const u32 ring = shared_address(dynamic_shared);
  const auto copy = [&](int index, u32 offset, const auto* row, int col, bool wanted) {
    const int k = index * STEP + col;
    wanted = wanted && (K % STEP == 0 || k < K);
    copy_async(ring + index % STAGES * STAGE_BYTES + offset, advance(row, wanted ? k : 0), wanted);
  };
  const auto copy_weights = [&](int index) {
    if (WEIGHT_PASS * WEIGHT_CHUNKS < THREADS && weight_slot >= COLS) return;
    const int chunk = threadIdx.x % WEIGHT_CHUNKS;
    unrolled_for (int pass = 0; pass < COLS / WEIGHT_PASS; ++pass) {
      const int slot = pass * WEIGHT_PASS + weight_slot;
      const u32 offset = Product::INPUT_BYTES + (Product::WIDENS ? slot * WEIGHT_BYTES + 16 * chunk
                                                                 : swizzled<ROW_BYTES>(slot, chunk));
      copy(index, offset, advance(program.weight(), u64(copied_rows[pass]) * K),
           chunk * (STEP / WEIGHT_CHUNKS), true);
    }
  };
  const auto copy_inputs = [&](int index) {
    const int chunk = threadIdx.x % 8;
    unrolled_for (int pass = 0; pass < ROWS / INPUT_PASS; ++pass) {
      const int row = pass * INPUT_PASS + input_row;
      const bool wanted = row < rows.count;
      copy(index, swizzled<ROW_BYTES>(row, chunk),
           program.input() + u64(wanted ? rows.input_row(row) : 0) * K, chunk * (STEP / 8), wanted);
    }
  };

  unrolled_for (int index = 0; index < least(STAGES - 1, STEPS); ++index) copy_weights(index);
  await_inputs();
  unrolled_for (int index = 0; index < STAGES - 1; ++index) {
    if (index < STEPS) copy_inputs(index);
    commit_copies();
  }
  program.statistics(step, rows);

  for (int index = 0; index < STEPS; ++index) {
    product.prepare(program, index * STEP);
    await_copies<STAGES - 2>();
    product.publish_copies();
    rows.sync();
    if (index + STAGES - 1 < STEPS) {
      copy_weights(index + STAGES - 1);
      copy_inputs(index + STAGES - 1);
    }
    commit_copies();

    product.multiply(index % STAGES * STAGE_BYTES);
  }

  // The tile takes over the ring's memory.
  rows.sync();
  const StagedTile<f32, COLS> tile{reinterpret_cast<float*>(dynamic_shared), rows.first};
  product.write(tile);
  program.with_section(column_tile, [&](auto section) {
    run_epilogue<ceil_div(decltype(section)::BATCH, 2)>(step, program, rows, section, tile,
                                                        {int(threadIdx.x), THREADS}, [&] { rows.sync(); });
  });
}

template <class Product, int STAGES, class Program>
INLINE void copied_matmul(const Step& step, const Program& program) {
  constexpr int ROWS = Product::ROWS;
  release_successor();
  const int total_rows = program.rows(step), row_tiles = ceil_div(total_rows, ROWS);
  if (blockIdx.x >= row_tiles * Program::TILES) return sit_out(step);
  const TilePosition position(blockIdx.x, row_tiles, Program::TILES);
  const int first_row = position.row_tile * ROWS;
  const Rows<Product::THREADS, ROWS, Program::STATISTICS> rows{first_row,
                                                               least(ROWS, total_rows - first_row)};
  copied_tile<Product, STAGES>(step, program, rows, position.column_tile, 0, [&] {
    program.prefetch();
    await_predecessor(step);
  });
}
