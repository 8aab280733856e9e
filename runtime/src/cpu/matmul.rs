//! Shares out a `linear` among the threads.
//!
//! A task takes a *band* of rows and a *stretch* of the product's columns from its prologue to its epilogue,
//! so that neither the widened input nor the sums leave the core.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use ingot_cpu_kernels::linear::TILE_ROWS;
use ingot_cpu_kernels::{Buffer, Scratch, Strided, Threads};
use ingot_ir::Value;
use num_integer::gcd;

use super::factor::Factor;
use super::frame::Frame;

use super::program::{Fusion, Program, Tile};
use super::staging::{Layout, Slab, Slot};

/// The most rows in a band: few enough to stay in a core's own cache while the weights stream past.
const BAND_ROWS: usize = 8 * TILE_ROWS;

/// The sums in a task. With few rows that is many columns, and so long streams from memory.
const TASK_SUMS: usize = BAND_ROWS * 256;

/// Fewer multiplications than this are not worth another thread.
const THREAD_WORK: usize = 1 << 15;

pub struct Matmul {
    prologue: Program,
    epilogues: Vec<Program>,
    staged: Layout,
    input: Slot,
    weight: Factor,
}

impl Matmul {
    pub fn new(fusion: &Fusion, linear: Value) -> Result<Self> {
        let operands = &fusion.function[linear].operands;
        let weight = Factor::new(fusion.function, operands[1])?;
        let (packing, mut staged) = (weight.packing, Layout::default());
        let input = staged.slot(operands[0], packing.input_type(), packing.input_cols());
        let epilogues = fusion.epilogues(&mut staged)?;
        Ok(Self { prologue: fusion.staging(&staged)?, epilogues, staged, input, weight })
    }

    /// The size of each thread's buffer.
    pub fn staged_bytes(&self) -> usize {
        self.staged.bytes(BAND_ROWS)
    }

    /// `buffers` has one for each thread.
    pub fn run(&self, frame: Frame, rows: usize, buffers: &mut [Buffer], threads: &mut Threads) {
        let cols: usize = self.epilogues.iter().map(Program::tapped_cols).sum();
        let band_rows = rows.div_ceil(rows.div_ceil(BAND_ROWS)).next_multiple_of(TILE_ROWS).min(rows);
        let bands = rows.div_ceil(band_rows);
        let useful_threads =
            (rows * cols * self.weight.depth()).div_ceil(THREAD_WORK).clamp(1, threads.count());
        let stretches =
            (band_rows * cols).div_ceil(TASK_SUMS).next_multiple_of(useful_threads.div_ceil(bands));

        let staged_bands: Vec<_> = buffers.iter().map(|_| AtomicUsize::new(usize::MAX)).collect();
        threads.run(bands * stretches, &|task, scratch| {
            let (band, stretch) = (task / stretches, task % stretches);
            let rows = band * band_rows..rows.min((band + 1) * band_rows);
            let slab = self.staged.slab(rows.clone(), &buffers[scratch.thread]);
            if staged_bands[scratch.thread].swap(band, Relaxed) != band {
                // SAFETY: this program stores only to the slab, which is this thread's own.
                unsafe {
                    self.prologue.run(
                        frame,
                        &slab,
                        &self.prologue.whole(rows.clone()),
                        &[],
                        &mut scratch.registers,
                    )
                };
            }
            // The epilogues' columns lie end to end, and a stretch may cross from one to the next.
            let mut edges = [stretch, stretch + 1].map(|edge| edge * cols / stretches);
            for epilogue in &self.epilogues {
                let [start, end] = edges.map(|col| self.nearest_part(epilogue, col));
                if start < end {
                    // SAFETY: neighbouring tasks agree on the edges between them, so no two share a tile.
                    unsafe {
                        self.run_tile(
                            frame,
                            &slab,
                            epilogue,
                            &Tile { rows: rows.clone(), parts: start..end },
                            scratch,
                        )
                    };
                }
                edges = edges.map(|col| col.saturating_sub(epilogue.tapped_cols()));
            }
        });
    }

    /// The edge between parts that is nearest to one of an epilogue's columns, and wastes no work.
    fn nearest_part(&self, epilogue: &Program, col: usize) -> usize {
        let (cols, parts, grain) = (epilogue.tapped_cols(), epilogue.parts, self.weight.packing.grain());
        if col >= cols {
            return parts;
        }
        let step = grain / gcd(grain, epilogue.taps[0].width / parts);
        ((col * parts + cols * step / 2) / (cols * step) * step).min(parts)
    }

    /// # Safety
    ///
    /// As for [`Program::run`].
    unsafe fn run_tile(
        &self,
        frame: Frame,
        slab: &Slab,
        epilogue: &Program,
        tile: &Tile,
        scratch: &mut Scratch,
    ) {
        let input = slab.matrix(self.input);
        let columns = || epilogue.taps.iter().map(|&tap| epilogue.columns(tap, &tile.parts));
        let len = |cols: Range<usize>| tile.rows.len() * self.weight.packing.whole_panels(cols).len();
        let mut unused = scratch.sums.take(columns().map(len).sum());
        let multiply = |cols: Range<usize>| {
            let sums = unused.split_off_mut(..len(cols.clone())).unwrap_or_default();
            self.weight.multiply(frame, input, cols, sums)
        };
        let taps: Vec<Strided> = columns().map(multiply).collect();
        // SAFETY: the caller's promise.
        unsafe { epilogue.run(frame, slab, tile, &taps, &mut scratch.registers) };
    }
}
