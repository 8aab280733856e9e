// The pipeline of Hopper's matmuls: a warp feeds a ring of stages, and warpgroups multiply them.
#pragma once
#include "cache_prefetch.cuh"
#include "matmul_products.cuh"
#include "row_tiles.cuh"

// The ring lies at the start of dynamic shared memory, and `index` counts stages since the kernel began. The
// copy engine brings the weights, in boxes of RUN rows. It cannot gather, so an expert's inputs come by
// cp.async.
//
// If SHARERS is 2, a cluster of two blocks takes neighbouring rows of the same columns, and each fetches half
// of the weights for both.
template <class Program, class Product, int RUN, int STAGES, int SHARERS, int FEEDERS = 1> struct MatmulRing {
  using T = typename Program::Element;
  static constexpr int ROWS = Product::ROWS, COLS = Product::COLS, BOXES = Product::BOXES,
                       WEIGHT_BYTES = Product::WEIGHT_BYTES, BOX_COLS = 128 / sizeof(T),
                       INPUT_BYTES = BOXES * ROWS * 128, STAGE_BYTES = INPUT_BYTES + COLS * WEIGHT_BYTES,
                       BYTES = STAGES * STAGE_BYTES, STEPS = ceil_div(Program::K, BOXES* BOX_COLS);
  using RowTiles = typename Program::template RowTiles<ROWS>;
  static constexpr bool GATHERS = RowTiles::GATHERS;

  Barrier full[STAGES], empty[STAGES];

  // The depth of one tile, or a part of it.
  struct Job {
    TilePosition position;
    u32 index;
    int first_step, steps;
  };

  static INLINE u32 stage(u32 index) { return shared_address(dynamic_shared) + index % STAGES * STAGE_BYTES; }

  static INLINE int feeder() { return threadIdx.x % (32 * FEEDERS); }

  // How many tiles there are for each of the sharers.
  static INLINE int count(const RowTiles& tiles) { return ceil_div(tiles.count, SHARERS) * Program::TILES; }

  static INLINE TilePosition position(const RowTiles& tiles, int tile) {
    TilePosition position(tile, ceil_div(tiles.count, SHARERS), Program::TILES, SHARERS);
    position.row_tile = position.row_tile * SHARERS + blockIdx.x % SHARERS;
    return position;
  }

  static INLINE u32 weight_row(const Program& program, const RowTiles& tiles, TilePosition position,
                               int slot) {
    u32 row;
    program.with_section(position.column_tile, [&](auto section) { row = section.weight_row(slot); });
    return tiles.template rows<32>(position.row_tile).first_weight_row() + row;
  }

  // Every thread must call this, and one of them as the feeder.
  INLINE void init(const TensorMap& input, const TensorMap& weight, bool is_feeder) {
    if (is_feeder) {
      prefetch_map(weight);
      prefetch_map(input);
      for (int i = 0; i < STAGES; ++i)
        full[i].init(GATHERS ? 1 + 32 * FEEDERS : 1), empty[i].init(Product::GROUPS * SHARERS);
      fence_async();
    }
    __syncthreads();
    if constexpr (SHARERS > 1) cluster_arrive(), cluster_wait();
  }

  // Returns a function that copies a step of these rows' inputs to a stage.
  template <class R> static INLINE auto input_copier(const Program& program, const TensorMap& input, R rows) {
    if constexpr (GATHERS) {
      // Eight threads take each row.
      constexpr int PASS = 4 * FEEDERS, PASSES = ROWS / PASS;
      const int first = feeder() / 8;
      struct {
        int at[PASSES];
      } sources;
      unrolled_for (int pass = 0; pass < PASSES; ++pass)
        sources.at[pass] = rows.input_row(first + pass * PASS);
      return [=, &program](u32 stage, int step, Barrier& landed) {
        unrolled_for (int box = 0; box < BOXES; ++box) {
          const int col = (step * BOXES + box) * BOX_COLS + lane_id() % 8 * (BOX_COLS / 8);
          const bool wanted = Program::K % (BOXES * BOX_COLS) == 0 || col < Program::K;
          const T* from = program.input() + (wanted ? col : 0);
          unrolled_for (int pass = 0; pass < PASSES; ++pass)
            if (pass * PASS < rows.count)
              copy_async(stage + box * ROWS * 128 + swizzled<128>(first + pass * PASS, lane_id() % 8),
                         from + u64(sources.at[pass]) * Program::K, wanted);
        }
        landed.arrive_after_copies();
      };
    } else {
      // A map's columns are two bytes, whatever the type.
      return [=, &input](u32 stage, int step, Barrier& landed) {
        unrolled_for (int box = 0; box < BOXES; ++box)
          copy_box(stage + box * ROWS * 128, input, rows.first, (step * BOXES + box) * 64, landed);
      };
    }
  }

  // The FEEDERS warps call this. For the kernel's first job, it fills the ring with weights before it waits
  // for the inputs to exist.
  INLINE void feed(const Step& step, const Program& program, const TensorMap& input, const TensorMap& weight,
                   const RowTiles& tiles, Job job) {
    constexpr int RUNS = COLS / RUN / SHARERS;
    if (!GATHERS && !is_elected()) return;
    const int first_slot = blockIdx.x % SHARERS * (COLS / SHARERS);
    int weight_rows[RUNS];
    unrolled_for (int run = 0; run < RUNS; ++run)
      weight_rows[run] = weight_row(program, tiles, job.position, first_slot + run * RUN);
    const u64 policy = tiles.readers(job.position.row_tile) > SHARERS ? KEEP_IN_L2 : READ_ONCE;
    const auto copy_weights = [&](int i) {
      const u32 index = job.index + i;
      if (index >= STAGES) empty[index % STAGES].await_phase(index / STAGES - 1);
      if (GATHERS && (feeder() >= 32 || !is_elected())) return;
      Barrier& landed = full[index % STAGES];
      landed.arrive_expecting(STAGE_BYTES - (GATHERS ? INPUT_BYTES : 0));
      unrolled_for (int run = 0; run < RUNS; ++run) {
        const u32 to = stage(index) + INPUT_BYTES + (first_slot + run * RUN) * WEIGHT_BYTES;
        const int col = (job.first_step + i) * (WEIGHT_BYTES / 2);
        if constexpr (SHARERS > 1)
          copy_box_to_pair(to, weight, weight_rows[run], col, landed, policy);
        else
          copy_box(to, weight, weight_rows[run], col, landed, policy);
      }
    };
    const int early = job.index == 0 ? least(STAGES, job.steps) : 0;
    rolled_for (int i = 0; i < early; ++i) copy_weights(i);
    if (job.index == 0) await_predecessor(step);
    const auto copy_inputs = input_copier(program, input, tiles.template rows<32>(job.position.row_tile));
    rolled_for (int i = 0; i < job.steps; ++i) {
      if (i >= early) copy_weights(i);
      copy_inputs(stage(job.index + i), job.first_step + i, full[(job.index + i) % STAGES]);
    }
    if constexpr (GATHERS) commit_copies();
  }

  // The feeding warps of each of the `blocks` with work end here. Those that gather must outlive their
  // copies, and the others prefetch once the last has landed.
  INLINE void end_feeding(const Step& step, Job last_job, int blocks) {
    if constexpr (GATHERS) return await_copies<0>();
    __syncwarp();
    const CachePiece piece(step, blockIdx.x, blocks);
    const u32 last = last_job.index + last_job.steps - 1;
    if (piece.start) full[last % STAGES].await_phase(last / STAGES);
    piece.prefetch();
  }

  static INLINE Product start(const Program& program, const RowTiles& tiles, Job job, int group) {
    return {program, group, tiles.template rows<32>(job.position.row_tile),
            [&](int slot) { return weight_row(program, tiles, job.position, slot); }, job.first_step};
  }

  // `end` is the index after the kernel's last stage.
  INLINE void multiply(Product& product, Job job, u32 end) {
    u32 index = job.index;

#pragma unroll Product::UNROLLED
    for (int i = 0; i < job.steps; ++i, ++index) {
      full[index % STAGES].await_phase(index / STAGES);
      if constexpr (GATHERS) fence_async();
      product.multiply(stage(index), i, [&] {
        if (i > 0) release(index - 1, end);
      });
    }
    product.finish();
    release(index - 1, end);
  }

  INLINE void release(u32 index, u32 end) {
    // Nothing waits for the last stages, and by then the other block may be gone.
    if (threadIdx.x % 128 >= SHARERS || index + STAGES >= end) return;
    if constexpr (SHARERS > 1)
      empty[index % STAGES].arrive_in(threadIdx.x % 128);
    else
      empty[index % STAGES].arrive();
  }
};
