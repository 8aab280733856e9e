//! The engine's thread. It launches each step before it waits for the one before, so the device never idles.

use std::collections::HashMap;
use std::convert::Infallible;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use anyhow::{Result, bail};
use tokio::sync::{OwnedSemaphorePermit, mpsc as updates};

use super::masks::Masks;
use super::{Observer, Status, Update};
use crate::request::{Event, Guide};
use crate::scheduler::{Scheduler, Sequence, SequenceId};
use crate::step::Executor;

pub enum Command {
    Submit(Vec<(Box<Sequence>, Client)>),
    Cancel(SequenceId),
    Allow { id: SequenceId, guide: Box<dyn Guide>, mask: Result<Vec<u32>> },
    Stop,
}

/// Whoever waits for a sequence.
pub struct Client {
    pub index: usize,
    pub updates: updates::Sender<Update>,
    /// Absent while it computes a mask.
    pub guide: Option<Box<dyn Guide>>,
    pub _seat: OwnedSemaphorePermit,
}

pub struct Worker {
    clients: HashMap<SequenceId, Client>,
    inbox: Receiver<Command>,
    masks: Masks,
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
    observer: Arc<dyn Observer>,
    status: Arc<Status>,
}

impl Worker {
    pub(super) fn new(
        executor: Box<dyn Executor>,
        scheduler: Scheduler,
        observer: Arc<dyn Observer>,
        status: Arc<Status>,
        commands: Sender<Command>,
        inbox: Receiver<Command>,
    ) -> Self {
        Self {
            clients: HashMap::new(),
            inbox,
            masks: Masks::new(commands),
            scheduler,
            executor,
            observer,
            status,
        }
    }

    pub fn run(mut self) {
        let failure = match panic::catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Err(error)) => format!("the engine failed: {error:#}"),
            Err(_) => "the engine panicked".to_owned(),
        };
        // Whoever asked for a stop has already given the reason, and that one stays.
        self.status.stopped.set(failure).ok();
    }

    fn serve(&mut self) -> Result<Infallible> {
        loop {
            while let Some(command) = self.pending_command() {
                self.obey(command)?;
            }
            let launched = self.launch()?;
            self.deliver()?;
            match (self.scheduler.steps_in_flight(), launched) {
                (0, _) => self.obey(self.inbox.recv()?)?,
                (1, true) => {}
                _ => {
                    let samples = self.status.on_device(|| self.executor.finish())?;
                    let verdicts = self.executor.verdicts();
                    verdicts.iter().for_each(|verdict| self.observer.checked_drafts(verdict));
                    self.scheduler.commit(samples, verdicts);
                    self.deliver()?;
                }
            }
        }
    }

    fn pending_command(&self) -> Option<Command> {
        match self.masks.patience() {
            Some(patience) => self.inbox.recv_timeout(patience).ok(),
            None => self.inbox.try_recv().ok(),
        }
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(entries) => {
                for (sequence, mut client) in entries {
                    if let Some(guide) = client.guide.take() {
                        self.masks.request(sequence.id(), guide, None)?;
                    }
                    self.clients.insert(sequence.id(), client);
                    self.scheduler.submit(sequence);
                }
            }
            Command::Cancel(id) => self.forget(id),
            Command::Allow { id, guide, mask } => {
                self.masks.note_answer();
                let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
                match mask {
                    Ok(mut mask) => {
                        mask.resize(self.executor.capacity().vocabulary.div_ceil(32), 0);
                        client.guide = Some(guide);
                        self.scheduler.allow(id, mask);
                    }
                    Err(error) => {
                        client.send(
                            Instant::now(),
                            Event::Unsatisfiable(format!("the grammar failed: {error:#}")),
                        );
                        self.forget(id);
                    }
                }
            }
            Command::Stop => bail!("it was stopped"),
        }
        Ok(())
    }

    fn forget(&mut self, id: SequenceId) {
        self.scheduler.cancel(id);
        self.clients.remove(&id);
    }

    fn launch(&mut self) -> Result<bool> {
        let Some(batch) = self.scheduler.schedule() else { return Ok(false) };
        self.status.on_device(|| self.executor.launch(&batch.step))?;
        self.observer.launched(batch, self.executor.capacity().buckets[batch.step.bucket]);
        Ok(true)
    }

    fn deliver(&mut self) -> Result<()> {
        // First, so that whoever sees a request finish also sees it gone from the load.
        self.observer.load_changed(self.scheduler.load());
        let (now, mut ended) = (Instant::now(), Vec::new());
        for (id, event) in self.scheduler.events() {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            if let Event::Token { id: token, finish: None, .. } = event
                && let Some(guide) = client.guide.take()
            {
                self.masks.request(id, guide, Some(token))?;
            }
            let is_last = event.is_last();
            if !client.send(now, event) || is_last {
                ended.push(id);
            }
        }
        ended.into_iter().for_each(|id| self.forget(id));
        Ok(())
    }
}

impl Client {
    /// Fails if the reader has gone, or is too far behind.
    fn send(&self, at: Instant, event: Event) -> bool {
        self.updates.try_send(Update { index: self.index, at, event }).is_ok()
    }
}

impl Status {
    fn on_device<T>(&self, call: impl FnOnce() -> T) -> T {
        self.device_calls.fetch_add(1, Ordering::Relaxed);
        let result = call();
        self.device_calls.fetch_add(1, Ordering::Relaxed);
        result
    }
}
