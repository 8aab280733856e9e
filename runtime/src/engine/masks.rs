//! Computes grammar masks on other threads, so that a costly grammar delays only its own sequence.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::worker::Command;
use crate::request::{GRAMMAR_STACK_BYTES, Guide};
use crate::scheduler::SequenceId;

const THREADS: usize = 4;

/// How long the next step waits for a mask before it leaves that sequence out.
const PATIENCE: Duration = Duration::from_micros(500);

pub struct Masks {
    /// Starts with the first grammar.
    threads: Option<ThreadPool>,
    replies: Sender<Command>,
    unanswered: usize,
    deadline: Instant,
}

impl Masks {
    pub fn new(replies: Sender<Command>) -> Self {
        Self { threads: None, replies, unanswered: 0, deadline: Instant::now() }
    }

    /// The guide comes back with its mask, in a [`Command::Allow`].
    pub fn request(&mut self, id: SequenceId, mut guide: Box<dyn Guide>, token: Option<u32>) -> Result<()> {
        let threads = match &mut self.threads {
            Some(threads) => threads,
            none => none.insert(
                ThreadPoolBuilder::new().num_threads(THREADS).stack_size(GRAMMAR_STACK_BYTES).build()?,
            ),
        };
        let replies = self.replies.clone();
        threads.spawn(move || {
            let mask = panic::catch_unwind(AssertUnwindSafe(|| guide.advance(token)))
                .unwrap_or_else(|_| Err(anyhow!("the grammar's matcher panicked")));
            replies.send(Command::Allow { id, guide, mask }).ok();
        });
        self.unanswered += 1;
        self.deadline = Instant::now() + PATIENCE;
        Ok(())
    }

    pub fn note_answer(&mut self) {
        self.unanswered -= 1;
    }

    /// How much longer it is worth waiting for answers, if at all.
    pub fn patience(&self) -> Option<Duration> {
        (self.unanswered > 0).then(|| self.deadline.checked_duration_since(Instant::now()))?
    }
}
