//! Type rules, and the verifier that applies them.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use crate::parallel::{Axis, Collective, Cut, MAX_RANKS, Shard};
use crate::{Binary, DType, Function, Input, Module, Node, Op, Rows, Type, Value};

/// Keeps every product of two extents far from overflow.
const MAX_EXTENT: usize = 1 << 24;

impl Op {
    /// The type of this op's result when it is rounded to `dtype`. Leaves and calls state their own.
    pub fn infer(&self, operands: &[Type], dtype: DType) -> Result<Type> {
        ensure!(dtype != DType::I32, "only inputs are integers");
        ensure!(dtype != DType::U4 || *self == Op::Concat, "only weights are u4");
        if *self == Op::Binary(Binary::Quantise) {
            ensure!([DType::E4M3, DType::E2M1].contains(&dtype), "`quantise` makes only e4m3 and e2m1");
        } else {
            ensure!(dtype != DType::E2M1, "only `quantise` makes e2m1");
        }
        ensure!(
            self.reads_any_type() || operands.iter().all(|x| x.dtype != DType::E2M1),
            "`{self}` cannot read e2m1"
        );
        let ty = |rows, cols| Type::new(dtype, rows, cols);
        let is_row = |x: &Type| x.is_activation() || (x.rows == Rows::Fixed(1) && x.dtype != DType::U4);
        let multiplies = |x: &Type, other: &Type| [x.dtype, DType::E4M3].contains(&other.dtype);
        let divides = |part: usize, whole: usize| part > 0 && whole.is_multiple_of(part);
        Ok(match (self, operands) {
            (Op::Concat, parts @ [first, ..])
                if parts.iter().all(|w| (w.dtype, w.cols) == (dtype, first.cols)) =>
            {
                let rows: Option<usize> = parts.iter().map(|w| w.fixed_rows()).sum();
                ty(Rows::Fixed(rows.context("only weights can be concatenated")?), first.cols)
            }
            (&Op::Dequantise { group, height: 1 }, [x, scales])
                if x.is_activation() && x.dtype == DType::E4M3 && dtype.is_plain_float() =>
            {
                ensure!(
                    divides(group, x.cols) && *scales == Type::new(DType::F32, x.rows, x.cols / group),
                    "{x} needs an f32 scale for each whole group of each row"
                );
                ty(x.rows, x.cols)
            }
            (&Op::Dequantise { group, height: 1.. }, [w, factors @ ..])
                if w.fixed_rows().is_some() && dtype.is_plain_float() =>
            {
                let most_factors = match w.dtype {
                    DType::E4M3 => 1,
                    DType::U4 => 2,
                    _ => bail!("{w} is not quantised"),
                };
                let fits = |factor: &Type| {
                    factor.dtype.is_plain_float()
                        && (factor.rows, factor.cols) == (w.rows, w.cols.div_ceil(group))
                };
                ensure!(
                    group > 0 && (1..=most_factors).contains(&factors.len()) && factors.iter().all(fits),
                    "{w} needs a scale for each group of each row, and only 4-bit codes have zeros"
                );
                ty(w.rows, w.cols)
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
            (Op::Permute, [x, order])
                if x.is_activation()
                    && x.dtype == dtype
                    && *order == Type { cols: x.cols, ..Type::SCALAR } =>
            {
                *x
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
            (Op::Linear, [x, w]) if x.is_activation() && x.cols == w.cols && multiplies(x, w) => {
                ty(x.rows, w.fixed_rows().context("the second operand must be a weight")?)
            }
            (&Op::Route { top, .. }, [scores])
                if scores.is_activation() && dtype == DType::F32 && (1..=scores.cols).contains(&top) =>
            {
                ty(scores.rows, 2 * top)
            }
            (&Op::Experts { count, width }, [x, w, routes])
                if x.is_activation()
                    && routes.rows == x.rows
                    && x.dtype.is_plain_float()
                    && multiplies(x, w) =>
            {
                let (slots, rows, stack) =
                    (routes.cols / 2, w.fixed_rows().unwrap_or(0), count.saturating_mul(width));
                ensure!(divides(stack, rows), "{w} is not stacks of {count} experts of {width} rows");
                ensure!(
                    [w.cols, slots * w.cols].contains(&x.cols),
                    "{x} is not one input, or one for each of {slots} slots"
                );
                ty(x.rows, rows / count * slots)
            }
            (&Op::Append { head }, [cache, x])
                if *cache == ty(Rows::Cached, x.cols) && x.rows == Rows::Tokens && divides(head, x.cols) =>
            {
                *cache
            }
            (&Op::Attention { head, .. }, [q, keys, values])
                if q.rows == Rows::Tokens
                    && keys == values
                    && keys.rows == Rows::Cached
                    && q.dtype.is_plain_float()
                    && multiplies(q, keys) =>
            {
                ensure!(
                    divides(head, keys.cols) && divides(keys.cols, q.cols),
                    "{q} does not split into heads of {head} that share {keys} evenly"
                );
                ty(q.rows, q.cols)
            }
            (&Op::Collective { kind, ranks }, [x])
                if x.is_activation() && x.dtype == dtype && (1..=MAX_RANKS).contains(&ranks) =>
            {
                ensure!(
                    kind == Collective::AllGather || dtype.is_plain_float(),
                    "ranks cannot add up {dtype}"
                );
                ty(x.rows, if kind == Collective::AllGather { ranks * x.cols } else { x.cols })
            }
            _ => bail!("`{self}` cannot make {dtype} from ({})", operands.iter().join(", ")),
        })
    }
}

impl Shard {
    /// Whether each of this many ranks gets a part of this type, in whole bytes and from within the tensor.
    pub fn fits(self, part: Type, ranks: usize) -> bool {
        let Cut { start, width, period, sharing } = self.cut;
        let is_extent = |extent: usize| (1..=MAX_EXTENT).contains(&extent);
        if start > MAX_EXTENT || ![width, period, sharing].into_iter().all(is_extent) {
            return false;
        }
        let whole = self.whole_of(part);
        let splits_words =
            part.dtype == DType::U4 && self.axis == Axis::Columns && (start | width | period) % 8 != 0;
        self.cut.of_rank(ranks - 1).end <= period
            && self.part_of(whole) == part
            && is_extent(whole.cols)
            && whole.fixed_rows().is_some_and(is_extent)
            && !splits_words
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
        let flat = self.inlined();
        flat.verify_storage()?;
        flat.verify_ranks()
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
        ensure!(
            node.ty.dtype != DType::U4 || (node.ty.fixed_rows().is_some() && node.ty.cols.is_multiple_of(8)),
            "u4 is only for weights, with a multiple of 8 columns"
        );
        ensure!(
            node.ty.dtype != DType::E2M1 || (node.ty.is_activation() && node.ty.cols.is_multiple_of(8)),
            "e2m1 is only for activations, with a multiple of 8 columns"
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
            (Op::Weight(..), []) if is_float && node.ty.fixed_rows().is_some() => node.ty,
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

    fn verify_ranks(&self) -> Result<()> {
        let all = self.ranks();
        for (_, node) in self.nodes() {
            match &node.op {
                &Op::Collective { ranks, .. } => {
                    ensure!(ranks == all, "the collectives differ in their ranks")
                }
                Op::Weight(name, Some(shard)) => {
                    ensure!(
                        shard.fits(node.ty, all),
                        "that shard of `{name}` cannot give each of {all} ranks {}",
                        node.ty
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Weights are read where they lie and caches are updated in place, which limits how they are used.
    fn verify_storage(&self) -> Result<()> {
        let is_stored = |value: &Value| self[*value].op.is_external() || self[*value].op == Op::Concat;
        let mut caches =
            self.nodes().filter(|(_, node)| matches!(node.op, Op::Cache(_))).map(|(_, node)| &node.op);
        ensure!(caches.all_unique(), "a cache is named twice");
        for (value, node) in self.nodes() {
            if let (&Op::Experts { count, .. }, &[_, _, routes]) = (&node.op, &node.operands[..]) {
                let Node { op, operands, .. } = &self[routes];
                let chooses = matches!(op, Op::Route { .. }) && self[operands[0]].ty.cols == count;
                ensure!(chooses, "`experts` needs a `route` among its {count} experts");
            }
            match (&node.op, &node.operands[..]) {
                (op, [_, weight, ..]) if op.is_matmul() => {
                    let is_quantised = matches!(self[*weight].op, Op::Dequantise { .. });
                    ensure!(is_stored(weight) || is_quantised, "a matmul needs a stored weight");
                }
                (Op::Dequantise { .. }, _) if node.ty.is_activation() => {
                    let is_multiplied = self.users(value).all(|user| self[user].op == Op::Linear);
                    ensure!(
                        is_multiplied && !self.results.contains(&value),
                        "`dequantise` takes an activation only to a `linear`"
                    );
                }
                (Op::Dequantise { .. }, parts) => {
                    let is_multiplied = self.users(value).all(|user| self[user].op.is_matmul());
                    ensure!(
                        parts.iter().all(is_stored) && is_multiplied,
                        "`dequantise` takes stored weights to a matmul"
                    );
                }
                (Op::Concat, parts) => {
                    let is_weight = |&part: &Value| matches!(self[part].op, Op::Weight(..) | Op::Param);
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
