//! `x · wᵀ` for FP8 and 4-bit weights.
//!
//! A few rows of `x` meet each weight as it is dequantised in a register. For more, a few panels at a time are
//! dequantised into f32 ones. Either way a result is the same sum of the same products.

use std::array;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use ingot_ir::DType;

use super::PackedMatrix;
use crate::Strided;
use crate::buffer::prefetch;
use crate::panel::Product;
use crate::panel::encoding::{Bf16Pairs, Encoding, F16, F32};
use crate::simd::{Kernel, Simd, map_lanes};

/// The panels that are dequantised together. Their scales, offsets and sums fill AVX2's registers.
const WIDTH: usize = 4;

/// The arithmetic between loads hides the streams from the processor's own prefetcher.
const BLOCKS_AHEAD: usize = 32;

/// With more rows of `x`, it is quicker to dequantise once and keep the result.
const MOST_DIRECT_ROWS: usize = 2;

/// The scales and zeros of a matrix of codes, which have a column for each `size` of its own.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    /// A multiple of [`super::Packing::block_cols`], unless a row is one group.
    pub size: usize,
    pub scales: &'a PackedMatrix,
    pub zeros: Option<&'a PackedMatrix>,
}

/// How the few codes in each lane's word become floats.
trait Codes {
    const COLUMNS: usize;
    /// What those floats must be multiplied by.
    const GAIN: f32;
    /// The zero of a group that has none stored.
    const CENTRE: f32;

    fn widen(word: i32, column: usize) -> f32;
}

struct Fp8;

impl Codes for Fp8 {
    const COLUMNS: usize = 4;
    const GAIN: f32 = (1u128 << 120) as f32;
    const CENTRE: f32 = 0.0;

    /// Moves the code's fields to those of an f32.
    #[inline(always)]
    fn widen(word: i32, column: usize) -> f32 {
        f32::from_bits((word << (24 - 8 * column) >> 4) as u32 & 0x87f0_0000)
    }
}

struct Nibbles;

impl Codes for Nibbles {
    const COLUMNS: usize = 8;
    const GAIN: f32 = 1.0;
    const CENTRE: f32 = 8.0;

    #[inline(always)]
    fn widen(word: i32, column: usize) -> f32 {
        (word as u32 >> (4 * DType::NIBBLES[column]) & 15) as i32 as f32
    }
}

impl PackedMatrix {
    /// [`Self::multiply`] for a matrix of codes.
    pub fn multiply_codes(&self, x: Strided, rows: Range<usize>, groups: Option<Groups>, sums: &mut [f32]) {
        match self.packing.dtype {
            DType::U4 => {
                Quantised::<Nibbles> { matrix: self, groups, codes: PhantomData }.multiply(x, rows, sums)
            }
            _ => Quantised::<Fp8> { matrix: self, groups, codes: PhantomData }.multiply(x, rows, sums),
        }
    }

    fn some_panels(&self, panels: [usize; WIDTH]) -> Panels<'_> {
        let lanes = self.packing.panel_rows;
        Panels {
            dtype: self.packing.dtype,
            bytes: panels.map(|panel| self.panels_of(panel * lanes..(panel + 1) * lanes)),
        }
    }
}

#[derive(Clone, Copy)]
struct Panels<'a> {
    dtype: DType,
    bytes: [&'a [u8]; WIDTH],
}

impl Panels<'_> {
    /// One column of one of them, if they hold floats.
    #[inline(always)]
    fn column<S: Simd>(&self, simd: S, index: usize, col: usize) -> S::Vector {
        match self.dtype {
            DType::BF16 => Bf16Pairs::widen(simd, &cast_slice(self.bytes[index])[col / 2], col % 2),
            DType::F16 => F16::widen(simd, &cast_slice(self.bytes[index])[col], 0),
            _ => F32::widen(simd, &cast_slice(self.bytes[index])[col], 0),
        }
    }
}

struct Quantised<'a, C> {
    matrix: &'a PackedMatrix,
    groups: Option<Groups<'a>>,
    codes: PhantomData<C>,
}

impl<C: Codes> Quantised<'_, C> {
    fn multiply(&self, x: Strided, rows: Range<usize>, sums: &mut [f32]) {
        let (packing, x_rows) = (self.matrix.packing, sums.len() / rows.len());
        let (lanes, depth) = (packing.panel_rows, packing.input_cols());
        let panels = rows.start / lanes..rows.end / lanes;
        if x_rows <= MOST_DIRECT_ROWS {
            for (row, sums) in sums.chunks_exact_mut(rows.len()).enumerate() {
                packing.instructions.run(Direct {
                    weight: self,
                    x: x.get(row, 0..depth),
                    panels: panels.clone(),
                    sums,
                });
            }
            return;
        }
        let (mut floats, panel_bytes) = (vec![0.0; WIDTH * lanes * depth], lanes * depth * size_of::<f32>());
        for first in panels.clone().step_by(WIDTH) {
            let some = first..panels.end.min(first + WIDTH);
            packing.instructions.run(Dequantise { weight: self, panels: some.clone(), floats: &mut floats });
            let product = Product {
                x,
                rows: x_rows,
                blocks: depth,
                panels: &cast_slice(&floats)[..some.len() * panel_bytes],
                panel_bytes,
                lookahead: None,
                sums: &mut sums[(first - panels.start) * lanes..],
                sums_stride: rows.len(),
                accumulates: false,
            };
            product.run::<F32>(packing.instructions);
        }
    }

    /// Shows `visit` each column of these panels in order, dequantised, after its block and its place in that.
    #[inline(always)]
    fn for_each_column<S: Simd>(
        &self,
        simd: S,
        panels: [usize; WIDTH],
        mut visit: impl FnMut(usize, usize, [S::Vector; WIDTH]),
    ) {
        let count = self.matrix.packing.input_cols() / C::COLUMNS;
        let group_blocks = self.groups.map_or(count, |groups| groups.size.div_ceil(C::COLUMNS));
        let blocks =
            self.matrix.some_panels(panels).bytes.map(|bytes| &cast_slice::<_, S::Words>(bytes)[..count]);
        let factors = self.groups.map(|groups| {
            (groups.scales.some_panels(panels), groups.zeros.map(|zeros| zeros.some_panels(panels)))
        });
        let (zero, mut scales) = (simd.splat(0.0), [simd.splat(C::GAIN); WIDTH]);
        let mut offsets = [zero; WIDTH];
        for (group, first) in (0..count).step_by(group_blocks).enumerate() {
            if let Some((stored, zeros)) = &factors {
                for index in 0..WIDTH {
                    let scale = stored.column(simd, index, group);
                    let centre = match zeros {
                        Some(zeros) => zeros.column(simd, index, group),
                        None => simd.splat(C::CENTRE),
                    };
                    scales[index] = simd.mul_add(scale, simd.splat(C::GAIN), zero);
                    offsets[index] = simd.mul_add(simd.mul_add(scale, simd.splat(-1.0), zero), centre, zero);
                }
            }
            for block in first..count.min(first + group_blocks) {
                blocks.iter().for_each(|panel| prefetch(panel.as_ptr().wrapping_add(block + BLOCKS_AHEAD)));
                // Spelt out, because each column's shifts must be constants.
                macro_rules! columns {
                    ($($column:literal)*) => {$(
                        if $column < C::COLUMNS {
                            let mut weights = offsets;
                            for (index, weight) in weights.iter_mut().enumerate() {
                                let floats = map_lanes(&blocks[index][block], |word| C::widen(word, $column));
                                *weight = simd.mul_add(simd.load(&floats), scales[index], *weight);
                            }
                            visit(block, $column, weights);
                        }
                    )*};
                }
                columns!(0 1 2 3 4 5 6 7);
            }
        }
    }
}

/// One row of `x` times some panels.
struct Direct<'a, C> {
    weight: &'a Quantised<'a, C>,
    x: &'a [f32],
    panels: Range<usize>,
    sums: &'a mut [f32],
}

impl<C: Codes> Kernel for Direct<'_, C> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (count, steps) = (self.panels.len(), self.panels.len().div_ceil(WIDTH));
        for step in 0..steps {
            // As in a tile of floats, each stream of panels is long.
            let places: [_; WIDTH] = array::from_fn(|stream| (stream * steps + step).min(count - 1));
            let mut sums = [simd.splat(0.0); WIDTH];
            self.weight.for_each_column(
                simd,
                places.map(|place| self.panels.start + place),
                #[inline(always)]
                |block, column, weights| {
                    let x = simd.splat(self.x[block * C::COLUMNS..][..C::COLUMNS][column]);
                    for (sum, weight) in sums.iter_mut().zip(weights) {
                        *sum = simd.mul_add(x, weight, *sum);
                    }
                },
            );
            for (place, sum) in places.into_iter().zip(sums) {
                cast_slice_mut(self.sums)[place] = simd.store(sum);
            }
        }
    }
}

/// Fills [`WIDTH`] panels of f32, of which any beyond these repeat the last.
struct Dequantise<'a, C> {
    weight: &'a Quantised<'a, C>,
    panels: Range<usize>,
    floats: &'a mut [f32],
}

impl<C: Codes> Kernel for Dequantise<'_, C> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let floats: &mut [S::Words] = cast_slice_mut(self.floats);
        let depth = floats.len() / WIDTH;
        self.weight.for_each_column(
            simd,
            array::from_fn(|index| (self.panels.start + index).min(self.panels.end - 1)),
            #[inline(always)]
            |block, column, weights| {
                for (index, weight) in weights.into_iter().enumerate() {
                    floats[index * depth + block * C::COLUMNS + column] = simd.store(weight);
                }
            },
        );
    }
}
