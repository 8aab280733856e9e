//! A borrowed matrix.

use std::ops::Range;

/// Rows that start `stride` floats apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub floats: &'a [f32],
    pub stride: usize,
}

impl<'a> Strided<'a> {
    #[inline(always)]
    pub fn get(self, row: usize, cols: Range<usize>) -> &'a [f32] {
        &self.floats[row * self.stride..][cols]
    }

    /// The matrix from this row and column on.
    pub fn skip(self, rows: usize, cols: usize) -> Self {
        Self { floats: &self.floats[rows * self.stride + cols..], ..self }
    }
}
