//! Speculative decoding: a step brings guesses at a sequence's next tokens, and checks them all at once.
//!
//! The token after each draft is drawn as usual, and a draft is accepted if it equals the draw before it. A
//! draw depends only on its logits, seed and position, so the tokens are those of plain decoding.

mod host;
mod lane;

use std::ops::RangeInclusive;

use ingot_ir::Plan;

pub use self::host::HostSpeculator;
pub use self::lane::{Drafts, Lane, Verdict};
use crate::step::Capacity;

/// The most drafts that a sequence brings to one step. With its newest token, they fill a bucket of 16.
pub const MAX_DRAFTS: usize = 15;

/// How an executor speculates.
#[derive(Clone, Debug)]
pub struct Speculation {
    pub method: Method,
    /// For each sequence and step. At most [`MAX_DRAFTS`].
    pub most_drafts: usize,
    pub costs: Costs,
}

#[derive(Clone, Debug)]
pub enum Method {
    /// Drafts continue an earlier occurrence of this many of the sequence's last tokens.
    Lookup(RangeInclusive<usize>),
    /// A smaller model with this capacity draws them.
    Model(Capacity),
}

/// What drafts cost, in plain steps of one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// One more token and output in a step.
    pub row: f32,
    /// Running in a mixed bucket instead of a decode one.
    pub mixed_bucket: f32,
    /// A step of the draft model.
    pub draft_step: f32,
    /// Whether the host loses nothing by waiting for each step, and so drafts from the newest tokens.
    pub waiting_is_free: bool,
}

impl Costs {
    /// Measured on two cores, with models of 135 and 360 million weights.
    pub const CPU: Self = Self { row: 0.2, mixed_bucket: 0.0, draft_step: 0.0, waiting_is_free: true };
    /// A row is priced from the H100's decode steps. The mixed bucket's price is a guess.
    pub const GPU: Self = Self { row: 0.01, mixed_bucket: 0.1, draft_step: 0.0, waiting_is_free: false };

    /// Prices the draft model by the compiler's estimates of the two models' quickest steps.
    pub fn with_draft(self, target: &Plan, draft: &Plan) -> Self {
        let quickest =
            |plan: &Plan| plan.schedules.iter().map(|it| it.estimated_ns).min().unwrap_or(0).max(1);
        Self { draft_step: quickest(draft) as f32 / quickest(target) as f32, ..self }
    }
}
