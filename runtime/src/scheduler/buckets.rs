//! Finds the bucket that a step runs in.

use anyhow::{Context, Result};
use ingot_ir::{Bucket, Phase};

use crate::step::Step;

/// The mixed bucket that every step fits.
pub fn largest(buckets: &[Bucket]) -> Result<Bucket> {
    let mixed = buckets.iter().filter(|bucket| bucket.phase == Phase::Mixed);
    mixed.max().copied().context("the plan has no bucket that can run a prompt")
}

/// Buckets order by phase and then size, so a decode bucket wins whenever one fits.
pub fn smallest(buckets: &[Bucket], step: &Step) -> usize {
    let (tokens, sequences, outputs) =
        (step.tokens.len(), step.chunks.len() + step.extra_lane_tokens(), step.outputs.len());
    let is_decode = step.phase() == Phase::Decode;
    let fits = |bucket: &Bucket| {
        (is_decode || bucket.phase == Phase::Mixed)
            && tokens <= bucket.tokens
            && sequences.max(outputs) <= bucket.outputs
    };
    let fitting = buckets.iter().enumerate().filter(|(_, bucket)| fits(bucket));
    fitting.min_by_key(|&(_, bucket)| bucket).expect("every step fits the largest mixed bucket").0
}
