//! Feeds an executor the reference's tokens, in steps of many shapes.

use std::ops::Range;

use ingot::ir::plan::PAGE_TOKENS;
use ingot::ir::{Bucket, Phase};
use ingot::runtime::step::{Executor, Output, Step, Token};

use crate::reference::{Greedy, Sequence};

pub struct Driver {
    executor: Box<dyn Executor>,
    /// Shuffled, and never reused: a page that a step failed to write still holds its poison.
    free_pages: Vec<u32>,
}

/// A sequence that has pages.
struct Resident<'a> {
    sequence: &'a Sequence,
    pages: Vec<u32>,
    /// How many of its tokens are cached.
    cached: usize,
}

impl Driver {
    pub fn new(executor: Box<dyn Executor>) -> Self {
        let mut free_pages: Vec<u32> = (0..executor.capacity().pages as u32).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut free_pages);
        Self { executor, free_pages }
    }

    /// The errors at every scored position when all tokens arrive in chunks.
    pub fn prefill_errors(&mut self, sequences: &[Sequence]) -> Vec<f32> {
        let mut residents = self.admit(sequences);
        self.prefill(&mut residents, |sequence| sequence.tokens.len())
    }

    /// The errors when the scored tokens arrive one at a time, in a batch that shrinks as sequences end.
    pub fn decode_errors(&mut self, sequences: &[Sequence]) -> Vec<f32> {
        let mut residents = self.admit(sequences);
        let mut errors = self.prefill(&mut residents, Sequence::first_scored);
        while !residents.is_empty() {
            let bucket = self.bucket(Phase::Decode, residents.len());
            errors.extend(self.score(bucket, residents.iter_mut().map(|resident| (resident, 1)).collect()));
            residents.retain(|resident| resident.cached < resident.sequence.tokens.len());
        }
        errors
    }

    /// As many greedy tokens as the reference has, each fed back without a visit to the host.
    pub fn greedy(&mut self, reference: &Greedy) -> Vec<u32> {
        let pages = self.allocate(reference.prompt.len() + reference.tokens.len());
        let (mut phase, mut position) = (Phase::Mixed, 0);
        let mut tokens: Vec<Token> = reference.prompt.iter().copied().map(Token::Known).collect();
        let mut next = || {
            let mut step = Step { bucket: self.bucket(phase, tokens.len()), ..Step::default() };
            push_chunk(&mut step, &tokens, position, &pages, tokens.len() - 1..tokens.len());
            (phase, position) = (Phase::Decode, position + tokens.len());
            tokens = vec![Token::Sampled { output: 0 }];
            self.executor.launch(&step).unwrap();
            self.executor.finish().unwrap()[0].token.expect("the logits are finite")
        };
        reference.tokens.iter().map(|_| next()).collect()
    }

    /// Runs each sequence up to `end`, taking the mixed buckets in turn and leaving some padding in each.
    fn prefill(&mut self, residents: &mut [Resident], end: fn(&Sequence) -> usize) -> Vec<f32> {
        const PADDING: usize = 3;
        let buckets = self.executor.capacity().buckets.clone();
        let mixed = buckets.iter().enumerate().filter(|(_, bucket)| bucket.phase == Phase::Mixed);
        let mut errors = Vec::new();
        for (index, bucket) in mixed.cycle() {
            let (mut tokens_left, mut outputs_left) = (bucket.tokens - PADDING, bucket.outputs);
            let mut chunks = Vec::new();
            for resident in &mut *residents {
                let unscored = resident.sequence.first_scored().saturating_sub(resident.cached);
                let count =
                    (end(resident.sequence) - resident.cached).min(tokens_left).min(unscored + outputs_left);
                if count > 0 && chunks.len() < bucket.outputs {
                    tokens_left -= count;
                    outputs_left -= count.saturating_sub(unscored);
                    chunks.push((resident, count));
                }
            }
            if chunks.is_empty() {
                break;
            }
            errors.extend(self.score(index, chunks));
        }
        errors
    }

    /// Runs one step with this many more tokens of each sequence.
    fn score(&mut self, bucket: usize, chunks: Vec<(&mut Resident, usize)>) -> Vec<f32> {
        let mut step = Step { bucket, ..Step::default() };
        let mut scored = Vec::new();
        for (resident, count) in chunks {
            let (sequence, position) = (resident.sequence, resident.cached);
            let tokens: Vec<Token> =
                sequence.tokens[position..][..count].iter().copied().map(Token::Known).collect();
            let outputs = sequence.first_scored().saturating_sub(position)..count;
            scored.extend(outputs.clone().map(|offset| (sequence, position + offset)));
            push_chunk(&mut step, &tokens, position, &resident.pages, outputs);
            resident.cached += count;
            // The reference saw each sequence whole.
            let is_long =
                self.executor.capacity().longest_short.is_some_and(|short| sequence.tokens.len() > short);
            step.long_rows.extend(is_long.then_some(step.tokens.len() - count..step.tokens.len()));
        }
        self.executor.launch(&step).unwrap();
        self.executor.finish().unwrap();
        let logits = self.executor.logits().unwrap();
        assert_eq!(logits.len(), scored.len());
        scored
            .iter()
            .zip(&logits)
            .flat_map(|((sequence, position), row)| sequence.errors(*position, row))
            .collect()
    }

    /// The smallest bucket that fits.
    fn bucket(&self, phase: Phase, tokens: usize) -> usize {
        let fits = |bucket: &Bucket| bucket.phase == phase && bucket.tokens >= tokens;
        self.executor.capacity().buckets.iter().position(fits).expect("a bucket fits")
    }

    fn admit<'a>(&mut self, sequences: &'a [Sequence]) -> Vec<Resident<'a>> {
        let admit = |sequence: &'a Sequence| Resident {
            sequence,
            pages: self.allocate(sequence.tokens.len()),
            cached: 0,
        };
        sequences.iter().map(admit).collect()
    }

    fn allocate(&mut self, tokens: usize) -> Vec<u32> {
        self.free_pages.drain(..tokens.div_ceil(PAGE_TOKENS)).collect()
    }
}

/// `outputs` counts from the chunk's first token.
fn push_chunk(step: &mut Step, tokens: &[Token], position: usize, pages: &[u32], outputs: Range<usize>) {
    let (row, used) = (step.tokens.len(), (position + tokens.len()).div_ceil(PAGE_TOKENS));
    step.push_chunk(tokens.iter().copied(), position, &pages[..used]);
    step.outputs.extend(outputs.map(|offset| Output { row: row + offset, ..Output::default() }));
}
