//! What a rank can be asked to have of a value, and what that takes of the value's operands.

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::parallel::{Axis, Cut, Shard};
use ingot_ir::{DType, Function, Op, Type, Value};

use super::layout::Layout;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Whole,
    Columns(Cut),
    /// Only of a matmul's weight.
    Rows(Cut),
    /// One term of a value that is [`Layout::Summed`].
    Term,
}

impl Form {
    pub fn shard(self) -> Option<Shard> {
        match self {
            Self::Columns(cut) => Some(Shard { axis: Axis::Columns, cut }),
            Self::Rows(cut) => Some(Shard { axis: Axis::Rows, cut }),
            Self::Whole | Self::Term => None,
        }
    }

    /// A weight that every rank takes all of is whole.
    pub fn simplified(self, ty: Type) -> Self {
        let takes_all = self.shard().is_some_and(|Shard { cut, .. }| cut.width == cut.period);
        if takes_all && ty.fixed_rows().is_some() { Self::Whole } else { self }
    }

    /// The form of each operand from which the op of `value` computes this form of it.
    pub fn of_operands(
        self,
        function: &Function,
        layouts: &[Layout],
        value: Value,
        ranks: usize,
    ) -> Result<Vec<Self>> {
        let node = &function[value];
        let term_or_whole =
            |x: &Value| if layouts[x.index()] == Layout::Summed { Self::Term } else { Self::Whole };
        let mut forms = match self {
            Self::Columns(cut) => for_columns(function, value, cut)?,
            Self::Term if node.op.is_matmul() => {
                vec![Self::Columns(even(function[node.operands[1]].ty.cols, ranks)?); 2]
            }
            Self::Term => node.operands.iter().map(term_or_whole).collect(),
            Self::Rows(_) if !matches!(node.op, Op::Weight(..) | Op::Dequantise { .. }) => {
                bail!("`{}` cannot be split", node.op)
            }
            Self::Rows(_) | Self::Whole => vec![self; node.operands.len()],
        };
        forms.resize(node.operands.len(), Self::Whole);
        Ok(forms)
    }
}

/// The forms of the leading operands. The others are needed whole.
fn for_columns(function: &Function, value: Value, cut: Cut) -> Result<Vec<Form>> {
    let (node, same) = (&function[value], Form::Columns(cut));
    let cols = |index: usize| function[node.operands[index]].ty.cols;
    let heads = |head: usize| in_units(cut, head).context("a head cannot be split");
    Ok(match node.op {
        Op::Weight(..) if node.ty.dtype == DType::U4 => {
            in_units(cut, DType::NIBBLES.len()).context("a word of 4-bit codes cannot be split")?;
            vec![]
        }
        Op::Weight(..) | Op::Cache(_) => vec![],
        Op::Unary(_) | Op::Gather => vec![same],
        Op::Binary(_) => {
            let broadcast = |ty: Type| match ty.cols {
                cols if cols == node.ty.cols => Ok(same),
                1 => Ok(Form::Whole),
                cols if ty.is_activation() => groups(cut, node.ty.cols / cols).map(Form::Columns),
                cols => heads(cols).map(|_| Form::Whole),
            };
            node.operands.iter().map(|&operand| broadcast(function[operand].ty)).collect::<Result<_>>()?
        }
        Op::Reduce { group, .. } => vec![Form::Columns(times(cut, group))],
        Op::Slice { start, .. } => {
            vec![Form::Columns(Cut { start: cut.start + start, period: cols(0), ..cut })]
        }
        Op::Rope { head } => heads(head).map(|_| vec![same])?,
        Op::Linear | Op::Experts { .. } => vec![Form::Whole, Form::Rows(cut)],
        Op::Dequantise { group, .. } => {
            let scales =
                groups(cut, group.min(node.ty.cols)).context("a group of quantised weights is in the way")?;
            vec![same, Form::Columns(scales), Form::Columns(scales)]
        }
        Op::Append { .. } => vec![same, same],
        Op::Attention { head, .. } => {
            let cached = groups(heads(head)?, cols(0) / cols(1))
                .context("query heads must stay with their cached head")?;
            vec![same, Form::Columns(times(cached, head)), Form::Columns(times(cached, head))]
        }
        _ => bail!("`{}` cannot be split", node.op),
    })
}

pub fn even(period: usize, ranks: usize) -> Result<Cut> {
    ensure!(period.is_multiple_of(ranks), "{period} columns are not a multiple of {ranks}");
    Ok(Cut { start: 0, width: period / ranks, period, sharing: 1 })
}

/// The same cut, counted in runs of `unit` that it must leave whole.
fn in_units(cut: Cut, unit: usize) -> Result<Cut> {
    let Cut { start, width, period, sharing } = cut;
    ensure!(
        start.is_multiple_of(unit) && width.is_multiple_of(unit),
        "a rank would have {width}, in units of {unit}"
    );
    Ok(Cut { start: start / unit, width: width / unit, period: period.div_ceil(unit), sharing })
}

/// The groups that each rank's part reaches. Ranks that lie within one group share it.
fn groups(cut: Cut, group: usize) -> Result<Cut> {
    let within = if group.is_multiple_of(cut.width) { group / cut.width } else { 1 };
    in_units(Cut { width: cut.width * within, sharing: cut.sharing * within, ..cut }, group)
}

fn times(cut: Cut, unit: usize) -> Cut {
    Cut { start: cut.start * unit, width: cut.width * unit, period: cut.period * unit, ..cut }
}
