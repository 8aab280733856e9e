//! What models build from the IR's ops. No pass knows these by name.

use super::Tensor;
use crate::{Binary, DType, Op, Reduce, Unary, e2m1, e4m3};

/// Norms and activations.
impl Tensor<'_> {
    /// Normalises each run of columns as wide as `weight`: a whole row, or each head.
    pub fn rms_norm(self, weight: Self, eps: f32) -> Self {
        self.in_f32(|x| x.over_rms(weight.ty.cols, eps)) * weight
    }

    pub fn layer_norm(self, weight: Self, bias: Self, eps: f32) -> Self {
        let group = weight.ty.cols;
        self.in_f32(|x| (x - x.reduce(Reduce::Mean, group)).over_rms(group, eps) * weight + bias)
    }

    pub fn silu(self) -> Self {
        self.in_f32(|x| x * x.unary(Unary::Sigmoid))
    }

    pub fn gelu(self) -> Self {
        self.in_f32(|x| x * 0.5 * ((x * std::f32::consts::FRAC_1_SQRT_2).unary(Unary::Erf) + 1.0))
    }

    /// GPT-2's approximation of [`Self::gelu`]. Its `(1 + tanh u) / 2` is the sigmoid of `2u`.
    pub fn gelu_tanh(self) -> Self {
        let slope = (8.0 / std::f32::consts::PI).sqrt();
        self.in_f32(|x| x * (x * (x * x * (0.044715 * slope) + slope)).unary(Unary::Sigmoid))
    }

    pub fn relu(self) -> Self {
        self.with_constant(Binary::Max, 0.0)
    }

    /// Rounds only the end result of `compute` to this tensor's type.
    pub fn in_f32(self, compute: impl FnOnce(Self) -> Self) -> Self {
        compute(self.cast(DType::F32)).cast(self.float_type())
    }

    fn over_rms(self, group: usize, eps: f32) -> Self {
        self * ((self * self).reduce(Reduce::Mean, group) + eps).unary(Unary::Rsqrt)
    }
}

/// Mixtures of experts. A token's slots are runs of columns, as heads are.
impl Tensor<'_> {
    /// Adds up the slots, each at its share.
    pub fn mix(self, routes: Self) -> Self {
        let slots = (routes.ty.cols / 2).max(1);
        let (shared, width) = (self.in_f32(|x| x * routes.slice(slots, slots)), self.ty.cols / slots);
        let slot = |index: usize| shared.slice(index * width, width).cast(DType::F32);
        (1..slots).map(slot).fold(slot(0), |sum, slot| sum + slot).cast(self.ty.dtype)
    }
}

/// Quantisation.
impl Tensor<'_> {
    /// Quantises to FP8 at this scale, and dequantises again. The passes decide where each half happens.
    pub fn through_fp8(self, scale: Self) -> Self {
        self.quantise(scale, DType::E4M3).scaled_to(self.ty.dtype, scale)
    }

    /// The same through NVFP4: each 16 columns fill the range of FP4 at an FP8 scale of their own, which is in
    /// units of the f32 `scale`.
    pub fn through_nvfp4(self, scale: Self) -> Self {
        let unit = self * (self.tracer.constant(1.0) / scale);
        let peaks = unit.unary(Unary::Abs).reduce(Reduce::Peak, e2m1::GROUP);
        let scales = (peaks * e2m1::MAX.recip()).with_constant(Binary::Max, e4m3::LEAST).cast(DType::E4M3);
        unit.quantise(scales, DType::E2M1).scaled_to(self.ty.dtype, scales * scale)
    }

    /// The scale at which each row fills the range of FP8. A row of zeros gets a small one.
    pub fn fp8_scale(self) -> Self {
        self.fp8_scales(self.ty.cols)
    }

    /// The same for each run of `group` columns.
    pub fn fp8_scales(self, group: usize) -> Self {
        let peak = self.unary(Unary::Abs).reduce(Reduce::Peak, group);
        (peak * e4m3::MAX.recip()).with_constant(Binary::Max, e4m3::LEAST_SCALE)
    }

    fn quantise(self, scale: Self, dtype: DType) -> Self {
        self.tracer.apply(Op::Binary(Binary::Quantise), [self, scale], dtype)
    }

    fn scaled_to(self, dtype: DType, scale: Self) -> Self {
        self.tracer.apply(Op::Binary(Binary::Mul), [self, scale], dtype)
    }
}
