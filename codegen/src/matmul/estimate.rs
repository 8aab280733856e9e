//! Estimates the time of a tiling, to rank it against the others.
//!
//! The constants are fitted to the `tilings` benchmark on an H100. They describe a kernel in a chain of others, so
//! they are not the hardware's own figures. A queue's estimate does not compare with the others.

use ingot_ir::{DType, Target};

use super::Matmul;
use super::tiling::{Engine, STEP_BYTES, Tiling};

/// Bytes a nanosecond that one multiprocessor takes in.
const TILE_INTAKE: f64 = 95.0;
const PEAK_INTAKE: f64 = 80.0;
const CLUSTER_INTAKE: f64 = 45.0;

/// What a multiprocessor has queued, at which main memory delivers half its bandwidth.
const STARVED_BYTES: f64 = 1900.0;
/// How much of the time of warps that end early the others fail to use.
const IDLE_WARPS_COST: f64 = 0.12;
/// What it costs to leave no multiprocessor free for the next kernel's first blocks.
const CROWDING_NS: f64 = 1500.0;
/// A warp's time for one step of a weight row, or for each of its codes. More than so many warps gain nothing.
const PLAIN_ROW_NS: f64 = 4.9;
const CODE_NS: f64 = 0.257;
const BUSY_WARPS: usize = 8;
const QUEUE_ROUND_NS: f64 = 164.0;
/// The gap between two blocks that cannot share a multiprocessor.
const HANDOVER_NS: f64 = 200.0;

/// The time to refill a stage, and the least time that a step takes.
const REFILL_NS: f64 = 2000.0;
const TILE_STEP_NS: f64 = 200.0;
/// The same two where inputs are gathered, and where weights are widened.
const GATHER_REFILL_NS: f64 = 3900.0;
const WIDENED_STEP_NS: f64 = 450.0;
/// Widening a weight takes as long as multiplying it by this many rows.
const WIDENING_ROWS: f64 = 88.0;
/// A block's start and end, and what a cluster adds for each of its blocks.
const BLOCK_NS: f64 = 1750.0;
const CLUSTER_NS: f64 = 350.0;
/// What each later wave adds where the steps have scales, which a new block must first load.
const PROMOTING_WAVE_NS: f64 = 5000.0;
/// A persistent block leaves its neighbours no room to start early.
const PERSISTENT_NS: f64 = 1350.0;
/// A thread's time for one element of an epilogue. Rotation nearly doubles it, and a product in f32 triples it.
const ELEMENT_NS: f64 = 31.0;

/// Tiles are slower than their parts add up to if they are narrow, or not a power of two wide. Past this width,
/// a single wave gains as much from its shorter epilogue.
const NARROWNESS_NS: f64 = 40_000.0;
const ODD_WIDTH_COST: f64 = 1.04;
const WIDEST_ODD_TILE: usize = 192;

/// Limits overlap, but never perfectly.
fn overlapped(limits: &[f64]) -> f64 {
    limits.iter().map(|ns| ns.powi(4)).sum::<f64>().powf(0.25)
}

/// A block with no rows still has to start and end.
const EMPTY_BLOCK_NS: f64 = 600.0;
/// How many mixed steps with only a few outputs to expect for each that is full of them.
const SPARSE_STEPS: f64 = 4.0;

impl Matmul<'_> {
    /// What tilings are ranked by.
    pub(super) fn price(&self, tiling: &Tiling, target: &Target) -> f64 {
        let full_ns = self.estimate_ns(tiling, target);
        if !self.is_sparse() || self.experts.is_some() {
            return full_ns;
        }
        let few = Self { rows: self.rows.min(tiling.rows), ..self.clone() };
        let empty = if tiling.is_persistent() { 0 } else { self.blocks(tiling) - few.blocks(tiling) };
        let empty_ns = (empty / (target.cores * tiling.resident_blocks)) as f64 * EMPTY_BLOCK_NS;
        full_ns + SPARSE_STEPS * (few.estimate_ns(tiling, target) + empty_ns)
    }

    pub fn estimate_ns(&self, tiling: &Tiling, target: &Target) -> f64 {
        match tiling.engine {
            Engine::Queue { warps } => self.queue_ns(tiling, warps, target),
            _ => {
                let fills_one_wave = !tiling.is_persistent() && self.blocks(tiling) <= target.cores;
                let is_quick =
                    tiling.cols.is_power_of_two() || (fills_one_wave && tiling.cols > WIDEST_ODD_TILE);
                let oddness = if is_quick { 1.0 } else { ODD_WIDTH_COST };
                self.tiled_ns(tiling, target) * oddness + NARROWNESS_NS / tiling.cols as f64
            }
        }
    }

    fn weights_ns(&self, target: &Target) -> f64 {
        self.experts.map_or(1.0, |experts| experts.reached())
            * (self.cols * self.weight.ty.row_bytes()) as f64
            / target.bandwidth
    }

    fn queue_ns(&self, tiling: &Tiling, warps: usize, target: &Target) -> f64 {
        let Tiling { engine, cols, stages, resident_blocks, .. } = *tiling;
        let (blocks, all_steps, weights_ns) =
            (self.blocks(tiling), self.steps(engine), self.weights_ns(target));
        let (steps, per_core) = (all_steps.div_ceil(warps), blocks.div_ceil(target.cores));
        let (live, waves) = (per_core.min(resident_blocks), per_core.div_ceil(resident_blocks));

        let queued = live * (warps * stages).min(all_steps) * cols * STEP_BYTES;
        let starved = STARVED_BYTES * target.cores as f64 / (queued * blocks.min(target.cores)) as f64;
        let idle_warps = (steps * warps) as f64 / all_steps as f64 - 1.0;
        let row_ns = if self.widens() { self.step(engine) as f64 * CODE_NS } else { PLAIN_ROW_NS };

        weights_ns * (1.0 + starved + IDLE_WARPS_COST * idle_warps)
            + (per_core * all_steps * cols) as f64 * row_ns / (live * warps).min(BUSY_WARPS) as f64
            + (steps.div_ceil(stages) * waves) as f64 * QUEUE_ROUND_NS
            + if resident_blocks == 1 { (waves - 1) as f64 * HANDOVER_NS } else { 0.0 }
            + CROWDING_NS * blocks.min(target.cores) as f64 / target.cores as f64
    }

    fn tiled_ns(&self, tiling: &Tiling, target: &Target) -> f64 {
        let Tiling { engine, rows, cols, stages, resident_blocks, sharers } = *tiling;
        let (blocks, split) = (self.blocks(tiling), tiling.split());
        let steps = self.steps(engine).div_ceil(split) as f64;
        // A cluster must fit inside one group of multiprocessors, which strands some.
        let cores = if split > 2 { target.cores * 9 / 11 } else { target.cores };
        let rotates = self.sections.iter().any(|section| section.footprint.pairing.is_some());
        let epilogue_ns = (rows * cols) as f64
            * ELEMENT_NS
            * if self.product == DType::F32 {
                3.0
            } else if rotates {
                1.85
            } else {
                1.0
            };
        // Small products wait on shared memory for their factors.
        let effective_area = match engine {
            Engine::Mma { .. } => (rows + 32) * (cols + 32),
            _ if self.widens() => 2 * overlapped(&[rows as f64 + 24.0, WIDENING_ROWS]) as usize * cols,
            _ => rows.next_multiple_of(64) * (cols + 32),
        };
        // A step of FP8 is twice as deep, and as quick.
        let step_ns = (effective_area * STEP_BYTES * target.cores) as f64 / target.flops;

        let fetched_bytes = self.stage_bytes(&Tiling { cols: cols / sharers, ..*tiling }) as f64;
        let refill_ns = if self.experts.is_some() { GATHER_REFILL_NS } else { REFILL_NS };
        let least_step_ns = if self.widens() { WIDENED_STEP_NS } else { TILE_STEP_NS };
        let is_pipelined = tiling.is_persistent() && blocks > cores;
        let wave_ns = |wave_blocks: usize| {
            let core_steps = wave_blocks.div_ceil(cores) as f64 * steps;
            let limits = [
                self.weights_ns(target) * wave_blocks as f64 / blocks as f64,
                core_steps * fetched_bytes / TILE_INTAKE,
                core_steps * step_ns,
                steps / stages as f64 * refill_ns,
                steps * least_step_ns,
                if is_pipelined { 1.2 * epilogue_ns / tiling.workers() as f64 } else { 0.0 },
            ];
            // What comes from main memory also holds up what comes from L2.
            let traffic_ns = core_steps * fetched_bytes / PEAK_INTAKE + 0.4 * limits[0];
            if wave_blocks == 0 { 0.0 } else { overlapped(&limits).max(traffic_ns) }
        };
        let capacity = cores * resident_blocks;
        let waves_ns = (blocks / capacity) as f64 * wave_ns(capacity)
            + wave_ns(blocks % capacity)
            + if sharers > 1 { CLUSTER_NS } else { 0.0 }
            // Routes differ from step to step, so the last wave may always be one tile alone.
            + self.experts.map_or(0.0, |_| wave_ns(1) / 2.0);

        if tiling.is_persistent() {
            return waves_ns + BLOCK_NS + PERSISTENT_NS + epilogue_ns / (tiling.threads() - 32) as f64;
        }
        let cluster_ns = if split > 1 {
            split as f64 * CLUSTER_NS + (4 * rows * cols) as f64 / CLUSTER_INTAKE
        } else {
            0.0
        };

        let waves = blocks.div_ceil(capacity) as f64;
        waves_ns
            + if self.promotes() { (waves - 1.0) * PROMOTING_WAVE_NS } else { 0.0 }
            + waves * (BLOCK_NS + cluster_ns + epilogue_ns / tiling.workers() as f64)
    }
}
