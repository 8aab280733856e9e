//! Checks and times candidates inside whole steps, since a kernel's time depends on its neighbours.

use std::time::Duration;

use anyhow::{Context, Result};
use ingot_codegen::{Builder, Generated, Nvrtc};
use ingot_ir::launch::DeviceCode;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Bucket, Plan, Target};
use ingot_models::Weights;
use ingot_passes::Variant;
use ingot_runtime::bench;
use ingot_runtime::cuda::{CudaExecutor, Footprint, Gpu, LaunchOptions, Role};
use ingot_runtime::step::{Executor, PoolOptions};
use itertools::Itertools;

use super::choices::{self, Choices};
use super::record::Outcome;
use super::trials::{Kind, Trial};
use super::variants::Variants;
use crate::Compilation;
use crate::estimate::{TYPICAL_CONTEXT, typical_step};
use crate::verify::{Script, Snapshot};

const TIME_FOR_EACH: Duration = Duration::from_millis(20);

/// Attention is checked after this many tokens, so that every warp of a block has some.
const CHECKED_CONTEXT: usize = 200;
/// It is also timed at this context, or as near as the pool allows, so that it cannot win on short ones alone.
const LONG_CONTEXT: usize = 4096;

/// The first few layers of a model, with random weights.
pub struct Bench<'a> {
    variants: Variants,
    target: Target,
    /// The most tokens in a sequence.
    context: usize,
    builder: Builder<'a>,
    weights: Weights,
    gpu: Gpu,
    pool: PoolOptions,
    /// Enough for all the code so far. The executor has just this much.
    room: Footprint,
    executor: Option<CudaExecutor>,
}

/// A trial's bucket without its candidate, and with it.
struct Staged<'t> {
    trial: &'t Trial,
    plans: [Plan; 2],
    /// The first call of each kernel that the candidate changes.
    changed: Vec<usize>,
}

impl<'a> Bench<'a> {
    pub fn new(whole: &Compilation, gpu: Gpu, nvrtc: &'a Nvrtc) -> Result<Self> {
        let (variants, target, context) = (Variants::new(whole)?, whole.target()?, whole.config.context);
        let builder = Builder::new(nvrtc, target.sm.context("the CPU has nothing to tune")?);
        let plan = variants.plan(|_| Some(Variant::Usual));

        let checks =
            [0, CHECKED_CONTEXT].map(|history| Script::new(&plan, context, true, Some(history)).pool());
        let pages = |bucket: Bucket| anyhow::Ok(typical_step(bucket, bucket.tokens)?.pages.len());
        let pages = plan.buckets().into_iter().map(pages).fold_ok(LONG_CONTEXT / PAGE_TOKENS, usize::max)?;
        let pool = PoolOptions {
            context: checks[1].context.max(LONG_CONTEXT.min(context)).max(TYPICAL_CONTEXT),
            bytes: checks.iter().filter_map(|pool| pool.bytes).chain([pages * plan.page_bytes()]).max(),
            poison: false,
            ..checks[1]
        };
        let room =
            Footprint::new(&plan, &choices::generate(&Choices::new(), &plan, &target)?.code, pool.context);
        let weights = Weights::dummy();
        Ok(Self { variants, target, context, builder, weights, gpu, pool, room, executor: None })
    }

    pub fn variants(&self) -> &Variants {
        &self.variants
    }

    /// Runs each trial among the `winners` of the other subjects. Leaves out one that changes none of these layers.
    pub fn run<'t>(&mut self, trials: &'t [Trial], winners: &Choices) -> Result<Vec<(&'t Trial, Outcome)>> {
        let (mut staged, mut generated) = (Vec::new(), Vec::new());
        for trial in trials {
            match self.stage(trial, winners) {
                Ok((stage, _)) if stage.changed.is_empty() => {}
                Ok((stage, both)) => {
                    staged.push(stage);
                    generated.extend(both);
                }
                Err(error) => tracing::debug!("cannot try {trial}: {error:#}"),
            }
        }
        let codes = self.builder.build(generated)?;
        let outcome = |(Staged { trial, plans, changed }, (usual, tried))| {
            for call in changed {
                if !self.agrees(&plans[1], tried, call)? {
                    tracing::warn!("{trial} gives wrong results, and will not be used");
                    return Ok((trial, Outcome::Wrong));
                }
            }
            let usual_step_ns = self.step_ns(&plans[0], usual, trial.kind)?;
            Ok((
                trial,
                Outcome::Timed { step_ns: self.step_ns(&plans[1], tried, trial.kind)?, usual_step_ns },
            ))
        };
        staged.into_iter().zip(codes.iter().tuples()).map(outcome).collect()
    }

    fn stage<'t>(&self, trial: &'t Trial, winners: &Choices) -> Result<(Staged<'t>, [Generated; 2])> {
        let (mut without, mut with) = (winners.clone(), winners.clone());
        without.remove(&trial.subject);
        with.insert(trial.subject.clone(), trial.candidate.clone());
        let [usual, tried] = [without, with].map(|choices| {
            let variant = choices::variant(&choices, trial.bucket);
            let plan = self.variants.plan(|bucket| (bucket == trial.bucket).then_some(variant));
            anyhow::Ok((choices::generate(&choices, &plan, &self.target)?, plan))
        });
        let ((usual, usual_plan), (tried, plan)) = (usual?, tried?);

        let sources = |generated: &Generated, kernel: usize| {
            let launches = generated.code.schedules[0].kernels.get(&kernel).into_iter().flatten();
            launches.map(|launch| (generated.sources[launch.cubin].clone(), launch.grid)).collect_vec()
        };
        let firsts = plan.schedules[0].calls.iter().enumerate().unique_by(|(_, call)| call.kernel);
        let changed = firsts.filter(|(_, call)| sources(&usual, call.kernel) != sources(&tried, call.kernel));
        let changed = changed.map(|(index, _)| index).collect();
        Ok((Staged { trial, plans: [usual_plan, plan], changed }, [usual, tried]))
    }

    /// Runs a step up to the call, and compares that with the interpreter.
    fn agrees(&mut self, plan: &Plan, code: &DeviceCode, index: usize) -> Result<bool> {
        let (mut start, call) = (plan.clone(), &plan.schedules[0].calls[index]);
        start.schedules[0].calls.truncate(index + 1);
        let attends = plan.kernels[call.kernel].attention().is_some();
        let script = Script::new(plan, self.context, true, Some(if attends { CHECKED_CONTEXT } else { 0 }));
        let (weights, step) = (self.weights.clone(), script.full_step(0));
        let executor = self.load(&start, code)?;
        for step in script.history().iter().chain([&step]) {
            // Otherwise what an earlier kernel wrote could stand in for what this one leaves out.
            executor.poison_arena()?;
            executor.launch(step)?;
            executor.finish()?;
        }
        Ok(Snapshot::new(plan, call, &step, executor).compare(&weights)?.deviation.is_allowed())
    }

    fn step_ns(&mut self, plan: &Plan, code: &DeviceCode, kind: Kind) -> Result<u64> {
        let executor = self.load(plan, code)?;
        let (Bucket { phase, tokens, .. }, capacity) = (plan.schedules[0].bucket, executor.capacity());
        let mut steps = vec![bench::step(capacity, phase, tokens, TYPICAL_CONTEXT.min(capacity.context))?];
        if kind == Kind::Attention {
            let chunks = &steps[0].chunks;
            let end = LONG_CONTEXT.min(capacity.context).min(capacity.pages / chunks.len() * PAGE_TOKENS);
            let late = chunks.iter().map(|chunk| end.saturating_sub(chunk.rows.len())..end);
            steps.push(bench::step_of(capacity, 0, late)?);
        }
        steps.iter().map(|step| Ok(bench::time(executor, step, TIME_FOR_EACH)?.as_nanos() as u64)).sum()
    }

    /// Loads the weights again only if this code needs more memory than any before it.
    fn load(&mut self, plan: &Plan, code: &DeviceCode) -> Result<&mut CudaExecutor> {
        let (room, launch) =
            (self.room.max(Footprint::new(plan, code, self.pool.context)), LaunchOptions::default());
        let roomy = self.executor.take().filter(|_| room == self.room);
        self.room = room;
        let executor = if let Some(mut executor) = roomy {
            // SAFETY: all the variants have the same weights and caches, and the executor has room for this one.
            unsafe { executor.replace_code(plan, code, launch)? };
            executor
        } else {
            CudaExecutor::in_role(
                Role::Trial(room),
                self.gpu.clone(),
                plan,
                code,
                &self.weights,
                self.pool,
                launch,
            )?
        };
        Ok(self.executor.insert(executor))
    }
}
