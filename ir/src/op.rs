//! The operations, and the arithmetic of the scalar ones.

use std::num::NonZero;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString};

use crate::parallel::{Collective, Shard};
use crate::{DType, Rows, Type};

/// What a node computes from its operands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    /// One of the function's parameters, which are numbered in node order.
    Param,
    Input(Input),
    /// The checkpoint's tensor of this name, or this rank's shard of it. A vector is a matrix of one row.
    Weight(String, Option<Shard>),
    /// A paged cache of keys or of values, as the previous step left it.
    Cache(usize),
    /// A row of numbers that follow from the model's configuration.
    Table(Vec<Scalar>),
    Const(Scalar),
    /// `concat w…` stacks the rows of weights. It happens once, as they load.
    Concat,
    /// `dequantise w, scales, zeros` is `(w - zeros) · scales`, where those have a column for each `group` of
    /// `w`'s. Without zeros, FP8 is centred on 0 and 4-bit codes on 8. It happens inside a matmul's main loop,
    /// and `w` may also be the FP8 input of a `linear`.
    Dequantise {
        group: usize,
        /// A promise that each run of this many rows has equal scales, so that a kernel may read just one's.
        height: usize,
    },
    Unary(Unary),
    /// Operands broadcast as [`Type::broadcast_column`] says.
    Binary(Binary),
    /// Reduces each run of `group` columns to one.
    Reduce {
        kind: Reduce,
        group: usize,
    },
    /// Takes `width` columns.
    Slice {
        start: usize,
        width: usize,
    },
    /// `rope x, cos, sin` rotates columns `j` and `j + half` of each head by angle `j`, where `half` is the
    /// width of `cos`. A head's columns from `2 * half` on pass through.
    Rope {
        head: usize,
    },
    /// `permute x, order` has column `order[c]` of `x` as its column `c`, or the nearest that exists.
    Permute,
    /// `gather table, index` takes the table's row for each row of the index.
    Gather,
    /// `linear x, w` is `x · wᵀ`. The two have one type, or `w` is FP8.
    Linear,
    /// `route scores` is the columns of a token's `top` largest scores, best first, and then their shares of a
    /// softmax: over those alone if `normalise` is set, and otherwise over all. Each choice is a *slot*.
    Route {
        top: usize,
        normalise: bool,
    },
    /// `experts x, w, routes` is a `linear` for each slot, by the `width` rows of `w` that its expert has. `w`
    /// holds `count` experts' rows, and `x` has one input for all slots or one for each. If `w` is several such
    /// stacks, the result has all slots for the first, then all for the next.
    Experts {
        count: usize,
        width: usize,
    },
    /// `append cache, x` is the cache with each token's row stored at that token's position.
    Append {
        head: usize,
    },
    /// `attention q, keys, values` is causal attention of each token over its own sequence. Neighbouring
    /// query heads share a cached head. With a window, a token sees only that many keys, its own included.
    Attention {
        head: usize,
        scale: Scalar,
        window: Option<NonZero<u32>>,
    },
    /// Joins the operands of this many ranks.
    Collective {
        kind: Collective,
        ranks: usize,
    },
    /// The first result of the module's function with this index.
    Call(usize),
    /// `result call` is a later result of a call.
    Result(usize),
}

impl Op {
    /// Whether the value comes from outside the function.
    pub fn is_external(&self) -> bool {
        matches!(self, Self::Param | Self::Input(_) | Self::Weight(..) | Self::Cache(_) | Self::Table(_))
    }

    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_))
    }

    pub fn reads_any_type(&self) -> bool {
        self.is_elementwise() || matches!(self, Self::Reduce { .. })
    }

    /// Whether a hand-written main loop or a library computes the op. A kernel has at most one of these.
    pub fn is_anchor(&self) -> bool {
        self.is_matmul()
            || matches!(self, Self::Attention { .. } | Self::Route { .. } | Self::Collective { .. })
    }

    /// Whether the op multiplies its first operand by its second, a weight.
    pub fn is_matmul(&self) -> bool {
        matches!(self, Self::Linear | Self::Experts { .. })
    }
}

/// What the scheduler provides for each step.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display, EnumString,
)]
#[strum(serialize_all = "snake_case")]
pub enum Input {
    TokenIds,
    /// Each token's position in its sequence.
    Positions,
    /// For each output, the row of its token.
    OutputRows,
    /// 1 for every token of a sequence that has more tokens than this, and 0 for the others.
    #[strum(to_string = "longer_than tokens={0}")]
    LongerThan(u32),
}

impl Input {
    pub fn ty(self) -> Type {
        let rows = if self == Self::OutputRows { Rows::Outputs } else { Rows::Tokens };
        Type::new(DType::I32, rows, 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Unary {
    /// Only rounds.
    Cast,
    Neg,
    Abs,
    Exp,
    Rsqrt,
    Sigmoid,
    Tanh,
    Erf,
    Sin,
    Cos,
}

impl Unary {
    #[inline]
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Cast => x,
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Exp => x.exp(),
            Self::Rsqrt => x.sqrt().recip(),
            Self::Sigmoid => (1.0 + (-x).exp()).recip(),
            Self::Tanh => x.tanh(),
            Self::Erf => libm::erff(x),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    /// `quantise x, scale` divides, and rounds to FP8 or FP4. Multiplying by the scale dequantises.
    Quantise,
}

impl Binary {
    #[inline]
    pub fn apply(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div | Self::Quantise => a / b,
            Self::Max => a.max(b),
        }
    }

    pub fn commutes(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Max)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Reduce {
    Mean,
    /// The largest element.
    Peak,
}

impl Reduce {
    pub fn apply(self, group: &[f32]) -> f32 {
        match self {
            Self::Mean => (group.iter().map(|&x| f64::from(x)).sum::<f64>() / group.len() as f64) as f32,
            Self::Peak => group.iter().copied().fold(f32::NEG_INFINITY, f32::max),
        }
    }
}

/// One row of [`Op::Route`]. Ties go to the first, and a NaN loses to any number.
pub fn route(scores: &[f32], top: usize, normalise: bool) -> Vec<f32> {
    let score = |expert: usize| scores[expert].max(f32::NEG_INFINITY) + 0.0;
    let ranked = (0..scores.len()).sorted_by(|&a, &b| score(b).total_cmp(&score(a))).collect_vec();
    let mass = |&expert: &usize| (score(expert) - score(ranked[0])).exp();
    let total: f32 = ranked[..if normalise { top } else { ranked.len() }].iter().map(mass).sum();
    let shares = ranked[..top].iter().map(|expert| mass(expert) / total);
    ranked[..top].iter().map(|&expert| expert as f32).chain(shares).collect()
}

/// An f32 that compares and hashes by its bits, so that ops can be keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scalar(u32);

impl Scalar {
    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self(value.to_bits())
    }
}
