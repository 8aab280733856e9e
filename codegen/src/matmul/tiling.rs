//! The ways that a matmul can be tiled on a target.

use std::fmt::{self, Display, Formatter};

use ingot_ir::fused::MAX_PROLOGUE_ROWS;
use ingot_ir::{DType, Target};
use itertools::{Itertools, iproduct};

use super::Matmul;

/// How much of a row one stage holds: of a weight's in a queue, and otherwise of an input's.
pub const STEP_BYTES: usize = 128;

/// Static shared memory, its alignment, and what the driver keeps, for each block.
const SHARED_OVERHEAD: usize = 3 * 1024;
const REGISTERS: usize = 64 * 1024;
const MOST_STAGES: usize = 12;
/// Narrower tiles take no less time for a step.
const NARROWEST_QUICK_TILE: usize = 32;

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
    Queue { warps: usize },
    Mma { warp_rows: usize, warp_cols: usize },
    Wgmma { groups: usize, split: usize, feeders: usize },
    Persistent { groups: usize },
}

impl Tiling {
    /// Whether a block's warps share out its depth, rather than its rows and columns.
    pub fn is_narrow(&self) -> bool {
        matches!(self.engine, Engine::Queue { .. })
    }

    pub fn is_persistent(&self) -> bool {
        matches!(self.engine, Engine::Persistent { .. })
    }

    /// How many blocks share out one tile's depth.
    pub fn split(&self) -> usize {
        match self.engine {
            Engine::Wgmma { split, .. } => split,
            _ => 1,
        }
    }

    /// The threads that run the epilogue.
    pub fn workers(&self) -> usize {
        match self.engine {
            Engine::Queue { warps } => 32 * warps,
            Engine::Mma { warp_rows, warp_cols } => 32 * warp_rows * warp_cols,
            Engine::Wgmma { groups, .. } => 128 * groups,
            Engine::Persistent { groups } => self.threads() - 32 - 128 * groups,
        }
    }

    pub fn threads(&self) -> usize {
        match self.engine {
            Engine::Wgmma { feeders, .. } => self.workers() + 32 * feeders,
            Engine::Persistent { .. } => 12 * 32,
            _ => self.workers(),
        }
    }
}

impl Matmul<'_> {
    /// Every tiling that can run on `target`, the most promising first.
    pub fn tilings(&self, target: &Target) -> Vec<Tiling> {
        let mut tilings = Vec::new();
        let is_fp8 = self.dtype == DType::E4M3;
        if self.rows <= MAX_PROLOGUE_ROWS && !is_fp8 && !self.is_invariant() {
            tilings.extend(self.queue_tilings(target));
        }
        if !self.has_prologue() && (!is_fp8 || target.multiplies_fp8()) {
            let mut tiled = match target.sm {
                Some(90) => self.wgmma_tilings(target),
                _ => Vec::new(),
            };
            // For invariance, one kind of instruction sums the same parts of the depth in order.
            let split = self.is_invariant().then(|| self.invariant_split(target));
            tiled.retain(|tiling| {
                self.fits(tiling, target) && split.is_none_or(|split| split == tiling.split())
            });
            tilings.extend(if tiled.is_empty() && !self.promotes() {
                self.mma_tilings(target)
            } else {
                tiled
            });
        }
        tilings.retain(|tiling| self.fits(tiling, target));
        // A queue has the shortest path from its inputs to its results, which counts until experts are many.
        let is_short = self.experts.is_none_or(|experts| experts.are_few() || target.sm != Some(90));
        tilings
            .sort_by_cached_key(|tiling| (tiling.is_narrow() != is_short, self.price(tiling, target) as u64));
        tilings
    }

    /// Every bucket must split alike. A deep and narrow matmul gains more by that in small ones than it loses in large.
    fn invariant_split(&self, target: &Target) -> usize {
        let is_narrow = self.cols <= NARROWEST_QUICK_TILE * target.cores && self.experts.is_none();
        if is_narrow && self.depth >= 2 * self.cols.max(2 * STEP_BYTES) { 2 } else { 1 }
    }

    fn fits(&self, tiling: &Tiling, target: &Target) -> bool {
        self.columns(tiling.cols).is_some()
            && (1..=self.blocks_by_registers(tiling)).contains(&tiling.resident_blocks)
            && self.shared_bytes(tiling) + self.shared_overhead() <= target.shared_bytes + 1024
    }

    fn shared_overhead(&self) -> usize {
        SHARED_OVERHEAD + self.experts.map_or(0, |experts| experts.static_shared_bytes())
    }

    /// The registers that a thread needs so as not to spill.
    fn registers(&self, tiling: &Tiling) -> usize {
        let Tiling { rows, cols, .. } = *tiling;
        let (widening, factors) = (self.dtype.bits() / self.weight.dtype().bits(), self.weight.factors.len());
        let to_gather = |registers| if self.experts.is_some() { registers } else { 0 };
        match tiling.engine {
            Engine::Queue { warps } => {
                let held = (cols * self.factor_spans(warps)).div_ceil(32 * warps) * factors;
                let sums = cols / 4 * if factors > 0 { 2 } else { 1 };
                let addresses = cols / 2 + rows * widening / 2;
                32 + to_gather(8) + 8 * widening.ilog2() as usize + addresses + sums + held
            }
            Engine::Mma { warp_cols, .. } => {
                let to_widen = if self.widens() { 32 + cols / warp_cols / 8 * (3 + factors) } else { 0 };
                88 + to_gather(24) + to_widen + rows * cols / tiling.workers()
            }
            Engine::Wgmma { groups, .. } | Engine::Persistent { groups } => {
                let held = if self.widens() {
                    rows / 2 + 20 + 4 * factors
                } else if self.promotes() {
                    cols + 12
                } else {
                    rows.div_ceil(64 * groups) * cols / 2
                };
                (held + 28 + to_gather(8)).max(if tiling.is_persistent() { 168 } else { 80 })
            }
        }
    }

    /// How many blocks a multiprocessor's registers hold. Each quarter of them serves every fourth warp.
    fn blocks_by_registers(&self, tiling: &Tiling) -> usize {
        let registers = self.registers(tiling);
        let warps = REGISTERS / 4 / (32 * registers.next_multiple_of(8)) * 4;
        if registers > 255 { 0 } else { warps.min(48) / (tiling.threads() / 32) }
    }

    /// How much of the depth one stage holds.
    pub(super) fn step(&self, engine: Engine) -> usize {
        match engine {
            Engine::Queue { .. } => 8 * STEP_BYTES / self.weight.dtype().bits(),
            Engine::Wgmma { .. } | Engine::Persistent { .. } if self.widens() => {
                2 * STEP_BYTES / self.dtype.bytes()
            }
            _ => STEP_BYTES / self.dtype.bytes(),
        }
    }

    pub(super) fn steps(&self, engine: Engine) -> usize {
        self.depth.div_ceil(self.step(engine))
    }

    pub(super) fn stage_bytes(&self, tiling: &Tiling) -> usize {
        (tiling.rows * self.dtype.bits() + tiling.cols * self.weight.dtype().bits())
            * self.step(tiling.engine)
            / 8
    }

    fn queue_tilings(&self, target: &Target) -> impl Iterator<Item = Tiling> {
        let shapes = iproduct!([16, 32, 48, 64], [4, 8, 12, 16], [1, 2, 3, 4, 6, 8]);
        shapes.filter_map(move |(cols, warps, stages)| {
            let (engine, rows) = (Engine::Queue { warps }, self.rows.next_power_of_two());
            let steps = self.steps(engine).div_ceil(warps);
            let tiling = Tiling { engine, rows, cols, stages, resident_blocks: 0, sharers: 1 };
            let by_memory =
                (target.shared_bytes + 1024) / (self.shared_bytes(&tiling) + self.shared_overhead());
            let resident_blocks = self.blocks_by_registers(&tiling).min(by_memory).min(16);
            ((steps.min(2)..=steps).contains(&stages) && (warps <= 4 || warps <= self.steps(engine)))
                .then_some(Tiling { resident_blocks, ..tiling })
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
        // Warps that stand in one column would each widen the same weights.
        let slim_shapes = [(64, 128, 1, 4), (128, 128, 1, 8)].into_iter().filter(|_| self.widens());
        iproduct!(shapes.into_iter().chain(slim_shapes).chain(tall_shapes), [1, 2])
            .filter_map(tiling)
            .collect()
    }

    fn wgmma_tilings(&self, target: &Target) -> Vec<Tiling> {
        // Tall or shared tiles would pad a few rows.
        let tallest = if self.is_sparse() || self.promotes() { 128 } else { 256 };
        let whole = self.rows.next_multiple_of(if self.rows < 64 { 8 } else { 64 });
        let heights =
            [whole, 64, 128, 192, 256].into_iter().filter(|&rows| rows <= whole.min(tallest)).unique();
        let widths = [16, 32, 48, 64, 96, 128, 160, 192, 224, 256]
            .into_iter()
            .filter(|&cols: &usize| cols.is_power_of_two() || self.experts.is_none())
            .filter(|&cols| {
                self.run(cols, 1).is_multiple_of(8) && (cols.is_multiple_of(64) || !self.widens())
            })
            // A warp holds the scales of eight runs, each of whole fragments.
            .filter(|&cols| {
                !self.promotes()
                    || (self.scale_run(cols).is_multiple_of(8) && cols <= 8 * self.scale_run(cols))
            });
        let groups = |rows: usize, cols: usize| if self.widens() { cols / 64 } else { rows.div_ceil(64) };
        // One warp cannot gather a tall tile's rows as fast as they are multiplied.
        let feeders = |rows| if self.experts.is_some() && rows >= 128 { 4 } else { 1 };
        let splits = [1, 2, 3, 4, 6, 8].into_iter().filter(|&split| {
            split == 1 || 2 * split <= self.steps(Engine::Wgmma { groups: 1, split, feeders: 1 })
        });
        let tiling = |(rows, cols, split, resident_blocks)| {
            self.with_most_stages(
                Engine::Wgmma { groups: groups(rows, cols), split, feeders: feeders(rows) },
                rows,
                cols,
                resident_blocks,
                target,
            )
        };
        let persistent = iproduct!(heights.clone(), widths.clone())
            .filter(|&(rows, cols)| if self.widens() { cols <= 128 } else { rows != 192 })
            .filter_map(|(rows, cols)| {
                self.with_most_stages(
                    Engine::Persistent { groups: groups(rows, cols).min(2) },
                    rows,
                    cols,
                    1,
                    target,
                )
            });
        let shared = |tiling: Tiling| {
            let can_share = !self.is_sparse()
                && !self.widens()
                && self.experts.is_none()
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
        let budget = (target.shared_bytes + 1024) / resident_blocks - self.shared_overhead();
        let tiling = Tiling { engine, rows, cols, stages: 0, resident_blocks, sharers: 1 };
        let useful = if tiling.is_persistent() {
            MOST_STAGES
        } else {
            self.steps(engine).div_ceil(tiling.split()).clamp(3, MOST_STAGES)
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
            Engine::Mma { warp_rows, warp_cols } => write!(f, "mma warps={warp_rows}x{warp_cols}")?,
            Engine::Queue { warps } => write!(f, "queue warps={warps}")?,
            Engine::Wgmma { split, .. } => write!(f, "wgmma split={split}")?,
            Engine::Persistent { .. } => write!(f, "persistent")?,
        }
        write!(
            f,
            " tile={}x{} stages={} resident={} sharers={}",
            self.rows, self.cols, self.stages, self.resident_blocks, self.sharers
        )
    }
}
