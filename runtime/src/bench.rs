//! Times an executor's steps, and works out the least that they could take.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Function, Op, Phase, Plan, Rows, Target};

use crate::step::{Capacity, Chunk, Executor, Output, Step, Token};

/// The share of matmul's peak rate that the best attention kernels reach, softmax and all.
const ATTENTION_EFFICIENCY: f64 = 0.775;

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
    let mut step = Step { bucket, ..Step::default() };
    for start in (0..tokens).step_by(length).take(caps.outputs) {
        let rows = start..tokens.min(start + length);
        let pages = step.pages.len()..step.pages.len() + (position + rows.len()).div_ceil(PAGE_TOKENS);
        step.tokens.extend(rows.clone().map(|row| Token::Known((row * 7919 % capacity.vocabulary) as u32)));
        step.pages.extend(pages.clone().map(|page| page as u32));
        step.outputs.push(Output { row: rows.end - 1, ..Output::default() });
        step.chunks.push(Chunk { rows, position, pages });
    }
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
    let Some(anchor) = kernel.anchor().map(|anchor| &kernel[anchor]) else { return 0.0 };
    let read = kernel[anchor.operands[1]].ty;
    let (bytes, flops) = if let Op::Attention { window, .. } = anchor.op {
        let seen =
            |position: usize| window.map_or(position + 1, |window| (position + 1).min(window.get() as usize));
        let keys: usize = step.chunks.iter().map(|chunk| seen(chunk.position) + chunk.rows.len() - 1).sum();
        let pairs: usize =
            step.chunks.iter().flat_map(|chunk| (chunk.position..).take(chunk.rows.len())).map(seen).sum();
        (2 * keys * read.row_bytes(), (4 * pairs * anchor.ty.cols) as f64 / ATTENTION_EFFICIENCY)
    } else {
        let rows = if anchor.ty.rows == Rows::Outputs { step.outputs.len() } else { step.tokens.len() };
        (anchor.ty.cols * read.row_bytes(), (2 * rows * anchor.ty.cols * read.cols) as f64)
    };
    (bytes as f64 / target.bandwidth).max(flops / target.flops)
}
