//! The types of values.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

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
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
        }
    }

    /// The nearest value of this type.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 | Self::I32 => value,
            Self::BF16 => half::bf16::from_f32(value).to_f32(),
            Self::F16 => half::f16::from_f32(value).to_f32(),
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
        self.cols * self.dtype.bytes()
    }

    /// Which of this operand's columns an elementwise op reads for column `col` of its `width`.
    ///
    /// A narrow activation holds one statistic for each group of columns, so it stretches. A narrow weight
    /// holds one head's parameters, so it repeats.
    pub fn broadcast_column(self, col: usize, width: usize) -> usize {
        if self.is_activation() { col / (width / self.cols) } else { col % self.cols }
    }
}
