//! A module's projection, in whichever way the checkpoint quantises it.

use std::slice;

use ingot_ir::{Binary, DType, Tensor, e4m3};
use num_integer::gcd;

use crate::config::{Activations, Int4Format, Scheme, Storage};
use crate::weights::stacked;
use crate::{Packing, Scope, View};

/// The input of some projections, and what they prepare it with.
#[derive(Clone, Copy)]
struct Input<'t> {
    x: Tensor<'t>,
    /// The largest of their static scales.
    scale: Option<Tensor<'t>>,
    /// The order of columns that brings each group's together. It follows from the input, so all have the same.
    order: Option<Tensor<'t>>,
}

impl<'t> Input<'t> {
    fn of(x: Tensor<'t>, modules: &[Scope<'t>]) -> Self {
        let scale = modules.iter().filter_map(Scope::input_scale).reduce(|a, b| a.binary(Binary::Max, b));
        Self { x, scale, order: modules.iter().find_map(|module| module.column_order(x.ty().cols)) }
    }
}

impl<'t> Scope<'t> {
    pub fn linear(&self, x: Tensor<'t>, width: usize, has_bias: bool) -> Tensor<'t> {
        self.biased(self.project(Input::of(x, slice::from_ref(self)), width, x.ty().dtype), has_bias)
    }

    /// The projections of one input by these children, each with its width. Unlike separate calls of
    /// [`Self::linear`], they prepare that input together, and so can be merged.
    pub fn linears<const N: usize>(
        &self,
        x: Tensor<'t>,
        children: [(&str, usize); N],
        has_bias: bool,
    ) -> [Tensor<'t>; N] {
        let modules = children.map(|(name, _)| self.at(name));
        let input = Input::of(x, &modules);
        std::array::from_fn(|index| {
            let (module, width) = (&modules[index], children[index].1);
            module.biased(module.project(input, width, x.ty().dtype), has_bias)
        })
    }

    /// [`Self::linear`] with an f32 result and no bias.
    pub(super) fn linear_in_f32(&self, x: Tensor<'t>, width: usize) -> Tensor<'t> {
        self.project(Input::of(x, slice::from_ref(self)), width, DType::F32)
    }

    fn biased(&self, product: Tensor<'t>, has_bias: bool) -> Tensor<'t> {
        if has_bias { product + self.bias(product.ty().cols) } else { product }
    }

    /// Of stacked modules, the first speaks for all.
    fn scheme(&self) -> Option<Scheme> {
        let (_, name) = stacked::names(self.name());
        self.config.quantisation.scheme(&name(0))
    }

    fn storage(&self) -> Option<Storage> {
        self.scheme().map(|scheme| scheme.weights)
    }

    fn activations(&self) -> Activations {
        self.scheme().map_or(Activations::Exact, |scheme| scheme.activations)
    }

    fn input_scale(&self) -> Option<Tensor<'t>> {
        let scale = || self.tensor("input_scale", View::Flat, DType::F32, [1, 1]);
        (self.activations() == Activations::Static).then(scale)
    }

    fn column_order(&self, cols: usize) -> Option<Tensor<'t>> {
        let Some(Storage::Int4 { format, scattered: true, .. }) = self.storage() else { return None };
        let name = if format == Int4Format::CompressedTensors { "weight_g_idx" } else { "g_idx" };
        Some(self.tensor(name, View::GroupOrder, DType::F32, [1, cols]))
    }

    /// Whether the weight's columns load in another order than its input's.
    fn is_scattered(&self) -> bool {
        matches!(self.storage(), Some(Storage::Int4 { scattered: true, .. }))
    }

    fn project(&self, Input { x, scale, order }: Input<'t>, width: usize, dtype: DType) -> Tensor<'t> {
        let x = order.filter(|_| self.is_scattered()).map_or(x, |order| x.permute(order));
        let x = match (self.activations(), scale) {
            (Activations::Static, Some(scale)) => x.through_fp8(scale),
            (Activations::Dynamic, _) => x.through_fp8(x.fp8_scale()),
            (Activations::Grouped, _) if x.ty().cols.is_multiple_of(e4m3::GROUP) => {
                x.through_fp8(x.fp8_scales(e4m3::GROUP))
            }
            _ => x,
        };
        let (shape, scale_cols) = ([width, x.ty().cols], |by_row| if by_row { width } else { 1 });
        // The scale of a whole row can wait for the product, which leaves FP8 for the tensor cores.
        let (codes, scales) = match self.storage() {
            Some(Storage::Fp8 { by_row }) => self.stored_fp8(shape, [1, scale_cols(by_row)]),
            Some(Storage::Fp8OnLoad) => self.made_fp8(shape, [1, width]),
            _ => return x.linear_to(dtype, self.matrix(shape, x.ty().dtype)),
        };
        // Before its scale, a product is too large for f16.
        let unscaled = if dtype == DType::F16 { DType::F32 } else { dtype };
        (x.linear_to(unscaled, codes) * scales).cast(dtype)
    }

    /// This module's weight as values of type `dtype`, whatever they are stored as.
    pub(super) fn matrix(&self, shape @ [rows, cols]: [usize; 2], dtype: DType) -> Tensor<'t> {
        let by_row = |(codes, scales): (Tensor<'t>, _)| codes.dequantise(cols, scales, None);
        match self.storage() {
            None => self.weight(rows, cols),
            Some(Storage::Fp8 { .. }) => by_row(self.stored_fp8(shape, [rows, 1])),
            Some(Storage::Fp8OnLoad) => by_row(self.made_fp8(shape, [rows, 1])),
            Some(Storage::Fp8Blocks { rows: height, cols: group, scales }) => {
                let scales =
                    self.tensor(scales, View::Repeated(height), DType::F32, [rows, cols.div_ceil(group)]);
                // Each of a stack of modules starts its blocks afresh.
                let height = gcd(height.into(), rows / stacked::names(self.name()).0);
                self.tensor("weight", View::Whole, DType::E4M3, shape)
                    .dequantise_blocks([height, group], scales)
            }
            Some(Storage::Int4 { format, group, symmetric, scattered }) => {
                let (group, [codes, scales, zeros]) =
                    (group.unwrap_or(cols), int4_tensors(format, scattered));
                let factors = |(name, view)| self.tensor(name, view, dtype, [rows, cols.div_ceil(group)]);
                let codes = self.tensor(codes.0, codes.1, DType::U4, shape);
                codes.dequantise(group, factors(scales), (!symmetric).then(|| factors(zeros)))
            }
        }
    }

    fn stored_fp8(&self, codes: [usize; 2], scales: [usize; 2]) -> (Tensor<'t>, Tensor<'t>) {
        (
            self.tensor("weight", View::Whole, DType::E4M3, codes),
            self.tensor("weight_scale", View::Flat, DType::F32, scales),
        )
    }

    fn made_fp8(&self, codes: [usize; 2], scales: [usize; 2]) -> (Tensor<'t>, Tensor<'t>) {
        (
            self.tensor("weight", View::Fp8Codes, DType::E4M3, codes),
            self.tensor("weight", View::Fp8Scales, DType::F32, scales),
        )
    }
}

/// Where a format keeps its codes, scales and zeros.
fn int4_tensors(format: Int4Format, scattered: bool) -> [(&'static str, View); 3] {
    let sorted = if scattered { View::Sorted } else { View::Packed };
    let transposed = |codes, zeros| {
        [("qweight", sorted(codes)), ("scales", View::Transposed), ("qzeros", View::Packed(zeros))]
    };
    match format {
        Int4Format::Awq => transposed(Packing::Awq, Packing::Awq),
        Int4Format::GptqV1 => transposed(Packing::GptqCodes, Packing::GptqZerosLessOne),
        Int4Format::GptqV2 => transposed(Packing::GptqCodes, Packing::GptqZeros),
        Int4Format::CompressedTensors => [
            ("weight_packed", sorted(Packing::AlongRows)),
            ("weight_scale", View::Whole),
            ("weight_zero_point", View::Packed(Packing::AcrossRows)),
        ],
    }
}
