//! Plain Rust, for any other processor. It has the shape of AVX-512 with bf16, so that every machine tests
//! that layout and those tiles.

use std::array;

use half::{bf16, f16};

use super::{Kernel, MulAdd, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Vector = [f32; Portable::LANES];

impl Simd for Portable {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const DOTS_PAIRS: bool = true;
    const MUL_ADD: MulAdd = MulAdd::Separate;

    type Vector = Vector;
    type Words = Vector;
    type Halves = [u16; Self::LANES];
    type Bytes = [u8; Self::LANES];

    #[inline(never)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    fn load(self, words: &Vector) -> Vector {
        *words
    }

    fn store(self, vector: Vector) -> Vector {
        vector
    }

    fn splat(self, value: f32) -> Vector {
        [value; Self::LANES]
    }

    fn mul_add(self, a: Vector, b: Vector, sum: Vector) -> Vector {
        array::from_fn(|lane| Self::MUL_ADD.apply(a[lane], b[lane], sum[lane]))
    }

    fn and(self, vector: Vector, mask: u32) -> Vector {
        vector.map(|lane| f32::from_bits(lane.to_bits() & mask))
    }

    fn shift_left(self, vector: Vector, bits: i32) -> Vector {
        vector.map(|lane| f32::from_bits(lane.to_bits() << bits))
    }

    fn widen_bf16(self, halves: &Self::Halves) -> Vector {
        halves.map(|bits| bf16::from_bits(bits).to_f32())
    }

    fn widen_f16(self, halves: &Self::Halves) -> Vector {
        halves.map(|bits| f16::from_bits(bits).to_f32())
    }
}
