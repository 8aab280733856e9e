//! The matmul's inner loops.

use std::array;
use std::marker::PhantomData;

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

use super::PANELS;
use crate::buffer::prefetch;

/// The most rows in a tile. Their twelve sums leave four of AVX2's registers for the operands.
const TILE_ROWS: usize = 6;

/// How far ahead weights are requested. With a few rows of arithmetic between loads, the processor's own
/// prefetcher falls behind.
const PREFETCH_COLS: usize = 64;

/// How a panel stores each column.
pub trait Encoding {
    type Column<S: Simd>: Pod;

    fn widen<S: Simd>(simd: S, column: Self::Column<S>) -> [S::f32s; 2];
}

pub struct F32;

impl Encoding for F32 {
    type Column<S: Simd> = [S::f32s; 2];

    #[inline(always)]
    fn widen<S: Simd>(_: S, column: [S::f32s; 2]) -> [S::f32s; 2] {
        column
    }
}

pub struct Bf16;

impl Encoding for Bf16 {
    type Column<S: Simd> = S::u32s;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, pairs: S::u32s) -> [S::f32s; 2] {
        let low = simd.wrapping_dyn_shl_u32s(pairs, simd.splat_u32s(16));
        let high = simd.and_u32s(pairs, simd.splat_u32s(0xffff_0000));
        [cast(low), cast(high)]
    }
}

/// Some rows of `x` against [`PANELS`] panels.
pub struct Block<'a> {
    pub x: &'a [f32],
    pub cols: usize,
    pub panels: &'a [u8],
    pub sums: &'a mut [f32],
}

impl Block<'_> {
    pub fn multiply<E: Encoding>(self) {
        Arch::new().dispatch(Encoded::<E>(self, PhantomData));
    }
}

struct Encoded<'a, E>(Block<'a>, PhantomData<E>);

impl<E: Encoding> WithSimd for Encoded<'_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Block { x, cols, panels, sums } = self.0;
        let panels: &[E::Column<S>] = cast_slice(panels);
        let sums: &mut [Sums<S>] = cast_slice_mut(sums);
        let rows = sums.len();
        let (tiles, step) = (rows.div_ceil(TILE_ROWS), if rows <= 2 { PANELS / rows } else { 1 });
        for panel in (0..PANELS).step_by(step) {
            for index in 0..tiles {
                // Even shares, because a short last tile would wait on its own sums.
                let rows = rows * index / tiles..rows * (index + 1) / tiles;
                let (x, sums) = (&x[rows.start * cols..], &mut sums[rows]);
                match sums.len() {
                    1 => tile::<S, E, 1, PANELS>(simd, x, panels, panel, sums),
                    2 => tile::<S, E, 2, { PANELS / 2 }>(simd, x, panels, panel, sums),
                    3 => tile::<S, E, 3, 1>(simd, x, panels, panel, sums),
                    4 => tile::<S, E, 4, 1>(simd, x, panels, panel, sums),
                    5 => tile::<S, E, 5, 1>(simd, x, panels, panel, sums),
                    _ => tile::<S, E, TILE_ROWS, 1>(simd, x, panels, panel, sums),
                }
            }
        }
    }
}

/// One row's results for a block's panels.
type Sums<S> = [[<S as Simd>::f32s; 2]; PANELS];

/// Multiplies `ROWS` rows by `WIDTH` panels from `first` on, with every sum in a register.
#[inline(always)]
fn tile<S: Simd, E: Encoding, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    x: &[f32],
    panels: &[E::Column<S>],
    first: usize,
    out: &mut [Sums<S>],
) {
    let cols = panels.len() / PANELS;
    let x: [_; ROWS] = array::from_fn(|row| &x[row * cols..][..cols]);
    let panels: [_; WIDTH] = array::from_fn(|panel| &panels[(first + panel) * cols..][..cols]);
    let mut sums = [[[simd.splat_f32s(0.0); 2]; WIDTH]; ROWS];
    for col in 0..cols {
        for panel in 0..WIDTH {
            prefetch(panels[panel].as_ptr().wrapping_add(col + PREFETCH_COLS));
            let weights = E::widen(simd, panels[panel][col]);
            for row in 0..ROWS {
                let x = simd.splat_f32s(x[row][col]);
                for (sum, weights) in sums[row][panel].iter_mut().zip(weights) {
                    *sum = simd.mul_add_e_f32s(x, weights, *sum);
                }
            }
        }
    }
    for (out, sums) in out.iter_mut().zip(sums) {
        out[first..first + WIDTH].copy_from_slice(&sums);
    }
}
