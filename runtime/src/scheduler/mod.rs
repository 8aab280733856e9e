//! Decides what each step holds. A pure state machine: no device, no threads and no clock.
//!
//! Each step serves the running sequences, oldest first, and fills what is left from the queue. When pages run
//! out, the youngest sequence goes back to the queue, so the oldest always advances.

mod buckets;
mod drafts;
mod edits;
mod pool;
mod sequence;

use std::collections::{BTreeMap, VecDeque};
use std::{mem, vec};

use anyhow::Result;
use ingot_ir::Bucket;

use self::drafts::Drafter;
use self::pool::{Admission, Pool};
pub use self::sequence::{Sequence, SequenceId};
use crate::request::Event;
use crate::speculation::{Drafts, Speculation, Verdict};
use crate::step::{Capacity, Sample, Step};

/// A step, and what the host knows about it.
#[derive(Default)]
pub struct Batch {
    pub step: Step,
    /// How many of the step's tokens belong to prompts.
    pub prompt_tokens: usize,
    /// How many of the step's outputs are sure to draw a new token.
    pub draws: usize,
    /// The sequence behind each output.
    owners: Vec<SequenceId>,
}

impl Batch {
    fn clear(&mut self) {
        let Step { bucket: _, tokens, chunks, long_rows, pages, outputs, edits, masks, lanes, drafting } =
            &mut self.step;
        tokens.clear();
        chunks.clear();
        long_rows.clear();
        pages.clear();
        outputs.clear();
        edits.clear();
        masks.clear();
        lanes.clear();
        drafting.clear();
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
    drafter: Option<Drafter>,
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
    pub fn new(capacity: &Capacity, speculation: Option<&Speculation>, prefix_caching: bool) -> Result<Self> {
        Ok(Self {
            largest: buckets::largest(&capacity.buckets)?,
            buckets: capacity.buckets.clone(),
            pool: Pool::new(capacity.pages, prefix_caching),
            drafter: speculation.map(|speculation| Drafter::new(speculation, prefix_caching)).transpose()?,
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
            Ok(index) => drop(self.stop_running(index)),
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
        if let Some(drafter) = &mut self.drafter {
            // Drafts leave the queue up to half of the free places.
            let free = self.largest.outputs - self.running.len();
            drafter.plan(&self.running, free - self.waiting.len().min(free.div_ceil(2)));
        }
        let preemptions = self.preemptions;
        self.serve_running();
        if self.preemptions == preemptions {
            self.admit_waiting();
        }
        if self.batch.step.chunks.is_empty() {
            return None;
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.complete(&mut self.batch.step);
        }
        self.batch.step.bucket = buckets::smallest(&self.buckets, &self.batch.step);
        self.in_flight.push_back(mem::take(&mut self.batch.owners));
        Some(&self.batch)
    }

    /// Takes the results of the oldest step in flight.
    pub fn commit(&mut self, samples: Vec<Sample>, verdicts: &[Verdict]) {
        let owners = self.in_flight.pop_front().unwrap_or_default();
        verdicts.iter().for_each(|verdict| self.heed(owners[verdict.outputs.start], verdict));
        let mut void = verdicts.iter().flat_map(Verdict::void_outputs).peekable();
        for (output, (id, sample)) in owners.into_iter().zip(samples).enumerate() {
            if void.next_if_eq(&output).is_some() {
                continue;
            }
            let Some(event) = self.find(id).and_then(|sequence| sequence.commit(sample)) else { continue };
            if event.is_last() {
                self.cancel(id);
            }
            self.events.push((id, event));
        }
    }

    fn heed(&mut self, id: SequenceId, verdict: &Verdict) {
        if let Some(sequence) = self.find(id) {
            sequence.rewind(verdict.void_outputs().len());
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.learn(id, verdict);
        }
    }

    fn may_schedule(&self) -> bool {
        match self.in_flight.len() {
            0 => true,
            1 if self.drafter.as_ref().is_some_and(Drafter::prefers_to_wait) => false,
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
            } else if sequence.has_outgrown_its_keys() {
                self.requeue(index);
            } else if sequence.reserve(&mut self.pool, 0) {
                // A long prefill leaves a row for each sequence after it.
                let room = self.room(self.running.len() - index - 1);
                self.add_chunk(index, room);
                index += 1;
            } else {
                self.requeue(self.running.len() - 1);
                self.preemptions += 1;
            }
        }
    }

    fn requeue(&mut self, index: usize) {
        let sequence = self.stop_running(index);
        self.submit(sequence);
    }

    fn stop_running(&mut self, index: usize) -> Box<Sequence> {
        let (id, mut sequence) = self.running.remove(index);
        sequence.release(&mut self.pool);
        if let Some(drafter) = &mut self.drafter {
            drafter.forget(id);
        }
        sequence
    }

    /// A newcomer must leave pages for the others to grow into, or it would be preempted as soon as it had been
    /// prefilled. At most an eighth of the pool waits for that.
    fn admit_waiting(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let mut foreseen: usize = self.running.iter().map(|(_, sequence)| sequence.pages_ahead()).sum();
        let (places, mut postponed) = (self.max_running() - self.batch.step.extra_lane_tokens(), Vec::new());
        while self.running.len() + postponed.len() < places
            && let room @ Room { tokens: 1.., outputs: 1.. } = self.room(0)
            && let Some(mut first) = self.waiting.first_entry()
        {
            let with_its_own = foreseen + first.get().pages_ahead();
            let spare = if self.running.is_empty() { 0 } else { with_its_own.min(self.pool.size() / 8) };
            match first.get_mut().admit(&mut self.pool, spare, &mut self.events) {
                Admission::NoRoom => break,
                Admission::NextStep => postponed.push(first.remove_entry()),
                Admission::Granted { .. } => {
                    foreseen = with_its_own;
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
        let drafts = self.drafts(index, room);
        let (_, sequence) = &mut self.running[index];
        match drafts {
            Some((count, drafts)) => sequence.add_lane(&mut self.batch, count, drafts),
            None if !sequence.has_room_for_edits(&self.batch.step, 1) => {}
            // Only the executor will know how far the drafts in flight got.
            None if sequence.drafts_in_flight() > 0 => sequence.add_lane(&mut self.batch, 0, Drafts::NONE),
            None => sequence.add_chunk(&mut self.batch, room),
        }
        sequence.publish(&mut self.pool);
    }

    /// The drafts that were planned for a sequence, if there is room for them.
    fn drafts(&mut self, index: usize, room: Room) -> Option<(usize, Drafts)> {
        let (drafter, (id, sequence)) = (self.drafter.as_mut()?, &mut self.running[index]);
        let count = drafter.planned(*id).filter(|&count| {
            count < room.tokens.min(room.outputs)
                && sequence.has_room_for_edits(&self.batch.step, 1 + count)
                && sequence.reserve(&mut self.pool, count)
        })?;
        Some((count, drafter.propose(sequence)?))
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
