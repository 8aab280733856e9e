//! Chooses the number of drafts that is expected to give the most tokens a second.

use crate::scheduler::SequenceId;
use crate::speculation::Costs;

#[derive(Clone, Copy)]
pub struct Odds {
    /// That the first draft is accepted.
    pub first: f32,
    /// That any other is, once the one before it has been.
    pub next: f32,
}

/// A sequence that can take from one to `most` drafts.
pub struct Prospect {
    pub id: SequenceId,
    pub most: usize,
    pub odds: Odds,
}

/// These sequences, in the order of their prospects, each get this many drafts.
#[derive(Default)]
pub struct Choice {
    pub sequences: Vec<SequenceId>,
    pub drafts: usize,
}

impl Odds {
    fn expected_accepted(self, drafts: usize) -> f32 {
        self.first * (0..drafts).fold(0.0, |later, _| 1.0 + self.next * later)
    }
}

/// `batch` counts all the running sequences. The more there are, the more a draft's row delays.
pub fn choose(prospects: &[Prospect], batch: usize, spare_rows: usize, costs: Costs) -> Choice {
    let time = |rows: usize| 1.0 + costs.row * (rows as f32 - 1.0);
    let plain_rate = batch as f32 / time(batch);
    let (mut best_rate, mut best) = (plain_rate, Choice::default());
    for drafts in 1..=prospects.iter().map(|prospect| prospect.most).max().unwrap_or(0) {
        let break_even = drafts as f32 * costs.row * plain_rate;
        let able = prospects.iter().filter(|prospect| prospect.most >= drafts);
        let gains = able.map(|prospect| (prospect.id, prospect.odds.expected_accepted(drafts)));
        let (sequences, gains): (Vec<_>, Vec<_>) =
            gains.filter(|&(_, gain)| gain > break_even).take(spare_rows / drafts).unzip();

        let drafting = drafts as f32 * costs.draft_step * time(sequences.len());
        let checking = time(batch + drafts * sequences.len()) + costs.mixed_bucket;
        let rate = (batch as f32 + gains.iter().sum::<f32>()) / (drafting + checking);
        if rate > best_rate {
            (best_rate, best) = (rate, Choice { sequences, drafts });
        }
    }
    best
}
