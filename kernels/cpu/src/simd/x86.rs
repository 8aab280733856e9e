//! AVX2, and AVX-512 with or without its bf16 dot product.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Kernel, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    type Vector = __m256;
    type Words = [f32; 8];
    type Halves = [u16; 8];
    type Bytes = [u8; 8];

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `detect` found these features.
        unsafe { avx2(self, kernel) }
    }

    intrinsics! {
        fn load(words: &[f32; 8]) -> __m256 { _mm256_loadu_ps(words.as_ptr()) }
        fn store(vector: __m256) -> [f32; 8] { transmute::<__m256, [f32; 8]>(vector) }
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn mul_add(a: __m256, b: __m256, sum: __m256) -> __m256 { _mm256_fmadd_ps(a, b, sum) }
        fn and(vector: __m256, mask: u32) -> __m256 {
            _mm256_and_ps(vector, _mm256_set1_ps(f32::from_bits(mask)))
        }
        fn shift_left(vector: __m256, bits: i32) -> __m256 {
            _mm256_castsi256_ps(_mm256_sll_epi32(_mm256_castps_si256(vector), _mm_cvtsi32_si128(bits)))
        }
        fn widen_bf16(halves: &[u16; 8]) -> __m256 {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(halves.as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        }
        fn widen_f16(halves: &[u16; 8]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(halves.as_ptr().cast())) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let has_bf16 = is_x86_feature_detected!("avx512bf16");
        (is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") && has_bf16 == BF16)
            .then_some(Self(()))
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const DOTS_PAIRS: bool = BF16;

    type Vector = __m512;
    type Words = [f32; 16];
    type Halves = [u16; 16];
    type Bytes = [u8; 16];

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512bw,avx512vl")]
        fn avx512<K: Kernel>(simd: impl Simd, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        #[target_feature(enable = "avx512bw,avx512vl,avx512bf16")]
        fn avx512_bf16<K: Kernel>(simd: impl Simd, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `detect` found these features.
        unsafe { if BF16 { avx512_bf16(self, kernel) } else { avx512(self, kernel) } }
    }

    intrinsics! {
        fn load(words: &[f32; 16]) -> __m512 { _mm512_loadu_ps(words.as_ptr()) }
        fn store(vector: __m512) -> [f32; 16] { transmute::<__m512, [f32; 16]>(vector) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn mul_add(a: __m512, b: __m512, sum: __m512) -> __m512 { _mm512_fmadd_ps(a, b, sum) }
        fn and(vector: __m512, mask: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(vector), _mm512_set1_epi32(mask as i32)))
        }
        fn shift_left(vector: __m512, bits: i32) -> __m512 {
            _mm512_castsi512_ps(_mm512_sll_epi32(_mm512_castps_si512(vector), _mm_cvtsi32_si128(bits)))
        }
        fn widen_bf16(halves: &[u16; 16]) -> __m512 {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(halves.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
        fn widen_f16(halves: &[u16; 16]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(halves.as_ptr().cast()))
        }
        fn dot_pairs(a: __m512, b: __m512, sum: __m512) -> __m512 {
            assert!(BF16, "this processor has no bf16 dot product");
            _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
    }
}
