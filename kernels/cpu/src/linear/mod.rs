//! `x · wᵀ` over weights that are packed into panels as they load.

mod quantised;

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use ingot_ir::{DType, e4m3};
use rayon::prelude::*;

pub use self::quantised::Groups;
pub use crate::panel::TILE_ROWS;
use crate::panel::encoding::{Bf16Dots, Bf16Pairs, F16, F32};
use crate::panel::{Product, tile_panels};
use crate::{Buffer, InstructionSet, Strided};

/// Fills bytes with a range of a matrix's rows, row-major and in the matrix's type.
pub type ReadRows<'a> = dyn Fn(Range<usize>, &mut [u8]) -> Result<()> + Sync + 'a;

/// How a matrix is laid out for one instruction set.
#[derive(Clone, Copy)]
pub struct Packing {
    instructions: InstructionSet,
    dtype: DType,
    rows: usize,
    cols: usize,
    panel_rows: usize,
    block_cols: usize,
}

impl Packing {
    pub fn new(instructions: InstructionSet, dtype: DType, rows: usize, cols: usize) -> Self {
        let block_cols = match dtype {
            DType::BF16 => 2,
            DType::E4M3 => 4,
            DType::U4 => 8,
            _ => 1,
        };
        Self { instructions, dtype, rows, cols, panel_rows: instructions.traits().lanes, block_cols }
    }

    pub fn bytes(self) -> usize {
        self.rows.div_ceil(self.panel_rows) * self.panel_bytes()
    }

    /// The type that `x` must be stored in.
    pub fn input_type(self) -> DType {
        let is_dotted = self.dtype == DType::BF16 && self.instructions.traits().dots_pairs;
        if is_dotted { DType::BF16 } else { DType::F32 }
    }

    /// The columns that `x` must have. Those beyond the matrix's must be zero.
    pub fn input_cols(self) -> usize {
        self.cols.next_multiple_of(self.block_cols)
    }

    /// No work is wasted on a range of rows that starts and ends on multiples of this.
    pub fn grain(self) -> usize {
        self.panel_rows * tile_panels(self.instructions.traits().registers)
    }

    /// The rows of all the panels that hold some of `rows`.
    pub fn whole_panels(self, rows: Range<usize>) -> Range<usize> {
        rows.start - rows.start % self.panel_rows..rows.end.next_multiple_of(self.panel_rows)
    }

    /// The columns that a panel keeps together for each row.
    pub fn block_cols(self) -> usize {
        self.block_cols
    }

    fn bytes_of(self, cols: usize) -> usize {
        cols * self.dtype.bits() / 8
    }

    fn panel_bytes(self) -> usize {
        self.panel_rows * self.bytes_of(self.input_cols())
    }
}

pub struct PackedMatrix {
    packing: Packing,
    panels: Buffer,
}

impl PackedMatrix {
    /// `panels` must hold [`Packing::bytes`].
    pub fn new(packing: Packing, mut panels: Buffer, read: &ReadRows) -> Result<Self> {
        let Packing { rows, cols, panel_rows, block_cols, .. } = packing;
        let (row_bytes, padded_bytes) = (packing.bytes_of(cols), packing.bytes_of(packing.input_cols()));
        let all = panels.get_mut::<u8>(0..packing.bytes()).par_chunks_mut(packing.panel_bytes());
        all.enumerate().try_for_each(|(index, panel)| {
            let rows = index * panel_rows..rows.min((index + 1) * panel_rows);
            let mut words = vec![0u32; panel.len() / 4];
            let bytes: &mut [u8] = cast_slice_mut(&mut words);
            read(rows.clone(), &mut bytes[..rows.len() * row_bytes])?;
            if padded_bytes > row_bytes {
                pad_rows(bytes, row_bytes, padded_bytes);
            }
            match packing.bytes_of(block_cols) {
                2 => transpose::<u16>(cast_slice(bytes), panel_rows, cast_slice_mut(panel)),
                _ => transpose::<u32>(cast_slice(bytes), panel_rows, cast_slice_mut(panel)),
            }
            anyhow::Ok(())
        })?;
        Ok(Self { packing, panels })
    }

    /// Unpacks a row from column `first` on, so that tied embeddings need no second copy.
    pub fn read_row(&self, row: usize, first: usize, out: &mut [f32]) {
        let Packing { dtype, panel_rows, block_cols, .. } = self.packing;
        let panel = self.panels_of(self.packing.whole_panels(row..row + 1));
        for (col, out) in (first..).zip(out) {
            let at = (col / block_cols * panel_rows + row % panel_rows) * block_cols + col % block_cols;
            *out = match dtype {
                DType::BF16 => cast_slice::<_, bf16>(panel)[at].to_f32(),
                DType::F16 => cast_slice::<_, f16>(panel)[at].to_f32(),
                DType::F32 | DType::I32 => cast_slice(panel)[at],
                DType::E4M3 => e4m3::decode(panel[at]),
                DType::U4 => {
                    (cast_slice::<_, u32>(panel)[at / 8] >> (4 * DType::NIBBLES[at % 8]) & 15) as f32
                }
                DType::E2M1 => unreachable!("only activations are e2m1"),
            };
        }
    }

    /// Multiplies some of this matrix's [whole panels](Packing::whole_panels) by as many rows of `x` as
    /// `sums` has room for.
    pub fn multiply(&self, x: Strided, rows: Range<usize>, sums: &mut [f32]) {
        let packing @ Packing { instructions, dtype, block_cols, .. } = self.packing;
        let x_rows = sums.len() / rows.len();
        let product = Product {
            x,
            rows: x_rows,
            blocks: packing.input_cols() / block_cols,
            panels: self.panels_of(rows.clone()),
            panel_bytes: packing.panel_bytes(),
            // With less arithmetic between loads, the processor's own prefetcher does better.
            lookahead: (x_rows > 2).then_some(packing.panel_bytes() as isize),
            sums,
            sums_stride: rows.len(),
            accumulates: false,
        };
        match dtype {
            DType::BF16 if packing.input_type() == DType::BF16 => product.run::<Bf16Dots>(instructions),
            DType::BF16 => product.run::<Bf16Pairs>(instructions),
            DType::F16 => product.run::<F16>(instructions),
            DType::E4M3 | DType::U4 => self.multiply_codes(x, rows, None, product.sums),
            DType::F32 | DType::I32 => product.run::<F32>(instructions),
            DType::E2M1 => unreachable!("only activations are e2m1"),
        }
    }

    fn panels_of(&self, rows: Range<usize>) -> &[u8] {
        let offset = |row: usize| row / self.packing.panel_rows * self.packing.panel_bytes();
        self.panels.get(offset(rows.start)..offset(rows.end))
    }
}

/// Spreads rows of `from` bytes out to `to` bytes, with zeros between them.
fn pad_rows(bytes: &mut [u8], from: usize, to: usize) {
    for row in (0..bytes.len() / to).rev() {
        bytes.copy_within(row * from..(row + 1) * from, row * to);
        bytes[row * to + from..(row + 1) * to].fill(0);
    }
}

fn transpose<T: Pod>(rows: &[T], count: usize, panel: &mut [T]) {
    for (lane, row) in rows.chunks_exact(rows.len() / count).enumerate() {
        for (block, &value) in panel.chunks_exact_mut(count).zip(row) {
            block[lane] = value;
        }
    }
}
