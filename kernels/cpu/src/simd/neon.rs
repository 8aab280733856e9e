//! Arm's NEON.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;
use std::mem::transmute;

use super::{Kernel, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    type Vector = float32x4_t;
    type Words = [f32; 4];
    type Halves = [u16; 4];
    type Bytes = [u8; 4];

    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    intrinsics! {
        fn load(words: &[f32; 4]) -> float32x4_t { vld1q_f32(words.as_ptr()) }
        fn store(vector: float32x4_t) -> [f32; 4] { transmute::<float32x4_t, [f32; 4]>(vector) }
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn mul_add(a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t { vfmaq_f32(sum, a, b) }
        fn and(vector: float32x4_t, mask: u32) -> float32x4_t {
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(vector), vdupq_n_u32(mask)))
        }
        fn shift_left(vector: float32x4_t, bits: i32) -> float32x4_t {
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(vector), vdupq_n_s32(bits)))
        }
        fn widen_bf16(halves: &[u16; 4]) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(halves.as_ptr())))
        }
        fn widen_f16(halves: &[u16; 4]) -> float32x4_t {
            vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves.as_ptr())))
        }
    }
}
