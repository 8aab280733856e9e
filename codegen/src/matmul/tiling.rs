//! The ways that a matmul can be tiled on a target.

use std::fmt::{self, Display, Formatter};

use ingot_ir::fused::MAX_PROLOGUE_ROWS;
use ingot_ir::{Rows, Target};
use itertools::{Itertools, iproduct};

use super::Matmul;
use crate::program::extent;

/// How much of the depth one stage holds.
pub const STEP: usize = 64;

/// Static shared memory, its alignment, and what the driver keeps, for each block.
const SHARED_OVERHEAD: usize = 3 * 1024;
const REGISTERS: usize = 64 * 1024;
/// Of main memory's bandwidth, enough to cover the gap between two kernels.
const AHEAD_NS: f64 = 4000.0;
const MOST_STAGES: usize = 12;
/// How many loads of weights a streaming thread keeps in flight.
const STREAM_LOADS: std::ops::RangeInclusive<usize> = 2..=16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub engine: Engine,
    pub rows: usize,
    pub cols: usize,
    /// How many steps of the depth are in flight.
    pub stages: usize,
    /// How many blocks fit on a multiprocessor.
    pub resident_blocks: usize,
    /// How many blocks, with neighbouring rows, share each fetch of weights.
    pub sharers: usize,
}

/// A main loop in kernels/cuda.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Stream { warps: usize },
    Mma { warp_rows: usize, warp_cols: usize },
    Wgmma { split: usize },
    Persistent,
}

impl Tiling {
    /// How many blocks share out one tile's depth.
    pub fn split(&self) -> usize {
        match self.engine {
            Engine::Wgmma { split } => split,
            _ => 1,
        }
    }

    /// The threads that run the epilogue.
    pub fn workers(&self) -> usize {
        match self.engine {
            Engine::Stream { warps } => 32 * warps,
            Engine::Mma { warp_rows, warp_cols } => 32 * warp_rows * warp_cols,
            Engine::Wgmma { .. } => 128 * self.rows.div_ceil(64),
            Engine::Persistent => self.threads() - 32 - 128 * self.rows.div_ceil(64).min(2),
        }
    }

    pub fn threads(&self) -> usize {
        match self.engine {
            Engine::Wgmma { .. } => self.workers() + 32,
            Engine::Persistent => 12 * 32,
            _ => self.workers(),
        }
    }

    pub fn stage_bytes(&self) -> usize {
        (self.rows + self.cols) * STEP * 2
    }

    /// The registers that a thread needs so as not to spill.
    fn registers(&self) -> usize {
        let sums = self.rows.max(16) * self.cols / self.workers();
        match self.engine {
            Engine::Stream { .. } => {
                (self.stages * self.rows).next_multiple_of(8)
                    + self.stages * self.cols
                    + 3 * self.cols / 4
                    + 24
            }
            Engine::Mma { .. } => sums + 88,
            Engine::Wgmma { .. } => (self.cols / 2 + 28).max(80),
            Engine::Persistent => (self.rows.div_ceil(128) * self.cols / 2 + 28).max(168),
        }
    }

    /// How many blocks a multiprocessor's registers hold. Each quarter of them serves every fourth warp.
    fn blocks_by_registers(&self) -> usize {
        let warps = REGISTERS / 4 / (32 * self.registers().next_multiple_of(8)) * 4;
        if self.registers() > 255 { 0 } else { warps.min(48) / (self.threads() / 32) }
    }
}

impl Matmul<'_> {
    /// Every tiling that can run on `target`, the most promising first.
    pub fn tilings(&self, target: &Target) -> Vec<Tiling> {
        let mut tilings = Vec::new();
        if self.rows <= MAX_PROLOGUE_ROWS {
            tilings.extend(self.stream_tilings());
        }
        if !self.has_prologue() {
            let mut tiled = if target.sm == Some(90) { self.wgmma_tilings(target) } else { Vec::new() };
            tiled.retain(|tiling| self.fits(tiling, target));
            tilings.extend(if tiled.is_empty() { self.mma_tilings(target) } else { tiled });
        }
        tilings.retain(|tiling| self.fits(tiling, target));
        // Where streaming is possible at all, it has the shortest path from its inputs to its results.
        let is_tiled = |tiling: &Tiling| !matches!(tiling.engine, Engine::Stream { .. });
        tilings.sort_by_cached_key(|tiling| (is_tiled(tiling), self.estimate_ns(tiling, target) as u64));
        tilings
    }

    fn fits(&self, tiling: &Tiling, target: &Target) -> bool {
        self.columns(tiling.cols).is_some()
            && (1..=tiling.blocks_by_registers()).contains(&tiling.resident_blocks)
            && self.shared_bytes(tiling) + SHARED_OVERHEAD <= target.shared_bytes + 1024
    }

    /// How many more steps a streaming block asks L2 for while its predecessor runs.
    pub(super) fn steps_ahead(&self, tiling: &Tiling, warps: usize, target: &Target) -> usize {
        let blocks = self.blocks(tiling).min(target.cores * tiling.resident_blocks);
        let step_bytes = blocks * warps * tiling.cols * STEP * self.dtype.bytes();
        ((AHEAD_NS * target.bandwidth) as usize / step_bytes)
            .min(self.steps().div_ceil(warps))
            .saturating_sub(tiling.stages)
    }

    pub(super) fn steps(&self) -> usize {
        self.depth.div_ceil(STEP)
    }

    fn stream_tilings(&self) -> impl Iterator<Item = Tiling> {
        let shapes = iproduct!([8, 16, 32, 64], [4, 8, 16], [1, 2, 3, 4]);
        shapes
            .filter(|&(cols, warps, stages)| {
                stages <= self.steps().div_ceil(warps) && STREAM_LOADS.contains(&(stages * cols / 4))
            })
            .map(|(cols, warps, stages)| {
                let (engine, rows) = (Engine::Stream { warps }, self.rows.next_power_of_two());
                let tiling = Tiling { engine, rows, cols, stages, resident_blocks: 0, sharers: 1 };
                Tiling { resident_blocks: tiling.blocks_by_registers().min(16), ..tiling }
            })
    }

    fn mma_tilings(&self, target: &Target) -> Vec<Tiling> {
        let shapes = [
            (16, 32, 1, 2),
            (16, 64, 1, 4),
            (16, 128, 1, 4),
            (32, 32, 2, 2),
            (32, 64, 2, 2),
            (32, 128, 1, 4),
        ];
        let tall_shapes =
            [(64, 32, 2, 2), (64, 64, 2, 2), (64, 128, 2, 4), (128, 64, 4, 2), (128, 128, 2, 2)];
        let tiling = |((rows, cols, warp_rows, warp_cols), resident_blocks)| {
            self.with_most_stages(Engine::Mma { warp_rows, warp_cols }, rows, cols, resident_blocks, target)
        };
        iproduct!(shapes.into_iter().chain(tall_shapes), [1, 2]).filter_map(tiling).collect()
    }

    fn wgmma_tilings(&self, target: &Target) -> Vec<Tiling> {
        // A mixed step seldom has more than a few outputs, which tall or shared tiles would pad.
        let is_sparse = extent(self.kernel) == Rows::Outputs;
        let tallest = if is_sparse { 128 } else { 256 };
        let whole = self.rows.next_multiple_of(if self.rows < 64 { 8 } else { 64 });
        let heights =
            [whole, 64, 128, 192, 256].into_iter().filter(|&rows| rows <= whole.min(tallest)).unique();
        let widths = [16, 32, 48, 64, 96, 128, 160, 192, 224, 256]
            .into_iter()
            .filter(|&cols| self.run(cols, 1).is_multiple_of(8));
        let splits = [1, 2, 3, 4, 6, 8].into_iter().filter(|&split| split == 1 || 2 * split <= self.steps());
        let tiling = |(rows, cols, split, resident_blocks)| {
            self.with_most_stages(Engine::Wgmma { split }, rows, cols, resident_blocks, target)
        };
        let persistent = iproduct!(heights.clone().filter(|&rows| rows != 192), widths.clone())
            .filter_map(|(rows, cols)| self.with_most_stages(Engine::Persistent, rows, cols, 1, target));
        let shared = |tiling: Tiling| {
            let can_share = !is_sparse
                && tiling.split() == 1
                && tiling.rows < self.rows
                && self.run(tiling.cols, 2).is_multiple_of(8);
            can_share.then_some(Tiling { sharers: 2, ..tiling })
        };
        let lone = iproduct!(heights, widths, splits, [1, 2, 3]).filter_map(tiling).chain(persistent);
        lone.flat_map(|tiling| [Some(tiling), shared(tiling)]).flatten().collect()
    }

    /// Gives the ring all of a block's share of shared memory, if that is enough to keep it busy.
    fn with_most_stages(
        &self,
        engine: Engine,
        rows: usize,
        cols: usize,
        resident_blocks: usize,
        target: &Target,
    ) -> Option<Tiling> {
        let budget = (target.shared_bytes + 1024) / resident_blocks - SHARED_OVERHEAD;
        let tiling = Tiling { engine, rows, cols, stages: 0, resident_blocks, sharers: 1 };
        let useful = if engine == Engine::Persistent {
            MOST_STAGES
        } else {
            self.steps().div_ceil(tiling.split()).clamp(3, MOST_STAGES)
        };
        (3..=useful)
            .rev()
            .map(|stages| Tiling { stages, ..tiling })
            .find(|tiling| self.shared_bytes(tiling) <= budget)
    }
}

impl Display for Tiling {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.engine {
            Engine::Stream { warps } => write!(f, "stream warps={warps}")?,
            Engine::Mma { warp_rows, warp_cols } => write!(f, "mma warps={warp_rows}x{warp_cols}")?,
            Engine::Wgmma { split } => write!(f, "wgmma split={split}")?,
            Engine::Persistent => write!(f, "persistent")?,
        }
        write!(
            f,
            " tile={}x{} stages={} resident={} sharers={}",
            self.rows, self.cols, self.stages, self.resident_blocks, self.sharers
        )
    }
}
