//! The reference interpreter: the meaning of every op, written for clarity alone.

use std::collections::HashMap;
use std::iter;

use itertools::Itertools;

use crate::op::route;
use crate::parallel::{Axis, Collective, Shard};
use crate::{DType, Function, Input, Module, Node, Op, Type};

/// A value's rows. Integers are held as floats, which is exact for every extent that the verifier allows.
pub type Matrix = Vec<Vec<f32>>;

/// One token of a step.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub id: u32,
    pub sequence: usize,
    pub position: usize,
    /// Whether the step returns this token's logits.
    pub is_output: bool,
}

/// Runs steps of a verified module, and keeps its caches between them. It plays every rank of a sharded one.
pub struct Interpreter<W> {
    main: Function,
    weights: W,
    /// Keyed by rank, cache, sequence and position.
    cached: HashMap<[usize; 4], Vec<f32>>,
}

impl<W: Fn(&str, Type) -> Matrix> Interpreter<W> {
    /// `weights` gives a weight's value by name, and a parameter's by the name `%0`, `%1`, ….
    pub fn new(module: &Module, weights: W) -> Self {
        Self { main: module.inlined(), weights, cached: HashMap::new() }
    }

    /// Returns the module's results. Every earlier position of each token's sequence must be in this step
    /// or a previous one.
    pub fn step(&mut self, tokens: &[Token]) -> Vec<Matrix> {
        let main = self.main.clone();
        let (names, count) = (main.value_names(), main.ranks());
        let mut ranks: Vec<Vec<Matrix>> = vec![Vec::new(); count];
        for ((value, node), rank) in main.nodes().flat_map(|node| iter::repeat(node).zip(0..count)) {
            let operands: Vec<&Matrix> = match node.op {
                Op::Collective { .. } => {
                    ranks.iter().map(|values| &values[node.operands[0].index()]).collect()
                }
                _ => node.operands.iter().map(|operand| &ranks[rank][operand.index()]).collect(),
            };
            let mut exact = self.evaluate(node, &names[value.index()], rank, &operands, tokens);
            exact.iter_mut().flatten().for_each(|x| *x = node.ty.dtype.round(*x));
            ranks[rank].push(exact);
        }
        main.results.iter().map(|result| ranks[0][result.index()].clone()).collect()
    }

    /// A collective's `operands` are those of all ranks.
    fn evaluate(
        &mut self,
        node: &Node,
        name: &str,
        rank: usize,
        operands: &[&Matrix],
        tokens: &[Token],
    ) -> Matrix {
        let map_rows = |row: &dyn Fn(usize, &[f32]) -> Vec<f32>| -> Matrix {
            operands[0].iter().enumerate().map(|(index, x)| row(index, x)).collect()
        };
        match &node.op {
            Op::Param => (self.weights)(name, node.ty),
            Op::Weight(name, None) => (self.weights)(name, node.ty),
            Op::Weight(name, Some(shard @ Shard { axis, cut })) => {
                let whole = (self.weights)(name, shard.whole_of(node.ty));
                let element = |row: usize, col: usize| match axis {
                    Axis::Rows => whole[cut.source(rank, row)][col],
                    Axis::Columns => whole[row][cut.source(rank, col)],
                };
                let row = |row| (0..node.ty.cols).map(|col| element(row, col)).collect();
                (0..node.ty.fixed_rows().unwrap_or(0)).map(row).collect()
            }
            Op::Input(Input::TokenIds) => tokens.iter().map(|token| vec![token.id as f32]).collect(),
            Op::Input(Input::Positions) => tokens.iter().map(|token| vec![token.position as f32]).collect(),
            Op::Input(Input::OutputRows) => {
                (0..tokens.len()).filter(|&row| tokens[row].is_output).map(|row| vec![row as f32]).collect()
            }
            &Op::Input(Input::LongerThan(length)) => {
                let long = tokens
                    .iter()
                    .filter(|token| token.position >= length as usize)
                    .map(|token| token.sequence)
                    .collect_vec();
                tokens.iter().map(|token| vec![long.contains(&token.sequence).into()]).collect()
            }
            Op::Cache(_) => Matrix::new(),
            Op::Table(values) => vec![values.iter().map(|value| value.get()).collect()],
            Op::Const(value) => vec![vec![value.get()]],
            Op::Concat => operands.iter().copied().flatten().cloned().collect(),
            &Op::Dequantise { group, .. } => map_rows(&|row, w| {
                let centre = if self.main[node.operands[0]].ty.dtype == DType::U4 { 8.0 } else { 0.0 };
                let zero = |col: usize| operands.get(2).map_or(centre, |zeros| zeros[row][col / group]);
                (0..w.len()).map(|col| (w[col] - zero(col)) * operands[1][row][col / group]).collect()
            }),
            Op::Unary(op) => map_rows(&|_, x| x.iter().map(|&x| op.apply(x)).collect()),
            Op::Binary(op) => {
                let types = [0, 1].map(|side| self.main[node.operands[side]].ty);
                let read = |side: usize, row: usize, col: usize| {
                    let row = if types[side].is_activation() { row } else { 0 };
                    operands[side][row][types[side].broadcast_column(col, node.ty.cols)]
                };
                let rows = operands[usize::from(!types[0].is_activation())].len();
                let row = |row| {
                    (0..node.ty.cols).map(|col| op.apply(read(0, row, col), read(1, row, col))).collect()
                };
                (0..rows).map(row).collect()
            }
            &Op::Reduce { kind, group } => {
                map_rows(&|_, x| x.chunks(group).map(|run| kind.apply(run)).collect())
            }
            &Op::Slice { start, width } => map_rows(&|_, x| x[start..start + width].to_vec()),
            &Op::Rope { head } => map_rows(&|row, x| rope(x, &operands[1][row], &operands[2][row], head)),
            Op::Permute => map_rows(&|_, x| {
                operands[1][0].iter().map(|&col| x[(col as usize).min(x.len() - 1)]).collect()
            }),
            Op::Gather => operands[1].iter().map(|index| operands[0][index[0] as usize].clone()).collect(),
            Op::Linear => map_rows(&|_, x| operands[1].iter().map(|w| dot(x, w) as f32).collect()),
            &Op::Route { top, normalise } => map_rows(&|_, scores| route(scores, top, normalise)),
            &Op::Experts { count, width } => map_rows(&|row, x| {
                let (routes, depth) = (&operands[2][row], operands[1][0].len());
                let slots = routes[..routes.len() / 2].iter().zip(x.chunks(depth).cycle());
                let products = operands[1].chunks(count * width).cartesian_product(slots).flat_map(
                    |(stack, (&expert, x))| {
                        stack[expert as usize * width..][..width].iter().map(|w| dot(x, w) as f32)
                    },
                );
                products.collect()
            }),
            Op::Append { .. } => {
                for (token, row) in tokens.iter().zip(operands[1]) {
                    let row = row.iter().map(|&x| node.ty.dtype.round(x)).collect();
                    self.cached.insert([rank, self.cache_of(node), token.sequence, token.position], row);
                }
                Matrix::new()
            }
            &Op::Attention { head, scale, window } => map_rows(&|row, q| {
                let [keys, values] =
                    [1, 2].map(|side| self.history(&self.main[node.operands[side]], rank, tokens[row]));
                let first = window.map_or(0, |window| keys.len().saturating_sub(window.get() as usize));
                attend(q, &keys[first..], &values[first..], head, scale.get())
            }),
            Op::Collective { kind: Collective::AllReduce, .. } => map_rows(&|row, x| {
                (0..x.len()).map(|col| operands.iter().map(|term| term[row][col]).sum()).collect()
            }),
            Op::Collective { kind: Collective::AllGather, .. } => {
                map_rows(&|row, _| operands.iter().flat_map(|part| &part[row]).copied().collect())
            }
            Op::Call(_) | Op::Result(_) => unreachable!("calls are inlined"),
        }
    }

    /// Identifies the cache that an `append` writes.
    fn cache_of(&self, append: &Node) -> usize {
        append.operands[0].index()
    }

    fn history(&self, append: &Node, rank: usize, token: Token) -> Vec<&[f32]> {
        let cache = self.cache_of(append);
        (0..=token.position)
            .map(|position| &self.cached[&[rank, cache, token.sequence, position]][..])
            .collect()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Several sums, so that each addition need not wait for the last.
    let mut sums = [0.0; 8];
    for (a, b) in a.chunks(sums.len()).zip(b.chunks(sums.len())) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (&a, &b))| *sum += f64::from(a) * f64::from(b));
    }
    sums.iter().sum()
}

fn rope(x: &[f32], cos: &[f32], sin: &[f32], head: usize) -> Vec<f32> {
    let (mut rotated, half) = (x.to_vec(), cos.len());
    for head in rotated.chunks_mut(head) {
        for j in 0..half {
            let (a, b) = (head[j], head[j + half]);
            (head[j], head[j + half]) = (a * cos[j] - b * sin[j], b * cos[j] + a * sin[j]);
        }
    }
    rotated
}

fn attend(q: &[f32], keys: &[&[f32]], values: &[&[f32]], head: usize, scale: f32) -> Vec<f32> {
    let sharing = q.len() / keys[0].len();
    let mut output = Vec::with_capacity(q.len());
    for (index, q) in q.chunks(head).enumerate() {
        let first = index / sharing * head;
        let scores: Vec<f64> = keys.iter().map(|key| dot(q, &key[first..]) * f64::from(scale)).collect();
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - peak).exp()).collect();
        let total: f64 = weights.iter().sum();
        output.extend((first..first + head).map(|col| {
            (weights.iter().zip(values).map(|(weight, value)| weight * f64::from(value[col])).sum::<f64>()
                / total) as f32
        }));
    }
    output
}

/// Repeatable random values for the weight or parameter of this name, with `rows` standing in for a
/// run-time extent. A matrix keeps its input's variance, and a vector is near 1 as a norm's weight is. So do
/// 4-bit codes, if the names of their scales and zeros say what those are.
pub fn random_matrix(name: &str, ty: Type, rows: usize) -> Matrix {
    let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
    let mut rng = fastrand::Rng::with_seed(seed);
    let (centre, deviation) = match ty.fixed_rows() {
        Some(_) if ty.dtype == DType::U4 => (7.5, 4.6),
        Some(_) if name.contains("zero") => (8.0, 1.0),
        Some(1) => (1.0, 0.2),
        Some(_) if name.contains("scale") => {
            (0.02 / (ty.cols as f32).sqrt(), 0.004 / (ty.cols as f32).sqrt())
        }
        Some(_) => (0.0, (ty.cols as f32).powf(-0.5)),
        None => (0.0, 1.0),
    };
    let dtype = if name.contains("zero") { DType::U4 } else { ty.dtype };
    let mut element = || dtype.round(centre + (rng.f32() - 0.5) * 12f32.sqrt() * deviation);
    (0..ty.fixed_rows().unwrap_or(rows)).map(|_| (0..ty.cols).map(|_| element()).collect()).collect()
}

/// ‖actual − expected‖ / ‖expected‖, which is infinite if the shapes differ or either holds a NaN.
pub fn relative_error(actual: &Matrix, expected: &Matrix) -> f64 {
    if !actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)) {
        return f64::INFINITY;
    }
    let pairs = actual.iter().flatten().zip(expected.iter().flatten());
    let (error, size) = pairs.fold((0.0, f64::MIN_POSITIVE), |(error, size), (&actual, &expected)| {
        (error + f64::from(actual - expected).powi(2), size + f64::from(expected).powi(2))
    });
    let ratio = (error / size).sqrt();
    if ratio.is_nan() { f64::INFINITY } else { ratio }
}
