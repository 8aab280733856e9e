//! Reads a stored tensor through a view.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use ingot_ir::{DType, Type, e4m3};

use super::elements::encode;
use super::stored::{Stored, StoredMatrix};
use super::{Packing, View};

/// A view whose tensor has the shape and type that it needs.
pub struct Viewed<'a> {
    view: View,
    matrix: StoredMatrix<'a>,
    /// The stored column behind each column of packed codes.
    columns: Cow<'a, [usize]>,
}

impl<'a> Viewed<'a> {
    /// The view's result has `rows` rows of type `ty`. A view that sorts columns takes this `order`.
    pub fn new(
        tensor: &'a Stored,
        view: View,
        rows: usize,
        ty: Type,
        order: Option<&'a [usize]>,
    ) -> Result<Self> {
        let (Type { dtype, cols, .. }, stored) = (ty, |rows, cols, dtype| tensor.matrix(rows, cols, dtype));
        let view = if let View::Sorted(packing) = view { View::Packed(packing) } else { view };
        let columns = match (order, view) {
            (Some(order), _) => order.into(),
            (None, View::Packed(_)) => (0..cols).collect(),
            (None, _) => Cow::default(),
        };
        let matrix = match view {
            View::GroupOrder => stored(1, cols, DType::I32)?,
            View::Whole => stored(rows, cols, dtype)?,
            View::Transposed => stored(cols, rows, dtype)?.transposed(),
            View::FromRow(first) => {
                stored(usize::from(first) + rows, cols, dtype)?.without_rows(first.into())
            }
            View::Repeated(times) => stored(rows.div_ceil(times.into()), cols, dtype)?,
            View::Flat if rows > 1 && cols == 1 => tensor.flattened(rows)?.transposed(),
            View::Flat | View::CacheScale => tensor.flattened(cols)?,
            View::Fp8Codes => stored(rows, cols, DType::F32)?,
            View::Fp8Scales => stored(rows * cols, tensor.shape.last().copied().unwrap_or(1), DType::F32)?,
            View::Packed(Packing::AlongRows) => stored(rows, cols.div_ceil(8), DType::I32)?,
            View::Packed(Packing::AcrossRows) => stored(rows.div_ceil(8), cols, DType::I32)?,
            View::Packed(Packing::GptqCodes) => stored(cols.div_ceil(8), rows, DType::I32)?.transposed(),
            View::Packed(_) | View::Sorted(_) => stored(cols, rows.div_ceil(8), DType::I32)?.transposed(),
        };
        Ok(Self { view, matrix, columns })
    }

    /// Fills `into` with these rows, in type `ty`.
    pub fn read(&self, ty: Type, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        let Self { view, matrix, columns } = self;
        let mut each_row = |values: &dyn Fn(usize) -> Vec<f32>| {
            let rows = rows.clone().zip(into.chunks_mut(ty.row_bytes()));
            rows.for_each(|(row, into)| encode(ty.dtype, &values(row), into));
        };
        match *view {
            View::Repeated(times) => each_row(&|row| matrix.row(row / usize::from(times))),
            View::Fp8Codes => each_row(&|row| {
                let mut values = matrix.row(row);
                let scale = fp8_scale(&values);
                values.iter_mut().for_each(|value| *value /= scale);
                values
            }),
            View::Fp8Scales => {
                each_row(&|row| (0..ty.cols).map(|col| fp8_scale(&matrix.row(row * ty.cols + col))).collect())
            }
            View::GroupOrder => each_row(&|_| columns.iter().map(|&col| col as f32).collect()),
            View::Packed(packing) if ty.dtype == DType::U4 => repack(matrix, packing, columns, rows, into),
            View::Packed(packing) => {
                each_row(&|row| columns.iter().map(|&col| code(matrix, packing, row, col) as f32).collect());
            }
            _ => return matrix.read(ty, rows, into),
        }
        Ok(())
    }
}

fn fp8_scale(row: &[f32]) -> f32 {
    // Sizes order as their bits do, and an integer maximum vectorises.
    let peak = row.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
    (f32::from_bits(peak) / e4m3::MAX).max(e4m3::LEAST_SCALE)
}

#[inline]
fn code(words: &StoredMatrix, packing: Packing, row: usize, col: usize) -> u32 {
    let (word, nibble) = match packing {
        Packing::AlongRows | Packing::GptqCodes => (words.word(row, col / 8), col % 8),
        Packing::Awq => (words.word(row / 8, col), row % 8 / 2 + row % 2 * 4),
        _ => (words.word(row / 8, col), row % 8),
    };
    (word >> (4 * nibble)).wrapping_add((packing == Packing::GptqZerosLessOne).into()) & 15
}

/// Works in bands of rows, so that each cache line of a transposed matrix is fetched once.
fn repack(words: &StoredMatrix, packing: Packing, columns: &[usize], rows: Range<usize>, into: &mut [u8]) {
    const BAND: usize = 128;
    let (into, width) = (into.as_chunks_mut().0, columns.len() / 8);
    for (first, band) in rows.step_by(BAND).zip(into.chunks_mut(BAND * width)) {
        for word in 0..width {
            for (row, into) in (first..).zip(band[word..].iter_mut().step_by(width)) {
                let placed =
                    |i: usize| code(words, packing, row, columns[8 * word + i]) << (4 * DType::NIBBLES[i]);
                *into = (0..8).map(placed).sum::<u32>().to_le_bytes();
            }
        }
    }
}
