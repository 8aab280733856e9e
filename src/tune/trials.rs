//! Decides what to try, and in what order, so that any budget goes to the likeliest gains.

use std::fmt::{self, Display, Formatter};

use anyhow::Result;
use ingot_codegen::{BEST, attention_kernels};
use ingot_ir::{Bucket, Plan, Target};
use itertools::Itertools;

use super::choices::{attention_key, fusion_key, matmul_key};
use super::variants::Variants;
use crate::estimate::{Estimator, typical_step};

/// The tilings of each matmul that are tried against its usual one.
const ROUNDS: usize = 16;

/// A matmul with less than this share of a step could not gain enough to tell from noise.
const LEAST_SHARE: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tiling,
    Fusion,
    Attention,
}

pub struct Trial {
    pub kind: Kind,
    pub bucket: Bucket,
    /// The key of what it changes.
    pub subject: String,
    pub candidate: String,
}

/// Each round has one candidate for every subject, starting with those that take most of their steps.
pub fn most_promising_first(plan: &Plan, variants: &Variants, target: &Target) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for schedule in &plan.schedules {
        let (bucket, estimator) = (schedule.bucket, Estimator::new(plan, schedule, target, BEST)?);
        let mut add = |kind, subject, rank: usize, share: f64, candidate: &dyn Display| {
            trials.push((rank, share, Trial { kind, bucket, subject, candidate: candidate.to_string() }));
        };
        let fusions = variants.others(bucket).into_iter().sorted_by(|a, b| a.1.total_cmp(&b.1));
        for (rank, (variant, slowdown)) in (1..).zip(fusions) {
            add(Kind::Fusion, fusion_key(bucket), rank, slowdown.recip(), &variant);
        }

        let step = typical_step(bucket, bucket.tokens)?;
        let step_ns = estimator.step_ns(&step);
        for kernel in &estimator.kernels {
            let share = kernel.calls as f64 * kernel.call_ns(&step) / step_ns;
            // Its share grows with the context, so none is too small.
            let attentions = attention_kernels(kernel.function, bucket, plan.numerics, target)?;
            for (rank, attention) in attentions.iter().enumerate().skip(1) {
                add(Kind::Attention, attention_key(bucket), rank, share, attention);
            }

            let Some(tiled) = kernel.tiled.as_ref().filter(|_| share >= LEAST_SHARE) else { continue };
            // All of the most promising, and ever fewer of the rest.
            let ranks = (1..=ROUNDS).map(|round| round + round.pow(3) / (10 * ROUNDS));
            for rank in ranks.take_while(|&rank| rank < tiled.tilings.len()) {
                add(Kind::Tiling, matmul_key(&tiled.matmul), rank, share, &tiled.tilings[rank]);
            }
        }
    }
    trials.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
    let trials = trials.into_iter().map(|(.., trial)| trial);
    Ok(trials.unique_by(Trial::to_string).collect())
}

impl Display for Trial {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "`{}` for {}", self.candidate, self.subject)
    }
}
