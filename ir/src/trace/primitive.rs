//! The ops of the IR, as methods and operators of tensors.

use std::num::NonZero;
use std::ops;

use super::{Rotation, Tensor};
use crate::{Binary, DType, Input, Op, Reduce, Rows, Type, Unary};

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

    /// Chooses each token's `top` experts by these scores. See [`Op::Route`].
    pub fn route(self, top: usize, normalise: bool) -> Self {
        self.tracer.apply(Op::Route { top, normalise }, [self], DType::F32)
    }

    /// Multiplies by each slot's expert. `weight` is `count` experts' rows, one after another.
    pub fn experts(self, weight: Self, count: usize, routes: Self) -> Self {
        let width = weight.ty.fixed_rows().and_then(|rows| rows.checked_div(count)).unwrap_or(0);
        self.tracer.apply(Op::Experts { count, width }, [self, weight, routes], self.ty.dtype)
    }

    /// The weight that these codes stand for. The scales and zeros have a column for each `group` of theirs.
    pub fn dequantise(self, group: usize, scales: Self, zeros: Option<Self>) -> Self {
        let (tracer, op) = (self.tracer, Op::Dequantise { group, height: 1 });
        match zeros {
            Some(zeros) => tracer.apply(op, [self, scales, zeros], tracer.dtype),
            None => tracer.apply(op, [self, scales], tracer.dtype),
        }
    }

    /// The same where each `height` rows have equal scales.
    pub fn dequantise_blocks(self, [height, group]: [usize; 2], scales: Self) -> Self {
        self.tracer.apply(Op::Dequantise { group, height }, [self, scales], self.tracer.dtype)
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

    pub(super) fn with_constant(self, op: Binary, constant: f32) -> Self {
        self.tracer.apply(Op::Binary(op), [self, self.tracer.constant(constant)], self.float_type())
    }

    pub(super) fn float_type(self) -> DType {
        if self.ty.dtype == DType::I32 { DType::F32 } else { self.ty.dtype }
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
