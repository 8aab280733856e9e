//! Records a graph by running a model written over tensor handles.
//!
//! ```
//! use ingot_ir::{DType, Tracer};
//!
//! let model = Tracer::new(DType::BF16);
//! let table = model.weight("embed", 100, 64);
//! let mut x = table.gather(model.token_ids());
//! for index in 0..4 {
//!     x = model.layer(|| x + x.linear(model.weight(&format!("layers.{index}"), 64, 64)).silu());
//! }
//! let module = model.finish(x.output_rows().logits(table))?;
//! assert_eq!(module.functions.len(), 1);
//! # anyhow::Ok(())
//! ```

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::num::NonZero;
use std::ops;

use anyhow::Result;

use crate::{Binary, DType, Function, Input, Module, Op, Reduce, Rows, Type, Unary, Value, e4m3};

/// The graph recorded so far.
pub struct Tracer {
    dtype: DType,
    trace: RefCell<Trace>,
}

#[derive(Default)]
struct Trace {
    function: Function,
    layers: Vec<BTreeSet<Value>>,
    caches: usize,
    /// Operators cannot return errors, so the first one waits for `finish`.
    error: Option<anyhow::Error>,
}

/// A handle to a traced value.
#[derive(Clone, Copy)]
pub struct Tensor<'t> {
    tracer: &'t Tracer,
    value: Value,
    ty: Type,
}

/// The cosines and sines of each token's rotary angles.
#[derive(Clone, Copy)]
pub struct Rotation<'t> {
    pub cos: Tensor<'t>,
    pub sin: Tensor<'t>,
}

impl Tracer {
    /// Starts a model whose weights and activations have this type.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, trace: RefCell::default() }
    }

    pub fn token_ids(&self) -> Tensor<'_> {
        self.input(Input::TokenIds)
    }

    pub fn positions(&self) -> Tensor<'_> {
        self.input(Input::Positions)
    }

    /// 1 for each token whose sequence has more than `tokens`, and 0 for the others. A sequence that grows past
    /// that is computed again from its start.
    pub fn longer_than(&self, tokens: u32) -> Tensor<'_> {
        self.input(Input::LongerThan(tokens))
    }

    /// The checkpoint's tensor of this name. A vector has one row.
    pub fn weight(&self, name: &str, rows: usize, cols: usize) -> Tensor<'_> {
        self.weight_in(self.dtype, name, rows, cols)
    }

    /// [`Self::weight`] in a type of its own, as a quantised one or its scales have.
    pub fn weight_in(&self, dtype: DType, name: &str, rows: usize, cols: usize) -> Tensor<'_> {
        self.leaf(Op::Weight(name.to_owned()), Type::new(dtype, Rows::Fixed(rows), cols))
    }

    /// A row of f32 constants.
    pub fn table(&self, values: &[f32]) -> Tensor<'_> {
        let op = Op::Table(values.iter().map(|&value| value.into()).collect());
        self.leaf(op, Type { cols: values.len(), ..Type::SCALAR })
    }

    pub fn constant(&self, value: f32) -> Tensor<'_> {
        self.leaf(Op::Const(value.into()), Type::SCALAR)
    }

    /// Each token's rotation at these frequencies, in radians a position.
    pub fn rotation(&self, frequencies: &[f32]) -> Rotation<'_> {
        self.rotation_at(self.table(frequencies))
    }

    /// The same, at frequencies that may differ between tokens.
    pub fn rotation_at<'t>(&'t self, frequencies: Tensor<'t>) -> Rotation<'t> {
        let angles = self.positions() * frequencies;
        Rotation { cos: angles.unary(Unary::Cos), sin: angles.unary(Unary::Sin) }
    }

    /// Marks what `body` traces as a layer. Layers that differ only in their weights are optimised once.
    /// Of nested layers, the outermost counts.
    pub fn layer<R>(&self, body: impl FnOnce() -> R) -> R {
        let (first, layers) = {
            let trace = self.trace.borrow();
            (trace.function.node_count(), trace.layers.len())
        };
        let result = body();
        let trace = &mut *self.trace.borrow_mut();
        let function = &trace.function;
        let is_computed =
            |&value: &Value| !function[value].op.is_external() && !function.is_rematerialised(value);
        trace.layers.truncate(layers);
        trace.layers.push(function.values().skip(first).filter(is_computed).collect());
        result
    }

    /// The verified module that computes `logits`, or the first mistake in the model.
    pub fn finish(&self, logits: Tensor) -> Result<Module> {
        let mut trace = self.trace.take();
        trace.error.map_or(Ok(()), Err)?;
        trace.function.results = vec![logits.value];
        let module = Module::outlined(&trace.function, &trace.layers);
        module.verify()?;
        Ok(module)
    }

    fn input(&self, input: Input) -> Tensor<'_> {
        self.leaf(Op::Input(input), input.ty())
    }

    fn leaf(&self, op: Op, ty: Type) -> Tensor<'_> {
        Tensor { tracer: self, value: self.trace.borrow_mut().function.push(op, &[], ty), ty }
    }

    fn apply<'t, const N: usize>(&'t self, op: Op, operands: [Tensor<'t>; N], dtype: DType) -> Tensor<'t> {
        let mut trace = self.trace.borrow_mut();
        match op.infer(&operands.map(|operand| operand.ty), dtype) {
            Ok(ty) => {
                let value = trace.function.push(op, &operands.map(|operand| operand.value), ty);
                Tensor { tracer: self, value, ty }
            }
            Err(error) => {
                trace.error.get_or_insert(error);
                operands[0]
            }
        }
    }
}

/// The primitive ops.
impl<'t> Tensor<'t> {
    pub fn ty(self) -> Type {
        self.ty
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.tracer.apply(Op::Unary(Unary::Cast), [self], dtype)
    }

    pub fn unary(self, op: Unary) -> Self {
        self.tracer.apply(Op::Unary(op), [self], self.float_type())
    }

    /// Operands of different types give f32.
    pub fn binary(self, op: Binary, other: Self) -> Self {
        let dtype = if self.ty.dtype == other.ty.dtype { self.float_type() } else { DType::F32 };
        self.tracer.apply(Op::Binary(op), [self, other], dtype)
    }

    /// Reduces each run of `group` columns to one f32.
    pub fn reduce(self, kind: Reduce, group: usize) -> Self {
        self.tracer.apply(Op::Reduce { kind, group }, [self], DType::F32)
    }

    pub fn slice(self, start: usize, width: usize) -> Self {
        self.tracer.apply(Op::Slice { start, width }, [self], self.ty.dtype)
    }

    /// The columns that `order`, an f32 weight, names.
    pub fn permute(self, order: Self) -> Self {
        self.tracer.apply(Op::Permute, [self, order], self.ty.dtype)
    }

    /// This table's row for each row of `index`.
    pub fn gather(self, index: Self) -> Self {
        self.tracer.apply(Op::Gather, [self, index], self.ty.dtype)
    }

    /// Only the rows whose logits the step wants.
    pub fn output_rows(self) -> Self {
        self.gather(self.tracer.input(Input::OutputRows))
    }

    pub fn linear(self, weight: Self) -> Self {
        self.linear_to(self.ty.dtype, weight)
    }

    pub fn linear_to(self, dtype: DType, weight: Self) -> Self {
        self.tracer.apply(Op::Linear, [self, weight], dtype)
    }

    /// [`Self::linear`] with the f32 result that sampling reads.
    pub fn logits(self, weight: Self) -> Self {
        self.linear_to(DType::F32, weight)
    }

    pub fn rope(self, rotation: Rotation<'t>, head: usize) -> Self {
        self.tracer.apply(Op::Rope { head }, [self, rotation.cos, rotation.sin], self.ty.dtype)
    }

    /// Appends `keys` and `values` to caches of their own, and attends to those with these queries.
    pub fn attend(self, keys: Self, values: Self, head: usize, scale: f32) -> Self {
        self.attend_within(None, keys, values, head, scale)
    }

    /// [`Self::attend`] to only the last `window` tokens, the current one included.
    pub fn attend_within(
        self,
        window: Option<NonZero<u32>>,
        keys: Self,
        values: Self,
        head: usize,
        scale: f32,
    ) -> Self {
        let tracer = self.tracer;
        let [keys, values] = [keys, values].map(|rows| {
            let index = tracer.trace.borrow().caches;
            tracer.trace.borrow_mut().caches += 1;
            let cache = tracer.leaf(Op::Cache(index), Type { rows: Rows::Cached, ..rows.ty });
            tracer.apply(Op::Append { head }, [cache, rows], rows.ty.dtype)
        });
        tracer.apply(Op::Attention { head, scale: scale.into(), window }, [self, keys, values], self.ty.dtype)
    }

    fn with_constant(self, op: Binary, constant: f32) -> Self {
        self.tracer.apply(Op::Binary(op), [self, self.tracer.constant(constant)], self.float_type())
    }

    fn float_type(self) -> DType {
        if self.ty.dtype == DType::I32 { DType::F32 } else { self.ty.dtype }
    }
}

/// Mixtures of experts. A token's slots are runs of columns, as heads are.
impl Tensor<'_> {
    /// Chooses each token's `top` experts by these scores. See [`Op::Route`].
    pub fn route(self, top: usize, normalise: bool) -> Self {
        self.tracer.apply(Op::Route { top, normalise }, [self], DType::F32)
    }

    /// Multiplies by each slot's expert. `weight` is `count` experts' rows, one after another.
    pub fn experts(self, weight: Self, count: usize, routes: Self) -> Self {
        let width = weight.ty.fixed_rows().and_then(|rows| rows.checked_div(count)).unwrap_or(0);
        self.tracer.apply(Op::Experts { count, width }, [self, weight, routes], self.ty.dtype)
    }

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
    /// The weight that these codes stand for. The scales and zeros have a column for each `group` of theirs.
    pub fn dequantise(self, group: usize, scales: Self, zeros: Option<Self>) -> Self {
        let (tracer, op) = (self.tracer, Op::Dequantise { group });
        match zeros {
            Some(zeros) => tracer.apply(op, [self, scales, zeros], tracer.dtype),
            None => tracer.apply(op, [self, scales], tracer.dtype),
        }
    }

    /// Quantises to FP8 at this scale, and dequantises again. The passes decide where each half happens.
    pub fn through_fp8(self, scale: Self) -> Self {
        let codes = self.tracer.apply(Op::Binary(Binary::Quantise), [self, scale], DType::E4M3);
        self.tracer.apply(Op::Binary(Binary::Mul), [codes, scale], self.ty.dtype)
    }

    /// The scale at which each row fills the range of FP8. A row of zeros gets a small one.
    pub fn fp8_scale(self) -> Self {
        let peak = self.unary(Unary::Abs).reduce(Reduce::Peak, self.ty.cols);
        (peak * e4m3::MAX.recip()).with_constant(Binary::Max, e4m3::LEAST_SCALE)
    }
}

/// Norms and activations. They are only compositions, and no pass knows their names.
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

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl ops::$op for Tensor<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl ops::$op<f32> for Tensor<'_> {
            type Output = Self;

            fn $method(self, constant: f32) -> Self {
                self.with_constant(Binary::$op, constant)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
