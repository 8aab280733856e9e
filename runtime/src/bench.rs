//! Times an executor's steps, and works out the least that they could take.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{DType, Function, Op, Phase, Plan, Rows, Target, Value};

use crate::step::{Capacity, Executor, Output, Step, Token};

/// The share of matmul's peak rate that the best attention kernels reach, softmax and all.
const ATTENTION_PACE: f64 = 0.775;
/// The same of FP8 matmuls.
const FP8_PACE: f64 = 1450.0 / 800.0;

/// A step of `tokens` tokens in the smallest bucket that holds it: decodes that each see `context` tokens, or
/// prompts of that many.
pub fn step(capacity: &Capacity, phase: Phase, tokens: usize, context: usize) -> Result<Step> {
    let fitting =
        capacity.buckets.iter().enumerate().filter(|(_, caps)| caps.phase == phase && caps.tokens >= tokens);
    let (bucket, caps) = fitting
        .min_by_key(|(_, caps)| caps.tokens)
        .with_context(|| format!("no {phase} bucket holds {tokens} tokens"))?;
    ensure!((1..=capacity.context).contains(&context), "the context must be from 1 to {}", capacity.context);
    let (length, position) = match phase {
        Phase::Decode => (1, context - 1),
        Phase::Mixed => (context, 0),
    };
    let starts = (0..tokens).step_by(length).take(caps.outputs);
    step_of(capacity, bucket, starts.map(|start| position..position + length.min(tokens - start)))
}

/// A step in which each sequence brings the tokens at these positions.
pub fn step_of(
    capacity: &Capacity,
    bucket: usize,
    sequences: impl Iterator<Item = Range<usize>>,
) -> Result<Step> {
    let mut step = Step { bucket, ..Step::default() };
    for positions in sequences {
        let tokens = (step.tokens.len()..).map(|row| Token::Known((row * 7919 % capacity.vocabulary) as u32));
        let pages = (step.pages.len() as u32..).take(positions.end.div_ceil(PAGE_TOKENS));
        step.push_chunk(tokens.take(positions.len()), positions.start, &Vec::from_iter(pages));
        step.outputs.push(Output { row: step.tokens.len() - 1, ..Output::default() });
    }
    let caps = capacity.buckets[bucket];
    ensure!(step.pages.len() <= capacity.pages, "the KV cache is too small for {caps} at this context");
    Ok(step)
}

/// The median time from one step's end to the next's, with a step always queued as the engine keeps one.
pub fn time(executor: &mut dyn Executor, step: &Step, budget: Duration) -> Result<Duration> {
    const FEWEST_STEPS: usize = 5;
    let mut ends = vec![Instant::now()];
    executor.launch(step)?;
    while ends.len() <= FEWEST_STEPS || ends[0].elapsed() < budget {
        executor.launch(step)?;
        executor.finish()?;
        ends.push(Instant::now());
    }
    executor.finish()?;
    let mut times: Vec<Duration> = ends[1..].windows(2).map(|pair| pair[1] - pair[0]).collect();
    times.sort();
    Ok(times[times.len() / 2])
}

/// The hardware's limit for a step: each matmul and attention at its own limit, one after another.
pub fn limit_ns(plan: &Plan, step: &Step, target: &Target) -> f64 {
    let calls = plan.schedules[step.bucket].calls.iter();
    calls.map(|call| kernel_limit_ns(&plan.kernels[call.kernel], step, target)).sum()
}

/// The longer of the time to read a kernel's weights or caches, and the time for its products.
pub fn kernel_limit_ns(kernel: &Function, step: &Step, target: &Target) -> f64 {
    Work::of_anchor(kernel, step).limit_ns(target)
}

/// The rows of a step that a kernel runs over.
pub fn rows(kernel: &Function, step: &Step) -> usize {
    if kernel.extent() == Rows::Outputs { step.outputs.len() } else { step.tokens.len() }
}

/// What a kernel has to move and to multiply in a step.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub bytes: usize,
    pub flops: usize,
    /// Its FLOPs a second, over those of a 16-bit matmul.
    pace: f64,
}

impl Work {
    /// Counts each operand and result once.
    pub fn of(kernel: &Function, step: &Step) -> Self {
        let is_gathered = |value| kernel.users(value).all(|user| kernel[user].op == Op::Gather);
        let weights = weights(kernel);
        let rows_moved = |value: Value| match kernel[value].ty.rows {
            _ if weights.contains(&value) => 0,
            Rows::Fixed(all) if !is_gathered(value) => all,
            Rows::Cached if kernel[value].op == Op::Param => 0,
            _ => rows(kernel, step),
        };
        let operands = kernel.params().chain(kernel.results.iter().copied());
        let bytes: usize = operands.map(|value| rows_moved(value) * kernel[value].ty.row_bytes()).sum();
        let anchor = Self::of_anchor(kernel, step);
        Self { bytes: bytes + anchor.bytes, ..anchor }
    }

    /// Counts only a matmul's weights, or attention's caches.
    fn of_anchor(kernel: &Function, step: &Step) -> Self {
        let Some(anchor) = kernel.anchor().filter(|&anchor| kernel[anchor].operands.len() > 1) else {
            return Self { bytes: 0, flops: 0, pace: 1.0 };
        };
        let stored = |index: usize| kernel.stored_type(kernel[anchor].operands[index]);
        let ([input, read], cols) = ([0, 1].map(stored), kernel[anchor].ty.cols);
        let Op::Attention { window, .. } = kernel[anchor].op else {
            let (rows, bytes) = (rows(kernel, step), |&part: &Value| {
                kernel[part].ty.fixed_rows().unwrap_or(0) * kernel[part].ty.row_bytes()
            });
            let reached = kernel.routing(anchor).map_or(1.0, |routing| routing.share_reached(rows));
            return Self {
                bytes: (weights(kernel).iter().map(bytes).sum::<usize>() as f64 * reached) as usize,
                flops: 2 * rows * cols * read.cols,
                pace: if input.dtype == DType::E4M3 { FP8_PACE } else { 1.0 },
            };
        };
        let seen =
            |position: usize| window.map_or(position + 1, |window| (position + 1).min(window.get() as usize));
        let keys: usize = step.chunks.iter().map(|chunk| seen(chunk.position) + chunk.rows.len() - 1).sum();
        let pairs: usize =
            step.chunks.iter().flat_map(|chunk| (chunk.position..).take(chunk.rows.len())).map(seen).sum();
        Self { bytes: 2 * keys * read.row_bytes(), flops: 4 * pairs * cols, pace: ATTENTION_PACE }
    }

    pub fn limit_ns(self, target: &Target) -> f64 {
        (self.bytes as f64 / target.bandwidth).max(self.flops as f64 / self.pace / target.flops)
    }
}

/// The parameters that make up the weight of a kernel's matmul, if it has one.
fn weights(kernel: &Function) -> Vec<Value> {
    kernel
        .matmul()
        .into_iter()
        .flat_map(|matmul| kernel.storage(kernel[matmul].operands[1]).parts())
        .collect()
}
