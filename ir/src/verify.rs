//! Type rules, and the verifier that applies them.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use crate::{DType, Function, Input, Module, Node, Op, Rows, Type, Value};

/// Keeps every product of two extents far from overflow.
const MAX_EXTENT: usize = 1 << 24;

impl Op {
    /// The type of this op's result when it is rounded to `dtype`. Leaves and calls state their own.
    pub fn infer(&self, operands: &[Type], dtype: DType) -> Result<Type> {
        ensure!(dtype != DType::I32, "only inputs are integers");
        let ty = |rows, cols| Type::new(dtype, rows, cols);
        let is_row = |x: &Type| x.is_activation() || x.rows == Rows::Fixed(1);
        let divides = |part: usize, whole: usize| part > 0 && whole.is_multiple_of(part);
        Ok(match (self, operands) {
            (Op::Concat, parts @ [first, ..])
                if parts.iter().all(|w| (w.dtype, w.cols) == (dtype, first.cols)) =>
            {
                let rows: Option<usize> = parts.iter().map(|w| w.fixed_rows()).sum();
                ty(Rows::Fixed(rows.context("only weights can be concatenated")?), first.cols)
            }
            (Op::Unary(_), [x]) if is_row(x) => ty(x.rows, x.cols),
            (Op::Binary(_), [a, b]) if is_row(a) && is_row(b) => {
                let cols = a.cols.max(b.cols);
                ensure!(divides(a.cols.min(b.cols), cols), "{a} and {b} do not broadcast");
                ensure!(
                    !(a.is_activation() && b.is_activation()) || a.rows == b.rows,
                    "{a} and {b} differ in rows"
                );
                ty(if a.is_activation() { a.rows } else { b.rows }, cols)
            }
            (&Op::Reduce { group, .. }, [x]) if x.is_activation() && divides(group, x.cols) => {
                ty(x.rows, x.cols / group)
            }
            (&Op::Slice { start, width }, [x])
                if x.is_activation() && x.dtype == dtype && start.saturating_add(width) <= x.cols =>
            {
                ty(x.rows, width)
            }
            (&Op::Rope { head }, [x, cos, sin])
                if x.is_activation() && divides(head, x.cols) && cos == sin && cos.rows == x.rows =>
            {
                ensure!(2 * cos.cols <= head, "{} angles are too many for a head of {head}", cos.cols);
                ty(x.rows, x.cols)
            }
            (Op::Gather, [table, index])
                if table.dtype == dtype && index.dtype == DType::I32 && index.cols == 1 =>
            {
                ensure!(
                    matches!(
                        (table.rows, index.rows),
                        (Rows::Fixed(_), Rows::Tokens) | (Rows::Tokens, Rows::Outputs)
                    ),
                    "tokens index weights and outputs index tokens, so {index} cannot index {table}"
                );
                ty(index.rows, table.cols)
            }
            (Op::Linear, [x, w]) if x.is_activation() && (x.dtype, x.cols) == (w.dtype, w.cols) => {
                ty(x.rows, w.fixed_rows().context("the second operand must be a weight")?)
            }
            (&Op::Append { head }, [cache, x])
                if *cache == ty(Rows::Cached, x.cols) && x.rows == Rows::Tokens && divides(head, x.cols) =>
            {
                *cache
            }
            (&Op::Attention { head, .. }, [q, keys, values])
                if q.rows == Rows::Tokens
                    && keys == values
                    && (keys.dtype, keys.rows) == (q.dtype, Rows::Cached) =>
            {
                ensure!(
                    divides(head, keys.cols) && divides(keys.cols, q.cols),
                    "{q} does not split into heads of {head} that share {keys} evenly"
                );
                ty(q.rows, q.cols)
            }
            _ => bail!("`{self}` cannot make {dtype} from ({})", operands.iter().join(", ")),
        })
    }
}

impl Module {
    /// Checks everything that passes and executors rely on.
    pub fn verify(&self) -> Result<()> {
        if let Some(bucket) = self.bucket {
            ensure!((1..=bucket.tokens).contains(&bucket.outputs), "a bucket needs 1 to `tokens` outputs");
            ensure!(bucket.tokens <= MAX_EXTENT, "a bucket holds at most {MAX_EXTENT} tokens");
        }
        for (index, function) in self.functions.iter().enumerate() {
            function.verify(&[]).with_context(|| format!("in @f{index}"))?;
        }
        self.main.verify(&self.functions).context("in @main")?;
        // Whether an operand is a stored weight or a fresh cache shows only across calls.
        self.inlined().verify_storage()
    }
}

impl Function {
    pub(crate) fn verify(&self, callees: &[Function]) -> Result<()> {
        ensure!(!self.results.is_empty(), "a function must return something");
        self.nodes().try_for_each(|(value, node)| {
            self.verify_node(node, callees).with_context(|| format!("node {} (`{}`)", value.index(), node.op))
        })
    }

    fn verify_node(&self, node: &Node, callees: &[Function]) -> Result<()> {
        let extents = [node.ty.cols, node.ty.fixed_rows().unwrap_or(1)];
        ensure!(
            extents.iter().all(|extent| (1..=MAX_EXTENT).contains(extent)),
            "extents run from 1 to {MAX_EXTENT}"
        );
        let operands = node.operands.iter().map(|&operand| self[operand].ty).collect_vec();
        let result_of = |callee: usize, index: usize| {
            let callee = callees.get(callee).context("no such function can be called from here")?;
            callee
                .results
                .get(index)
                .map(|&result| callee[result].ty)
                .context("the function has no such result")
        };
        let is_float = node.ty.dtype != DType::I32;
        let expected = match (&node.op, &node.operands[..]) {
            (Op::Param, []) => node.ty,
            (Op::Weight(_), []) if is_float && node.ty.fixed_rows().is_some() => node.ty,
            (Op::Cache(_), []) if is_float && node.ty.rows == Rows::Cached => node.ty,
            (Op::Input(input), []) => input.ty(),
            (Op::Table(values), []) => Type { cols: values.len(), ..Type::SCALAR },
            (Op::Const(_), []) => Type::SCALAR,
            (&Op::Call(callee), _) => {
                let result = result_of(callee, 0)?;
                let params = callees[callee].params().map(|param| callees[callee][param].ty).collect_vec();
                ensure!(params == operands, "the function takes ({})", params.iter().join(", "));
                result
            }
            (&Op::Result(index), &[call]) => match self[call].op {
                Op::Call(callee) => result_of(callee, index)?,
                _ => bail!("the operand must be a call"),
            },
            (op, _) => op.infer(&operands, node.ty.dtype)?,
        };
        ensure!(node.ty == expected, "the type is {expected}, not {}", node.ty);
        Ok(())
    }

    /// Weights are read where they lie and caches are updated in place, which limits how they are used.
    fn verify_storage(&self) -> Result<()> {
        let is_stored = |value: &Value| self[*value].op.is_external() || self[*value].op == Op::Concat;
        let mut caches =
            self.nodes().filter(|(_, node)| matches!(node.op, Op::Cache(_))).map(|(_, node)| &node.op);
        ensure!(caches.all_unique(), "a cache is named twice");
        for (value, node) in self.nodes() {
            match (&node.op, &node.operands[..]) {
                (Op::Linear, [_, weight]) => ensure!(is_stored(weight), "`linear` needs a stored weight"),
                (Op::Concat, parts) => {
                    let is_weight = |&part: &Value| matches!(self[part].op, Op::Weight(_) | Op::Param);
                    ensure!(parts.iter().all(is_weight), "`concat` needs a checkpoint's weights");
                }
                (Op::Gather, &[table, _]) => {
                    ensure!(
                        self[table].ty.is_activation() || is_stored(&table),
                        "`gather` needs a stored table"
                    );
                }
                (Op::Append { .. }, &[cache, _]) => {
                    ensure!(
                        is_stored(&cache) && self.has_one_use(cache),
                        "`append` must be a cache's only use"
                    );
                }
                (&Op::Attention { head, .. }, [_, caches @ ..]) => {
                    let is_appended = |&cache: &Value| self[cache].op == Op::Append { head };
                    ensure!(
                        caches.iter().all(is_appended),
                        "`attention` needs caches appended with head={head}"
                    );
                }
                (Op::Input(Input::OutputRows), _) => {
                    let only_gathers = self.users(value).all(|user| self[user].op == Op::Gather);
                    ensure!(only_gathers, "`output_rows` can only index a `gather`");
                }
                _ => {}
            }
        }
        let is_computed = |&result: &Value| self[result].ty.is_activation() && !is_stored(&result);
        ensure!(self.results.iter().all(is_computed), "@main must return activations that it computes");
        Ok(())
    }
}
