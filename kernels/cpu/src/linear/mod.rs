//! `x · wᵀ` over weights that are packed as they load.
//!
//! A *panel* holds as many of the weight's rows as fill two vectors, transposed, so that one load gives a
//! column's worth of them. Each result is then one lane's running sum from first column to last, whatever
//! the shape of the tile that computes it.

mod tile;

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ingot_ir::DType;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use self::tile::{Bf16, Block, F32};
use crate::{Buffer, Threads, convert};

/// Panels in one task. A lone row of `x` reads them side by side, to keep enough sums in flight.
const PANELS: usize = 4;

/// Rows of `x` in one task: few enough to stay in a core's own cache while the weights stream past.
pub const BLOCK_ROWS: usize = 48;

/// Fills bytes with a range of a matrix's rows, row-major and in the matrix's type.
pub type ReadRows<'a> = dyn Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync + 'a;

pub struct PackedMatrix {
    panels: Buffer,
    dtype: DType,
    rows: usize,
    cols: usize,
    panel_rows: usize,
}

impl PackedMatrix {
    pub fn new(dtype: DType, rows: usize, cols: usize, read: &ReadRows) -> Result<Self> {
        let (panel_rows, row_bytes) = (panel_rows(), cols * dtype.bytes());
        let mut panels = Buffer::new(padded_rows(rows) * row_bytes)?;
        panels.prefer_huge_pages();
        let filled = panels.get_mut::<u8>(0..rows.next_multiple_of(panel_rows) * row_bytes);
        filled.par_chunks_mut(panel_rows * row_bytes).enumerate().try_for_each(|(index, panel)| {
            let rows = index * panel_rows..rows.min((index + 1) * panel_rows);
            let mut words = vec![0u32; panel.len() / 4];
            read(rows.clone(), &mut cast_slice_mut(&mut words)[..rows.len() * row_bytes])?;
            match dtype.bytes() {
                2 => transpose::<u16>(dtype, cast_slice(&words), cols, cast_slice_mut(panel)),
                _ => transpose::<u32>(dtype, &words, cols, cast_slice_mut(panel)),
            }
            anyhow::Ok(())
        })?;
        Ok(Self { panels, dtype, rows, cols, panel_rows })
    }

    /// Unpacks one row, so that tied embeddings need no second copy.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let len = self.panel_rows * self.cols;
        let panel = row / self.panel_rows * len..(row / self.panel_rows + 1) * len;
        let slot = slot(self.dtype, row % self.panel_rows, self.panel_rows);
        for (out, at) in out.iter_mut().zip(panel.skip(slot).step_by(self.panel_rows)) {
            *out = match self.dtype {
                DType::BF16 => self.panels.get::<half::bf16>(at..at + 1)[0].to_f32(),
                DType::F16 => self.panels.get::<half::f16>(at..at + 1)[0].to_f32(),
                DType::F32 | DType::I32 => self.panels.get(at..at + 1)[0],
            };
        }
    }

    /// Writes a row of f32 to `out` for each row of `x`, [`padded_rows`] floats apart.
    pub fn multiply(&self, x: &[f32], out: &mut Buffer, threads: &mut Threads) {
        let (stride, width) = (padded_rows(self.rows), PANELS * self.panel_rows);
        let (groups, group_bytes) = (stride / width, width * self.cols * self.dtype.bytes());
        let rows = x.len() / self.cols;
        threads.run(rows.div_ceil(BLOCK_ROWS) * groups, &|task, scratch| {
            let (first, group) = (task / groups * BLOCK_ROWS, task % groups);
            let rows = first..rows.min(first + BLOCK_ROWS);
            let x = &x[rows.start * self.cols..rows.end * self.cols];
            let mut panels = self.panels.get(group * group_bytes..(group + 1) * group_bytes);
            let widened_len = if self.dtype == DType::F16 { width * self.cols } else { 0 };
            let (sums, widened) =
                scratch.floats(rows.len() * width + widened_len).split_at_mut(rows.len() * width);
            if self.dtype == DType::F16 {
                convert::widen(DType::F16, panels, widened);
                panels = cast_slice(widened);
            }
            let block = Block { x, cols: self.cols, panels, sums };
            match self.dtype {
                DType::BF16 => block.multiply::<Bf16>(),
                _ => block.multiply::<F32>(),
            }
            for (row, sums) in rows.zip(sums.chunks_exact(width)) {
                let start = row * stride + group * width;
                // SAFETY: `out` is borrowed exclusively, and no other task has this row and this group.
                unsafe { out.claim(start..start + width) }.copy_from_slice(sums);
            }
        });
    }
}

/// A weight's row count, once it is padded to whole tasks.
pub fn padded_rows(rows: usize) -> usize {
    rows.next_multiple_of(PANELS * panel_rows())
}

fn panel_rows() -> usize {
    struct Lanes;
    impl WithSimd for Lanes {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    2 * Arch::new().dispatch(Lanes)
}

/// Where a row lies within each column of its panel. In bf16 the two vectors interleave, so that a shift
/// widens one and a mask the other.
fn slot(dtype: DType, row: usize, panel_rows: usize) -> usize {
    let lanes = panel_rows / 2;
    if dtype == DType::BF16 { row % lanes * 2 + row / lanes } else { row }
}

fn transpose<T: Pod>(dtype: DType, rows: &[T], cols: usize, panel: &mut [T]) {
    let panel_rows = panel.len() / cols;
    for (index, row) in rows.chunks_exact(cols).enumerate() {
        let slot = slot(dtype, index, panel_rows);
        for (column, &value) in panel.chunks_exact_mut(panel_rows).zip(row) {
            column[slot] = value;
        }
    }
}
