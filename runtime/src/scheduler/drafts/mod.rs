//! Decides which sequences bring drafts to a step, how many, and where they come from.

mod acceptance;
mod length;
mod lookup;
mod model;

use anyhow::Result;

use self::length::{Choice, Odds, Prospect};
use self::lookup::Lookups;
use self::model::DraftModel;
use super::{Sequence, SequenceId};
use crate::speculation::{Costs, Drafts, MAX_DRAFTS, Method, Speculation, Verdict};
use crate::step::Step;

/// A source of drafts. It keeps what it knows of a sequence until it is told to forget it.
trait Proposer: Send {
    /// How likely the sequence's next drafts are to be accepted, if it can have any.
    fn odds(&mut self, sequence: &Sequence) -> Option<Odds>;

    /// Provides for `count` drafts of a sequence that had odds. All that one step gets are equally long.
    fn propose(&mut self, sequence: &Sequence, count: usize) -> Option<Drafts>;

    /// Adds what the step's drafts need, once it has all its chunks.
    fn complete(&mut self, _step: &mut Step) {}

    fn learn(&mut self, _id: SequenceId, _verdict: &Verdict) {}

    fn forget(&mut self, id: SequenceId);
}

pub struct Drafter {
    proposer: Box<dyn Proposer>,
    most_drafts: usize,
    costs: Costs,
    /// For the step being built.
    choice: Choice,
}

impl Drafter {
    pub fn new(speculation: &Speculation, prefix_caching: bool) -> Result<Self> {
        let proposer: Box<dyn Proposer> = match &speculation.method {
            Method::Lookup(lengths) => Box::new(Lookups::new(lengths.clone())),
            Method::Model(capacity) => Box::new(DraftModel::new(capacity, prefix_caching)?),
        };
        let most_drafts = speculation.most_drafts.min(MAX_DRAFTS);
        Ok(Self { proposer, most_drafts, costs: speculation.costs, choice: Choice::default() })
    }

    pub fn prefers_to_wait(&self) -> bool {
        self.costs.waiting_is_free
    }

    /// Shares out at most `spare_rows` drafts among the running sequences, which are sorted by id.
    pub fn plan(&mut self, running: &[(SequenceId, Box<Sequence>)], spare_rows: usize) {
        let most_drafts = self.most_drafts.min(spare_rows);
        let prospect = |(id, sequence): &(SequenceId, Box<Sequence>)| {
            let most = Some(sequence.most_drafts().min(most_drafts)).filter(|&most| most > 0)?;
            Some(Prospect { id: *id, most, odds: self.proposer.odds(sequence)? })
        };
        let prospects: Vec<Prospect> = running.iter().filter_map(prospect).collect();
        self.choice = length::choose(&prospects, running.len(), spare_rows, self.costs);
    }

    /// How many drafts the plan gives this sequence, if any.
    pub fn planned(&self, id: SequenceId) -> Option<usize> {
        self.choice.sequences.binary_search(&id).ok().map(|_| self.choice.drafts)
    }

    pub fn propose(&mut self, sequence: &Sequence) -> Option<Drafts> {
        self.proposer.propose(sequence, self.choice.drafts)
    }

    pub fn complete(&mut self, step: &mut Step) {
        self.proposer.complete(step);
    }

    pub fn learn(&mut self, id: SequenceId, verdict: &Verdict) {
        self.proposer.learn(id, verdict);
    }

    pub fn forget(&mut self, id: SequenceId) {
        self.proposer.forget(id);
    }
}
