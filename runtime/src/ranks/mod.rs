//! Makes one executor of those that run a sharded plan together.
//!
//! Every rank gets the same steps and ends with the same logits, so each samples for itself and no token passes
//! between them.

mod peer;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ingot_ir::plan::{Call, Place};
use itertools::Itertools;

pub(crate) use self::peer::{Peer, add_up};
use crate::step::{Capacity, Executor, Sample, Step};

/// Each rank has a thread, because any call may wait for the other ranks to make it too.
pub struct Ranks {
    capacity: Capacity,
    threads: Vec<(Sender<Task>, JoinHandle<()>)>,
    has_failed: bool,
}

type Task = Box<dyn FnOnce(&mut dyn Executor) + Send>;

/// A rank, and what came of its work.
type Outcome<T> = (usize, Result<T>);

impl Ranks {
    /// Loads all the ranks at once, in this order.
    pub fn start<E: Executor>(
        loaders: impl IntoIterator<Item = impl FnOnce() -> Result<E> + Send + 'static>,
    ) -> Result<Self> {
        let ((report, outcomes), mut threads) = (mpsc::channel(), Vec::new());
        for (rank, load) in loaders.into_iter().enumerate() {
            let (report, (tasks, inbox)) = (report.clone(), mpsc::channel::<Task>());
            let serve = move || {
                let mut executor = None;
                _ = report.send((rank, caught(|| Ok(executor.insert(load()?).capacity().clone()))));
                if let Some(mut executor) = executor {
                    inbox.iter().for_each(|task| task(&mut executor));
                }
            };
            let thread = thread::Builder::new().name(format!("ingot-rank-{rank}")).spawn(serve);
            threads.push((tasks, thread.context("cannot start a thread")?));
        }
        // One page table serves them all.
        let least = collect(&outcomes, threads.len())?.into_iter().min_by_key(|capacity| capacity.pages);
        Ok(Self { capacity: least.context("there are no ranks")?, threads, has_failed: false })
    }

    fn on_each<T: Send + 'static>(
        &mut self,
        work: impl Fn(&mut dyn Executor) -> Result<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        ensure!(!self.has_failed, "a rank has failed");
        let (report, outcomes) = mpsc::channel();
        for (rank, (tasks, _)) in self.threads.iter().enumerate() {
            let (report, work) = (report.clone(), work.clone());
            _ = tasks.send(Box::new(move |executor| _ = report.send((rank, caught(|| work(executor))))));
        }
        collect(&outcomes, self.threads.len()).inspect_err(|_| self.has_failed = true)
    }
}

/// Returns at the first failure, since the other ranks may wait for that one for ever.
fn collect<T>(outcomes: &Receiver<Outcome<T>>, ranks: usize) -> Result<Vec<T>> {
    let outcomes = outcomes.iter().take(ranks);
    outcomes.map(|(rank, outcome)| outcome.with_context(|| format!("rank {rank} failed"))).collect()
}

fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("it panicked")))
}

impl Executor for Ranks {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        let step = Arc::new(step.clone());
        self.on_each(move |rank| rank.launch(&step)).map(drop)
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        let mut all = self.on_each(|rank| rank.finish())?;
        let mut tokens = all.iter().map(|samples| samples.iter().map(|sample| sample.token).collect_vec());
        ensure!(tokens.all_equal(), "the ranks drew different tokens");
        Ok(all.swap_remove(0))
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        Ok(self.on_each(|rank| rank.logits())?.swap_remove(0))
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // A thread ends when its tasks do, unless it is waiting for a rank that failed.
        let threads = self.threads.drain(..).map(|(_, thread)| thread).collect_vec();
        if !self.has_failed {
            threads.into_iter().for_each(|thread| _ = thread.join());
        }
    }
}

/// Where a collective's operand and its result lie in the arena.
pub(crate) fn arena_offsets(collective: &Call) -> Result<(usize, usize)> {
    match (&collective.arguments[..], &collective.results[..]) {
        (&[Place::Arena(from)], &[Place::Arena(to)]) => Ok((from, to)),
        _ => bail!("a collective takes one activation to another"),
    }
}
