//! Times an executor's steps.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ingot_ir::Phase;
use ingot_ir::plan::PAGE_TOKENS;

use crate::step::{Capacity, Chunk, Executor, Output, Step, Token};

/// A step that fills a bucket: decodes that each see `context` tokens, or prompts of that many.
pub fn full_step(capacity: &Capacity, bucket: usize, context: usize) -> Result<Step> {
    let caps = capacity.buckets[bucket];
    ensure!((1..=capacity.context).contains(&context), "the context must be from 1 to {}", capacity.context);
    let (length, position) = match caps.phase {
        Phase::Decode => (1, context - 1),
        Phase::Mixed => (context, 0),
    };
    let mut step = Step { bucket, ..Step::default() };
    for start in (0..caps.tokens).step_by(length).take(caps.outputs) {
        let rows = start..caps.tokens.min(start + length);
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
