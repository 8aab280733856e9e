//! Estimates a kernel's time from its launch, bytes and FLOPs. Rewriting and fusion both choose by it.

use std::collections::BTreeSet;

use ingot_ir::fused::{MAX_PROLOGUE_ROWS, Section};
use ingot_ir::{Bucket, DType, Function, Op, Phase, Target, Value};

use super::epilogue::Anchored;

/// The context length that attention is priced at. No choice depends on it.
const TYPICAL_CONTEXT: usize = 512;

/// One trip to the cache and a barrier, which nothing else in the block hides.
const STAGE_NS: f64 = 300.0;

/// The rows and columns of the product that a typical block computes.
const TILE_ROWS: usize = 128;
const TILE_COLS: std::ops::RangeInclusive<usize> = 16..=128;

/// How many blocks of a cluster typically share out one tile's depth.
const DEPTH_SPLIT: usize = 3;

#[derive(Clone, Copy)]
pub struct Costs<'a> {
    pub function: &'a Function,
    pub bucket: Bucket,
    pub target: &'a Target,
}

impl Costs<'_> {
    /// The time of a kernel made of `nodes`, in a step that fills the bucket.
    pub fn kernel_ns(&self, nodes: &BTreeSet<Value>, anchored: Option<&Anchored>) -> f64 {
        let stored = nodes.iter().copied().filter(|&value| self.function.escapes(value, nodes));
        let bytes = self.bytes_read(nodes) + stored.clone().map(|value| self.bytes(value)).sum::<f64>();
        let work_ns = match anchored.map(|anchored| (anchored, &self.function[anchored.anchor].op)) {
            Some((matmul, op)) if op.is_matmul() => {
                let unread = self.unread_bytes(matmul.anchor);
                self.matmul_ns(nodes, matmul, &Section::all(stored, &matmul.footprints), bytes - unread)
            }
            Some((attention, Op::Attention { .. })) => self.attention_ns(attention.anchor, bytes),
            _ => bytes / self.target.bandwidth + STAGE_NS * self.row_reductions(nodes).count() as f64,
        };
        self.target.launch_ns + work_ns
    }

    fn matmul_ns(&self, nodes: &BTreeSet<Value>, matmul: &Anchored, sections: &[Section], bytes: f64) -> f64 {
        let target = self.target;
        let [input, weight] = [0, 1].map(|index| self.function[matmul.anchor].operands[index]);
        let (rows, depth) = (self.bucket.rows(self.function[input].ty.rows), self.function[weight].ty.cols);
        let footprints = || sections.iter().map(|section| &section.footprint);
        let cols: usize = footprints().map(|footprint| footprint.taps.len() * footprint.width).sum();
        let span = footprints().map(|footprint| footprint.span()).max().unwrap_or(1);

        let shares_depth = target.overlaps_launches() && rows > MAX_PROLOGUE_ROWS;
        let most_blocks =
            cols.div_ceil(span) * rows.div_ceil(TILE_ROWS / 2) * if shares_depth { DEPTH_SPLIT } else { 1 };
        let busy_share = (most_blocks as f64 / target.cores as f64).min(1.0);
        let is_fp8 = self.function.stored_type(input).dtype == DType::E4M3;
        let flops = target.flops * if is_fp8 { 2.0 } else { 1.0 };
        let main_loop_ns = (bytes / target.bandwidth).max(2.0 * (rows * cols * depth) as f64 / flops);

        // Every block repeats the prologue, and each row statistic that its epilogue needs.
        let has_prologue = nodes.contains(&input);
        let beside: BTreeSet<Value> = nodes.difference(&matmul.nodes).copied().collect();
        let passes = self.row_reductions(&beside).chain(has_prologue.then_some(input));
        let (stages, repeated) = passes.fold((0.0, 0.0), |(stages, bytes), pass| {
            (stages + 1.0, bytes + self.bytes_read(&self.ancestors_within(pass, &beside)))
        });
        let tile_cols = (4 * rows).clamp(*TILE_COLS.start(), *TILE_COLS.end()).max(span);
        let repeats = if target.sm.is_some() { cols.div_ceil(tile_cols) } else { 1 };
        let traffic_ns = (bytes + repeated * repeats as f64) / target.cache_bandwidth;
        let first_block_ns =
            repeated / rows.div_ceil(TILE_ROWS) as f64 / (target.cache_bandwidth / target.cores as f64);
        // Statistics that only the epilogue needs are gathered while the main loop runs.
        let stages = if has_prologue { stages } else { 0.0 };
        // Each thread walks its own groups of any smaller reduction, a few columns a trip.
        let trips = beside.iter().map(|&value| match self.function[value].op {
            Op::Reduce { group, .. } if self.function[value].ty.cols > 1 => group.div_ceil(8),
            _ => 0,
        });
        let stages_ns = (stages + trips.sum::<usize>() as f64) * STAGE_NS;

        (main_loop_ns / busy_share).max(traffic_ns) + first_block_ns + stages_ns
    }

    /// The weights of the experts that no token chooses.
    fn unread_bytes(&self, matmul: Value) -> f64 {
        let Some(routing) = self.function.routing(matmul) else { return 0.0 };
        let tokens = self.bucket.rows(self.function[matmul].ty.rows);
        self.bytes(self.function[matmul].operands[1]) * (1.0 - routing.share_reached(tokens))
    }

    fn attention_ns(&self, attention: Value, bytes: f64) -> f64 {
        let [queries, keys] = [0, 1].map(|index| self.function[self.function[attention].operands[index]].ty);
        let sequences = match self.bucket.phase {
            Phase::Decode => self.bucket.tokens,
            Phase::Mixed => self.bucket.tokens.div_ceil(TYPICAL_CONTEXT),
        };
        let cached = (2 * sequences * TYPICAL_CONTEXT * keys.row_bytes()) as f64;
        let flops = (4 * self.bucket.tokens * TYPICAL_CONTEXT * queries.cols) as f64;
        ((bytes + cached) / self.target.bandwidth).max(flops / self.target.flops)
    }

    /// Reductions of whole rows, each of which is a pass over its inputs before anything else can start.
    fn row_reductions(&self, nodes: &BTreeSet<Value>) -> impl Iterator<Item = Value> {
        let is_whole_row = |value: &Value| {
            let node = &self.function[*value];
            matches!(node.op, Op::Reduce { .. }) && node.ty.cols == 1
        };
        nodes.iter().copied().filter(is_whole_row)
    }

    fn ancestors_within(&self, root: Value, nodes: &BTreeSet<Value>) -> BTreeSet<Value> {
        let mut found = BTreeSet::from([root]);
        for &value in nodes.range(..=root).rev() {
            if found.contains(&value) {
                found.extend(self.function[value].operands.iter().filter(|operand| nodes.contains(operand)));
            }
        }
        found
    }

    fn bytes_read(&self, nodes: &BTreeSet<Value>) -> f64 {
        // A gather reads only the rows that it returns.
        let reads = |&value: &Value| match self.function[value].op {
            Op::Gather => vec![value],
            _ => self.function[value]
                .operands
                .iter()
                .copied()
                .filter(|operand| !nodes.contains(operand))
                .collect(),
        };
        nodes
            .iter()
            .flat_map(reads)
            .collect::<BTreeSet<Value>>()
            .into_iter()
            .map(|value| self.bytes(value))
            .sum()
    }

    fn bytes(&self, value: Value) -> f64 {
        self.function
            .storage(value)
            .parts()
            .map(|part| self.bucket.bytes(self.function[part].ty) as f64)
            .sum()
    }
}
