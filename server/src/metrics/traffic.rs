//! Exact counts of step sizes. There can be thousands, which is too many series for Prometheus.

use std::sync::atomic::{AtomicU64, Ordering};

use ingot_ir::Phase;
use ingot_runtime::step::{Capacity, Step};

/// By tokens, and then by phase.
pub struct Traffic(Vec<[AtomicU64; Phase::ALL.len()]>);

impl Traffic {
    pub fn new(capacity: &Capacity) -> Self {
        let most_tokens = capacity.buckets.iter().map(|bucket| bucket.tokens).max().unwrap_or(0);
        Self((0..=most_tokens).map(|_| Default::default()).collect())
    }

    pub fn count(&self, step: &Step) {
        self.0[step.tokens.len()][step.phase() as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn to_csv(&self) -> String {
        let rows = Phase::ALL.into_iter().flat_map(|phase| {
            let counts = self.0.iter().map(move |counts| counts[phase as usize].load(Ordering::Relaxed));
            let seen = counts.enumerate().filter(|&(_, steps)| steps > 0);
            seen.map(move |(tokens, steps)| format!("{phase},{tokens},{steps}\n"))
        });
        ["phase,tokens,steps\n".to_owned()].into_iter().chain(rows).collect()
    }
}
