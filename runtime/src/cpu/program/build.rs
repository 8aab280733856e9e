//! Builds a program backwards from what it must store, asking each op only for the columns that are needed.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail};
use ingot_ir::{Binary, DType, Function, Op, Rows, Unary, Value};
use num_integer::gcd;

use super::{Compute, Instruction, Program, Register, Store, Window};
use crate::cpu::frame::Argument;
use crate::cpu::staging::{Layout, Slot};

pub struct Builder<'a> {
    function: &'a Function,
    epilogue: Option<Epilogue<'a>>,
    registers: HashMap<(Value, Window), Register>,
    /// Its `parts` is the greatest common divisor of all that must split evenly, and so starts at zero.
    program: Program,
}

struct Epilogue<'a> {
    /// The anchor, and all that is computed from it.
    anchored: &'a BTreeSet<Value>,
    /// Takes what every tile of a row would otherwise compute again, such as a norm's scale.
    staged: &'a mut Layout,
}

impl<'a> Builder<'a> {
    pub fn whole_rows(function: &'a Function) -> Self {
        let program = Program { instructions: Vec::new(), stores: Vec::new(), taps: Vec::new(), parts: 0 };
        Self { function, epilogue: None, registers: HashMap::new(), program }
    }

    pub fn epilogue(function: &'a Function, anchored: &'a BTreeSet<Value>, staged: &'a mut Layout) -> Self {
        Self { epilogue: Some(Epilogue { anchored, staged }), ..Self::whole_rows(function) }
    }

    pub fn storing(mut self, values: impl IntoIterator<Item = Value>) -> Result<Program> {
        values.into_iter().try_for_each(|value| self.store(value))?;
        Ok(self.finish())
    }

    pub fn staging(mut self, layout: &Layout) -> Result<Program> {
        layout.slots.iter().try_for_each(|&(value, slot)| self.push_store(value, Store::Stage(slot)))?;
        Ok(self.finish())
    }

    /// Stores a value in the cache that it appends to, or as each result that it is.
    fn store(&mut self, value: Value) -> Result<()> {
        let node = &self.function[value];
        if let Op::Append { head } = node.op {
            self.keep_whole(self.stored_window(value), head);
            return self.push_store(node.operands[1], Store::Append(Argument::of(self.function, value)?));
        }
        for (index, &result) in self.function.results.iter().enumerate() {
            if result == value && node.ty.rows != Rows::Cached {
                // No two tiles may share a byte.
                self.keep_whole(self.stored_window(value), 8usize.div_ceil(node.ty.dtype.bits()));
                self.push_store(value, Store::Result { index, ty: node.ty })?;
            }
        }
        Ok(())
    }

    fn finish(self) -> Program {
        // Tiles would each repeat the anchor's work.
        let is_indivisible = self.program.taps.iter().any(|tap| !tap.is_split);
        Program { parts: if is_indivisible { 1 } else { self.program.parts.max(1) }, ..self.program }
    }

    fn push_store(&mut self, value: Value, store: Store) -> Result<()> {
        let register = self.compute(value, self.stored_window(value))?;
        self.program.stores.push((register, store));
        Ok(())
    }

    fn compute(&mut self, value: Value, window: Window) -> Result<Register> {
        if let Some(&register) = self.registers.get(&(value, window)) {
            return Ok(register);
        }
        let function = self.function;
        let node = &function[value];
        let compute = match (&node.op, &node.operands[..]) {
            (&Op::Slice { start, .. }, &[x]) => {
                return self.compute(x, Window { start: window.start + start, ..window });
            }
            (Op::Unary(Unary::Cast), &[x]) if [DType::F32, function[x].ty.dtype].contains(&node.ty.dtype) => {
                return self.compute(x, window);
            }
            (Op::Param, []) => Compute::Load(Argument::of(function, value)?),
            (Op::Const(constant), []) => Compute::Const(constant.get()),
            (op, _) if op.is_anchor() => {
                self.program.taps.push(window);
                Compute::Anchor(self.program.taps.len() - 1)
            }
            _ if let Some(slot) = self.staged_slot(value, window) => Compute::Staged(slot),
            _ if !window.is_aligned(self.period(value)) => Compute::Select(self.compute_whole(value)?),
            _ => self.apply(value, window)?,
        };
        let is_exact = matches!(
            compute,
            Compute::Load(_) | Compute::Gather(..) | Compute::Staged(_) | Compute::Select(_)
        );
        let rounding = if is_exact { DType::F32 } else { node.ty.dtype };
        self.keep_whole(window, 1);
        self.registers.insert((value, window), self.program.instructions.len());
        self.program.instructions.push(Instruction { compute, window, rounding });
        Ok(self.program.instructions.len() - 1)
    }

    /// The op of `value`, on the columns of its operands that the window needs.
    fn apply(&mut self, value: Value, window: Window) -> Result<Compute> {
        let function = self.function;
        self.keep_whole(window, self.period(value));
        Ok(match (&function[value].op, &function[value].operands[..]) {
            (Op::Gather, &[table, index]) => {
                Compute::Gather(Argument::of(function, table)?, self.compute_whole(index)?)
            }
            (Op::Permute, &[x, order]) => {
                Compute::Permute([self.compute_whole(x)?, self.compute(order, window)?])
            }
            (&Op::Unary(op), &[x]) => Compute::Unary(op, self.compute(x, window)?),
            (&Op::Binary(op), &[a, b]) => self.binary(op, [a, b], value, window)?,
            (Op::Dequantise { .. }, &[codes, scales]) => {
                self.binary(Binary::Mul, [codes, scales], value, window)?
            }
            (&Op::Reduce { kind, group }, &[x]) => {
                Compute::Reduce(kind, self.compute(x, window.scaled(group, 1))?)
            }
            (&Op::Rope { head }, &[x, cos, sin]) => Compute::Rope(
                head,
                [self.compute(x, window)?, self.compute_whole(cos)?, self.compute_whole(sin)?],
            ),
            (op, _) => bail!("a kernel cannot contain `{op}`"),
        })
    }

    fn binary(&mut self, op: Binary, [a, b]: [Value; 2], user: Value, window: Window) -> Result<Compute> {
        let mut operand = |x: Value| anyhow::Ok((self.broadcast(x, user, window)?, self.function[x].ty));
        Ok(Compute::Binary(op, [operand(a)?, operand(b)?]))
    }

    fn broadcast(&mut self, operand: Value, user: Value, window: Window) -> Result<Register> {
        let [cols, user_cols] = [operand, user].map(|value| self.function[value].ty.cols);
        if self.is_shared(operand, user) {
            self.compute_whole(operand)
        } else {
            self.compute(operand, window.scaled(1, user_cols / cols))
        }
    }

    /// Whether all parts of an elementwise op read the whole of this operand: a head's weights, or a number
    /// for the row that the anchor has no hand in.
    fn is_shared(&self, operand: Value, user: Value) -> bool {
        let ty = self.function[operand].ty;
        let is_anchored = self.epilogue.as_ref().is_some_and(|epilogue| epilogue.anchored.contains(&operand));
        ty.cols < self.function[user].ty.cols && (!ty.is_activation() || (ty.cols == 1 && !is_anchored))
    }

    /// The runs of columns that the op of `value` cannot be cut within.
    fn period(&self, value: Value) -> usize {
        let node = &self.function[value];
        let of_operand = |&operand: &Value| {
            let cols = self.function[operand].ty.cols;
            if self.is_shared(operand, value) { cols } else { node.ty.cols / cols }
        };
        match node.op {
            Op::Rope { head } => head,
            Op::Binary(_) => node.operands.iter().map(of_operand).max().unwrap_or(1),
            _ => 1,
        }
    }

    /// Has every part take whole runs of the window's columns.
    fn keep_whole(&mut self, window: Window, run: usize) {
        if window.is_split {
            self.program.parts = gcd(self.program.parts, window.width / run);
        }
    }

    fn staged_slot(&mut self, value: Value, window: Window) -> Option<Slot> {
        let epilogue =
            self.epilogue.as_mut().filter(|it| !window.is_split && !it.anchored.contains(&value))?;
        Some(epilogue.staged.slot(value, DType::F32, self.function[value].ty.cols))
    }

    fn compute_whole(&mut self, value: Value) -> Result<Register> {
        self.compute(value, Window { is_split: false, ..self.stored_window(value) })
    }

    fn stored_window(&self, value: Value) -> Window {
        Window { start: 0, width: self.function[value].ty.cols, is_split: self.epilogue.is_some() }
    }
}

impl Window {
    fn is_aligned(self, run: usize) -> bool {
        self.start.is_multiple_of(run) && self.width.is_multiple_of(run)
    }

    /// The same stretch of a value that has `times / over` as many columns.
    fn scaled(self, times: usize, over: usize) -> Self {
        Self { start: self.start * times / over, width: self.width * times / over, ..self }
    }
}
