//! Estimates the time of a tiling, to rank it against the others.
//!
//! The constants are fitted to the `tilings` benchmark on an H100. They describe a kernel in a chain of others, so
//! they are not the hardware's own figures. Streaming and tiled estimates do not compare with each other.

use ingot_ir::{DType, Target};

use super::Matmul;
use super::tiling::{Engine, STEP_BYTES, Tiling};
use crate::program::statistics;

/// Bytes a nanosecond that one multiprocessor takes in.
const STREAM_INTAKE: f64 = 118.0;
const TILE_INTAKE: f64 = 95.0;
const PEAK_INTAKE: f64 = 80.0;
const CLUSTER_INTAKE: f64 = 45.0;

/// A streaming warp's time for one step, a round of its loads, and a block's row statistics.
const STREAM_STEP_NS: f64 = 180.0;
const STREAM_ROUND_NS: f64 = 320.0;
const STREAM_STATISTIC_NS: f64 = 480.0;

/// The time to refill a stage, and the least time that a step takes.
const REFILL_NS: f64 = 2000.0;
const TILE_STEP_NS: f64 = 200.0;
/// A block's start and end, and what a cluster adds for each of its blocks.
const BLOCK_NS: f64 = 1750.0;
const CLUSTER_NS: f64 = 350.0;
/// A persistent block leaves its neighbours no room to start early.
const PERSISTENT_NS: f64 = 1350.0;
/// A thread's time for one element of an epilogue. Rotation nearly doubles it, and a product in f32 triples it.
const ELEMENT_NS: f64 = 31.0;

/// Limits overlap, but never perfectly.
fn overlapped(limits: &[f64]) -> f64 {
    limits.iter().map(|ns| ns.powi(4)).sum::<f64>().powf(0.25)
}

impl Matmul<'_> {
    pub fn estimate_ns(&self, tiling: &Tiling, target: &Target) -> f64 {
        match tiling.engine {
            Engine::Stream { warps } | Engine::Queue { warps } => self.stream_ns(tiling, warps, target),
            _ => self.tiled_ns(tiling, target),
        }
    }

    fn weights_ns(&self, target: &Target) -> f64 {
        self.experts.map_or(1.0, |experts| experts.reached())
            * (self.cols * self.weight.ty.row_bytes()) as f64
            / target.bandwidth
    }

    fn stream_ns(&self, tiling: &Tiling, warps: usize, target: &Target) -> f64 {
        let (blocks, steps) = (self.blocks(tiling), self.steps(tiling.engine).div_ceil(warps));
        let intake_ns = (blocks.div_ceil(target.cores) * self.steps(tiling.engine) * self.stage_bytes(tiling))
            as f64
            / STREAM_INTAKE;
        // Main memory likes long runs of few rows, and the inputs compete with the weights.
        let (rows, cols) = (tiling.rows as f64, tiling.cols as f64);
        let widening = (self.dtype.bits() / self.weight.dtype().bits()) as f64;
        let waste = 0.39 / warps as f64 + 0.0011 * cols + 0.15 * widening * rows / cols;
        let wave_ns = steps.div_ceil(tiling.stages) as f64 * STREAM_ROUND_NS
            + if statistics(self.kernel).is_empty() { 0.0 } else { STREAM_STATISTIC_NS };
        overlapped(&[self.weights_ns(target), intake_ns])
            + waste * self.weights_ns(target)
            + steps.min(8) as f64 * STREAM_STEP_NS
            + blocks.div_ceil(target.cores * tiling.resident_blocks) as f64 * wave_ns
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
            _ if self.widens() => 2 * (rows + 32) * cols,
            _ => rows.next_multiple_of(64) * (cols + 32),
        };
        // A step of FP8 is twice as deep, and as quick.
        let step_ns = (effective_area * STEP_BYTES * target.cores) as f64 / target.flops;

        let fetched_bytes = self.stage_bytes(&Tiling { cols: cols / sharers, ..*tiling }) as f64;
        let is_pipelined = tiling.is_persistent() && blocks > cores;
        let wave_ns = |wave_blocks: usize| {
            let core_steps = wave_blocks.div_ceil(cores) as f64 * steps;
            let limits = [
                self.weights_ns(target) * wave_blocks as f64 / blocks as f64,
                core_steps * fetched_bytes / TILE_INTAKE,
                core_steps * step_ns,
                steps / stages as f64 * REFILL_NS,
                steps * TILE_STEP_NS,
                if is_pipelined { 1.2 * epilogue_ns / tiling.workers() as f64 } else { 0.0 },
            ];
            // What comes from main memory also holds up what comes from L2.
            let traffic_ns = core_steps * fetched_bytes / PEAK_INTAKE + 0.4 * limits[0];
            if wave_blocks == 0 { 0.0 } else { overlapped(&limits).max(traffic_ns) }
        };
        let capacity = cores * resident_blocks;
        let waves_ns = (blocks / capacity) as f64 * wave_ns(capacity)
            + wave_ns(blocks % capacity)
            + if sharers > 1 { CLUSTER_NS } else { 0.0 };

        if tiling.is_persistent() {
            return waves_ns + BLOCK_NS + PERSISTENT_NS + epilogue_ns / (tiling.threads() - 32) as f64;
        }
        let cluster_ns = if split > 1 {
            split as f64 * CLUSTER_NS + (4 * rows * cols) as f64 / CLUSTER_INTAKE
        } else {
            0.0
        };

        waves_ns
            + blocks.div_ceil(capacity) as f64
                * (BLOCK_NS + cluster_ns + epilogue_ns / tiling.workers() as f64)
    }
}
