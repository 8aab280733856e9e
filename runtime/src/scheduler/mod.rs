//! Decides what each step holds. A pure state machine: no device, no threads and no clock.
//!
//! Each step serves the running sequences, oldest first, and fills what is left from the queue. When pages run
//! out, the youngest sequence goes back to the queue, so the oldest always advances.

mod edits;
mod pool;
mod sequence;

use std::collections::{BTreeMap, VecDeque};
use std::{mem, vec};

use anyhow::{Context, Result};
use ingot_ir::{Bucket, Phase};

use self::pool::{Admission, Pool};
pub use self::sequence::{Sequence, SequenceId};
use crate::request::Event;
use crate::step::{Capacity, Sample, Step};

/// A step, and what the host knows about it.
#[derive(Default)]
pub struct Batch {
    pub step: Step,
    /// How many of the step's tokens belong to prompts.
    pub prompt_tokens: usize,
    /// How many of the step's outputs draw a new token.
    pub draws: usize,
    /// The sequence behind each output.
    owners: Vec<SequenceId>,
}

impl Batch {
    fn clear(&mut self) {
        let Step { bucket: _, tokens, chunks, pages, outputs, edits, masks } = &mut self.step;
        tokens.clear();
        chunks.clear();
        pages.clear();
        outputs.clear();
        edits.clear();
        masks.clear();
        (self.prompt_tokens, self.draws) = (0, 0);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Pages that running sequences hold. The rest are free or merely cached.
    pub used_pages: usize,
    /// Since the start.
    pub preemptions: u64,
}

/// What one sequence may add to a step.
#[derive(Clone, Copy)]
struct Room {
    tokens: usize,
    outputs: usize,
}

pub struct Scheduler {
    buckets: Vec<Bucket>,
    /// The mixed bucket that every step fits.
    largest: Bucket,
    pool: Pool,
    waiting: BTreeMap<SequenceId, Box<Sequence>>,
    /// Sorted by id.
    running: Vec<(SequenceId, Box<Sequence>)>,
    /// The owners of each launched step's outputs, the oldest step first.
    in_flight: VecDeque<Vec<SequenceId>>,
    batch: Batch,
    events: Vec<(SequenceId, Event)>,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(capacity: &Capacity, prefix_caching: bool) -> Result<Self> {
        let mixed = capacity.buckets.iter().filter(|bucket| bucket.phase == Phase::Mixed);
        Ok(Self {
            largest: *mixed.max().context("the plan has no bucket that can run a prompt")?,
            buckets: capacity.buckets.clone(),
            pool: Pool::new(capacity.pages, prefix_caching),
            waiting: BTreeMap::new(),
            running: Vec::new(),
            in_flight: VecDeque::new(),
            batch: Batch::default(),
            events: Vec::new(),
            preemptions: 0,
        })
    }

    pub fn max_running(&self) -> usize {
        self.largest.outputs
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            used_pages: self.pool.used(),
            preemptions: self.preemptions,
        }
    }

    /// What has happened to sequences since the last call.
    pub fn events(&mut self) -> vec::Drain<'_, (SequenceId, Event)> {
        self.events.drain(..)
    }

    pub fn submit(&mut self, sequence: Box<Sequence>) {
        self.waiting.insert(sequence.id(), sequence);
    }

    /// Forgets a sequence, if it has not finished already. Its outputs in flight are dropped.
    pub fn cancel(&mut self, id: SequenceId) {
        match self.position(id) {
            Ok(index) => self.running.remove(index).1.release(&mut self.pool),
            Err(_) => drop(self.waiting.remove(&id)),
        }
    }

    /// Gives a sequence with a grammar the mask for its next draw, which it waits for.
    pub fn allow(&mut self, id: SequenceId, mask: Vec<u32>) {
        if let Some(sequence) = self.find(id) {
            sequence.allow(mask);
        }
    }

    /// Builds the next step, which the caller must launch. There is none if it is better to commit first.
    pub fn schedule(&mut self) -> Option<&Batch> {
        if !self.may_schedule() {
            return None;
        }
        self.batch.clear();
        self.pool.start_step();
        let preemptions = self.preemptions;
        self.serve_running();
        if self.preemptions == preemptions {
            self.admit_waiting();
        }
        if self.batch.step.chunks.is_empty() {
            return None;
        }
        self.batch.step.bucket = smallest_bucket(&self.buckets, &self.batch.step);
        self.in_flight.push_back(mem::take(&mut self.batch.owners));
        Some(&self.batch)
    }

    /// Takes the results of the oldest step in flight.
    pub fn commit(&mut self, samples: Vec<Sample>) {
        for (id, sample) in self.in_flight.pop_front().into_iter().flatten().zip(samples) {
            let Some(event) = self.find(id).and_then(|sequence| sequence.commit(sample)) else { continue };
            if event.is_last() {
                self.cancel(id);
            }
            self.events.push((id, event));
        }
    }

    fn may_schedule(&self) -> bool {
        match self.in_flight.len() {
            0 => true,
            // Sequences that need their history sit out every other step while the host runs ahead. When they
            // are the majority, waiting for each step costs less.
            1 => {
                let held_back = self.running.iter().filter(|(_, sequence)| sequence.needs_history());
                2 * held_back.count() <= self.running.len()
            }
            _ => false,
        }
    }

    fn serve_running(&mut self) {
        let mut index = 0;
        while let Some((_, sequence)) = self.running.get_mut(index) {
            if !sequence.is_ready() {
                index += 1;
            } else if sequence.reserve(&mut self.pool) {
                // A long prefill leaves a row for each sequence after it.
                let room = self.room(self.running.len() - index - 1);
                self.add_chunk(index, room);
                index += 1;
            } else {
                self.preempt_youngest();
            }
        }
    }

    fn preempt_youngest(&mut self) {
        if let Some((id, mut sequence)) = self.running.pop() {
            sequence.release(&mut self.pool);
            self.waiting.insert(id, sequence);
            self.preemptions += 1;
        }
    }

    fn admit_waiting(&mut self) {
        let mut postponed = Vec::new();
        while self.running.len() + postponed.len() < self.max_running()
            && let room @ Room { tokens: 1.., outputs: 1.. } = self.room(0)
            && let Some(mut first) = self.waiting.first_entry()
        {
            match first.get_mut().admit(&mut self.pool, &mut self.events) {
                Admission::NoRoom => break,
                Admission::NextStep => postponed.push(first.remove_entry()),
                Admission::Granted { .. } => {
                    let (id, sequence) = first.remove_entry();
                    let (Ok(index) | Err(index)) = self.position(id);
                    let ready = sequence.is_ready();
                    self.running.insert(index, (id, sequence));
                    if ready {
                        self.add_chunk(index, room);
                    }
                }
            }
        }
        self.waiting.extend(postponed);
    }

    fn add_chunk(&mut self, index: usize, room: Room) {
        let (_, sequence) = &mut self.running[index];
        sequence.add_chunk(&mut self.batch, room);
        sequence.publish(&mut self.pool);
    }

    fn room(&self, reserved: usize) -> Room {
        Room {
            tokens: self.largest.tokens - self.batch.step.tokens.len() - reserved,
            outputs: self.largest.outputs - self.batch.step.outputs.len() - reserved,
        }
    }

    fn position(&self, id: SequenceId) -> Result<usize, usize> {
        self.running.binary_search_by_key(&id, |&(id, _)| id)
    }

    fn find(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        match self.position(id) {
            Ok(index) => Some(&mut self.running[index].1),
            Err(_) => self.waiting.get_mut(&id).map(Box::as_mut),
        }
    }
}

/// Buckets order by phase and then size, so a decode bucket wins whenever one fits.
fn smallest_bucket(buckets: &[Bucket], step: &Step) -> usize {
    let (tokens, sequences, outputs) = (step.tokens.len(), step.chunks.len(), step.outputs.len());
    let is_decode = step.phase() == Phase::Decode;
    let fits = |bucket: &Bucket| {
        (is_decode || bucket.phase == Phase::Mixed)
            && tokens <= bucket.tokens
            && sequences.max(outputs) <= bucket.outputs
    };
    let fitting = buckets.iter().enumerate().filter(|(_, bucket)| fits(bucket));
    fitting.min_by_key(|&(_, bucket)| bucket).expect("every step fits the largest mixed bucket").0
}
