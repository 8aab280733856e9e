//! The few vector instructions that kernels are written in, and the choice among them at run time.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::slice;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

/// Vector instructions. A value of the type proves that this processor has them.
pub trait Simd: Copy {
    const LANES: usize;
    const REGISTERS: usize;
    /// Whether [`Self::dot_pairs`] is worth using.
    const DOTS_PAIRS: bool = false;
    const MUL_ADD: MulAdd = MulAdd::Fused;

    /// A register of floats.
    type Vector: Copy;
    /// A vector in memory, and the same number of 16-bit values and of bytes.
    type Words: Pod;
    type Halves: Pod;
    type Bytes: Pod;

    /// Runs the kernel, compiled with these instructions.
    fn run<K: Kernel>(self, kernel: K) -> K::Output;

    fn load(self, words: &Self::Words) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> Self::Words;
    fn splat(self, value: f32) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// This and [`Self::shift_left`] act on each lane's bits.
    fn and(self, vector: Self::Vector, mask: u32) -> Self::Vector;
    fn shift_left(self, vector: Self::Vector, bits: i32) -> Self::Vector;
    fn widen_bf16(self, halves: &Self::Halves) -> Self::Vector;
    fn widen_f16(self, halves: &Self::Halves) -> Self::Vector;

    /// Widens the first or the second of the two bf16 in each lane.
    #[inline(always)]
    fn widen_paired(self, pairs: Self::Vector, which: usize) -> Self::Vector {
        if which == 0 { self.shift_left(pairs, 16) } else { self.and(pairs, 0xffff_0000) }
    }

    /// Adds the dot product of each lane's two pairs of bf16.
    #[inline(always)]
    fn dot_pairs(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        let sum = self.mul_add(self.widen_paired(a, 1), self.widen_paired(b, 1), sum);
        self.mul_add(self.widen_paired(a, 0), self.widen_paired(b, 0), sum)
    }
}

/// Converts each lane of a vector in memory. The compiler makes one instruction of each op of `convert`.
#[inline(always)]
pub fn map_lanes<A: Pod, B: Pod, From: Pod, To: Pod>(lanes: &From, convert: impl Fn(A) -> B) -> To {
    let mut mapped: To = Zeroable::zeroed();
    for (to, &from) in
        cast_slice_mut(slice::from_mut(&mut mapped)).iter_mut().zip(cast_slice(slice::from_ref(lanes)))
    {
        *to = convert(from);
    }
    mapped
}

/// How plain loops compute `a * b + c`. Without an instruction for it, a fused one would be a slow call.
#[derive(Clone, Copy)]
pub enum MulAdd {
    Fused,
    Separate,
}

impl MulAdd {
    #[inline(always)]
    pub fn apply(self, a: f32, b: f32, c: f32) -> f32 {
        match self {
            Self::Fused => a.mul_add(b, c),
            Self::Separate => a * b + c,
        }
    }
}

/// Work that is written once for all instruction sets. Whatever `run` calls must be inlined into it, or loses
/// the instructions.
pub trait Kernel {
    type Output;

    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// One of the instruction sets that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(x86::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable,
}

impl InstructionSet {
    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Kind::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Kind::Neon),
            Some(Kind::Portable),
        ];
        kinds.into_iter().flatten().map(Self)
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> =
            LazyLock::new(|| InstructionSet::available().next().unwrap_or(InstructionSet(Kind::Portable)));
        *BEST
    }

    #[inline(always)]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(simd) => simd.run(kernel),
            Kind::Portable => portable::Portable.run(kernel),
        }
    }

    pub(crate) fn traits(self) -> Traits {
        struct Describe;
        impl Kernel for Describe {
            type Output = Traits;

            fn run<S: Simd>(self, _: S) -> Traits {
                Traits { lanes: S::LANES, registers: S::REGISTERS, dots_pairs: S::DOTS_PAIRS }
            }
        }
        self.run(Describe)
    }
}

/// [`Simd`]'s constants, for code that only lays data out.
pub struct Traits {
    pub lanes: usize,
    pub registers: usize,
    pub dots_pairs: bool,
}

/// Runs plain loops compiled for the widest vectors that this processor has. They may ask for its [`MulAdd`].
macro_rules! vectorised {
    (|$fma:pat_param| $body:expr) => {
        $crate::simd::run_loops(
            #[inline(always)]
            |$fma| $body,
        )
    };
    ($body:expr) => {
        vectorised!(|_| $body)
    };
}
pub(crate) use vectorised;

/// The bound makes the closure `FnOnce`. Any other kind is called through a shim that is not inlined.
#[inline(always)]
pub fn run_loops<R>(body: impl FnOnce(MulAdd) -> R) -> R {
    struct Loops<F>(F);
    impl<R, F: FnOnce(MulAdd) -> R> Kernel for Loops<F> {
        type Output = R;

        #[inline(always)]
        fn run<S: Simd>(self, _: S) -> R {
            self.0(S::MUL_ADD)
        }
    }
    InstructionSet::best().run(Loops(body))
}

/// Defines methods of [`Simd`] whose bodies are intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` proves that the instructions exist. Each load reads exactly the array that it is
            // given, and each transmutation is between plain numbers.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
