//! Finds how each value lies on the ranks if they exchange nothing until they must.
//!
//! A matmul of a whole input gives each rank some columns. They stay apart through whatever works on columns or on
//! heads, and the next matmul makes each rank's into one term of a sum.

use ingot_ir::{Binary, Function, Op, Unary, Value};
use itertools::Itertools;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Every rank has all of it.
    Whole,
    /// Each rank has some columns of each of this many runs. A mixture has a run for each slot.
    Spread { runs: usize },
    /// Each rank has one term.
    Summed,
}

impl Layout {
    pub const SIDE_BY_SIDE: Self = Self::Spread { runs: 1 };
}

pub fn of_each_value(function: &Function) -> Vec<Layout> {
    function.values().fold(Vec::new(), |mut known, value| {
        let layout = if is_summed(function, &known, value) {
            Layout::Summed
        } else {
            runs(function, &known, value).map_or(Layout::Whole, |runs| Layout::Spread { runs })
        };
        known.push(layout);
        known
    })
}

/// Terms stay apart through linear ops, so that a mixture's slots are mixed before the ranks add them up.
fn is_summed(function: &Function, known: &[Layout], value: Value) -> bool {
    let node = &function[value];
    let is_term = |x: Value| known[x.index()] == Layout::Summed;
    // Another user may need the sum, which would then be taken twice.
    let is_own_term = |x: Value| is_term(x) && function.has_one_use(x);
    let is_summed = match (&node.op, &node.operands[..]) {
        (op, &[x, weight, ..]) if op.is_matmul() => {
            known[x.index()] == Layout::Spread { runs: function[x].ty.cols / function[weight].ty.cols }
        }
        (Op::Slice { .. }, &[x]) => is_term(x),
        (Op::Unary(Unary::Cast), &[x]) => is_own_term(x),
        (Op::Binary(Binary::Add), &[a, b]) => is_own_term(a) && is_own_term(b),
        (Op::Binary(Binary::Mul), &[a, b]) => is_own_term(a) && !is_term(b),
        _ => false,
    };
    is_summed && node.ty.dtype.is_plain_float()
}

/// The runs of a value that is spread.
fn runs(function: &Function, known: &[Layout], value: Value) -> Option<usize> {
    let node = &function[value];
    let runs_of = |x: Value| match known[x.index()] {
        Layout::Spread { runs } => Some(runs),
        _ => None,
    };
    let in_groups =
        |x: Value, group| runs_of(x).filter(|runs| (function[x].ty.cols / runs).is_multiple_of(group));
    let in_one_run = |x: Value| runs_of(x).filter(|&runs| runs == 1);
    let runs = match (&node.op, &node.operands[..]) {
        // A router's matmul costs less than gathering its scores would.
        (Op::Linear, _)
            if function.users(value).any(|user| matches!(function[user].op, Op::Route { .. })) =>
        {
            None
        }
        (Op::Linear, _) => Some(1),
        (&Op::Experts { width, .. }, _) => Some(node.ty.cols / width),
        (Op::Unary(_), &[x]) => runs_of(x),
        (Op::Binary(_), operands) => {
            let is_wide = |x: &&Value| function[**x].ty.is_activation() && function[**x].ty.cols > 1;
            operands.iter().filter(is_wide).map(|&x| runs_of(x)).all_equal_value().ok()?
        }
        (&Op::Reduce { group, .. }, &[x]) | (&Op::Rope { head: group }, &[x, ..]) => in_groups(x, group),
        (Op::Slice { .. }, &[x]) | (Op::Append { .. }, &[_, x]) => in_one_run(x),
        (Op::Attention { .. }, operands) => operands.iter().all(|&x| in_one_run(x).is_some()).then_some(1),
        _ => None,
    };
    runs.filter(|&runs| node.ty.cols > runs)
}
