//! Matmul kernels: a main loop, tiled as [`tiling`] chooses, between a generated prologue and epilogue.

mod columns;
mod estimate;
pub mod tiling;

use anyhow::{Result, ensure};
use ingot_ir::fused::Section;
use ingot_ir::launch::{Launch, TensorMap};
use ingot_ir::{Bucket, DType, Function, Op, Target, Value};
use itertools::Itertools;

use self::columns::Columns;
use self::tiling::{Engine, STEP, Tiling};
use crate::emit::{MOST_LANES, Purpose, Scope, row_function};
use crate::program::{MainLoop, Program, Source};
use crate::wgmma::{self, Form};

/// How many of an epilogue's loads a thread has the registers to wait for.
const LOADS_IN_FLIGHT: usize = 8;

/// A fused kernel around a matmul, in one bucket.
#[derive(Clone)]
pub struct Matmul<'a> {
    pub kernel: &'a Function,
    input: Value,
    weight: Value,
    dtype: DType,
    product: DType,
    sections: Vec<Section>,
    /// The most rows that the bucket allows.
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
}

impl<'a> Matmul<'a> {
    pub(crate) fn new(kernel: &'a Function, anchor: Value, bucket: Bucket) -> Result<Self> {
        let [input, weight] = [0, 1].map(|index| kernel[anchor].operands[index]);
        let ty = kernel[input].ty;
        ensure!(
            ty.cols.is_multiple_of(8),
            "a matmul on a GPU needs a multiple of 8 input columns, not {}",
            ty.cols
        );
        let sections = Section::all(kernel.results.iter().copied(), &kernel.footprints(anchor));
        let (rows, cols, depth) = (bucket.rows(ty.rows), kernel[anchor].ty.cols, ty.cols);
        Ok(Self {
            kernel,
            input,
            weight,
            dtype: ty.dtype,
            product: kernel[anchor].ty.dtype,
            sections,
            rows,
            cols,
            depth,
        })
    }

    fn has_prologue(&self) -> bool {
        self.kernel[self.input].op != Op::Param
    }

    /// How each section divides into tiles of this width, if all of them can.
    fn columns(&self, tile_cols: usize) -> Option<Vec<Columns>> {
        self.sections.iter().map(|section| Columns::new(&section.footprint, tile_cols)).collect()
    }

    fn column_tiles(&self, tiling: &Tiling) -> usize {
        self.columns(tiling.cols).iter().flatten().map(|columns| columns.tiles).sum()
    }

    fn blocks(&self, tiling: &Tiling) -> usize {
        self.rows.div_ceil(tiling.rows).next_multiple_of(tiling.sharers)
            * self.column_tiles(tiling)
            * tiling.split()
    }

    /// The most weight rows that one copy can bring into a tile of this width.
    fn run(&self, tile_cols: usize, sharers: usize) -> usize {
        self.columns(tile_cols)
            .iter()
            .flatten()
            .map(|columns| columns.run)
            .fold(tile_cols / sharers, columns::gcd)
    }

    pub(crate) fn source(&self, tiling: &Tiling, target: &Target) -> Source {
        let mut program = Program::over_rows(self.kernel);
        program.line(String::new());
        program.line(format!("using Element = {};", self.dtype));
        program.line(format!("using Product = {};", self.product));
        program.constant("K", self.depth);
        program.constant("TILES", self.column_tiles(tiling));
        program.constant("HAS_PROLOGUE", self.has_prologue());
        program.address("weight", self.weight);
        if self.has_prologue() {
            program.row_function("input", Purpose::Return(self.input), self.depth, MOST_LANES);
        } else {
            program.address("input", self.input);
        }
        self.add_epilogues(&mut program, tiling);
        program.finish(self.main_loop(tiling, target))
    }

    fn add_epilogues(&self, program: &mut Program, tiling: &Tiling) {
        // Narrow vectors spread a small tile over more threads.
        let per_thread = tiling.rows.div_ceil(tiling.split()) * tiling.cols / tiling.workers();
        let (mut dispatch, mut first_tile) = (Vec::new(), 0);
        let columns = self.columns(tiling.cols).into_iter().flatten();
        for (index, (Section { footprint, results }, columns)) in
            self.sections.iter().zip(columns).enumerate()
        {
            let wanted = (per_thread / footprint.taps.len()).max(footprint.group / 32).clamp(1, MOST_LANES);
            let most_lanes = columns::gcd(wanted.next_power_of_two(), columns.run);
            let scope = Scope { taps: &footprint.taps, ..program.scope() };
            let function = row_function(scope, Purpose::Store(results), footprint.width, most_lanes);
            program.line(String::new());
            program.line(format!(
                "using Section{index} = Section<{index}, {}, {}, {}, {}, {}, {}>;",
                tiling.cols,
                footprint.width,
                function.lanes,
                LOADS_IN_FLIGHT.checked_div(function.loads).map_or(1, |batch| batch.clamp(2, 6)),
                columns.half,
                footprint.taps.iter().join(", ")
            ));
            program.method(
                &format!("auto epilogue(Section{index}, const Step& step, int row, u32 col)"),
                function.body,
            );

            let end = first_tile + columns.tiles;
            let condition =
                if index + 1 < self.sections.len() { format!("if (tile < {end}) ") } else { String::new() };
            dispatch.push(format!("{condition}return visit(Section{index}{{tile - {first_tile}}});"));
            first_tile = end;
        }
        program.template("class F", "void with_section(u32 tile, F visit)", dispatch);
    }

    fn main_loop(&self, tiling: &Tiling, target: &Target) -> MainLoop {
        let Tiling { rows, cols, stages, resident_blocks, sharers, .. } = *tiling;
        let mut launch = Launch {
            grid: [self.blocks(tiling), 1],
            threads: tiling.threads(),
            shared_bytes: self.shared_bytes(tiling),
            cluster: tiling.split() * sharers,
            ..Launch::default()
        };
        let mut declarations = String::new();
        let (header, call) = match tiling.engine {
            Engine::Stream { warps } => (
                "matmul_stream.cuh",
                format!(
                    "stream_matmul<{rows}, {cols}, {warps}, {stages}, {}>",
                    self.steps_ahead(tiling, warps, target)
                ),
            ),
            Engine::Mma { warp_rows, warp_cols } => {
                ("matmul_mma.cuh", format!("mma_matmul<{rows}, {cols}, {warp_rows}, {warp_cols}, {stages}>"))
            }
            Engine::Wgmma { .. } | Engine::Persistent => {
                let run = self.run(cols, sharers);
                let map = |operand: Value, rows, box_rows| TensorMap {
                    operand: operand.index(),
                    rows: Some(rows),
                    cols: self.depth,
                    box_rows,
                };
                launch.maps = vec![map(self.input, self.rows, rows), map(self.weight, self.cols, run)];
                declarations = wgmma::declare("Multiply", Form::Shared, self.dtype, cols);
                let shape = format!("{rows}, {cols}, {run}, {stages}, {sharers}");
                if let Engine::Wgmma { split } = tiling.engine {
                    ("matmul_wgmma.cuh", format!("wgmma_matmul<{shape}, {split}, Multiply>"))
                } else {
                    launch.grid[0] = target.cores / sharers * sharers;

                    ("matmul_persistent.cuh", format!("persistent_matmul<{shape}, Multiply>"))
                }
            }
        };
        MainLoop { header, call, declarations, resident_blocks, launch }
    }

    /// The dynamic shared memory that the main loop lays out.
    fn shared_bytes(&self, tiling: &Tiling) -> usize {
        let Tiling { rows, cols, stages, .. } = *tiling;
        let (sum_bytes, element_bytes) = (size_of::<f32>(), self.dtype.bytes());
        let ring = stages * tiling.stage_bytes();
        let staged_tile = |element_bytes| rows * (cols + 8) * element_bytes;
        // wgmma reads 64 rows from the last stage, however few it has.
        let overrun = 64usize.saturating_sub(rows + cols) * STEP * element_bytes;
        match tiling.engine {
            Engine::Stream { warps } => {
                let staged_input =
                    if self.has_prologue() { rows * (self.depth + 32) * element_bytes } else { 0 };
                warps * rows * cols * sum_bytes + staged_input
            }
            Engine::Mma { .. } => ring.max(staged_tile(sum_bytes)),
            Engine::Wgmma { .. } => (ring + overrun).max(staged_tile(sum_bytes)),
            Engine::Persistent => ring + overrun.max(staged_tile(self.product.bytes())),
        }
    }
}
