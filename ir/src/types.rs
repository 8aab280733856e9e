//! The types of values.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{e2m1, e4m3};

/// An element type.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumString,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum DType {
    F32,
    BF16,
    F16,
    /// Token ids, positions and row numbers. Arithmetic reads them as floats.
    I32,
    /// FP8.
    E4M3,
    /// The codes of a 4-bit weight, from 0 to 15. Each eight lie in one word, as [`DType::NIBBLES`] says.
    U4,
    /// FP4, which only activations have.
    E2M1,
}

impl DType {
    /// Which nibble of a little-endian word holds each of its [`Self::U4`] codes. Neighbours lie sixteen bits
    /// apart, so that one mask turns them into a pair of 16-bit floats.
    pub const NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

    pub fn bits(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 32,
            Self::BF16 | Self::F16 => 16,
            Self::E4M3 => 8,
            Self::U4 | Self::E2M1 => 4,
        }
    }

    /// The bytes that one element reaches into.
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Whether arithmetic can have this type without a scale.
    pub fn is_plain_float(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// The nearest value of this type.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 | Self::I32 => value,
            Self::BF16 => half::bf16::from_f32(value).to_f32(),
            Self::F16 => half::f16::from_f32(value).to_f32(),
            Self::E4M3 => e4m3::decode(e4m3::encode(value)),
            Self::E2M1 => e2m1::decode(e2m1::encode(value)),
            Self::U4 => value.round_ties_even().clamp(0.0, 15.0),
        }
    }
}

/// How many rows a value has. All but `Fixed` are known only when a step runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Rows {
    /// One for each token of the step.
    Tokens,
    /// One for each token whose logits are wanted.
    Outputs,
    /// One for each token in the paged KV cache.
    Cached,
    /// A weight or a constant.
    Fixed(usize),
}

/// A row-major matrix type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    pub rows: Rows,
    pub cols: usize,
}

impl Type {
    pub const SCALAR: Self = Self::new(DType::F32, Rows::Fixed(1), 1);

    pub const fn new(dtype: DType, rows: Rows, cols: usize) -> Self {
        Self { dtype, rows, cols }
    }

    /// Whether a step computes the value afresh.
    pub fn is_activation(self) -> bool {
        matches!(self.rows, Rows::Tokens | Rows::Outputs)
    }

    /// The row count of a weight or constant.
    pub fn fixed_rows(self) -> Option<usize> {
        match self.rows {
            Rows::Fixed(rows) => Some(rows),
            _ => None,
        }
    }

    pub fn row_bytes(self) -> usize {
        (self.cols * self.dtype.bits()).div_ceil(8)
    }

    /// Which of this operand's columns an elementwise op reads for column `col` of its `width`.
    ///
    /// A narrow activation holds one statistic for each group of columns, so it stretches. A narrow weight
    /// holds one head's parameters, so it repeats.
    pub fn broadcast_column(self, col: usize, width: usize) -> usize {
        if self.is_activation() { col / (width / self.cols) } else { col % self.cols }
    }
}
