//! Matmul kernels: a main loop, tiled as [`tiling`] chooses, between a generated prologue and epilogue.

mod columns;
mod estimate;
mod experts;
mod main_loop;
pub mod tiling;
mod weight;

use anyhow::{Result, ensure};
use ingot_ir::fused::{Footprint, Section, Storage};
use ingot_ir::{Bucket, DType, Function, Numerics, Op, Rows, Target, Value, e4m3};
use itertools::Itertools;
use num_integer::gcd;

use self::columns::Columns;
use self::experts::Experts;
pub(crate) use self::experts::Lists;
use self::tiling::Tiling;
use self::weight::Weight;
use crate::emit::{MOST_LANES, Purpose, Scope, row_function};
use crate::program::{Program, Source};

/// How many of an epilogue's loads a thread has the registers to wait for.
const LOADS_IN_FLIGHT: usize = 8;

/// A fused kernel around a matmul, in one bucket.
#[derive(Clone)]
pub struct Matmul<'a> {
    pub kernel: &'a Function,
    input: Value,
    /// The input's scale for each row and step, if the main loop must apply those.
    input_scales: Option<Value>,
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
        let Storage { codes: input, factors, group, .. } = kernel.storage(input);
        let (ty, weight) = (kernel[input].ty, Weight::new(kernel, weight)?);
        let is_in_blocks = weight.dtype() == DType::E4M3 && [group, weight.group] == [e4m3::GROUP; 2];
        ensure!(
            factors.iter().all(|&scales| is_in_blocks && kernel[scales].op == Op::Param),
            "on a GPU, a dequantised input needs stored scales and an FP8 weight, both in groups of {}",
            e4m3::GROUP
        );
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
            input_scales: factors.first().copied(),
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

    /// Whether its rows are a mixed step's outputs, of which there are seldom more than a few.
    fn is_sparse(&self) -> bool {
        self.kernel.extent() == Rows::Outputs
    }

    /// Whether every tiling must give the same bits.
    fn is_invariant(&self) -> bool {
        self.numerics == Numerics::BatchInvariant
    }

    /// Whether the main loop turns the weights into the inputs' type.
    fn widens(&self) -> bool {
        self.weight.dtype() != self.dtype
    }

    /// Whether the main loop scales each step's product, and adds it up outside the tensor cores.
    fn promotes(&self) -> bool {
        self.input_scales.is_some()
    }

    /// How each section divides into tiles of this width, if all of them can.
    fn columns(&self, tile_cols: usize) -> Option<Vec<Columns>> {
        self.weight_rows.iter().map(|footprint| Columns::new(footprint, tile_cols)).collect()
    }

    fn column_tiles(&self, tiling: &Tiling) -> usize {
        self.columns(tiling.cols).iter().flatten().map(|columns| columns.tiles).sum()
    }

    /// How many a full step is expected to have.
    fn row_tiles(&self, tiling: &Tiling) -> usize {
        self.experts.map_or(self.rows.div_ceil(tiling.rows), |experts| experts.expected_tiles(tiling.rows))
    }

    fn blocks_for(&self, row_tiles: usize, tiling: &Tiling) -> usize {
        row_tiles.next_multiple_of(tiling.sharers) * self.column_tiles(tiling) * tiling.split()
    }

    /// Those with work to do in a full step.
    fn blocks(&self, tiling: &Tiling) -> usize {
        self.blocks_for(self.row_tiles(tiling), tiling)
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.experts.map_or(0, |experts| experts.scratch_bytes())
    }

    pub(crate) fn set_lists(&mut self, lists: Lists) {
        self.experts.iter_mut().for_each(|experts| experts.lists = lists);
    }

    /// The most weight rows that one copy can bring into a tile of this width.
    fn run(&self, tile_cols: usize, sharers: usize) -> usize {
        self.columns(tile_cols).iter().flatten().map(|columns| columns.run).fold(tile_cols / sharers, gcd)
    }

    /// The most slots of a tile of this width that are sure to have the same weight scales.
    fn scale_run(&self, tile_cols: usize) -> usize {
        let taps = self.weight_rows.iter().flat_map(|footprint| &footprint.taps).copied();
        taps.chain([self.weight.height]).fold(self.run(tile_cols, 1), gcd)
    }

    pub(crate) fn sources(&self, tiling: &Tiling, target: &Target) -> Vec<Source> {
        let mut program = Program::over_tiles(self.kernel, self.numerics);
        program.line(String::new());
        program.line(format!("using Element = {};", self.dtype));
        program.line(format!("using Result = {};", self.product));
        let row_tiles = if self.experts.is_some() { "RoutedTiles" } else { "DenseTiles" };
        program.line(format!("template <int ROWS> using RowTiles = {row_tiles}<ROWS, Program>;"));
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
        if let Some(scales) = self.input_scales {
            program.address("input_scales", scales);
            program.constant("SCALE_RUN", self.scale_run(tiling.cols));
        }
        self.add_epilogues(&mut program, tiling);
        let listing = self.experts.and_then(|experts| experts.listing(self.kernel));
        listing.into_iter().chain([program.finish(self.main_loop(tiling, target))]).collect()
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
}
