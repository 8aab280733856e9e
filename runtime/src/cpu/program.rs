//! A kernel's row ops as a straight-line program, which takes one row at a time through a thread's scratch.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use ingot_cpu_kernels::attention::cached_bytes;
use ingot_cpu_kernels::{convert, row};
use ingot_ir::plan::{Call, Place};
use ingot_ir::{Binary, DType, Function, Op, Reduce, Type, Unary, Value};

use super::batch::Batch;
use super::memory::{Cache, Memory, Weight};

/// Where a value's row lies in the scratch.
pub type Register = Range<usize>;

#[derive(Default)]
pub struct Program {
    instructions: Vec<Instruction>,
    stores: Vec<(Register, Store)>,
    /// The scratch that it needs.
    pub floats: usize,
}

/// Its register lies after all those that it reads.
struct Instruction {
    compute: Compute,
    into: Register,
    rounding: DType,
}

enum Compute {
    Load(Argument),
    Const(f32),
    /// Reads what the kernel's `linear` or `attention` made.
    Anchor,
    Gather(Argument, Register),
    Unary(Unary, Register),
    Binary(Binary, [(Register, Type); 2]),
    Reduce(Reduce, Register),
    Rope(usize, [Register; 3]),
}

enum Store {
    Result { index: usize, ty: Type },
    Append(Argument),
}

/// One of a kernel's parameters.
#[derive(Clone, Copy)]
pub struct Argument {
    index: usize,
    pub ty: Type,
}

impl Argument {
    /// The parameter that is `value`, or that `value` appends to.
    pub fn of(function: &Function, value: Value) -> Result<Self> {
        if let Op::Append { .. } = function[value].op {
            return Self::of(function, function[value].operands[0]);
        }
        let index = function.params().position(|param| param == value);
        Ok(Self { index: index.context("a kernel computes a weight or a table")?, ty: function[value].ty })
    }
}

/// Builds a program from what it must produce.
pub struct Builder<'a> {
    function: &'a Function,
    registers: HashMap<Value, Register>,
    pub program: Program,
}

impl<'a> Builder<'a> {
    pub fn new(function: &'a Function) -> Self {
        Self { function, registers: HashMap::new(), program: Program::default() }
    }

    pub fn store_result(&mut self, index: usize) -> Result<()> {
        let value = self.function.results[index];
        self.store(value, Store::Result { index, ty: self.function[value].ty })
    }

    pub fn append(&mut self, append: Value) -> Result<()> {
        self.store(self.function[append].operands[1], Store::Append(Argument::of(self.function, append)?))
    }

    fn store(&mut self, value: Value, store: Store) -> Result<()> {
        let register = self.compute(value)?;
        self.program.stores.push((register, store));
        Ok(())
    }

    pub fn compute(&mut self, value: Value) -> Result<Register> {
        if let Some(register) = self.registers.get(&value) {
            return Ok(register.clone());
        }
        let function = self.function;
        let node = &function[value];
        let compute = match (&node.op, &node.operands[..]) {
            (&Op::Slice { start, width }, &[x]) => {
                let start = self.compute(x)?.start + start;
                return Ok(start..start + width);
            }
            (Op::Unary(Unary::Cast), &[x]) if [DType::F32, function[x].ty.dtype].contains(&node.ty.dtype) => {
                return self.compute(x);
            }
            (Op::Param, []) => Compute::Load(Argument::of(function, value)?),
            (Op::Const(constant), []) => Compute::Const(constant.get()),
            (op, _) if op.is_anchor() => Compute::Anchor,
            (Op::Gather, &[table, index]) => {
                Compute::Gather(Argument::of(function, table)?, self.compute(index)?)
            }
            (&Op::Unary(op), &[x]) => Compute::Unary(op, self.compute(x)?),
            (&Op::Binary(op), &[a, b]) => {
                Compute::Binary(op, [(self.compute(a)?, function[a].ty), (self.compute(b)?, function[b].ty)])
            }
            (&Op::Reduce { kind, .. }, &[x]) => Compute::Reduce(kind, self.compute(x)?),
            (&Op::Rope { head }, &[x, cos, sin]) => {
                Compute::Rope(head, [self.compute(x)?, self.compute(cos)?, self.compute(sin)?])
            }
            (op, _) => bail!("a kernel cannot contain `{op}`"),
        };
        let is_exact = matches!(compute, Compute::Load(_) | Compute::Gather(..));
        let rounding = if is_exact { DType::F32 } else { node.ty.dtype };
        let into = self.program.floats..self.program.floats + node.ty.cols;
        // Each register starts on a cache line.
        self.program.floats = into.end.next_multiple_of(16);
        self.program.instructions.push(Instruction { compute, into: into.clone(), rounding });
        self.registers.insert(value, into.clone());
        Ok(into)
    }
}

impl Program {
    /// Runs one row, given the anchor's result for it.
    ///
    /// # Safety
    ///
    /// The frame's call and step must have passed [`super::check`], and meanwhile other threads may touch its
    /// memory only by running other rows of this program.
    pub unsafe fn run(&self, frame: Frame, row: usize, anchor: &[f32], registers: &mut [f32]) {
        for Instruction { compute, into, rounding } in &self.instructions {
            let (earlier, out) = registers[..into.end].split_at_mut(into.start);
            let read = |register: &Register| &earlier[register.clone()];
            match compute {
                Compute::Load(argument) => {
                    frame.read(*argument, if argument.ty.is_activation() { row } else { 0 }, out);
                }
                Compute::Const(constant) => out.fill(*constant),
                Compute::Anchor => out.copy_from_slice(&anchor[..out.len()]),
                Compute::Gather(table, index) => frame.read(*table, read(index)[0] as usize, out),
                Compute::Unary(op, x) => row::unary(*op, read(x), out),
                Compute::Binary(op, [a, b]) => {
                    let operand = |(register, ty): &(Register, Type)| row::Operand {
                        values: read(register),
                        stretches: ty.is_activation(),
                    };
                    row::binary(*op, operand(a), operand(b), out);
                }
                Compute::Reduce(kind, x) => row::reduce(*kind, read(x), out),
                Compute::Rope(head, [x, cos, sin]) => row::rope(read(x), read(cos), read(sin), *head, out),
            }
            convert::round(*rounding, out);
        }

        for (register, store) in &self.stores {
            let values = &registers[register.clone()];
            match *store {
                Store::Result { index, ty } => {
                    let Place::Arena(offset) = frame.call.results[index] else {
                        unreachable!("checked: activations go to the arena")
                    };
                    // SAFETY: a result overlaps no other operand, and this row is this thread's.
                    let stored = unsafe { frame.memory.arena.claim(row_bytes(offset, ty, row)) };
                    convert::narrow(ty.dtype, values, stored);
                }
                Store::Append(cache) => {
                    let (Cache { layout, pages }, (page, token)) =
                        (frame.cache(cache), frame.batch.slot(row));
                    for (head, values) in values.chunks_exact(layout.head_size).enumerate() {
                        // SAFETY: no other row has this slot, and programs never read a cache.
                        let stored =
                            unsafe { pages.claim(cached_bytes(*layout, page, head, token..token + 1)) };
                        convert::narrow(layout.dtype, values, stored);
                    }
                }
            }
        }
    }
}

/// What one call of a kernel works on.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub call: &'a Call,
    pub batch: &'a Batch,
    pub memory: &'a Memory,
}

impl<'a> Frame<'a> {
    pub fn weight(self, argument: Argument) -> &'a Weight {
        let Place::Weight(index) = self.call.arguments[argument.index] else {
            unreachable!("checked: only weights have fixed rows")
        };
        &self.memory.weights[index]
    }

    pub fn cache(self, argument: Argument) -> &'a Cache {
        let Place::Cache(index) = self.call.arguments[argument.index] else {
            unreachable!("checked: only caches have cached rows")
        };
        &self.memory.caches[index]
    }

    fn read(self, argument: Argument, row: usize, out: &mut [f32]) {
        let ty = argument.ty;
        match self.call.arguments[argument.index] {
            // A gather beyond its table fails only the request that asked for it.
            _ if row >= self.batch.rows(ty.rows) => out.fill(f32::NAN),
            Place::Arena(offset) => {
                convert::widen(ty.dtype, self.memory.arena.get(row_bytes(offset, ty, row)), out)
            }
            Place::Input(input) => out.fill(self.batch.input(input, row)),
            _ if row == 0 => out.copy_from_slice(&self.weight(argument).first_row),
            _ => self.weight(argument).matrix.read_row(row, out),
        }
    }
}

fn row_bytes(offset: usize, ty: Type, row: usize) -> Range<usize> {
    offset + row * ty.row_bytes()..offset + (row + 1) * ty.row_bytes()
}
