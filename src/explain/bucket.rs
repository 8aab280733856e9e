//! Gathers what there is to say about one bucket.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ingot_codegen::{Chooser, Generated};
use ingot_ir::launch::Launch;
use ingot_ir::{Bucket, Plan, Target};
use ingot_passes::{Form, Optimised, Pass};
use ingot_runtime::bench::Work;
use itertools::Itertools;
use serde::Serialize;

use super::Texts;
use super::measure::Measured;
use super::runs::{Run, runs};
use crate::estimate::{Estimator, typical_step};
use crate::names;

/// Every figure is for a step that fills the bucket.
#[derive(Serialize)]
pub struct BucketReport {
    pub name: String,
    pub calls: usize,
    pub estimated_ns: f64,
    pub measured_ns: Option<f64>,
    pub groups: Vec<Group>,
    pub rules: Vec<String>,
    /// The cheapest form of each function first.
    pub forms: Vec<FormReport>,
    /// The graph as traced, and after each pass.
    pub stages: Vec<(String, usize)>,
}

/// Calls in order, which may repeat layer after layer.
#[derive(Serialize)]
pub struct Group {
    pub repeats: usize,
    pub kernels: Vec<KernelReport>,
}

#[derive(Serialize)]
pub struct KernelReport {
    pub ops: Vec<String>,
    pub modules: Vec<String>,
    pub tiling: Option<String>,
    pub bytes: usize,
    pub flops: usize,
    pub estimated_ns: f64,
    pub measured_ns: Option<f64>,
    pub graph: usize,
    /// Each with its source. The CPU has none.
    pub launches: Vec<(Launch, usize)>,
}

#[derive(Serialize)]
pub struct FormReport {
    pub function: String,
    pub rewrites: Vec<String>,
    /// What it adds to a step through two of each layer, beyond the form that was chosen.
    pub extra_ns: f64,
    pub is_chosen: bool,
}

/// All that compiling, and perhaps running, a model showed.
pub struct Compiled<'a> {
    pub plan: &'a Plan,
    pub target: &'a Target,
    pub choose: Chooser<'a>,
    pub generated: Option<Generated>,
    pub traced: String,
    pub stages: Vec<(Pass, Optimised)>,
    pub measured: BTreeMap<Bucket, Measured>,
}

impl Compiled<'_> {
    pub fn report(&self, index: usize, texts: &mut Texts) -> Result<BucketReport> {
        let schedule = &self.plan.schedules[index];
        let (bucket, estimator) =
            (schedule.bucket, Estimator::new(self.plan, schedule, self.target, self.choose)?);
        let (step, measured) = (typical_step(bucket, bucket.tokens)?, self.measured.get(&bucket));

        // `calls` are the places of one call in each repeat of its run.
        let mut kernel = |calls: Vec<usize>| {
            let [first, last] = [calls[0], calls[calls.len() - 1]].map(|call| &schedule.calls[call]);
            let estimated =
                estimator.kernels.iter().find(|it| it.index == first.kernel).context("no such kernel")?;
            let modules = names::modules(self.plan, first).into_iter().zip(names::modules(self.plan, last));
            let times = measured.map_or(&[][..], |measured| &measured.calls);
            let total_ns: Option<f64> =
                calls.iter().map(|&call| Some(times.get(call)?.as_nanos() as f64)).sum();
            let Work { bytes, flops, .. } = Work::of(estimated.function, &step);
            anyhow::Ok(KernelReport {
                ops: names::ops(estimated.function),
                modules: names::abbreviated(
                    &modules.map(|(first, last)| names::spanning(first, last)).collect_vec(),
                ),
                tiling: estimated.tiled.as_ref().map(|tiled| tiled.chosen.to_string()),
                bytes,
                flops,
                estimated_ns: estimated.call_ns(&step),
                measured_ns: total_ns.map(|ns| ns / calls.len() as f64),
                graph: texts.add(&estimated.function.to_string()),
                launches: self.launches(index, first.kernel, texts),
            })
        };
        let group = |Run { start, length, repeats }| {
            let calls =
                (start..start + length).map(|first| (first..).step_by(length).take(repeats).collect());
            anyhow::Ok(Group { repeats, kernels: calls.map(&mut kernel).try_collect()? })
        };
        let called = schedule.calls.iter().map(|call| call.kernel).collect_vec();
        let groups = runs(&called).into_iter().map(group).try_collect()?;

        let passes =
            self.stages.iter().filter(|(_, it)| it.module.bucket.is_none_or(|bound| bound == bucket));
        let (_, last) = passes.clone().next_back().context("no pass ran")?;
        let graphs = passes.map(|(pass, optimised)| (pass.to_string(), optimised.to_string()));
        let graphs = [("traced".to_owned(), self.traced.clone())].into_iter().chain(graphs);
        Ok(BucketReport {
            name: names::bucket(bucket),
            calls: called.len(),
            estimated_ns: estimator.step_ns(&step),
            measured_ns: measured.map(|measured| measured.step.as_nanos() as f64),
            groups,
            rules: last.fired.iter().map(ToString::to_string).collect(),
            forms: last.forms.chunk_by(|a, b| a.function == b.function).flat_map(ranked).collect(),
            stages: graphs.map(|(pass, graph)| (pass, texts.add(&graph))).collect(),
        })
    }

    fn launches(&self, schedule: usize, kernel: usize, texts: &mut Texts) -> Vec<(Launch, usize)> {
        let Some(Generated { sources, code }) = &self.generated else { return Vec::new() };
        let launches = code.schedules[schedule].kernels[&kernel].iter();
        launches.map(|launch| (launch.clone(), texts.add(&sources[launch.cubin]))).collect()
    }
}

/// The forms of one function: the chosen one, and then the others by their cost.
fn ranked(forms: &[Form]) -> impl Iterator<Item = FormReport> {
    let chosen_ns = forms.iter().find(|form| form.is_chosen).map_or(0.0, |form| form.ns);
    let sorted = forms.iter().sorted_by(|a, b| b.is_chosen.cmp(&a.is_chosen).then(a.ns.total_cmp(&b.ns)));
    sorted.map(move |form| FormReport {
        function: form.function.clone(),
        rewrites: form.rewrites.clone(),
        extra_ns: form.ns - chosen_ns,
        is_chosen: form.is_chosen,
    })
}
