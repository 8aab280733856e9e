//! Tensor parallelism. Every rank runs the same graph on its own shards of the weights, and collectives join their
//! results.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{Function, Op, Rows, Type};

pub const MAX_RANKS: usize = 64;

/// Gives every rank the same result, made from the operands of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Collective {
    /// Their sum.
    AllReduce,
    /// Their columns side by side, in the order of the ranks.
    AllGather,
}

/// A rank's part of a checkpoint's tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shard {
    pub axis: Axis,
    pub cut: Cut,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum Axis {
    Rows,
    Columns,
}

/// Of every `period` rows or columns, the first rank takes `width` from `start` on, and the next rank those after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cut {
    pub start: usize,
    pub width: usize,
    /// The whole extent, or one expert's.
    pub period: usize,
    /// How many neighbouring ranks take the same part, as when there are fewer cached heads than ranks.
    pub sharing: usize,
}

impl Cut {
    /// What a rank takes of the first period.
    pub fn of_rank(self, rank: usize) -> Range<usize> {
        let first = self.start + rank / self.sharing * self.width;
        first..first + self.width
    }

    /// Where the row or column that a rank has at `index` lies in the whole.
    pub fn source(self, rank: usize, index: usize) -> usize {
        index / self.width * self.period + self.of_rank(rank).start + index % self.width
    }
}

impl Shard {
    /// The type of each rank's part of `whole`.
    pub fn part_of(self, whole: Type) -> Type {
        self.resized(whole, |extent| extent / self.cut.period * self.cut.width)
    }

    /// The inverse of [`Self::part_of`].
    pub fn whole_of(self, part: Type) -> Type {
        self.resized(part, |extent| extent / self.cut.width * self.cut.period)
    }

    fn resized(self, ty: Type, resize: impl Fn(usize) -> usize) -> Type {
        match self.axis {
            Axis::Rows => {
                Type { rows: ty.fixed_rows().map_or(ty.rows, |rows| Rows::Fixed(resize(rows))), ..ty }
            }
            Axis::Columns => Type { cols: resize(ty.cols), ..ty },
        }
    }
}

/// A kernel that is a collective.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub collective: Collective,
    pub ranks: usize,
    /// What each rank brings.
    pub operand: Type,
}

impl Function {
    /// The first collective. In a fused kernel it is the only op.
    pub fn exchange(&self) -> Option<Exchange> {
        self.nodes().find_map(|(_, node)| match (&node.op, &node.operands[..]) {
            (&Op::Collective { kind, ranks }, &[operand]) => {
                Some(Exchange { collective: kind, ranks, operand: self[operand].ty })
            }
            _ => None,
        })
    }

    /// How many ranks run this function together.
    pub fn ranks(&self) -> usize {
        self.exchange().map_or(1, |exchange| exchange.ranks)
    }
}
