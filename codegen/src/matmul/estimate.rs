//! Estimates the time of a tiling, to rank it against the others.

use ingot_ir::Target;

use super::Matmul;
use super::tiling::{Engine, STEP, Tiling};

/// A trip to main memory under load.
const LATENCY_NS: f64 = 900.0;
/// What one multiprocessor can take in from L2, in bytes a nanosecond.
const CORE_BANDWIDTH: f64 = 70.0;
/// Elements of a tile that an epilogue finishes in a nanosecond.
const EPILOGUE_RATE: f64 = 10.0;

impl Matmul<'_> {
    pub(super) fn estimate_ns(&self, tiling: &Tiling, target: &Target) -> f64 {
        let Tiling { rows, cols, stages, resident_blocks, .. } = *tiling;
        let blocks = self.blocks(tiling);
        // A cluster must fit inside one group of multiprocessors, which strands a few.
 let cores = if tiling.split() > 2 { target.cores * 10 / 11 } else { target.cores };
 let per_core = blocks.div_ceil(cores) as f64;
 let waves = blocks.div_ceil(cores * resident_blocks) as f64;
        let steps = self.depth.div_ceil(STEP).div_ceil(tiling.split()) as f64;
        let weights_ns = (self.cols * self.depth * self.dtype.bytes()) as f64 / target.bandwidth;
        let intake_ns = per_core * steps * tiling.stage_bytes() as f64 / CORE_BANDWIDTH;
        let traffic_ns = blocks as f64 * steps * tiling.stage_bytes() as f64 / (1.6 * target.cache_bandwidth);

        let (lanes, padded_rows, efficiency) = match tiling.engine {
            Engine::Stream { warps } => (warps, 16, 0.5),
            Engine::Mma { .. } => (1, rows, if rows * cols >= 128 * 128 { 0.9 } else { 0.6 }),
            // Narrow products wait on shared memory for their left factor.
            Engine::Wgmma { .. } | Engine::Persistent => (1, rows.next_multiple_of(64), cols as f64 / (cols as f64 + 24.0) * 1.1),
        };
        let flops = 2.0 * (padded_rows * cols * STEP) as f64 * steps * per_core;
        let compute_ns = flops / (efficiency * target.flops / target.cores as f64);
        let latency_ns = 0.6 * waves * (steps / (stages * lanes) as f64).ceil() * LATENCY_NS;

        // Blocks that share a multiprocessor hide each other's starts and epilogues.
        let exposed = if tiling.engine == Engine::Persistent { 1.05 } else if resident_blocks > 1 {
            1.0 + 0.3 * (per_core - 1.0) / resident_blocks as f64
        } else {
            per_core
        };
        let merge_ns = if tiling.split() > 1 { 800.0 } else { 0.0 };
        let ends_ns = match tiling.engine {
            Engine::Stream { warps } => 10.0 * warps as f64 + 100.0 * (steps / warps as f64).min(2.0 * stages as f64),
            _ => exposed * (1000.0 + merge_ns + (rows * cols) as f64 / EPILOGUE_RATE),
        };

        // The limits overlap, but never perfectly.
        let limits = [weights_ns, intake_ns, traffic_ns, compute_ns, latency_ns];
        limits.iter().map(|ns| ns.powi(4)).sum::<f64>().powf(0.25) + ends_ns
    }
}
