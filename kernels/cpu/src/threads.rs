//! A thread pool for jobs that last microseconds.
//!
//! A decode step is hundreds of such jobs, so workers poll between them and sleep only once the jobs stop
//! coming. The caller works too, and waits only for tasks that have begun: a worker that is asleep, or has
//! lost its core to another process, holds nobody up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use anyhow::{Context, Result};

/// How long a waiting thread keeps its core to itself.
const SPIN: Duration = Duration::from_micros(30);

/// How long a worker polls before it sleeps. This outlasts the gap between two steps.
const POLL: Duration = Duration::from_micros(500);

/// One thread's working memory.
pub struct Scratch {
    /// Which of the pool's threads this is.
    pub thread: usize,
    /// For a main loop.
    pub sums: Floats,
    /// For the row ops around it.
    pub registers: Floats,
}

/// Memory that grows to the largest size that is asked of it.
pub struct Floats {
    floats: Vec<f32>,
    poison: bool,
}

impl Floats {
    /// Returns `len` floats of any value, which start on a cache line.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        const LINE: usize = 64;
        self.floats.resize(self.floats.len().max(len + LINE), 0.0);
        let start = self.floats.as_ptr().align_offset(LINE);
        let floats = &mut self.floats[start..start + len];
        if self.poison {
            floats.fill(f32::NAN);
        }
        floats
    }
}

pub struct Threads {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize, &mut Scratch) + Sync),
}

/// Where the current job is posted.
#[derive(Default)]
struct Board {
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Threads {
    /// Makes a pool of `count` threads, the caller included. With `poison`, scratch is handed out as NaN.
    pub fn new(count: usize, poison: bool) -> Result<Self> {
        let floats = || Floats { floats: Vec::new(), poison };
        let scratch = |thread| Scratch { thread, sums: floats(), registers: floats() };
        let mut threads = Self { board: Arc::default(), workers: Vec::new(), scratch: scratch(0) };
        for index in 1..count {
            let (board, scratch) = (threads.board.clone(), scratch(index));
            let builder = thread::Builder::new().name(format!("ingot-cpu-{index}"));
            threads
                .workers
                .push(builder.spawn(move || board.serve(scratch)).context("cannot start a thread")?);
        }
        Ok(threads)
    }

    pub fn count(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `run` once for each index below `tasks`, starting them in order, and waits for them all.
    pub fn run(&mut self, tasks: usize, run: &(dyn Fn(usize, &mut Scratch) + Sync)) {
        if tasks <= 1 {
            return (0..tasks).for_each(|task| run(task, &mut self.scratch));
        }
        let (board, job) = (&*self.board, Job { tasks, run });
        board.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, Release);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        board.work(&mut self.scratch);
        while !poll(|| board.unfinished.load(Acquire) == 0) {}
        assert!(!board.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is no error to report.
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self, mut scratch: Scratch) {
        while !self.closed.load(Relaxed) {
            if poll(|| self.unclaimed.load(Relaxed) > 0) {
                self.work(&mut scratch);
            } else {
                thread::park();
            }
        }
    }

    fn work(&self, scratch: &mut Scratch) {
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: a job is posted before its tasks can be claimed, and `Threads::run` keeps it alive
            // and posted until they have all finished, which the one claimed here has not.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left, scratch))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }
}

/// Whether `ready` comes true within [`POLL`].
fn poll(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !ready() {
        match start.elapsed() {
            waited if waited < SPIN => hint::spin_loop(),
            waited if waited < POLL => thread::yield_now(),
            _ => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores() {
        let mut threads = Threads::new(16, false).unwrap();
        for tasks in (0..40).cycle().take(2000) {
            let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            threads.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut threads = Threads::new(3, false).unwrap();
        let failing = AssertUnwindSafe(|| threads.run(8, &|task, _| assert_ne!(task, 5)));
        assert!(catch_unwind(failing).is_err());
        let sum = AtomicUsize::new(0);
        threads.run(8, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
