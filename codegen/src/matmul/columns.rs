//! How a section's columns divide into tiles. `Section` in kernels/cuda/epilogue.cuh is the device's side.

use ingot_ir::fused::Footprint;
use num_integer::gcd;

#[derive(Clone, Copy, Debug)]
pub struct Columns {
    pub tiles: usize,
    /// Not zero if a tile takes matching columns from both halves of a rotary head.
    pub half: usize,
    /// A tile's slots map to consecutive weight rows in aligned runs of this length.
    pub run: usize,
}

impl Columns {
    /// `None` if a tile of this width would separate columns that the epilogue needs together.
    pub fn new(footprint: &Footprint, tile_cols: usize) -> Option<Self> {
        if !tile_cols.is_multiple_of(footprint.span()) {
            return None;
        }
        let cols = tile_cols / footprint.taps.len();
        let tiles = footprint.width.div_ceil(cols);
        Some(match footprint.pairing.filter(|pairing| !cols.is_multiple_of(pairing.head)) {
            Some(pairing) => Self { tiles, half: pairing.half, run: gcd(cols / 2, pairing.half) },
            None => Self { tiles, half: 0, run: cols },
        })
    }
}
