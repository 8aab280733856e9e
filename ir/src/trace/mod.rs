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

mod composite;
mod primitive;

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::Result;

use crate::{DType, Function, Input, Module, Op, Rows, Type, Unary, Value};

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
        self.leaf(Op::Weight(name.to_owned(), None), Type::new(dtype, Rows::Fixed(rows), cols))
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
