//! Speculates without waiting: the draft model's steps and the target's go on one stream, and each one's
//! graph begins by settling its lanes from what ran before it.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use ingot_kernels::speculation::Settling;

use super::CudaExecutor;
use super::driver::PinnedMemory;
use super::footprint::STEPS_IN_FLIGHT;
use crate::speculation::{Speculation, Verdict};
use crate::step::{Capacity, Executor, Sample, Step};

pub struct CudaSpeculator {
    target: CudaExecutor,
    draft: Option<CudaExecutor>,
    speculation: Speculation,
    /// The drafts of the steps in flight, which take turns. Dropped after the executors have waited for the GPU.
    checks: [PinnedMemory; STEPS_IN_FLIGHT],
    launched: usize,
    unfinished: VecDeque<Launched>,
    verdicts: Vec<Verdict>,
}

struct Launched {
    /// Which of the `checks` it has.
    turn: usize,
    /// The outputs of each lane.
    lanes: Vec<Range<usize>>,
    draft_steps: usize,
}

impl CudaSpeculator {
    /// Both must have been loaded with [`LaunchOptions::settles`](super::LaunchOptions), and `draft` in
    /// the role that [`CudaExecutor::draft_role`] of `target` gave.
    pub fn new(target: CudaExecutor, draft: Option<CudaExecutor>, speculation: Speculation) -> Result<Self> {
        ensure!(
            draft.iter().chain([&target]).all(CudaExecutor::settles),
            "a model was not loaded to speculate"
        );
        let most_outputs = target.capacity().buckets.iter().map(|bucket| bucket.outputs).max().unwrap_or(0);
        let checks = || PinnedMemory::new(target.stream().context(), most_outputs * size_of::<u32>());
        Ok(Self {
            checks: [checks()?, checks()?],
            target,
            draft,
            speculation,
            launched: 0,
            unfinished: VecDeque::new(),
            verdicts: Vec::new(),
        })
    }
}

impl Executor for CudaSpeculator {
    fn capacity(&self) -> &Capacity {
        self.target.capacity()
    }

    fn speculation(&self) -> Option<&Speculation> {
        Some(&self.speculation)
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        let turn = self.launched % STEPS_IN_FLIGHT;
        let sources = Settling {
            sampled: self.target.sampled_address(),
            drafted: self.draft.as_ref().map_or(0, CudaExecutor::sampled_address),
            awaited_checks: self.checks[1 - turn].address(),
            checks: self.checks[turn].address(),
            ..Settling::zeroed()
        };
        for drafting in &step.drafting {
            let draft = self.draft.as_mut().context("there is no draft model")?;
            // SAFETY: the sources are this speculator's, and it drops none before the stream is idle.
            unsafe { draft.launch_settled(drafting, sources)? };
        }
        // SAFETY: as above.
        unsafe { self.target.launch_settled(step, sources)? };
        let lanes = step.lanes.iter().map(|lane| lane.outputs.clone()).collect();
        self.unfinished.push_back(Launched { turn, lanes, draft_steps: step.drafting.len() });
        self.launched += 1;
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        let Launched { turn, lanes, draft_steps } =
            self.unfinished.pop_front().context("no step is running")?;
        let samples = self.target.finish()?;
        if let Some(draft) = &mut self.draft {
            // These ended before the target's step began.
            (0..draft_steps).try_for_each(|_| draft.finish().map(drop))?;
        }
        let checks = bytemuck::cast_slice(self.checks[turn].bytes());
        self.verdicts = lanes.into_iter().map(|outputs| Verdict::new(outputs, checks, &samples)).collect();
        Ok(samples)
    }

    fn verdicts(&self) -> &[Verdict] {
        &self.verdicts
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        self.target.logits()
    }
}
