//! What one call of a kernel reads and writes.

use std::ops::Range;

use anyhow::{Context, Result};
use ingot_cpu_kernels::attention::Cache;
use ingot_cpu_kernels::convert;
use ingot_ir::plan::{Call, Place};
use ingot_ir::{DType, Function, Op, Type, Value, e2m1};

use super::batch::Batch;
use super::memory::{Memory, Weight};

/// One of a kernel's parameters.
#[derive(Clone, Copy)]
pub struct Argument {
    pub index: usize,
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

/// The call and the step must have passed [`super::check`].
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

    /// Reads a row from column `first` on.
    pub fn read(self, argument: Argument, row: usize, first: usize, out: &mut [f32]) {
        let (ty, cols) = (argument.ty, first..first + out.len());
        match self.call.arguments[argument.index] {
            // A gather beyond its table fails only the request that asked for it.
            _ if row >= self.batch.rows(ty.rows) => out.fill(f32::NAN),
            Place::Arena(offset) if ty.dtype == DType::E2M1 => {
                e2m1::unpack(self.memory.arena.get(bytes(offset, ty, row, 0..ty.cols)), first, out)
            }
            Place::Arena(offset) => {
                convert::widen(ty.dtype, self.memory.arena.get(bytes(offset, ty, row, cols)), out)
            }
            Place::Input(input) => out.fill(self.batch.input(input, row)),
            _ if row == 0 => out.copy_from_slice(&self.weight(argument).first_row[cols]),
            _ => self.weight(argument).matrix.read_row(row, first, out),
        }
    }

    /// Writes whole bytes of a row of a result, from column `first` on.
    ///
    /// # Safety
    ///
    /// No other thread may be writing the same elements.
    pub unsafe fn write(self, result: usize, ty: Type, row: usize, first: usize, values: &[f32]) {
        let Place::Arena(offset) = self.call.results[result] else {
            unreachable!("checked: activations go to the arena")
        };
        // SAFETY: a result overlaps no other operand, and these elements are the caller's.
        let stored = unsafe { self.memory.arena.claim(bytes(offset, ty, row, first..first + values.len())) };
        convert::narrow(ty.dtype, values, stored);
    }

    /// Caches a row's whole heads from column `first` on.
    ///
    /// # Safety
    ///
    /// No other thread may be attending, or appending the same heads of this row.
    pub unsafe fn append(self, cache: Argument, row: usize, first: usize, values: &[f32]) {
        let (cache, (page, token)) = (self.cache(cache), self.batch.slot(row));
        let size = cache.layout.head_size;
        for (head, values) in (first / size..).zip(values.chunks_exact(size)) {
            // SAFETY: no other row has this slot, and these heads are the caller's.
            unsafe { cache.store(page, head, token, values) };
        }
    }
}

fn bytes(offset: usize, ty: Type, row: usize, cols: Range<usize>) -> Range<usize> {
    let at = |col: usize| offset + row * ty.row_bytes() + col * ty.dtype.bits() / 8;
    at(cols.start)..at(cols.end)
}
