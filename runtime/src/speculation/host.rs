//! Settles lanes in plain Rust. kernels/cuda/speculation.cuh does the same on a GPU.

use std::collections::VecDeque;
use std::mem;

use anyhow::{Context, Result};
use ingot_ir::plan::PAGE_TOKENS;

use super::{Drafts, Lane, Speculation, Verdict};
use crate::step::{Capacity, Executor, Sample, Step, Token, draw_key};

/// Adds speculation to executors that lack it. It waits for each of their steps, which suits the CPU's.
pub struct HostSpeculator {
    target: Box<dyn Executor>,
    draft: Option<Box<dyn Executor>>,
    speculation: Speculation,
    unfinished: VecDeque<Step>,
    /// Of the target's last step.
    samples: Vec<Sample>,
    checks: Vec<u32>,
    verdicts: Vec<Verdict>,
}

impl HostSpeculator {
    pub fn new(
        target: Box<dyn Executor>,
        draft: Option<Box<dyn Executor>>,
        speculation: Speculation,
    ) -> Self {
        let (samples, checks, verdicts) = Default::default();
        Self { target, draft, speculation, unfinished: VecDeque::new(), samples, checks, verdicts }
    }

    /// `drafted` is what the draft model drew last, and `checks` gathers the drafts.
    fn settle(&self, lane: &Lane, step: &mut Step, drafted: &[Sample], checks: &mut [u32]) {
        let accepted = Verdict::new(lane.awaited.clone(), &self.checks, &self.samples).accepted;
        let drawn = self.samples[lane.awaited.clone()].iter().take(accepted + 1).map(Sample::fed_back);
        let text: Vec<u32> = lane.known.into_iter().chain(drawn).collect();

        let chunk = &mut step.chunks[lane.chunk];
        chunk.position += accepted;
        chunk.pages.end = chunk.pages.start + (chunk.position + chunk.rows.len()).div_ceil(PAGE_TOKENS);
        for (row, offset) in chunk.rows.clone().zip(lane.offset..) {
            let Ok(draft) = usize::try_from(offset - 1) else {
                step.tokens[row] = Token::Known(text[text.len() - 1 - offset.unsigned_abs()]);
                continue;
            };
            let check = &mut checks[lane.first_check + draft];
            match &lane.drafts {
                Drafts::Guessed(guess) => *check = guess[text.len() - lane.known.len() + draft],
                &Drafts::Drawn { output } if row + 1 == chunk.rows.end => *check = drafted[output].fed_back(),
                Drafts::Drawn { .. } => {}
            }
            step.tokens[row] = Token::Known(*check);
        }
        for output in &mut step.outputs[lane.outputs.clone()] {
            output.draw.key = draw_key(lane.seed, chunk.position + output.row - chunk.rows.start + 1);
        }
    }

    /// Leaves the step with no lanes, and returns them.
    fn settle_all(&self, step: &mut Step, drafted: &[Sample], checks: &mut [u32]) -> Vec<Lane> {
        let lanes = mem::take(&mut step.lanes);
        lanes.iter().for_each(|lane| self.settle(lane, step, drafted, checks));
        lanes
    }
}

impl Executor for HostSpeculator {
    fn capacity(&self) -> &Capacity {
        self.target.capacity()
    }

    fn speculation(&self) -> Option<&Speculation> {
        Some(&self.speculation)
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.unfinished.push_back(step.clone());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        let mut step = self.unfinished.pop_front().context("no step is unfinished")?;
        let (mut drafted, mut checks) = (Vec::new(), vec![0; step.outputs.len()]);
        for mut drafting in mem::take(&mut step.drafting) {
            self.settle_all(&mut drafting, &drafted, &mut checks);
            drafted = run(self.draft.as_deref_mut().context("there is no draft model")?, &drafting)?;
        }
        let lanes = self.settle_all(&mut step, &drafted, &mut checks);
        let samples = run(self.target.as_mut(), &step)?;
        self.verdicts = lanes.into_iter().map(|lane| Verdict::new(lane.outputs, &checks, &samples)).collect();
        (self.samples, self.checks) = (samples.clone(), checks);
        Ok(samples)
    }

    fn verdicts(&self) -> &[Verdict] {
        &self.verdicts
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        self.target.logits()
    }
}

fn run(executor: &mut dyn Executor, step: &Step) -> Result<Vec<Sample>> {
    executor.launch(step)?;
    executor.finish()
}
