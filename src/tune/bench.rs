//! Checks and times tilings inside whole steps, since a kernel's time depends on its neighbours.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use ingot_codegen::{BEST, Builder, Nvrtc, generate};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Bucket, Plan, Target};
use ingot_models::{Config, Weights};
use ingot_runtime::bench;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use ingot_runtime::step::{Executor, PoolOptions};
use itertools::Itertools;

use super::choose;
use super::record::Outcome;
use super::trials::Trial;
use crate::Compilation;
use crate::estimate::{TYPICAL_CONTEXT, typical_step};
use crate::verify::{Script, Snapshot};

/// Enough to have every kind of matmul, and to keep the weights out of L2.
const LAYERS: usize = 5;
const TIME_FOR_EACH: Duration = Duration::from_millis(20);

/// The first few layers of a model, with random weights.
pub struct Bench<'a> {
    plan: Plan,
    target: Target,
    /// The most tokens in a sequence.
    context: usize,
    builder: Builder<'a>,
    executor: CudaExecutor,
    weights: Weights,
}

impl<'a> Bench<'a> {
    pub fn new(whole: &Compilation, gpu: Gpu, nvrtc: &'a Nvrtc) -> Result<Self> {
        let num_hidden_layers = whole.config.num_hidden_layers.min(LAYERS);
        let config = Config { num_hidden_layers, ..whole.config.clone() };
        let plan = Compilation { config, ..whole.clone() }.plan(None, &|_, _| {})?;
        let (target, context, weights) = (whole.target()?, whole.config.context, Weights::dummy());
        let mut builder = Builder::new(nvrtc, target.sm.context("the CPU has no tilings")?);
        let code = builder.build(vec![generate(&plan, &target, BEST)?])?.remove(0);

        let checks = Script::new(&plan, context, true, Some(0)).pool();
        let pages = |bucket: Bucket| anyhow::Ok(typical_step(bucket, bucket.tokens)?.pages.len());
        let pages = plan.buckets().into_iter().map(pages).fold_ok(0, usize::max)?;
        let pool = PoolOptions {
            context: checks.context.max(TYPICAL_CONTEXT),
            bytes: checks.bytes.max(Some(pages * plan.page_bytes())),
            poison: false,
            ..checks
        };
        let executor = CudaExecutor::new(gpu, &plan, &code, &weights, pool, LaunchOptions::default())?;
        Ok(Self { plan, target, context, builder, executor, weights })
    }

    /// Leaves out a trial whose kernel is in none of these layers.
    pub fn run<'t>(&mut self, trials: &'t [Trial]) -> Result<Vec<(&'t Trial, Outcome)>> {
        let staged = trials.iter().filter_map(|trial| Some((trial, self.stage(trial)?))).collect_vec();
        let mut generated = Vec::new();
        for (trial, (plan, _)) in &staged {
            let tried = BTreeMap::from([(trial.matmul.clone(), trial.tiling.clone())]);
            generated.push(generate(plan, &self.target, BEST)?);
            generated.push(generate(plan, &self.target, &|matmul, tilings| choose(&tried, matmul, tilings))?);
        }
        let codes = self.builder.build(generated)?;
        let outcome = |((trial, (plan, call)), (usual, tried))| {
            if !self.agrees(&plan, tried, call)? {
                tracing::warn!("this tiling gives wrong results, and will not be used: {trial}");
                return Ok((trial, Outcome::Wrong));
            }
            let usual_step_ns = self.step_ns(&plan, usual)?;
            Ok((trial, Outcome::Timed { step_ns: self.step_ns(&plan, tried)?, usual_step_ns }))
        };
        staged.into_iter().zip(codes.iter().tuples()).map(outcome).collect()
    }

    /// A plan of the trial's bucket alone, and the place of the first call of the trial's kernel.
    fn stage(&self, trial: &Trial) -> Option<(Plan, usize)> {
        let schedule = self.plan.schedules.iter().find(|schedule| schedule.bucket == trial.bucket)?;
        let call = schedule.calls.iter().position(|call| self.plan.kernels[call.kernel] == trial.kernel)?;
        Some((Plan { schedules: vec![schedule.clone()], ..self.plan.clone() }, call))
    }

    /// Runs a step up to the call, and compares that with the interpreter.
    fn agrees(&mut self, plan: &Plan, code: &DeviceCode, call: usize) -> Result<bool> {
        let mut start = plan.clone();
        start.schedules[0].calls.truncate(call + 1);
        self.load(&start, code)?;
        // Otherwise what an earlier tiling wrote could stand in for what this one leaves out.
        self.executor.poison_arena()?;
        let step = Script::new(plan, self.context, true, Some(0)).full_step(0);
        self.executor.launch(&step)?;
        self.executor.finish()?;
        let snapshot = Snapshot::new(plan, &plan.schedules[0].calls[call], &step, &self.executor);
        Ok(snapshot.compare(&self.weights)?.deviation.is_allowed())
    }

    fn step_ns(&mut self, plan: &Plan, code: &DeviceCode) -> Result<u64> {
        self.load(plan, code)?;
        let (Bucket { phase, tokens, .. }, capacity) = (plan.schedules[0].bucket, self.executor.capacity());
        let step = bench::step(capacity, phase, tokens, TYPICAL_CONTEXT.min(capacity.context))?;
        Ok(bench::time(&mut self.executor, &step, TIME_FOR_EACH)?.as_nanos() as u64)
    }

    fn load(&mut self, plan: &Plan, code: &DeviceCode) -> Result<()> {
        // SAFETY: the plan has the first calls of one of the executor's schedules, and only tilings have changed.
        unsafe { self.executor.replace_code(plan, code, LaunchOptions::default()) }
    }
}
