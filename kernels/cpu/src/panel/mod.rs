//! The one inner loop of matmul and attention: rows of `x` times *panels*.
//!
//! A panel holds as many rows of a matrix as a vector has lanes, transposed, so that one load gives a column
//! of them. Each result is then one lane's running sum from first column to last, whatever the shape of the
//! tile that computes it.

pub mod encoding;
mod tile;

use std::array;
use std::marker::PhantomData;

use self::encoding::Encoding;
use self::tile::{Place, Tile};
use crate::simd::{Kernel, Simd};
use crate::{InstructionSet, Strided};

/// The most rows in a tile. Two panels' sums for them leave four of AVX2's registers for the operands.
pub const TILE_ROWS: usize = 6;

/// The panels in a tile of [`TILE_ROWS`] rows.
pub const fn tile_panels(registers: usize) -> usize {
    registers / 8
}

/// `x · panelsᵀ`.
pub struct Product<'a> {
    pub x: Strided<'a>,
    pub rows: usize,
    /// How many blocks of each panel to use.
    pub blocks: usize,
    pub panels: &'a [u8],
    pub panel_bytes: usize,
    /// What to prefetch while each panel is read: as many bytes, this far after it.
    pub lookahead: Option<isize>,
    /// A row for each row of `x`, and a column for each row of the panels.
    pub sums: &'a mut [f32],
    pub sums_stride: usize,
    /// Whether the sums carry on from what they hold, or start at zero.
    pub accumulates: bool,
}

impl Product<'_> {
    pub fn run<E: Encoding>(self, instructions: InstructionSet) {
        instructions.run(Encoded::<E>(self, PhantomData));
    }

    /// Computes the product in tiles of `WIDTH` panels and up to `ROWS` rows.
    #[inline(never)]
    fn sweep<S: Simd, E: Encoding, const ROWS: usize, const WIDTH: usize>(mut self, simd: S) {
        assert!(self.fits::<S, E>(), "out of bounds");
        let count = self.panels.len() / self.panel_bytes;
        let (steps, tiles) = (count.div_ceil(WIDTH), self.rows.div_ceil(ROWS));
        // Even shares, because a short last tile would wait on its own sums.
        let (least_rows, taller_tiles) = (self.rows / tiles, self.rows % tiles);
        // The tiles of a step share out the prefetching, so that memory is busy throughout.
        let prefetch_step = self.lookahead.map_or(0, |_| size_of::<E::Block<S>>().div_ceil(tiles) as isize);
        for step in 0..steps {
            // A tile's panels lie far apart, so that each is followed by its neighbour: memory serves long
            // streams faster. A stream that has run out repeats the first.
            let panels: [_; WIDTH] = array::from_fn(|stream| stream * steps + step)
                .map(|panel| if panel < count { panel } else { step });
            let mut place =
                Place { first_row: 0, panels, prefetch_start: self.lookahead.unwrap_or(0), prefetch_step };
            for tile in 0..tiles {
                let rows = least_rows + usize::from(tile < taller_tiles);
                // SAFETY: the product fits, the tiles' rows add up to its own, and each panel exists.
                unsafe {
                    match rows {
                        _ if const { ROWS < TILE_ROWS } => {
                            Tile::<E, ROWS, WIDTH>::run(simd, &mut self, &place)
                        }
                        3 => Tile::<E, 3, WIDTH>::run(simd, &mut self, &place),
                        4 => Tile::<E, 4, WIDTH>::run(simd, &mut self, &place),
                        5 => Tile::<E, 5, WIDTH>::run(simd, &mut self, &place),
                        6 => Tile::<E, 6, WIDTH>::run(simd, &mut self, &place),
                        _ => unreachable!("three or more rows make tiles of three to six"),
                    }
                }
                place.first_row += rows;
                place.prefetch_start += prefetch_step * self.blocks as isize;
            }
        }
    }

    /// Whether the slices hold all that the counts describe, aligned. There must be at least one row.
    fn fits<S: Simd, E: Encoding>(&self) -> bool {
        let holds = |len: usize, stride: usize, width: usize| {
            stride.saturating_mul(self.rows - 1).saturating_add(width) <= len
        };
        holds(self.x.floats.len(), self.x.stride, self.blocks * E::COLUMNS)
            && holds(self.sums.len(), self.sums_stride, self.panels.len() / self.panel_bytes * S::LANES)
            && self.blocks <= self.panel_bytes / size_of::<E::Block<S>>()
            && (self.panels.as_ptr().addr() | self.panel_bytes).is_multiple_of(align_of::<E::Block<S>>())
    }
}

struct Encoded<'a, E>(Product<'a>, PhantomData<E>);

impl<E: Encoding> Kernel for Encoded<'_, E> {
    type Output = ();

    /// Fewer rows take more panels at once, to keep enough sums in flight and enough streams from memory.
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match self.0.rows {
            0 => {}
            1 => self.0.sweep::<S, E, 1, 8>(simd),
            2 => self.0.sweep::<S, E, 2, 4>(simd),
            _ if const { tile_panels(S::REGISTERS) == 4 } => self.0.sweep::<S, E, TILE_ROWS, 4>(simd),
            _ => self.0.sweep::<S, E, TILE_ROWS, 2>(simd),
        }
    }
}
