//! Matmul kernels: a main loop, tiled as [`tiling`] chooses, between a generated prologue and epilogue.

mod columns;
mod estimate;
mod experts;
pub mod tiling;
mod weight;

use anyhow::Result;
use ingot_ir::fused::{Footprint, Section};
use ingot_ir::launch::{Launch, TensorMap};
use ingot_ir::{Bucket, DType, Function, Numerics, Op, Target, Value};
use itertools::Itertools;
use num_integer::gcd;

use self::columns::Columns;
use self::experts::Experts;
use self::tiling::{Engine, STEP_BYTES, Tiling};
use self::weight::Weight;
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
    weight: Weight<'a>,
    dtype: DType,
    product: DType,
    sections: Vec<Section>,
    /// The weight's rows that each section needs: in a dense matmul, its own footprint.
    weight_rows: Vec<Footprint>,
    experts: Option<Experts>,
    numerics: Numerics,
    /// The most rows that the bucket allows. With experts, this and `cols` are those of a typical one.
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
}

impl<'a> Matmul<'a> {
    pub(crate) fn new(
        kernel: &'a Function,
        anchor: Value,
        bucket: Bucket,
        numerics: Numerics,
    ) -> Result<Self> {
        let [input, weight] = [0, 1].map(|index| kernel[anchor].operands[index]);
        let (ty, weight) = (kernel[input].ty, Weight::new(kernel, weight)?);
        let sections = Section::all(kernel.results.iter().copied(), &kernel.footprints(anchor));
        let (tokens, depth) = (bucket.rows(ty.rows), weight.ty.cols);
        let experts = kernel
            .routing(anchor)
            .map(|routing| Experts::new(routing, tokens, ty.cols == depth))
            .transpose()?;
        let weight_rows = |Section { footprint, .. }: &Section| {
            experts.map_or(Ok(footprint.clone()), |experts| experts.weight_footprint(footprint))
        };
        let weight_rows = sections.iter().map(weight_rows).collect::<Result<_>>()?;
        let rows = experts.map_or(tokens, |experts| experts.typical_rows());
        let cols = kernel[anchor].ty.cols / experts.map_or(1, |experts| experts.routing.slots);
        Ok(Self {
            kernel,
            input,
            weight,
            dtype: ty.dtype,
            product: kernel[anchor].ty.dtype,
            sections,
            weight_rows,
            experts,
            numerics,
            rows,
            cols,
            depth,
        })
    }

    fn has_prologue(&self) -> bool {
        self.kernel[self.input].op != Op::Param
    }

    /// Whether every tiling must give the same bits.
    fn is_invariant(&self) -> bool {
        self.numerics == Numerics::BatchInvariant
    }

    /// Whether the main loop turns the weights into the inputs' type.
    fn widens(&self) -> bool {
        self.weight.dtype() != self.dtype
    }

    /// How each section divides into tiles of this width, if all of them can.
    fn columns(&self, tile_cols: usize) -> Option<Vec<Columns>> {
        self.weight_rows.iter().map(|footprint| Columns::new(footprint, tile_cols)).collect()
    }

    fn column_tiles(&self, tiling: &Tiling) -> usize {
        self.columns(tiling.cols).iter().flatten().map(|columns| columns.tiles).sum()
    }

    fn blocks(&self, tiling: &Tiling) -> usize {
        self.rows.div_ceil(tiling.rows).next_multiple_of(tiling.sharers)
            * self.column_tiles(tiling)
            * tiling.split()
            * self.copies()
    }

    /// How many times a step multiplies `rows` by `cols`.
    fn copies(&self) -> usize {
        self.experts.map_or(1, |experts| experts.busy_rows())
    }

    /// The most weight rows that one copy can bring into a tile of this width.
    fn run(&self, tile_cols: usize, sharers: usize) -> usize {
        self.columns(tile_cols).iter().flatten().map(|columns| columns.run).fold(tile_cols / sharers, gcd)
    }

    pub(crate) fn source(&self, tiling: &Tiling, target: &Target) -> Source {
        let mut program = Program::over_tiles(self.kernel, self.numerics);
        program.line(String::new());
        program.line(format!("using Element = {};", self.dtype));
        program.line(format!("using Product = {};", self.product));
        program.constant("K", self.depth);
        program.constant("TILES", self.column_tiles(tiling));
        program.constant("HAS_PROLOGUE", self.has_prologue());
        self.weight.declare(&mut program);
        self.experts.inspect(|experts| experts.declare(&mut program));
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
            // A group's order of summing follows its vectors.
            let wanted = if self.is_invariant() && footprint.group > 1 { MOST_LANES } else { wanted };
            let weight_rows = &self.weight_rows[index];
            let most_lanes =
                [columns.run, weight_rows.width].into_iter().fold(wanted.next_power_of_two(), gcd);
            let scope =
                Scope { taps: &footprint.taps, rounds_anchor: self.is_invariant(), ..program.scope() };
            let function = row_function(scope, Purpose::Store(results), footprint.width, most_lanes);
            program.line(String::new());
            program.line(format!(
                "using Section{index} = Section<{index}, {}, {}, {}, {}, {}, {}>;",
                tiling.cols,
                weight_rows.width,
                function.lanes,
                LOADS_IN_FLIGHT.checked_div(function.loads).map_or(1, |batch| batch.clamp(2, 6)),
                columns.half,
                weight_rows.taps.iter().join(", ")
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
        let kind = if self.experts.is_some() { "experts" } else { "matmul" };
        let (header, call) = match tiling.engine {
            Engine::Stream { warps } => (
                "matmul_stream.cuh",
                format!(
                    "stream_{kind}<{rows}, {cols}, {warps}, {stages}, {}>",
                    self.steps_ahead(tiling, warps, target)
                ),
            ),
            Engine::Mma { warp_rows, warp_cols } => {
                let product = format!("MmaProduct<Program, {rows}, {cols}, {warp_rows}, {warp_cols}>");
                ("matmul_mma.cuh", format!("copied_{kind}<{product}, {stages}>"))
            }
            Engine::Swapped { groups } => {
                declarations = wgmma::declare("Multiply", Form::Registers, self.dtype, rows);
                let product = format!("SwappedProduct<Program, {rows}, {cols}, {groups}, Multiply>");
                ("matmul_swapped.cuh", format!("copied_{kind}<{product}, {stages}>"))
            }
            Engine::Wgmma { .. } | Engine::Persistent => {
                let run = self.run(cols, sharers);
                let map = |operand: Value, rows, box_rows| TensorMap {
                    operand: operand.index(),
                    rows: Some(rows),
                    cols: self.depth * self.dtype.bytes() / 2,
                    box_rows,
                };
                launch.maps = vec![map(self.input, self.rows, rows), map(self.weight.codes, self.cols, run)];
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
        if let Some(experts) = self.experts {
            declarations.insert_str(0, "#include \"matmul_experts.cuh\"\n\n");
            launch.grid = [self.column_tiles(tiling), experts.grid_rows()];
        }
        MainLoop { header, call, declarations, resident_blocks, launch }
    }

    /// The dynamic shared memory that the main loop lays out.
    fn shared_bytes(&self, tiling: &Tiling) -> usize {
        let Tiling { rows, cols, stages, .. } = *tiling;
        let (sum_bytes, element_bytes) = (size_of::<f32>(), self.dtype.bytes());
        let ring = stages * self.stage_bytes(tiling);
        let staged_tile = |element_bytes| rows * (cols + 8) * element_bytes;
        // wgmma reads 64 rows from the last stage, however few it has.
        let overrun = 64usize.saturating_sub(rows + cols) * STEP_BYTES;
        match tiling.engine {
            Engine::Stream { warps } => {
                let staged_input =
                    if self.has_prologue() { rows * (self.depth + 32) * element_bytes } else { 0 };
                warps * rows * cols * sum_bytes + staged_input
            }
            Engine::Mma { .. } | Engine::Swapped { .. } => ring.max(staged_tile(sum_bytes)),
            Engine::Wgmma { .. } => (ring + overrun).max(staged_tile(sum_bytes)),
            Engine::Persistent => ring + overrun.max(staged_tile(self.product.bytes())),
        }
    }
}
