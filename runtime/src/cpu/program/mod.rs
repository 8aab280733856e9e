//! A kernel's row ops as a straight-line program, which takes a tile at a time through a thread's scratch.
//!
//! An epilogue's columns fall into equal *parts* that need nothing from each other: single columns, or heads,
//! or groups that are reduced. A tile is some parts of some rows.

mod build;
mod fusion;
mod run;

use std::ops::Range;

use ingot_ir::{Binary, DType, Reduce, Type, Unary};

pub use self::fusion::Fusion;
use super::frame::Argument;
use super::staging::Slot;

/// The index of the instruction that fills it.
type Register = usize;

pub struct Program {
    instructions: Vec<Instruction>,
    stores: Vec<(Register, Store)>,
    /// The runs of the anchor's result that it reads. A gated activation has two.
    pub taps: Vec<Window>,
    pub parts: usize,
}

/// Some of a value's columns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Window {
    start: usize,
    pub width: usize,
    /// Whether each part has an equal share of the columns. Otherwise every tile needs them all.
    is_split: bool,
}

struct Instruction {
    compute: Compute,
    window: Window,
    rounding: DType,
}

enum Compute {
    Load(Argument),
    Const(f32),
    /// Reads one of the program's taps.
    Anchor(usize),
    /// Reads what the prologue left.
    Staged(Slot),
    Gather(Argument, Register),
    /// Takes the columns that the second register names from the first, which has them all.
    Permute([Register; 2]),
    /// Takes the window from a register that has every column.
    Select(Register),
    Unary(Unary, Register),
    Binary(Binary, [(Register, Type); 2]),
    Reduce(Reduce, Register),
    Rope(usize, [Register; 3]),
}

enum Store {
    Result { index: usize, ty: Type },
    Append(Argument),
    Stage(Slot),
}

pub struct Tile {
    pub rows: Range<usize>,
    pub parts: Range<usize>,
}

impl Program {
    /// The columns of a window that some parts have.
    pub fn columns(&self, window: Window, parts: &Range<usize>) -> Range<usize> {
        let Window { start, width, is_split } = window;
        let share = width / self.parts;
        if is_split { start + share * parts.start..start + share * parts.end } else { start..start + width }
    }

    pub fn tapped_cols(&self) -> usize {
        self.taps.iter().map(|tap| tap.width).sum()
    }

    pub fn whole(&self, rows: Range<usize>) -> Tile {
        Tile { rows, parts: 0..self.parts }
    }
}
