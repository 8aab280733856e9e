//! The name of every transformation that a pass can make.

use std::collections::BTreeSet;

use strum::{Display, EnumIter};

/// The rules that shaped a module.
pub type Fired = BTreeSet<Rule>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumIter)]
#[strum(serialize_all = "kebab-case")]
pub enum Rule {
    FoldConstants,
    /// Removes a cast, slice or product that changes nothing.
    DropIdentity,
    /// Arithmetic reads any type, so it needs no cast to f32.
    DropWidening,
    /// Arithmetic rounds to any type, so it needs no cast from f32.
    FoldRounding,
    /// Puts the larger operand of a commutative op first, so that patterns need one spelling.
    OrderOperands,
    ShareSubexpression,
    DropDeadCode,

    MergeProjections,

    /// In a decode step every token is an output.
    KeepAllRows,

    /// Multiplies FP8 activations as they are, and applies their scales to the product or to its parts.
    MultiplyInFp8,
    /// Leaves activations unquantised, so that the main loop widens the weights to their type.
    WidenWeights,
    /// Applies a per-row scale after a matmul instead of before it.
    DeferRowScale,
    /// Takes a row's mean in two stages, the first of which fits in a matmul's tile.
    SplitMean,

    /// Picks the outputs' rows straight after the last attention, instead of before the head.
    PickRowsEarly,

    JoinEpilogue,
    ReduceInEpilogue,
    JoinAttentionEpilogue,
    ReduceInAttentionEpilogue,
    /// Takes an op back out of an epilogue, because storing its result costs more than recomputing it.
    LeaveEpilogue,
    JoinPrologue,
    /// Computes an epilogue's other operands in the matmul's own kernel.
    JoinBeside,
    JoinAttentionPrologue,
    FormLoop,

    ReuseMemory,
}
