//! What a kernel's prologue hands to its anchor and its epilogue.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ingot_cpu_kernels::{Buffer, Strided, convert};
use ingot_ir::{DType, Value};

const LINE_FLOATS: usize = 16;

/// Where each staged value lies within a row.
#[derive(Default)]
pub struct Layout {
    pub slots: Vec<(Value, Slot)>,
}

/// It counts floats, whatever its type.
#[derive(Clone, Copy)]
pub struct Slot {
    start: usize,
    len: usize,
    dtype: DType,
}

impl Layout {
    /// Finds or makes a slot with room for `cols` columns.
    pub fn slot(&mut self, value: Value, dtype: DType, cols: usize) -> Slot {
        let len = (cols * dtype.bytes()).div_ceil(size_of::<f32>());
        let existing =
            self.slots.iter().find(|(other, slot)| (*other, slot.dtype) == (value, dtype) && slot.len >= len);
        existing.map(|&(_, slot)| slot).unwrap_or_else(|| {
            let slot = Slot { start: self.end(), len, dtype };
            self.slots.push((value, slot));
            slot
        })
    }

    pub fn bytes(&self, rows: usize) -> usize {
        rows * self.stride() * size_of::<f32>()
    }

    pub fn slab<'a>(&self, rows: Range<usize>, buffer: &'a Buffer) -> Slab<'a> {
        Slab { rows, buffer, stride: self.stride() }
    }

    /// An odd number of cache lines, so that rows do not compete for the same sets of a cache.
    fn stride(&self) -> usize {
        (self.end().div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS
    }

    fn end(&self) -> usize {
        self.slots.last().map_or(0, |(_, slot)| slot.start + slot.len)
    }
}

/// The staged values of some rows of the step.
pub struct Slab<'a> {
    pub rows: Range<usize>,
    buffer: &'a Buffer,
    stride: usize,
}

impl Slab<'_> {
    pub fn get(&self, slot: Slot, row: usize) -> &[f32] {
        self.buffer.get(self.floats(slot, row))
    }

    pub fn matrix(&self, slot: Slot) -> Strided<'_> {
        Strided { floats: self.buffer.get(slot.start..self.rows.len() * self.stride), stride: self.stride }
    }

    /// Stores a row, with zeros in any room that is left.
    ///
    /// # Safety
    ///
    /// No other thread may be reading the slab, or storing this row.
    pub unsafe fn store(&self, slot: Slot, row: usize, values: &[f32]) {
        // SAFETY: the caller has this row to itself.
        let bytes: &mut [u8] = cast_slice_mut::<f32, _>(unsafe { self.buffer.claim(self.floats(slot, row)) });
        let (stored, padding) = bytes.split_at_mut(values.len() * slot.dtype.bytes());
        convert::narrow(slot.dtype, values, stored);
        padding.fill(0);
    }

    fn floats(&self, slot: Slot, row: usize) -> Range<usize> {
        let start = (row - self.rows.start) * self.stride + slot.start;
        start..start + slot.len
    }
}
