//! Drives the interpreter one op at a time, so that it never holds more than a slab of a weight.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::slice;

use anyhow::{Context, Result, bail};
use ingot_ir::interpret::{Interpreter, Matrix, Token, relative_error};
use ingot_ir::plan::{Part, Recipe, Source};
use ingot_ir::{DType, Function, Module, Node, Op, Reduce, Type, Value, e4m3};
use ingot_models::{Weights, decode};
use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::routes;

/// About how many of a weight's elements one thread holds.
const SLAB_ELEMENTS: usize = 1 << 19;

/// How many times further from the exact values a result may be than rounding alone takes the interpreter.
const SLACK: f64 = 3.0;

/// Allows for the order of sums, and for a GPU's fast arithmetic.
const LEAST_ALLOWED: f64 = 1e-3;

/// Computes a function's values for some tokens.
pub struct Reference<'a> {
    function: &'a Function,
    weights: &'a Weights,
    tokens: &'a [Token],
    /// By parameter. A function with caches of its own must be given whole sequences.
    pub operands: BTreeMap<Value, Operand>,
    /// By `route` op: the experts that an executor chose for each token.
    pub taken: BTreeMap<Value, Matrix>,
}

pub enum Operand {
    Rows(Matrix),
    Weight(Recipe),
    /// For each token, the rows of its sequence up to its own.
    Cache(Vec<Matrix>),
}

/// A value computed twice. A kernel may round anywhere between the two.
#[derive(Clone)]
pub struct Expected {
    /// With 16-bit values left in f32.
    exact: Matrix,
    /// With every op rounded to its type.
    rounded: Matrix,
    dtype: DType,
}

/// Relative errors, in the worst row.
#[derive(Clone, Copy, Debug)]
pub struct Deviation {
    pub error: f64,
    pub allowed: f64,
}

impl<'a> Reference<'a> {
    pub fn new(function: &'a Function, weights: &'a Weights, tokens: &'a [Token]) -> Self {
        Self { function, weights, tokens, operands: BTreeMap::new(), taken: BTreeMap::new() }
    }

    /// Of an `append`, gives the rows that it appends.
    pub fn evaluate(&self, wanted: &[Value]) -> Result<Vec<Expected>> {
        let (mut known, mut coarsest) = (BTreeMap::new(), None);
        for (value, node) in self.function.nodes().filter(|(_, node)| node.ty.fixed_rows().is_none()) {
            let [exact, mut rounded] = self.unrounded(value, node, &known)?;
            rounded.iter_mut().flatten().for_each(|x| *x = node.ty.dtype.round(*x));
            coarsest = coarsest.or(self.fp8_head(node).map(|_| DType::E4M3));
            known.insert(value, Expected { exact, rounded, dtype: coarsest.unwrap_or(node.ty.dtype) });
        }
        wanted.iter().map(|value| known.get(value).cloned().context("a result is a weight")).collect()
    }

    /// The node applied to its exact operands, and to its rounded ones.
    fn unrounded(&self, value: Value, node: &Node, known: &BTreeMap<Value, Expected>) -> Result<[Matrix; 2]> {
        let compute = |version: fn(&Expected) -> &Matrix| {
            let rows = |operand: &Value| version(&known[operand]);
            match (&node.op, &node.operands[..], self.operands.get(&value)) {
                (_, _, Some(Operand::Rows(given))) => Ok(given.clone()),
                (Op::Param | Op::Cache(_), ..) => Ok(Matrix::new()),
                (Op::Append { .. }, [_, appended], _) => Ok(rows(appended).clone()),
                (Op::Linear, [x, weight], _) => self.multiply(node, rows(x), *weight),
                (Op::Experts { .. }, [x, _, routes], _) => self.multiply_routed(node, rows(x), rows(routes)),
                (Op::Attention { .. }, [queries, ..], _) => Ok(self.attend(node, rows(queries), rows)),
                (Op::Gather, [table, index], _) if !known.contains_key(table) => {
                    let row =
                        |index: &Vec<f32>| self.weight_rows(*table, index[0] as usize..index[0] as usize + 1);
                    rows(index).iter().map(row).flatten_ok().collect()
                }
                (_, operands, _) => {
                    let any = |it: &Value| {
                        if known.contains_key(it) {
                            Ok(rows(it).clone())
                        } else {
                            self.weight_rows(*it, 0..1)
                        }
                    };
                    Ok(self.apply(node, widened(node.ty), operands.iter().map(any).try_collect()?))
                }
            }
        };
        match node.operands.first().and_then(|x| known.get(x)) {
            // Reading a weight costs as much as multiplying by it, so both versions go through together.
            Some(Expected { exact, rounded, .. }) if node.op == Op::Linear && exact != rounded => {
                let mut both = self.multiply(node, &[&exact[..], rounded].concat(), node.operands[1])?;
                let rounded = both.split_off(exact.len());
                Ok([both, rounded])
            }
            Some(_) if node.op == Op::Linear => {
                compute(|x| &x.exact).map(|product| [product.clone(), product])
            }
            Some(scores)
                if let (Op::Route { normalise, .. }, Some(taken)) = (&node.op, self.taken.get(&value)) =>
            {
                Ok(scores.routed(taken, *normalise))
            }
            Some(Expected { rounded, .. }) if let Some(head) = self.fp8_head(node) => {
                let queries =
                    rounded.iter().map(|row| row.chunks(head).flat_map(through_fp8).collect()).collect();
                Ok([compute(|x| &x.exact)?, self.attend(node, &queries, |cache| &known[cache].rounded)])
            }
            _ => Ok([compute(|x| &x.exact)?, compute(|x| &x.rounded)?]),
        }
    }

    /// The head size of attention over an FP8 cache, whose kernel may round its queries and weights to FP8 too.
    fn fp8_head(&self, node: &Node) -> Option<usize> {
        let Op::Attention { head, .. } = node.op else { return None };
        (self.function[node.operands[1]].ty.dtype == DType::E4M3).then_some(head)
    }

    fn multiply(&self, linear: &Node, x: &Matrix, weight: Value) -> Result<Matrix> {
        let (cols, slab) = (linear.ty.cols, SLAB_ELEMENTS.div_ceil(self.function[weight].ty.cols));
        let product = |start: usize| {
            let rows = self.weight_rows(weight, start..cols.min(start + slab))?;
            Ok(self.apply(linear, widened(linear.ty), vec![x.clone(), rows]))
        };
        let slabs: Vec<Matrix> =
            (0..cols).into_par_iter().step_by(slab).map(product).collect::<Result<_>>()?;
        Ok((0..x.len()).map(|row| slabs.iter().flat_map(|slab| &slab[row]).copied().collect()).collect())
    }

    /// Gives each token a weight of its own, which holds only the experts that it chose.
    fn multiply_routed(&self, node: &Node, x: &Matrix, routes: &Matrix) -> Result<Matrix> {
        let (&Op::Experts { count, width }, weight) = (&node.op, node.operands[1]) else {
            bail!("these are not experts")
        };
        let stacks = self.function[weight].ty.fixed_rows().unwrap_or(0) / (count * width);
        let product = |(x, routes): (&Vec<f32>, &Vec<f32>)| {
            let slots = routes.len() / 2;
            let chosen = |(stack, &expert): (usize, &f32)| {
                let first = (stack * count + expert as usize) * width;
                self.weight_rows(weight, first..first + width)
            };
            let rows =
                (0..stacks).cartesian_product(&routes[..slots]).map(chosen).flatten_ok().try_collect()?;
            let renumbered = (0..2 * slots).map(|slot| slot as f32).collect();
            let own = Node { op: Op::Experts { count: slots, width }, ..node.clone() };
            Ok(self.apply(&own, widened(node.ty), vec![vec![x.clone()], rows, vec![renumbered]]).remove(0))
        };
        x.par_iter().zip(routes).map(product).collect()
    }

    /// Gives each token a step of its own, which appends its whole history and attends for it alone.
    fn attend<'m>(&self, attention: &Node, queries: &Matrix, rows: impl Fn(&Value) -> &'m Matrix) -> Matrix {
        let mut function = Function::default();
        let mut operands = vec![function.push(Op::Param, &[], self.function[attention.operands[0]].ty)];
        let histories = [(); 2].map(|()| function.push(Op::Param, &[], Type::SCALAR));
        for (index, history) in histories.into_iter().enumerate() {
            let cache = function.push(Op::Cache(index), &[], Type::SCALAR);
            operands.push(function.push(Op::Append { head: 1 }, &[cache, history], Type::SCALAR));
        }
        function.results = vec![function.push(attention.op.clone(), &operands, widened(attention.ty))];

        let attend = |(row, token): (usize, &Token)| {
            let history = |cache: &Value| {
                let stored = self.function[*cache].operands.first().unwrap_or(cache);
                match self.operands.get(stored) {
                    Some(Operand::Cache(histories)) => &histories[row][..],
                    _ => &rows(cache)[row - token.position..=row],
                }
            };
            // The one query goes with the step's first token, so the newest comes first.
            let newest_first =
                attention.operands[1..].iter().map(|cache| history(cache).iter().rev().cloned().collect());
            let tokens =
                (0..=token.position).rev().map(|position| Token { position, ..*token }).collect_vec();
            interpret(
                function.clone(),
                [vec![queries[row].clone()]].into_iter().chain(newest_first).collect(),
                &tokens,
            )
        };
        self.tokens.iter().enumerate().flat_map(attend).collect()
    }

    /// Ops on weights work row by row.
    fn weight_rows(&self, value: Value, rows: Range<usize>) -> Result<Matrix> {
        let node = &self.function[value];
        let read = |recipe: &Recipe| {
            let mut bytes = vec![0; rows.len() * recipe.ty.row_bytes()];
            self.weights.read(recipe, rows.clone(), &mut bytes)?;
            Ok(bytes.chunks(recipe.ty.row_bytes()).map(|row| decode(recipe.ty.dtype, row)).collect())
        };
        match (&node.op, self.operands.get(&value)) {
            (_, Some(Operand::Weight(recipe))) => read(recipe),
            (&Op::Weight(ref name, shard), _) => {
                let part = Part { name: name.clone(), rows: node.ty.fixed_rows().unwrap_or(0), shard };
                read(&Recipe { ty: node.ty, source: Source::Stack(vec![part]) })
            }
            _ => {
                let operands = node.operands.iter().map(|&operand| self.weight_rows(operand, rows.clone()));
                Ok(self.apply(node, node.ty, operands.try_collect()?))
            }
        }
    }

    fn apply(&self, node: &Node, ty: Type, operands: Vec<Matrix>) -> Matrix {
        let mut function = Function::default();
        // The interpreter rounds a parameter to its type, which would spoil an exact one.
        let param = |&operand: &Value| function.push(Op::Param, &[], widened(self.function[operand].ty));
        let params = node.operands.iter().map(param).collect_vec();
        function.results = vec![function.push(node.op.clone(), &params, ty)];
        interpret(function, operands, self.tokens)
    }
}

fn interpret(function: Function, arguments: Vec<Matrix>, tokens: &[Token]) -> Matrix {
    let named: BTreeMap<String, Cell<Matrix>> = arguments
        .into_iter()
        .enumerate()
        .map(|(index, matrix)| (format!("%{index}"), Cell::new(matrix)))
        .collect();
    Interpreter::new(&Module::from(function), |name, _| named[name].take()).step(tokens).remove(0)
}

/// Rounds values at the scale at which they fill that type's range.
fn through_fp8(values: &[f32]) -> impl Iterator<Item = f32> {
    let scale = values.iter().map(|x| x.abs() / e4m3::MAX).fold(e4m3::LEAST_SCALE, f32::max);
    values.iter().map(move |x| DType::E4M3.round(x / scale) * scale)
}

fn widened(ty: Type) -> Type {
    if matches!(ty.dtype, DType::BF16 | DType::F16) { Type { dtype: DType::F32, ..ty } } else { ty }
}

impl Operand {
    pub fn is_finite(&self) -> bool {
        let matrices = match self {
            Self::Rows(rows) => slice::from_ref(rows),
            Self::Cache(histories) => histories,
            Self::Weight(_) => &[],
        };
        matrices.iter().flatten().flatten().all(|x| x.is_finite())
    }
}

impl Expected {
    /// Routes both versions of these scores alike, and as `taken` wherever rounding could explain that.
    fn routed(&self, taken: &Matrix, normalise: bool) -> [Matrix; 2] {
        let choose = |(exact, rounded, taken): (&Vec<f32>, &Vec<f32>, &Vec<f32>)| {
            let noise = exact.iter().zip(rounded).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            routes::choose(exact, taken, SLACK as f32 * noise + LEAST_ALLOWED as f32)
        };
        let chosen = izip!(&self.exact, &self.rounded, taken).map(choose).collect_vec();
        [&self.exact, &self.rounded].map(|scores| {
            chosen
                .iter()
                .zip(scores)
                .map(|(experts, scores)| routes::to(experts, scores, normalise))
                .collect()
        })
    }

    /// A shift of a row of logits changes no probability, but would hide or swell its error.
    pub fn deviation_of_logits(&self, actual: &Matrix) -> Deviation {
        let centred = |rows: &Matrix| -> Matrix {
            let means = rows.iter().map(|row| Reduce::Mean.apply(row));
            rows.iter().zip(means).map(|(row, mean)| row.iter().map(|x| x - mean).collect()).collect()
        };
        Self { exact: centred(&self.exact), rounded: centred(&self.rounded), ..*self }
            .deviation(&centred(actual))
    }

    pub fn deviation(&self, actual: &Matrix) -> Deviation {
        let worst_row = |a: &Matrix, b: &Matrix| {
            let errors = a.iter().zip(b).map(|(a, b)| relative_error(&vec![a.clone()], &vec![b.clone()]));
            errors.fold(0.0, f64::max)
        };
        // One more rounding than the interpreter's, as of attention's weights, may cost half a unit.
        let halves = (1..f32::MANTISSA_DIGITS as i32).map(|bits| 0.5f32.powi(bits));
        let half_unit = halves.filter(|half| self.dtype.round(1.0 + half) == 1.0).fold(0.0, f32::max);
        Deviation {
            error: worst_row(actual, &self.exact).min(worst_row(actual, &self.rounded)),
            allowed: SLACK * worst_row(&self.rounded, &self.exact) + f64::from(half_unit).max(LEAST_ALLOWED),
        }
    }
}

impl Deviation {
    /// An overflow is a fault even if the interpreter has it too.
    pub fn is_allowed(&self) -> bool {
        self.error.is_finite() && self.error <= self.allowed
    }

    pub fn severity(&self, other: &Self) -> Ordering {
        let share = |it: &Self| if it.error.is_finite() { it.error / it.allowed } else { f64::INFINITY };
        share(self).total_cmp(&share(other))
    }
}

impl Display for Deviation {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{:.1e} ({:.1e} allowed)", self.error, self.allowed)
    }
}
