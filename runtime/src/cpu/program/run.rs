//! Interprets a program, an instruction at a time over a few rows.

use std::ops::Range;

use ingot_cpu_kernels::{Floats, Strided, Threads, convert, row};
use ingot_ir::Type;

use super::{Compute, Program, Register, Store, Tile};
use crate::cpu::frame::Frame;
use crate::cpu::staging::Slab;

/// Rows share a pass while a register stays about this small, and so in the first-level cache.
const REGISTER_FLOATS: usize = 1024;

/// Less work than about this many floats is not worth another thread.
const TASK_FLOATS: usize = 1 << 14;

impl Program {
    /// Runs the slab in tiles of whole rows, given the anchor's result if it has taps.
    pub fn run_rows(&self, frame: Frame, slab: &Slab, anchored: Option<Strided>, threads: &mut Threads) {
        let row_floats: usize = self.instructions.iter().map(|instruction| instruction.window.width).sum();
        if row_floats == 0 {
            return;
        }
        let (share, Range { start, end }) = (TASK_FLOATS.div_ceil(row_floats), slab.rows.clone());
        threads.run(slab.rows.len().div_ceil(share), &|task, scratch| {
            let tile = self.whole(start + task * share..end.min(start + (task + 1) * share));
            let taps = self.taps.iter().filter_map(|tap| Some(anchored?.skip(task * share, tap.start)));
            // SAFETY: each task has its own rows, and the pool runs nothing else meanwhile.
            unsafe { self.run(frame, slab, &tile, &Vec::from_iter(taps), &mut scratch.registers) };
        });
    }

    /// Runs a tile, given its rows and columns of each tap.
    ///
    /// # Safety
    ///
    /// Meanwhile no other thread may touch what this tile stores, or store what it reads.
    pub unsafe fn run(&self, frame: Frame, slab: &Slab, tile: &Tile, taps: &[Strided], scratch: &mut Floats) {
        let columns: &[_] =
            &Vec::from_iter(self.instructions.iter().map(|it| self.columns(it.window, &tile.parts)));
        let widest = columns.iter().map(Range::len).max().unwrap_or(1);
        let pass_rows = REGISTER_FLOATS.div_ceil(widest).min(tile.rows.len());
        let stride = (pass_rows * widest).next_multiple_of(16);
        let floats = scratch.take(columns.len() * stride);

        for first in tile.rows.clone().step_by(pass_rows) {
            let rows = first..tile.rows.end.min(first + pass_rows);
            let pass = Pass { frame, slab, tile, taps, rows, columns, stride };
            for (index, instruction) in self.instructions.iter().enumerate() {
                let (earlier, out) = floats.split_at_mut(index * stride);
                let out = &mut out[..pass.rows.len() * columns[index].len()];
                pass.compute(&instruction.compute, &columns[index], earlier, out);
                convert::round(instruction.rounding, out);
            }
            for (register, store) in &self.stores {
                // SAFETY: the caller's promise.
                unsafe { pass.store(store, pass.read(floats, *register)) };
            }
        }
    }
}

/// A few rows of a tile. A register holds its columns of those rows, end to end.
struct Pass<'a> {
    frame: Frame<'a>,
    slab: &'a Slab<'a>,
    tile: &'a Tile,
    taps: &'a [Strided<'a>],
    rows: Range<usize>,
    /// Each register's columns, and the floats from one register to the next.
    columns: &'a [Range<usize>],
    stride: usize,
}

impl Pass<'_> {
    fn compute(&self, compute: &Compute, cols: &Range<usize>, registers: &[f32], out: &mut [f32]) {
        let Self { frame, slab, tile, taps, .. } = *self;
        let read = |register: Register| self.read(registers, register);
        let read_row = |register: Register, row: usize| {
            let width = self.columns[register].len();
            &read(register)[(row - self.rows.start) * width..][..width]
        };
        let operand = |(register, ty): (Register, Type)| row::Operand {
            values: read(register),
            // Each row has its own copy of a constant, which is quicker to stretch than to repeat.
            stretches: ty.is_activation() || ty.cols == 1,
        };
        let mut each_row = |fill: &dyn Fn(usize, &mut [f32])| {
            self.rows.clone().zip(out.chunks_exact_mut(cols.len())).for_each(|(row, out)| fill(row, out));
        };
        match *compute {
            Compute::Load(argument) => each_row(&|row, out| {
                frame.read(argument, if argument.ty.is_activation() { row } else { 0 }, cols.start, out);
            }),
            Compute::Gather(table, index) => each_row(&|row, out| {
                frame.read(table, read_row(index, row)[0] as usize, cols.start, out);
            }),
            Compute::Anchor(tap) => each_row(&|row, out| {
                out.copy_from_slice(taps[tap].get(row - tile.rows.start, 0..cols.len()));
            }),
            Compute::Staged(slot) => {
                each_row(&|row, out| out.copy_from_slice(&slab.get(slot, row)[cols.clone()]))
            }
            Compute::Select(x) => each_row(&|row, out| out.copy_from_slice(&read_row(x, row)[cols.clone()])),
            Compute::Permute([x, order]) => each_row(&|row, out| {
                let (x, order) = (read_row(x, row), read_row(order, row));
                out.iter_mut().zip(order).for_each(|(out, &col)| *out = x[(col as usize).min(x.len() - 1)]);
            }),
            Compute::Rope(head, [x, cos, sin]) => each_row(&|row, out| {
                row::rope(read_row(x, row), read_row(cos, row), read_row(sin, row), head, out);
            }),
            Compute::Const(constant) => out.fill(constant),
            Compute::Unary(op, x) => row::unary(op, read(x), out),
            Compute::Binary(op, [a, b]) => row::binary(op, operand(a), operand(b), out),
            Compute::Reduce(kind, x) => row::reduce(kind, read(x), out),
        }
    }

    /// # Safety
    ///
    /// As for [`Program::run`].
    unsafe fn store(&self, store: &Store, values: &[f32]) {
        let width = values.len() / self.rows.len();
        let col = width / self.tile.parts.len() * self.tile.parts.start;
        for (row, values) in self.rows.clone().zip(values.chunks_exact(width)) {
            // SAFETY: these columns of this row are the tile's.
            unsafe {
                match *store {
                    Store::Result { index, ty } => self.frame.write(index, ty, row, col, values),
                    Store::Append(cache) => self.frame.append(cache, row, col, values),
                    Store::Stage(slot) => self.slab.store(slot, row, values),
                }
            }
        }
    }

    fn read<'r>(&self, registers: &'r [f32], register: Register) -> &'r [f32] {
        &registers[register * self.stride..][..self.rows.len() * self.columns[register].len()]
    }
}
