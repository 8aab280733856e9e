//! Predicts the time of a step that need not fill its bucket.

use anyhow::Result;
use ingot_codegen::{Chooser, Tiled};
use ingot_ir::plan::Schedule;
use ingot_ir::{Bucket, Function, Plan, Target};
use ingot_runtime::bench::{self, Work};
use ingot_runtime::step::{Capacity, Step};
use itertools::Itertools;

/// The tokens that a decode attends to, and the length of a prompt, wherever a step is priced or measured.
pub const TYPICAL_CONTEXT: usize = 512;

/// The kernels of one bucket.
pub struct Estimator<'a> {
    pub bucket: Bucket,
    /// In the order of their first calls.
    pub kernels: Vec<Estimated<'a>>,
}

pub struct Estimated<'a> {
    /// In the plan.
    pub index: usize,
    pub function: &'a Function,
    pub calls: usize,
    /// Only a matmul on a GPU has tiles.
    pub tiled: Option<Tiled<'a>>,
    bucket: Bucket,
    target: &'a Target,
}

impl<'a> Estimator<'a> {
    pub fn new(plan: &'a Plan, schedule: &Schedule, target: &'a Target, choose: Chooser) -> Result<Self> {
        let called = || schedule.calls.iter().map(|call| call.kernel);
        let (bucket, calls) = (schedule.bucket, called().counts());
        let estimated = |index: usize| {
            let function = &plan.kernels[index];
            let tiled = if target.sm.is_some() {
                Tiled::new(function, bucket, plan.numerics, target, choose)?
            } else {
                None
            };
            Ok(Estimated { index, function, calls: calls[&index], tiled, bucket, target })
        };
        Ok(Self { bucket, kernels: called().unique().map(estimated).collect::<Result<_>>()? })
    }

    pub fn step_ns(&self, step: &Step) -> f64 {
        self.kernels.iter().map(|kernel| kernel.calls as f64 * kernel.call_ns(step)).sum()
    }
}

impl Estimated<'_> {
    /// A tiled matmul goes by the model that ranks its tilings, and any other kernel by the hardware's limits.
    pub fn call_ns(&self, step: &Step) -> f64 {
        if let Some(exchange) = self.function.exchange() {
            return self.target.exchange_ns(exchange, self.bucket);
        }
        let rows = bench::rows(self.function, step);
        let tiled_ns = self.tiled.as_ref().and_then(|tiled| tiled.ns_for_rows(rows, self.target));
        tiled_ns
            .unwrap_or_else(|| self.target.launch_ns + Work::of(self.function, step).limit_ns(self.target))
    }
}

/// A step of `tokens` tokens for this bucket, to price and never to run.
pub fn typical_step(bucket: Bucket, tokens: usize) -> Result<Step> {
    // With few sequences, a prefill's prompts must be longer to fill it.
    let context = TYPICAL_CONTEXT.max(tokens.div_ceil(bucket.outputs));
    let capacity =
        Capacity { buckets: vec![bucket], pages: usize::MAX, context, vocabulary: 1, longest_short: None };
    bench::step(&capacity, bucket.phase, tokens, context)
}
