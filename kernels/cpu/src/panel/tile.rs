//! The part of a product whose sums fit in registers.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use super::Product;
use super::encoding::Encoding;
use crate::buffer::prefetch;
use crate::simd::{Kernel, Simd};

/// `ROWS` rows of `x` times `WIDTH` panels.
pub struct Tile<'a, 'p, E, const ROWS: usize, const WIDTH: usize> {
    product: &'a mut Product<'p>,
    place: &'a Place<WIDTH>,
    encoding: PhantomData<E>,
}

pub struct Place<const WIDTH: usize> {
    pub first_row: usize,
    pub panels: [usize; WIDTH],
    /// Where prefetching starts, in bytes from each panel, and how far it moves with each block.
    pub prefetch_start: isize,
    pub prefetch_step: isize,
}

impl<'a, 'p, E: Encoding, const ROWS: usize, const WIDTH: usize> Tile<'a, 'p, E, ROWS, WIDTH> {
    /// Attention's tiles are so shallow that checking each one's bounds would slow them down.
    ///
    /// # Safety
    ///
    /// The product must [fit](Product::fits) its slices with this encoding and instruction set, and must have
    /// these rows and panels.
    pub unsafe fn run<S: Simd>(simd: S, product: &'a mut Product<'p>, place: &'a Place<WIDTH>) {
        simd.run(Self { product, place, encoding: PhantomData });
    }
}

impl<E: Encoding, const ROWS: usize, const WIDTH: usize> Kernel for Tile<'_, '_, E, ROWS, WIDTH> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (blocks, place) = (self.product.blocks, self.place);
        let (stored, stride) = (self.product.sums.as_mut_ptr(), self.product.sums_stride);
        let stored = |row: usize, index: usize| {
            stored
                .wrapping_add((place.first_row + row) * stride + place.panels[index] * S::LANES)
                .cast::<S::Words>()
        };
        let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
        if self.product.accumulates {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the tile lies within a product that fits its slices.
                    *sum = simd.load(unsafe { &*stored(row, index) });
                }
            }
        }

        let operands = Operands::<S, E, WIDTH>::new(self.product, place);
        let (mut ahead, step) = (place.prefetch_start, place.prefetch_step);
        for block in 0..blocks {
            if step > 0 {
                operands.panels.iter().for_each(|panel| prefetch(panel.wrapping_byte_offset(ahead)));
                ahead += step;
            }
            // SAFETY: as above.
            unsafe { operands.multiply(simd, block, &mut sums) };
        }

        for (row, sums) in sums.iter().enumerate() {
            for (index, &sum) in sums.iter().enumerate() {
                // SAFETY: as above.
                unsafe { *stored(row, index) = simd.store(sum) };
            }
        }
    }
}

/// Where a tile's rows and panels start.
struct Operands<S: Simd, E: Encoding, const WIDTH: usize> {
    x: *const f32,
    x_stride: usize,
    panels: [*const E::Block<S>; WIDTH],
}

impl<S: Simd, E: Encoding, const WIDTH: usize> Operands<S, E, WIDTH> {
    #[inline(always)]
    fn new(product: &Product, place: &Place<WIDTH>) -> Self {
        let mut panels = [product.panels.as_ptr().cast::<E::Block<S>>(); WIDTH];
        for (panel, index) in panels.iter_mut().zip(&place.panels) {
            *panel = panel.wrapping_byte_add(index * product.panel_bytes);
        }
        let x_stride = product.x.stride;
        Self { x: product.x.floats.as_ptr().wrapping_add(place.first_row * x_stride), x_stride, panels }
    }

    /// Adds the products of one block's columns.
    ///
    /// # Safety
    ///
    /// The panels must have this block, and `ROWS` rows of `x` must have its columns.
    #[inline(always)]
    unsafe fn multiply<const ROWS: usize>(
        &self,
        simd: S,
        block: usize,
        sums: &mut [[S::Vector; WIDTH]; ROWS],
    ) {
        for column in 0..E::COLUMNS {
            // Has each column load its block again, where keeping the blocks would spill a sum.
            if const { (ROWS + 2) * WIDTH + 2 > S::REGISTERS } {
                compiler_fence(Ordering::SeqCst);
            }
            let mut widened = [simd.splat(0.0); WIDTH];
            for (widened, panel) in widened.iter_mut().zip(&self.panels) {
                // SAFETY: the caller's promise.
                *widened = E::widen(simd, unsafe { &*panel.add(block) }, column);
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                let x =
                    simd.splat(unsafe { *self.x.add(row * self.x_stride).add(block * E::COLUMNS + column) });
                for (sum, &widened) in sums.iter_mut().zip(&widened) {
                    *sum = E::mul_add(simd, x, widened, *sum);
                }
            }
        }
    }
}
