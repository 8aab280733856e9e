//! Runs any target's plan on the CPU, with that plan's own fusions and arena.

mod batch;
mod check;
mod collective;
mod experts;
mod factor;
mod frame;
mod kernel;
mod matmul;
mod memory;
mod program;
mod sample;
mod stages;
mod staging;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result, ensure};
use ingot_cpu_kernels::Threads;
use ingot_ir::Plan;
use ingot_ir::plan::Schedule;
use ingot_models::Weights;

use self::batch::Batch;
use self::frame::Frame;
use self::kernel::{Kernel, Workspace};
use self::memory::Memory;
pub use self::sample::sample;
use crate::inspect::Inspect;
use crate::ranks::{Peer, Ranks};
use crate::step::{Capacity, Executor, PoolOptions, Sample, Step};

/// A step runs inside [`Executor::finish`], so that launching the next one does not delay its tokens.
pub struct CpuExecutor {
    capacity: Capacity,
    schedules: Vec<Schedule>,
    kernels: Vec<Kernel>,
    memory: Memory,
    workspace: Workspace,
    threads: Threads,
    peer: Peer,
    batch: Batch,
    unfinished: VecDeque<Step>,
    /// The outputs of the step launched last.
    launched_outputs: usize,
    /// The tokens of the step finished last, and the arena offset of its logits.
    sampled: Vec<u32>,
    logits: usize,
}

impl CpuExecutor {
    pub fn new(plan: Plan, weights: Arc<Weights>, pool: PoolOptions) -> Result<Self> {
        ensure!(plan.ranks() == 1, "the plan is for {} ranks", plan.ranks());
        Self::rank(plan, &weights, pool, Peer::group(1).remove(0), memory::available_bytes())
    }

    /// Every rank of a sharded plan, each with an equal share of the threads and the memory.
    pub fn ranks(plan: &Plan, weights: &Weights, pool: PoolOptions) -> Result<Ranks> {
        let available = memory::available_bytes() / plan.ranks();
        Ranks::start(Peer::group(plan.ranks()).into_iter().enumerate().map(|(rank, peer)| {
            let (plan, weights) = (plan.clone(), weights.of_rank(rank));
            move || Self::rank(plan, &weights, pool, peer, available)
        }))
    }

    fn rank(
        plan: Plan,
        weights: &Weights,
        pool: PoolOptions,
        peer: Peer,
        available_bytes: usize,
    ) -> Result<Self> {
        check::plan(&plan).context("the plan is damaged")?;
        weights.check(&plan.weights)?;
        let kernels: Vec<Kernel> = plan.kernels.iter().map(Kernel::new).collect::<Result<_>>()?;
        let pages = memory::pool_pages(&plan, pool, available_bytes)?;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = Threads::new((cores / plan.ranks()).max(1), pool.poison)?;
        Ok(Self {
            capacity: Capacity {
                longest_short: plan.longest_short,
                buckets: plan.buckets(),
                pages,
                context: pool.context,
                vocabulary: plan.vocabulary,
            },
            memory: Memory::new(&plan, weights, pages, pool.poison)?,
            workspace: Workspace::new(&kernels, threads.count(), pool.poison)?,
            threads,
            peer,
            schedules: plan.schedules,
            kernels,
            batch: Batch::default(),
            unfinished: VecDeque::new(),
            launched_outputs: 0,
            sampled: Vec::new(),
            logits: 0,
        })
    }
}

impl Executor for CpuExecutor {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        check::step(step, &self.capacity, self.launched_outputs).context("the step is malformed")?;
        self.launched_outputs = step.outputs.len();
        self.unfinished.push_back(step.clone());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        let step = self.unfinished.pop_front().context("no step is unfinished")?;
        let (schedule, memory) = (&self.schedules[step.bucket], &self.memory);
        self.batch.fill(&step, &self.sampled);
        for call in &schedule.calls {
            let frame = Frame { call, batch: &self.batch, memory };
            self.kernels[call.kernel].run(frame, &mut self.workspace, &mut self.threads, &self.peer)?;
        }

        let slots = vec![OnceLock::new(); step.outputs.len()];
        self.threads.run(slots.len(), &|output, _| {
            let logits = memory.floats(schedule.logits, output, self.capacity.vocabulary);
            slots[output].get_or_init(|| sample(logits, &step.outputs[output], &step));
        });
        let samples: Vec<Sample> = slots.into_iter().filter_map(OnceLock::into_inner).collect();
        self.sampled = samples.iter().map(|sample| sample.token.unwrap_or(0)).collect();
        self.logits = schedule.logits;
        Ok(samples)
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        ensure!(self.unfinished.is_empty(), "a step is unfinished");
        let row = |output| self.memory.floats(self.logits, output, self.capacity.vocabulary).to_vec();
        Ok((0..self.sampled.len()).map(row).collect())
    }
}

impl Inspect for CpuExecutor {
    fn read_arena(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(self.memory.arena.get(offset..offset + into.len()));
        Ok(())
    }

    fn read_cache(&self, cache: usize, offset: usize, into: &mut [u8]) -> Result<()> {
        self.memory.caches[cache].read(offset, into);
        Ok(())
    }
}
