//! How a panel stores its elements, and how they are widened to vectors of f32.

use bytemuck::Pod;

use crate::simd::{Simd, map_lanes};

/// A panel is a run of blocks, each of which holds a few columns of all its rows.
pub trait Encoding {
    const COLUMNS: usize = 1;
    type Block<S: Simd>: Pod;

    /// One of a block's columns, with a row in each lane.
    fn widen<S: Simd>(simd: S, block: &Self::Block<S>, column: usize) -> S::Vector;

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, x: S::Vector, column: S::Vector, sum: S::Vector) -> S::Vector {
        simd.mul_add(x, column, sum)
    }
}

pub struct F32;

impl Encoding for F32 {
    type Block<S: Simd> = S::Words;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, block: &S::Words, _: usize) -> S::Vector {
        simd.load(block)
    }
}

pub struct F16;

impl Encoding for F16 {
    type Block<S: Simd> = S::Halves;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, block: &S::Halves, _: usize) -> S::Vector {
        simd.widen_f16(block)
    }
}

pub struct Bf16;

impl Encoding for Bf16 {
    type Block<S: Simd> = S::Halves;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, block: &S::Halves, _: usize) -> S::Vector {
        simd.widen_bf16(block)
    }
}

/// Two columns of bf16 share each lane, so that one shift or one mask widens either.
pub struct Bf16Pairs;

impl Encoding for Bf16Pairs {
    const COLUMNS: usize = 2;
    type Block<S: Simd> = S::Words;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, block: &S::Words, column: usize) -> S::Vector {
        simd.widen_paired(simd.load(block), column)
    }
}

/// The same bytes, never widened: a pair counts as one column, and `x` comes in pairs of bf16 too.
pub struct Bf16Dots;

impl Encoding for Bf16Dots {
    type Block<S: Simd> = S::Words;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, block: &S::Words, _: usize) -> S::Vector {
        simd.load(block)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, x: S::Vector, column: S::Vector, sum: S::Vector) -> S::Vector {
        simd.dot_pairs(x, column, sum)
    }
}

pub struct Fp8;

impl Encoding for Fp8 {
    type Block<S: Simd> = S::Bytes;

    /// Moves each code's fields to those of an f16, and makes up for the other exponent bias.
    #[inline(always)]
    fn widen<S: Simd>(simd: S, block: &S::Bytes, _: usize) -> S::Vector {
        let halves = map_lanes(block, |code: i8| (i16::from(code) << 7) as u16 & 0xbf80);
        simd.mul_add(simd.widen_f16(&halves), simd.splat(256.0), simd.splat(-0.0))
    }
}
