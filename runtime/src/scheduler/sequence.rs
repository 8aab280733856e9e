//! One request's progress, and its part in each step.

use std::{iter, mem};

use ingot_ir::plan::PAGE_TOKENS;

use super::edits::Edits;
use super::pool::{Admission, PageTable, Pool};
use super::{Batch, Room};
use crate::request::{Event, Finish, InvalidRequest, Request};
use crate::speculation::{Drafts, Lane};
use crate::step::{Capacity, Draw, Logprobs, MAX_EDITS, Output, Sample, Step, Token, draw_key};

/// Admission leaves room for this many more tokens of each running sequence.
const FORESEEN_TOKENS: usize = 2 * PAGE_TOKENS;

/// Identifies a sequence, and orders it among the others: the least is served first and preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    priority: i64,
    arrival: u64,
}

/// A request that is known to be valid. Its counts assume that every draft in flight will be accepted.
pub struct Sequence {
    id: SequenceId,
    /// Its prompt has moved to `tokens`.
    request: Request,
    /// The prompt, then every committed draw.
    tokens: Vec<u32>,
    prompt_length: usize,
    /// Launched steps cache the keys and values of this many tokens.
    scheduled: usize,
    pages: PageTable,
    started: bool,
    longest_short: usize,
    /// Whether it was past that length when it took its pages.
    is_long: bool,
    /// Draws that are launched but not committed.
    draws_in_flight: usize,
    /// Which output of its step the latest draw is.
    latest_output: u32,
    /// Launched steps score the token after each of this many prompt positions.
    scored: usize,
    prompt_logprobs: Vec<Logprobs>,
    edits: Edits,
    allowed: Option<Vec<u32>>,
    /// What the grammar allows next, once that is known.
    grammar_mask: Option<Vec<u32>>,
    /// The masks and bans of the latest draw rule out every token.
    cornered: bool,
}

impl Sequence {
    /// `arrival` must grow from each sequence to the next.
    pub fn new(mut request: Request, arrival: u64, capacity: &Capacity) -> Result<Box<Self>, InvalidRequest> {
        request.check(capacity)?;
        let edits = Edits::new(&request);
        let tokens = mem::take(&mut request.prompt);
        Ok(Box::new(Self {
            id: SequenceId { priority: request.priority, arrival },
            prompt_length: tokens.len(),
            tokens,
            scheduled: 0,
            pages: PageTable::new(None, false),
            started: false,
            longest_short: capacity.longest_short.unwrap_or(usize::MAX),
            is_long: false,
            draws_in_flight: 0,
            latest_output: 0,
            scored: 0,
            prompt_logprobs: Vec::new(),
            edits,
            allowed: request.allowed_tokens.take().map(|tokens| bit_set(&tokens, capacity.vocabulary)),
            grammar_mask: None,
            cornered: false,
            request,
        }))
    }

    pub fn id(&self) -> SequenceId {
        self.id
    }

    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(super) fn draws_in_flight(&self) -> usize {
        self.draws_in_flight
    }

    /// While a step is being built, when no more than one other is in flight.
    pub(super) fn drafts_in_flight(&self) -> usize {
        self.draws_in_flight.saturating_sub(1)
    }

    /// Counts the draws in flight too.
    pub(super) fn length(&self) -> usize {
        self.tokens.len() + self.draws_in_flight
    }

    /// None unless it is decoding, and its next draws all have the same edits and mask.
    pub(super) fn most_drafts(&self) -> usize {
        let drawn = self.length() - self.prompt_length;
        let is_decoding = drawn > 0 && self.tokens.len() > 1 && self.scheduled + 1 == self.length();
        let is_steady = !self.needs_history() && drawn >= self.request.min_tokens;
        let alike = if self.is_long { usize::MAX } else { self.longest_short.saturating_sub(self.length()) };
        if is_decoding && is_steady {
            self.request.max_tokens.saturating_sub(drawn + 1).min(alike)
        } else {
            0
        }
    }

    /// Whether it has become long, so that its keys must all be computed again.
    pub(super) fn has_outgrown_its_keys(&self) -> bool {
        !self.is_long && self.length() > self.longest_short
    }

    /// How many more pages it may need for its next few tokens.
    pub(super) fn pages_ahead(&self) -> usize {
        let longest = (self.prompt_length + self.request.max_tokens - 1).min(self.length() + FORESEEN_TOKENS);
        longest.div_ceil(PAGE_TOKENS).saturating_sub(self.length().div_ceil(PAGE_TOKENS))
    }

    /// Whether a draw depends on the one before, which must then reach the host first.
    pub(super) fn needs_history(&self) -> bool {
        self.edits.has_penalties() || !self.request.bad_words.is_empty() || self.request.grammar.is_some()
    }

    pub(super) fn is_ready(&self) -> bool {
        let all_drawn = self.length() == self.prompt_length + self.request.max_tokens;
        let awaits_draw = self.draws_in_flight > 0 && self.needs_history();
        let awaits_mask = self.request.grammar.is_some() && self.grammar_mask.is_none();
        !(all_drawn || awaits_draw || awaits_mask)
    }

    pub(super) fn allow(&mut self, mask: Vec<u32>) {
        self.grammar_mask = Some(mask);
    }

    fn is_scoring(&self) -> bool {
        self.request.prompt_logprobs.is_some() && self.scored + 1 < self.prompt_length
    }

    /// Takes pages for every token so far, so that a prefill never runs out halfway.
    pub(super) fn admit(
        &mut self,
        pool: &mut Pool,
        spare: usize,
        events: &mut Vec<(SequenceId, Event)>,
    ) -> Admission {
        if self.drafts_in_flight() > 0 {
            return Admission::NextStep;
        }
        // A cached position yields no logits, so those that need them are computed again.
        let reusable = if self.is_scoring() { self.scored } else { self.tokens.len() - 1 };
        let length = self.length();
        self.is_long = length > self.longest_short;
        self.pages = self.empty_table();
        let admission = pool.admit(&mut self.pages, &self.tokens[..reusable], length, spare);
        if let Admission::Granted { cached_tokens } = admission {
            self.scheduled = cached_tokens;
            if !mem::replace(&mut self.started, true) {
                events.push((self.id, Event::Started { cached_tokens }));
            }
        }
        admission
    }

    pub(super) fn reserve(&mut self, pool: &mut Pool, drafts: usize) -> bool {
        let length = self.length() + drafts;
        pool.grow(&mut self.pages, length)
    }

    pub(super) fn publish(&mut self, pool: &mut Pool) {
        pool.publish(&mut self.pages, &self.tokens[..self.scheduled.min(self.tokens.len())]);
    }

    pub(super) fn release(&mut self, pool: &mut Pool) {
        self.publish(pool);
        let empty = self.empty_table();
        pool.release(mem::replace(&mut self.pages, empty));
        self.scheduled = 0;
    }

    pub(super) fn empty_table(&self) -> PageTable {
        PageTable::new(self.request.cache_salt.clone(), self.is_long)
    }

    /// A step's first draw always has room.
    pub(super) fn has_room_for_edits(&self, step: &Step, draws: usize) -> bool {
        let bans = self.request.stop_tokens.len() + self.request.bad_words.len();
        step.edits.is_empty() && draws == 1
            || step.edits.len() + draws * (self.edits.len() + bans) <= MAX_EDITS
    }

    /// Adds as much of the sequence as fits in `room`, which has space for at least one token and output.
    pub(super) fn add_chunk(&mut self, batch: &mut Batch, room: Room) {
        let step = &mut batch.step;
        let (start, first_row) = (self.scheduled, step.tokens.len());
        let mut end = self.length().min(start + room.tokens);
        if self.is_scoring() {
            end = end.min(self.scored + room.outputs);
        }
        self.scheduled = end;
        batch.prompt_tokens += end.min(self.prompt_length).saturating_sub(start);

        let in_flight = Token::Sampled { output: self.latest_output };
        let tokens = (start..end).map(|at| self.tokens.get(at).map_or(in_flight, |&id| Token::Known(id)));
        self.push_chunk(step, tokens, start);

        while self.is_scoring() && self.scored < end {
            step.outputs.push(Output {
                row: first_row + self.scored - start,
                forced: Some(self.tokens[self.scored + 1]),
                logprobs: self.request.prompt_logprobs,
                ..Output::default()
            });
            self.scored += 1;
        }
        if end == self.length() {
            self.add_draw(step, step.tokens.len() - 1);
            batch.draws += 1;
        }
        batch.owners.resize(step.outputs.len(), self.id);
    }

    /// Adds the newest token and `count` drafts, for the executor to fill in.
    pub(super) fn add_lane(&mut self, batch: &mut Batch, count: usize, drafts: Drafts) {
        let step = &mut batch.step;
        let (first_row, first_output, rows) = (step.tokens.len(), step.outputs.len(), 1 + count);
        let awaited_end = if self.draws_in_flight > 0 { self.latest_output as usize + 1 } else { 0 };
        step.lanes.push(Lane {
            chunk: step.chunks.len(),
            outputs: first_output..first_output + rows,
            offset: 0,
            known: [2, 1].map(|back| self.tokens[self.tokens.len() - back]),
            awaited: awaited_end - self.draws_in_flight..awaited_end,
            drafts,
            first_check: first_output,
            seed: self.request.draw.key,
        });
        let earliest = self.scheduled - self.drafts_in_flight();
        self.scheduled += rows;
        self.push_chunk(step, iter::repeat_n(Token::UNSETTLED, rows), earliest);
        (first_row..first_row + rows).for_each(|row| self.add_draw(step, row));
        batch.draws += 1;
        batch.owners.resize(step.outputs.len(), self.id);
    }

    fn push_chunk(&self, step: &mut Step, tokens: impl Iterator<Item = Token>, position: usize) {
        let first_row = step.tokens.len();
        step.push_chunk(tokens, position, self.pages.covering(self.scheduled));
        step.long_rows.extend(self.is_long.then_some(first_row..step.tokens.len()));
    }

    fn add_draw(&mut self, step: &mut Step, row: usize) {
        let mask = self.add_mask(&mut step.masks);
        let leaves_a_token = |banned: &[u32]| {
            mask.is_none_or(|start| members(&step.masks[start..]).any(|token| !banned.contains(&token)))
        };
        let mut banned = self.bad_word_endings();
        self.cornered = !leaves_a_token(&banned);
        if self.length() - self.prompt_length < self.request.min_tokens {
            let with_stops = [banned.as_slice(), &self.request.stop_tokens].concat();
            if leaves_a_token(&with_stops) {
                banned = with_stops;
            }
        }
        let first_edit = step.edits.len();
        self.edits.write(banned, &mut step.edits);
        let output = Output {
            row,
            draw: Draw { key: draw_key(self.request.draw.key, self.length()), ..self.request.draw },
            forced: None,
            logprobs: self.request.logprobs,
            edits: first_edit..step.edits.len(),
            mask,
        };
        self.latest_output = step.outputs.len() as u32;
        self.draws_in_flight += 1;
        step.outputs.push(output);
    }

    fn bad_word_endings(&self) -> Vec<u32> {
        let output = &self.tokens[self.prompt_length..];
        let words = self.request.bad_words.iter().filter_map(|word| word.split_last());
        words.filter(|(_, start)| output.ends_with(start)).map(|(&last, _)| last).collect()
    }

    fn add_mask(&mut self, masks: &mut Vec<u32>) -> Option<usize> {
        let start = masks.len();
        match (&self.grammar_mask.take(), &self.allowed) {
            (None, None) => return None,
            (Some(mask), None) | (None, Some(mask)) => masks.extend_from_slice(mask),
            (Some(grammar), Some(allowed)) => masks.extend(grammar.iter().zip(allowed).map(|(a, b)| a & b)),
        }
        Some(start)
    }

    /// Gives up the draws that followed rejected drafts. Later tokens overwrite those drafts in the cache.
    pub(super) fn rewind(&mut self, rejected: usize) {
        self.draws_in_flight -= rejected;
        self.scheduled = self.scheduled.saturating_sub(rejected);
    }

    /// Takes the result of the oldest output in flight.
    pub(super) fn commit(&mut self, sample: Sample) -> Option<Event> {
        let Some(id) = sample.token else {
            return Some(match self.cornered {
                true => Event::Unsatisfiable("the request's constraints together allow no token".into()),
                false => Event::Failed("the logits were not finite".into()),
            });
        };
        let scores = self.prompt_length - 1;
        if self.request.prompt_logprobs.is_some() && self.prompt_logprobs.len() < scores {
            self.prompt_logprobs.extend(sample.logprobs);
            if self.prompt_logprobs.len() < scores {
                return None;
            }
            self.request.prompt_logprobs = None;
            return Some(Event::PromptScored(mem::take(&mut self.prompt_logprobs)));
        }
        self.draws_in_flight -= 1;
        let finish = if self.request.stop_tokens.contains(&id) {
            Some(Finish::StopToken)
        } else if self.tokens.len() + 1 == self.prompt_length + self.request.max_tokens {
            Some(Finish::Length)
        } else {
            self.tokens.push(id);
            self.edits.record_draw(id);
            None
        };
        Some(Event::Token { id, logprobs: sample.logprobs, finish })
    }
}

fn bit_set(tokens: &[u32], vocabulary: usize) -> Vec<u32> {
    let mut words = vec![0; vocabulary.div_ceil(32)];
    for &token in tokens {
        words[token as usize / 32] |= 1 << (token % 32);
    }
    words
}

fn members(bit_set: &[u32]) -> impl Iterator<Item = u32> {
    let words = bit_set.iter().zip(0..).filter(|&(&word, _)| word != 0);
    words.flat_map(|(word, index)| {
        (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| 32 * index + bit)
    })
}
