//! Estimates how often a sequence's drafts are right.

/// Each trial leaves this much of the weight of those before it.
const MEMORY: f32 = 0.95;

/// The guess that it starts from counts for this many trials.
const PRIOR_TRIALS: f32 = 2.0;

#[derive(Clone, Copy, Default)]
pub struct Acceptance {
    hits: f32,
    trials: f32,
}

impl Acceptance {
    pub fn record(&mut self, is_hit: bool) {
        self.fade(MEMORY);
        self.hits += f32::from(is_hit);
        self.trials += 1.0;
    }

    /// Moves the rate back towards its prior.
    pub fn fade(&mut self, kept: f32) {
        self.hits *= kept;
        self.trials *= kept;
    }

    pub fn rate(self, prior: f32) -> f32 {
        (self.hits + prior * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS)
    }
}
