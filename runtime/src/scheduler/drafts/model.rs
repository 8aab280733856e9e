//! Drafts that a smaller model draws, with the same keys as the target so that the two tend to agree.
//!
//! The draft model has a pool and a prefix cache of its own. It reads a sequence only when that is to get drafts,
//! so it costs nothing while there are none.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;

use anyhow::Result;
use ingot_ir::Bucket;

use super::acceptance::Acceptance;
use super::{Odds, Proposer};
use crate::scheduler::buckets;
use crate::scheduler::pool::{Admission, PageTable, Pool};
use crate::scheduler::{Sequence, SequenceId};
use crate::speculation::{Drafts, Lane, Verdict};
use crate::step::{Capacity, Chunk, Output, Step, Token};

const PRIOR: f32 = 0.8;

/// Only drafts show how good drafts are. Each step fades what is known, so a sequence that gets none tries again.
const KEPT_EACH_STEP: f32 = 0.995;

pub struct DraftModel {
    capacity: Capacity,
    largest: Bucket,
    pool: Pool,
    followers: HashMap<SequenceId, Follower>,
    /// Reads the tokens that the model has missed, before the step being built.
    catch_up: Step,
    /// The pages of that step's sequences with drafts, and where each one's are.
    pages: Vec<u32>,
    tables: Vec<Range<usize>>,
}

/// The draft model's progress through one sequence.
#[derive(Default)]
struct Follower {
    pages: Option<PageTable>,
    /// Launched steps cache this many tokens, if all the drafts in flight are accepted.
    cached: usize,
    acceptance: Acceptance,
}

impl DraftModel {
    pub fn new(capacity: &Capacity, prefix_caching: bool) -> Result<Self> {
        Ok(Self {
            capacity: capacity.clone(),
            largest: buckets::largest(&capacity.buckets)?,
            pool: Pool::new(capacity.pages, prefix_caching),
            followers: HashMap::new(),
            catch_up: Step::default(),
            pages: Vec::new(),
            tables: Vec::new(),
        })
    }

    /// The step that draws draft `index` of each of these lanes of `checking`.
    fn drawing(&self, index: usize, lanes: &[&Lane], checking: &Step) -> Step {
        // The model never reads its last draft. If that was accepted, it comes just before the newest token.
        let (offset, length) = if index == 0 { (-1, 2) } else { (index as isize, 1) };
        let mut step = Step { pages: self.pages.clone(), ..Step::default() };
        for (chunk, (&lane, pages)) in lanes.iter().zip(&self.tables).enumerate() {
            let rows = chunk * length..(chunk + 1) * length;
            let draw = checking.outputs[lane.first_check].draw;
            let position = checking.chunks[lane.chunk].position.saturating_add_signed(offset);
            step.tokens.resize(rows.end, Token::UNSETTLED);
            step.outputs.push(Output { row: rows.end - 1, draw, ..Output::default() });
            step.chunks.push(Chunk { rows, position, pages: pages.clone() });
            step.lanes.push(Lane { chunk, outputs: chunk..chunk + 1, offset, ..lane.clone() });
        }
        step
    }
}

impl Proposer for DraftModel {
    fn odds(&mut self, sequence: &Sequence) -> Option<Odds> {
        let acceptance = &mut self.followers.entry(sequence.id()).or_default().acceptance;
        acceptance.fade(KEPT_EACH_STEP);
        let rate = acceptance.rate(PRIOR);
        (sequence.length() < self.capacity.longest_sequence()).then_some(Odds { first: rate, next: rate })
    }

    fn propose(&mut self, sequence: &Sequence, count: usize) -> Option<Drafts> {
        let follower = self.followers.get_mut(&sequence.id())?;
        // The first draft's step reads the last two tokens, so those are never shared.
        let shareable = &sequence.tokens()[..sequence.tokens().len() - 2];
        let (start, end) = (sequence.length() - 2, sequence.length() - 1 + count);
        if end > self.capacity.context || 2 * (self.tables.len() + 1) > self.largest.outputs {
            return None;
        }
        let table = match &mut follower.pages {
            Some(table) => table,
            none => {
                let mut table = sequence.empty_table();
                let Admission::Granted { cached_tokens } = self.pool.admit(&mut table, shareable, end, 0)
                else {
                    return None;
                };
                follower.cached = cached_tokens;
                none.insert(table)
            }
        };
        if !self.pool.grow(table, end) {
            return None;
        }

        let room = self.largest.tokens - self.catch_up.tokens.len();
        let missed = follower.cached..start.min(follower.cached + room);
        if !missed.is_empty() && self.catch_up.chunks.len() < self.largest.outputs {
            let tokens = sequence.tokens()[missed.clone()].iter().map(|&id| Token::Known(id));
            self.catch_up.push_chunk(tokens, missed.start, table.covering(missed.end));
            follower.cached = missed.end;
        }
        self.pool.publish(table, &shareable[..follower.cached.min(shareable.len())]);
        if follower.cached < start {
            return None;
        }

        follower.cached = end;
        let first_page = self.pages.len();
        self.pages.extend_from_slice(table.covering(end));
        self.tables.push(first_page..self.pages.len());
        Some(Drafts::Drawn { output: self.tables.len() - 1 })
    }

    fn complete(&mut self, step: &mut Step) {
        let lanes =
            Vec::from_iter(step.lanes.iter().filter(|lane| matches!(lane.drafts, Drafts::Drawn { .. })));
        let drafts = lanes.first().map_or(0, |lane| lane.outputs.len() - 1);
        let catch_up = Some(mem::take(&mut self.catch_up)).filter(|step| !step.chunks.is_empty());
        let steps = catch_up.into_iter().chain((0..drafts).map(|index| self.drawing(index, &lanes, step)));
        let in_bucket =
            |step: Step| Step { bucket: buckets::smallest(&self.capacity.buckets, &step), ..step };
        step.drafting = steps.map(in_bucket).collect();
        self.pages.clear();
        self.tables.clear();
        self.pool.start_step();
    }

    fn learn(&mut self, id: SequenceId, verdict: &Verdict) {
        let Some(follower) = self.followers.get_mut(&id) else { return };
        follower.cached -= verdict.void_outputs().len();
        // Drafts after the first wrong one were never put to the test.
        for draft in 0..verdict.drafts().min(verdict.accepted + 1) {
            follower.acceptance.record(draft < verdict.accepted);
        }
    }

    fn forget(&mut self, id: SequenceId) {
        if let Some(table) = self.followers.remove(&id).and_then(|follower| follower.pages) {
            self.pool.release(table);
        }
    }
}
