//! Checks a compiled model against the interpreter, on the executor that would serve it.
//!
//! Each bucket gets two checks. A full step runs a few calls at a time, and each distinct kernel's results are
//! compared with what the interpreter makes of the operands that it really had. That finds a wrong kernel. Then a
//! short prompt runs through the whole bucket, and its logits are compared with the traced model's. That finds a
//! wrong pass. On a GPU, decodes that share a prefix get the first check too, and the sampler has one of its own.

mod kernel;
mod reference;
mod report;
mod reproducer;
mod routes;
mod sampling;
mod script;
mod segments;
mod subject;

use std::collections::BTreeMap;

use anyhow::Result;
use ingot_ir::interpret::Matrix;
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Module, Op, Plan};
use ingot_runtime::inspect::Inspect;
use ingot_runtime::step::{PoolOptions, Step};
use itertools::Itertools;

pub(crate) use self::kernel::Snapshot;
pub use self::reference::Deviation;
use self::reference::{Expected, Reference};
pub use self::report::{Culprit, Fault, Passed, Report, WrongKernel};
pub(crate) use self::script::Script;
use self::segments::{Segment, Segmented};
pub use self::subject::Subject;
use crate::names;
use crate::parallel::refuse_ranks;
use crate::timing::timed;

#[derive(clap::Args, Clone, Copy, Debug, Default)]
pub struct VerifyOptions {
    /// Check each layer's call of a kernel, and not only the first
    #[arg(long)]
    pub every_call: bool,
    /// Leave out the check of the logits, for which the interpreter reads every weight
    #[arg(long)]
    pub kernels_only: bool,
    /// How many tokens are already cached in the steps that are checked [default: 600 on a GPU, 70 on the CPU]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
}

impl Subject {
    pub fn verify(&self, options: VerifyOptions) -> Result<Report> {
        self.verify_on(options, |plan, code, pool| self.device.start(plan, code, &self.weights, pool))
    }

    /// As [`Self::verify`], with the executor that `start` makes of a plan.
    pub fn verify_on(
        &self,
        options: VerifyOptions,
        start: impl FnOnce(Plan, Option<DeviceCode>, PoolOptions) -> Result<Box<dyn Inspect>>,
    ) -> Result<Report> {
        refuse_ranks("`verify`", self.plan.ranks())?;
        let script = Script::new(&self.plan, self.context, self.code.is_some(), options.context);
        let Segmented { plan, code, buckets, routing, sharing } =
            Segmented::new(self, script.filling_bucket, options.every_call);
        let executor = timed("loaded the model", || start(plan, code, script.pool()))?;
        let mut checker = Checker { subject: self, script: &script, executor };
        let mut report = Report::default();

        // The later steps read what these write, so a kernel that spoils the cache is caught here.
        for (index, step) in script.history().iter().enumerate() {
            if index > 0 {
                checker.run(step)?;
            } else if let Err(fault) = checker.kernels(step, &buckets[step.bucket])? {
                return Ok(Report { fault: Some(fault), ..report });
            }
        }
        for (index, segments) in buckets.iter().enumerate() {
            let bucket = self.plan.schedules[index].bucket;
            let check = || checker.bucket(index, segments, &sharing[index]);
            match timed(&format!("checked the kernels of {}", names::bucket(bucket)), check)? {
                Ok(deviations) => report.buckets.push(Passed::new(bucket, deviations)),
                Err(fault) => return Ok(Report { fault: Some(fault), ..report }),
            }
        }
        if let Some(traced) = self.traced.as_ref().filter(|_| !options.kernels_only) {
            report.fault =
                timed("checked the logits", || checker.logits(traced, &routing, &mut report.buckets))?;
        }
        Ok(report)
    }
}

struct Checker<'a> {
    subject: &'a Subject,
    script: &'a Script<'a>,
    executor: Box<dyn Inspect>,
}

impl Checker<'_> {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.executor.launch(step)?;
        self.executor.finish().map(drop)
    }

    /// As [`Self::kernels`] for a full step and for one with a shared prefix, and then checks the sampler.
    fn bucket(
        &mut self,
        index: usize,
        segments: &[Segment],
        sharing: &[Segment],
    ) -> Result<Result<Vec<Deviation>, Fault>> {
        let shared = self.script.shared_step(index).map(|step| (step, sharing));
        let mut deviations = Vec::new();
        for (step, segments) in [(self.script.full_step(index), segments)].into_iter().chain(shared) {
            match self.kernels(&step, segments)? {
                Ok(more) => deviations.extend(more),
                fault => return Ok(fault),
            }
        }
        if self.subject.code.is_some() {
            let deviation = sampling::check(self.executor.as_mut(), &self.script.probe(index)[0])?;
            if !deviation.is_allowed() {
                let bucket = self.subject.plan.schedules[index].bucket;
                return Ok(Err(Fault { bucket, deviation, culprit: Culprit::Sampler }));
            }
        }
        Ok(Ok(deviations))
    }

    /// Runs a step segment by segment, and returns how far off each checked call is.
    fn kernels(&mut self, step: &Step, segments: &[Segment]) -> Result<Result<Vec<Deviation>, Fault>> {
        let Subject { plan, weights, .. } = self.subject;
        let (schedule, mut deviations) = (&plan.schedules[step.bucket], Vec::new());
        for segment in segments {
            self.run(&Step { bucket: segment.schedule, ..step.clone() })?;
            let Some(index) = segment.checked_call else { continue };
            let call = &schedule.calls[index];
            let finding = Snapshot::new(plan, call, step, self.executor.as_ref()).compare(weights)?;
            if !finding.deviation.is_allowed() {
                let (kernel, bucket) = (&plan.kernels[call.kernel], schedule.bucket);
                let modules = names::abbreviated(&names::modules(plan, call)).join(", ");
                let of = if modules.is_empty() { "" } else { " of " };
                let wrong = WrongKernel {
                    call: index,
                    name: format!("`{}`{of}{modules}", names::ops(kernel).join(" ")),
                    value: kernel.value_names().swap_remove(finding.value.index()),
                    has_finite_operands: finding.has_finite_operands,
                    reproducer: reproducer::module(plan, bucket, call),
                };
                return Ok(Err(Fault {
                    bucket,
                    deviation: finding.deviation,
                    culprit: Culprit::Kernel(Box::new(wrong)),
                }));
            }
            deviations.push(finding.deviation);
        }
        Ok(Ok(deviations))
    }

    /// For each router in turn, the experts that a bucket chooses for the probe's tokens.
    fn experts_taken(&mut self, bucket: usize, segments: &[Segment]) -> Result<Vec<Matrix>> {
        let (plan, mut taken) = (&self.subject.plan, BTreeMap::<usize, Matrix>::new());
        for (step, segment) in self.script.probe(bucket).iter().cartesian_product(segments) {
            self.run(&Step { bucket: segment.schedule, ..step.clone() })?;
            if let Some(call) = segment.checked_call
                && let Some(place) = routes::made_by(plan, &plan.schedules[bucket].calls[call])
            {
                let experts = routes::read(self.executor.as_ref(), place, step.tokens.len())?;
                taken.entry(call).or_default().extend(experts);
            }
        }
        Ok(taken.into_values().collect())
    }

    /// The logits of each token of the probe.
    fn interpret(&self, traced: &Module, taken: Vec<Matrix>) -> Result<Expected> {
        let (main, tokens) = (traced.inlined(), self.script.probe_tokens());
        let mut reference = Reference::new(&main, &self.subject.weights, &tokens);
        let routers = main.nodes().filter(|(_, node)| matches!(node.op, Op::Route { .. }));
        reference.taken = routers.map(|(value, _)| value).zip(taken).collect();
        Ok(reference.evaluate(&main.results)?.remove(0))
    }

    /// Leaves in `buckets` only those that pass.
    fn logits(
        &mut self,
        traced: &Module,
        routing: &[Vec<Segment>],
        buckets: &mut Vec<Passed>,
    ) -> Result<Option<Fault>> {
        let mut interpreted = Vec::new();
        for (index, segments) in routing.iter().enumerate() {
            let mut logits = Vec::new();
            for step in self.script.probe(index) {
                self.run(&step)?;
                logits.extend(self.executor.logits()?);
            }
            // Interpreting is slow, and only a bucket that chooses other experts needs it again.
            let compare = |expected: &Expected| expected.deviation_of_logits(&logits);
            let deviation = match interpreted.iter().map(compare).find(Deviation::is_allowed) {
                Some(deviation) => deviation,
                None => {
                    let taken = self.experts_taken(index, segments)?;
                    let expected = timed("interpreted the model", || self.interpret(traced, taken))?;
                    compare(interpreted.push_mut(expected))
                }
            };
            if !deviation.is_allowed() {
                let bucket = buckets[index].bucket;
                buckets.truncate(index);
                return Ok(Some(Fault { bucket, deviation, culprit: Culprit::Plan }));
            }
            buckets[index].logits = Some(deviation);
        }
        Ok(None)
    }
}
