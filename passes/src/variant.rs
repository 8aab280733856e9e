//! Ways to overrule the cost model in one bucket, so that tuning can measure what it would have passed over.

use std::fmt::{self, Display, Formatter};

use crate::Rule;

/// More than any kernel's work.
const PROHIBITIVE_NS: f64 = 1e8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Variant {
    #[default]
    Usual,
    /// Takes every rewrite and join that saves a kernel, whatever else it costs.
    FewestKernels,
    Without(Rule),
}

impl Variant {
    /// The rules here are those that the passes apply by cost or by size, and can do without.
    pub const ALL: [Self; 9] = [
        Self::Usual,
        Self::FewestKernels,
        Self::Without(Rule::MultiplyInFp8),
        Self::Without(Rule::DeferRowScale),
        Self::Without(Rule::SplitMean),
        Self::Without(Rule::ReduceInEpilogue),
        Self::Without(Rule::JoinPrologue),
        Self::Without(Rule::JoinBeside),
        Self::Without(Rule::JoinAttentionPrologue),
    ];

    pub(crate) fn allows(self, rule: Rule) -> bool {
        self != Self::Without(rule)
    }

    /// What choices count against each kernel, beyond its time.
    pub(crate) fn kernel_penalty_ns(self) -> f64 {
        if self == Self::FewestKernels { PROHIBITIVE_NS } else { 0.0 }
    }
}

impl Display for Variant {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Usual => write!(f, "usual"),
            Self::FewestKernels => write!(f, "fewest kernels"),
            Self::Without(rule) => write!(f, "without {rule}"),
        }
    }
}
