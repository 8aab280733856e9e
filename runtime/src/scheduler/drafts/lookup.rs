//! Drafts that copy an earlier part of the sequence.
//!
//! Every committed token shows whether the copy would have been right. So the odds are known without spending
//! a row, and a sequence that repeats nothing runs plain steps.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::acceptance::Acceptance;
use super::{Odds, Proposer};
use crate::scheduler::{Sequence, SequenceId};
use crate::speculation::Drafts;

/// The odds that a new match foretells the next token, and that one which just has will again.
const PRIOR: Odds = Odds { first: 0.4, next: 0.7 };

pub struct Lookups {
    lengths: RangeInclusive<usize>,
    cursors: HashMap<SequenceId, Cursor>,
}

#[derive(Default)]
struct Cursor {
    /// How many of the sequence's tokens it has seen.
    seen: usize,
    /// The position of the token that is expected to come again next.
    source: Option<usize>,
    /// Whether the source has been right since it was found.
    is_proven: bool,
    unproven: Acceptance,
    proven: Acceptance,
}

impl Lookups {
    pub fn new(lengths: RangeInclusive<usize>) -> Self {
        Self { lengths, cursors: HashMap::new() }
    }
}

impl Proposer for Lookups {
    fn odds(&mut self, sequence: &Sequence) -> Option<Odds> {
        let cursor = self.cursors.entry(sequence.id()).or_default();
        cursor.follow(sequence.tokens(), &self.lengths);
        let next = cursor.proven.rate(PRIOR.next);
        let first = if cursor.is_proven { next } else { cursor.unproven.rate(PRIOR.first) };
        // The copy must also have been right about the draws in flight.
        cursor.source.map(|_| Odds { first: first * next.powi(sequence.draws_in_flight() as i32), next })
    }

    fn propose(&mut self, sequence: &Sequence, count: usize) -> Option<Drafts> {
        let source = self.cursors.get(&sequence.id())?.source?;
        // A copy that reaches the end goes on with what it has copied.
        let copy = sequence.tokens()[source..].iter().cycle();
        Some(Drafts::Guessed(copy.take(sequence.draws_in_flight() + count).copied().collect()))
    }

    fn forget(&mut self, id: SequenceId) {
        self.cursors.remove(&id);
    }
}

impl Cursor {
    fn follow(&mut self, tokens: &[u32], lengths: &RangeInclusive<usize>) {
        for &token in &tokens[self.seen..] {
            let Some(source) = self.source else { break };
            let is_hit = tokens[source] == token;
            (if self.is_proven { &mut self.proven } else { &mut self.unproven }).record(is_hit);
            (self.source, self.is_proven) = (is_hit.then_some(source + 1), is_hit);
        }
        self.seen = tokens.len();
        self.source = self.source.or_else(|| end_of_longest_match(tokens, lengths));
    }
}

/// Of equally long matches, the latest. A scan reads four bytes a token where attention reads thousands.
fn end_of_longest_match(tokens: &[u32], lengths: &RangeInclusive<usize>) -> Option<usize> {
    let (last, mut before) = tokens.split_last()?;
    let (mut best, mut wanted) = (None, *lengths.start());
    while wanted <= *lengths.end().min(&before.len())
        && let Some(at) = before.iter().rposition(|token| token == last)
    {
        let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev()).take(*lengths.end());
        let length = pairs.take_while(|(earlier, later)| earlier == later).count();
        if length >= wanted {
            (best, wanted) = (Some(at + 1), length + 1);
        }
        before = &before[..at];
    }
    best
}

#[cfg(test)]
mod tests {
    use super::end_of_longest_match;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let tokens = [1, 2, 3, 7, 2, 3, 8, 3, 9, 1, 2, 3];
        for (lengths, end) in [(1..=1, Some(8)), (1..=2, Some(6)), (1..=9, Some(3)), (4..=9, None)] {
            assert_eq!(end_of_longest_match(&tokens, &lengths), end, "{lengths:?}");
        }
        assert_eq!(end_of_longest_match(&[5, 5, 5], &(2..=4)), Some(2));
    }
}
