//! Runs the scheduler and an executor on a thread of their own, and never waits for a caller.

mod masks;
mod worker;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use ingot_ir::Bucket;
use tokio::sync::{Semaphore, SetOnce, mpsc as updates};

use self::worker::{Client, Command, Worker};
use crate::request::{Event, InvalidRequest, Request};
use crate::scheduler::{Batch, Load, Scheduler, Sequence, SequenceId};
use crate::speculation::Verdict;
use crate::step::{Capacity, Executor};

/// How many updates a sequence may have unread before it is cancelled.
pub const MAX_UNREAD_UPDATES: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    pub prefix_caching: bool,
    /// How many sequences may wait beside a full batch.
    pub max_queued: usize,
    /// How long a step may take before the device counts as hung.
    pub step_timeout: Duration,
}

/// Watches the engine from the engine's own thread, so it must be quick.
pub trait Observer: Send + Sync {
    fn launched(&self, batch: &Batch, bucket: Bucket);
    fn checked_drafts(&self, _verdict: &Verdict) {}
    fn load_changed(&self, load: Load);
}

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error("the request queue is full")]
    QueueFull,
    #[error("{0}")]
    Stopped(String),
}

#[derive(Debug)]
pub struct Update {
    /// Which of the requests submitted together this is about.
    pub index: usize,
    pub at: Instant,
    pub event: Event,
}

pub struct Engine {
    capacity: Capacity,
    commands: mpsc::Sender<Command>,
    arrivals: AtomicU64,
    /// Every unfinished sequence holds one.
    free_seats: Arc<Semaphore>,
    seats: usize,
    step_timeout: Duration,
    status: Arc<Status>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Status {
    /// Why the engine stopped.
    stopped: SetOnce<String>,
    /// Goes up on entering the executor and on leaving it, so it is odd in between.
    device_calls: AtomicU64,
}

impl Engine {
    pub fn start(
        executor: Box<dyn Executor>,
        options: EngineOptions,
        observer: Arc<dyn Observer>,
    ) -> Result<Self> {
        let capacity = executor.capacity().clone();
        let scheduler = Scheduler::new(&capacity, executor.speculation(), options.prefix_caching)?;
        let seats = options.max_queued.saturating_add(scheduler.max_running()).min(Semaphore::MAX_PERMITS);
        let (commands, inbox) = mpsc::channel();
        let status = Arc::<Status>::default();
        let worker = Worker::new(executor, scheduler, observer, status.clone(), commands.clone(), inbox);
        Ok(Self {
            capacity,
            commands,
            arrivals: AtomicU64::new(0),
            free_seats: Arc::new(Semaphore::new(seats)),
            seats,
            step_timeout: options.step_timeout,
            status,
            thread: Some(thread::Builder::new().name("engine".into()).spawn(|| worker.run())?),
        })
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// How many sequences may be unfinished at once.
    pub fn seats(&self) -> usize {
        self.seats
    }

    /// Queues all of the requests, or none.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Updates, SubmitError> {
        if let Some(reason) = self.stop_reason() {
            return Err(SubmitError::Stopped(reason.to_owned()));
        }
        let (sender, receiver) = updates::channel(MAX_UNREAD_UPDATES * requests.len().max(1));
        let (mut ids, mut entries) = (Vec::new(), Vec::new());
        for (index, request) in requests.into_iter().enumerate() {
            let guide = request.grammar.as_ref().map(|grammar| grammar.start());
            let sequence =
                Sequence::new(request, self.arrivals.fetch_add(1, Ordering::Relaxed), &self.capacity)?;
            let seat = self.free_seats.clone().try_acquire_owned().map_err(|_| SubmitError::QueueFull)?;
            ids.push(sequence.id());
            entries.push((sequence, Client { index, updates: sender.clone(), guide, _seat: seat }));
        }
        // If the engine has stopped meanwhile, the updates say so.
        self.commands.send(Command::Submit(entries)).ok();
        let unfinished = ids.into_iter().map(Some).collect();
        Ok(Updates { receiver, unfinished, commands: self.commands.clone(), status: self.status.clone() })
    }

    /// Fails every unfinished request with `reason`, and refuses new ones.
    pub fn stop(&self, reason: &str) {
        self.status.stopped.set(reason.to_owned()).ok();
        self.commands.send(Command::Stop).ok();
    }

    pub fn stop_reason(&self) -> Option<&str> {
        self.status.stopped.get().map(String::as_str)
    }

    /// Waits until the engine stops, and says why. It stops the engine itself if the device hangs.
    pub async fn supervise(&self) -> &str {
        loop {
            let calls = self.status.device_calls.load(Ordering::Relaxed);
            if let Ok(reason) = tokio::time::timeout(self.step_timeout, self.status.stopped.wait()).await {
                return reason;
            }
            if calls % 2 == 1 && calls == self.status.device_calls.load(Ordering::Relaxed) {
                self.stop(&format!("the device has not answered for {:?}", self.step_timeout));
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Joining frees the device's memory first, but a failed engine may be hung in the driver.
        if self.stop_reason().is_none() {
            self.stop("the engine was dropped");
            self.thread.take().map(JoinHandle::join);
        }
    }
}

/// What happens to requests that were submitted together. Dropping it cancels them.
pub struct Updates {
    receiver: updates::Receiver<Update>,
    unfinished: Vec<Option<SequenceId>>,
    commands: mpsc::Sender<Command>,
    status: Arc<Status>,
}

impl Updates {
    /// Returns `None` once each request has had its last event or been cancelled. Safe to use in `select!`.
    pub async fn next(&mut self) -> Option<Update> {
        loop {
            let index = self.unfinished.iter().position(Option::is_some)?;
            // The engine's thread may be stuck in a step, and so unable to report that it was stopped.
            let received = tokio::select! {
                biased;
                update = self.receiver.recv() => update,
                _ = self.status.stopped.wait() => None,
            };
            let update = received.unwrap_or_else(|| {
                let reason =
                    self.status.stopped.get().map_or("the reply was read too slowly", String::as_str);
                Update { index, at: Instant::now(), event: Event::Failed(reason.to_owned()) }
            });
            let id = &mut self.unfinished[update.index];
            if id.is_some() {
                id.take_if(|_| update.event.is_last());
                return Some(update);
            }
        }
    }

    /// No more updates about this request are returned.
    pub fn cancel(&mut self, index: usize) {
        if let Some(id) = self.unfinished[index].take() {
            self.commands.send(Command::Cancel(id)).ok();
        }
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        (0..self.unfinished.len()).for_each(|index| self.cancel(index));
    }
}
