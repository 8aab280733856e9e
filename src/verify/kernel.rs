//! Compares one call, on a few of its rows, with what the interpreter makes of the same operands.

use anyhow::{Context, Result, bail};
use ingot_ir::interpret::{self, Matrix};
use ingot_ir::plan::{Call, PAGE_TOKENS, Place};
use ingot_ir::{Function, Input, Op, Plan, Rows, Type, Value};
use ingot_models::{Weights, decode};
use ingot_runtime::inspect::Inspect;
use ingot_runtime::step::{Step, Token};
use itertools::Itertools;

use super::reference::{Deviation, Operand, Reference};

/// The call's value that is nearest to its bound, or furthest past it.
pub struct Finding {
    pub value: Value,
    pub deviation: Deviation,
    pub has_finite_operands: bool,
}

/// An executor's memory just after a call.
pub struct Snapshot<'a> {
    plan: &'a Plan,
    call: &'a Call,
    kernel: &'a Function,
    step: &'a Step,
    executor: &'a dyn Inspect,
    /// The sampled outputs, if the kernel runs over outputs.
    outputs: Vec<usize>,
    /// The sampled tokens, or those of the sampled outputs.
    rows: Vec<usize>,
}

impl<'a> Snapshot<'a> {
    pub fn new(plan: &'a Plan, call: &'a Call, step: &'a Step, executor: &'a dyn Inspect) -> Self {
        let kernel = &plan.kernels[call.kernel];
        // The second chunk of a mixed step is a decode, which attention gives to another kernel.
        let second_chunk = step.chunks.get(1).map_or(0, |chunk| chunk.rows.start);
        let mut rng = fastrand::Rng::with_seed(call.kernel as u64);
        let mut sample = |count: usize| {
            [0, second_chunk.min(count - 1), rng.usize(..count), count - 1].into_iter().unique().collect_vec()
        };
        let (outputs, rows) = if kernel.extent() == Rows::Outputs {
            let outputs = sample(step.outputs.len());
            let rows = outputs.iter().map(|&output| step.outputs[output].row).collect();
            (outputs, rows)
        } else {
            (Vec::new(), sample(step.tokens.len()))
        };
        Self { plan, call, kernel, step, executor, outputs, rows }
    }

    pub fn compare(&self, weights: &Weights) -> Result<Finding> {
        let (kernel, tokens) = (self.kernel, self.tokens());
        let mut reference = Reference::new(kernel, weights, &tokens);
        for (param, &place) in kernel.params().zip(&self.call.arguments) {
            reference.operands.insert(param, self.operand(param, place)?);
        }
        let has_finite_operands = reference.operands.values().all(Operand::is_finite);

        let (values, actual): (Vec<Value>, Vec<Matrix>) = self.written(&reference)?.into_iter().unzip();
        let expected = reference.evaluate(&values)?;
        let deviations = expected.iter().zip(&actual).map(|(expected, actual)| expected.deviation(actual));
        let worst = values.iter().zip(deviations).max_by(|a, b| a.1.severity(&b.1));
        let (&value, deviation) = worst.context("a kernel writes nothing")?;
        Ok(Finding { value, deviation, has_finite_operands })
    }

    /// The sampled rows of each result, and of what the kernel appends, which need not be a result.
    fn written(&self, reference: &Reference) -> Result<Vec<(Value, Matrix)>> {
        let mut written = Vec::new();
        for (&result, &place) in self.kernel.results.iter().zip(&self.call.results) {
            if let Place::Arena(offset) = place {
                written.push((result, self.arena_rows(offset, self.kernel[result].ty)?));
            }
        }
        for (append, node) in self.kernel.nodes().filter(|(_, node)| matches!(node.op, Op::Append { .. })) {
            let Some(Operand::Cache(histories)) = reference.operands.get(&node.operands[0]) else {
                bail!("a kernel appends to a cache that it is not given")
            };
            written.push((append, histories.iter().filter_map(|history| history.last().cloned()).collect()));
        }
        Ok(written)
    }

    fn tokens(&self) -> Vec<interpret::Token> {
        let token = |&row: &usize| {
            let sequence = self.step.chunks.partition_point(|chunk| chunk.rows.end <= row);
            let chunk = &self.step.chunks[sequence];
            let id = if let Token::Known(id) = self.step.tokens[row] { id } else { 0 };
            interpret::Token {
                id,
                sequence,
                position: chunk.position + row - chunk.rows.start,
                is_output: true,
            }
        };
        self.rows.iter().map(token).collect()
    }

    fn operand(&self, param: Value, place: Place) -> Result<Operand> {
        let histories = |cache| self.tokens().iter().map(|token| self.history(cache, token)).try_collect();
        Ok(match place {
            Place::Arena(offset) => Operand::Rows(self.arena_rows(offset, self.kernel[param].ty)?),
            Place::Weight(index) => Operand::Weight(self.plan.weights[index].clone()),
            Place::Cache(index) => Operand::Cache(histories(index)?),
            Place::Input(input) => Operand::Rows(self.input(input)),
        })
    }

    /// Outputs index the sampled rows, and not the step's.
    fn input(&self, input: Input) -> Matrix {
        let value = |(row, token): (usize, interpret::Token)| match input {
            Input::TokenIds => vec![token.id as f32],
            Input::Positions => vec![token.position as f32],
            Input::OutputRows => vec![row as f32],
            Input::LongerThan(_) => {
                vec![self.step.long_rows.iter().any(|rows| rows.contains(&self.rows[row])).into()]
            }
        };
        self.tokens().into_iter().enumerate().map(value).collect()
    }

    fn arena_rows(&self, offset: usize, ty: Type) -> Result<Matrix> {
        let mut bytes = vec![0; ty.row_bytes()];
        let read = |&row: &usize| {
            self.executor.read_arena(offset + row * ty.row_bytes(), &mut bytes)?;
            Ok(decode(ty.dtype, &bytes))
        };
        if ty.rows == Rows::Outputs { &self.outputs } else { &self.rows }.iter().map(read).collect()
    }

    /// What a cache holds for a token's sequence, up to the token itself.
    fn history(&self, cache: usize, token: &interpret::Token) -> Result<Matrix> {
        let layout = self.plan.caches[cache];
        let (mut bytes, mut history) = (vec![0; layout.page_bytes()], Matrix::new());
        let pages = &self.step.pages[self.step.chunks[token.sequence].pages.clone()];
        for &page in &pages[..=token.position / PAGE_TOKENS] {
            self.executor.read_cache(cache, page as usize * layout.page_bytes(), &mut bytes)?;
            let page = decode(layout.dtype, &bytes);
            let heads = |slot| page.chunks(layout.head_size).skip(slot).step_by(PAGE_TOKENS);
            history.extend((0..PAGE_TOKENS).map(|slot| heads(slot).flatten().copied().collect()));
        }
        history.truncate(token.position + 1);
        Ok(history)
    }
}
