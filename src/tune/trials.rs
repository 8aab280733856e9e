//! Decides which tilings to try, and in what order, so that any budget goes to the likeliest gains.

use std::fmt::{self, Display, Formatter};

use anyhow::Result;
use ingot_codegen::BEST;
use ingot_ir::{Bucket, Function, Plan, Target};
use itertools::Itertools;

use super::key;
use crate::estimate::{Estimator, typical_step};

/// The tilings of each matmul that are tried against its usual one.
const ROUNDS: usize = 16;

/// A matmul with less than this share of a step could not gain enough to tell from noise.
const LEAST_SHARE: f64 = 0.02;

pub struct Trial {
    pub bucket: Bucket,
    pub kernel: Function,
    /// Its [`key`].
    pub matmul: String,
    pub tiling: String,
}

/// Each round has one tiling of every matmul, starting with those that take most of their steps.
pub fn most_promising_first(plan: &Plan, target: &Target) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for schedule in &plan.schedules {
        let (bucket, estimator) = (schedule.bucket, Estimator::new(plan, schedule, target, BEST)?);
        let step = typical_step(bucket, bucket.tokens)?;
        let step_ns = estimator.step_ns(&step);
        for kernel in &estimator.kernels {
            let share = kernel.calls as f64 * kernel.call_ns(&step) / step_ns;
            let Some(tiled) = kernel.tiled.as_ref().filter(|_| share >= LEAST_SHARE) else { continue };
            // All of the most promising, and ever fewer of the rest.
            let ranks = (1..=ROUNDS).map(|round| round + round.pow(3) / (10 * ROUNDS));
            trials.extend(ranks.filter_map(|rank| {
                let (matmul, tiling) = (key(&tiled.matmul), tiled.tilings.get(rank)?.to_string());
                Some((rank, share, Trial { bucket, kernel: kernel.function.clone(), matmul, tiling }))
            }));
        }
    }
    trials.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
    let trials = trials.into_iter().map(|(.., trial)| trial);
    Ok(trials.unique_by(|trial| (trial.matmul.clone(), trial.tiling.clone())).collect())
}

impl Display for Trial {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} for {}", self.tiling, self.matmul)
    }
}
