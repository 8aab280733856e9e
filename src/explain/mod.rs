//! Says what the compiler made of a model and why, and what it needs of a card.

mod bucket;
mod html;
mod measure;
mod memory;
mod runs;
mod text;

use std::sync::mpsc;

use anyhow::{Context, Result};
use ingot_ir::{Bucket, Target};
use ingot_passes::{Optimised, Pass};
use itertools::Itertools;
use serde::Serialize;

use self::bucket::{BucketReport, Compiled};
pub use self::memory::Card;
use self::memory::MemoryPlan;
use crate::device::Opened;
use crate::estimate::TYPICAL_CONTEXT;
use crate::load::pool_options;
use crate::options::parse_size;
use crate::parallel::refuse_ranks;
use crate::tune::choices;
use crate::{Compilation, Device, ModelOptions, names, settings};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct ExplainOptions {
    /// cpu, or a GPU such as sm_90 [default: the card's, or this machine's]
    #[arg(long, conflicts_with = "card")]
    pub target: Option<Target>,
    /// The card to plan memory for [default: this machine's, or the target's most common]
    #[arg(long, value_enum, ignore_case = true)]
    pub card: Option<Card>,
    /// The memory of any other card, such as 48G
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub card_memory: Option<usize>,
    /// Show only the buckets that run these steps, such as decode:8 or mixed:512
    #[arg(long = "bucket", value_name = "STEP", value_delimiter = ',')]
    pub buckets: Vec<Bucket>,
    /// Leave out the kernels' registers, and with them the wait for NVRTC
    #[arg(long)]
    pub no_registers: bool,
    /// Load the model, and time each bucket on this machine
    #[arg(long, conflicts_with_all = ["target", "card"])]
    pub measure: bool,
}

/// `Display` gives the text, and [`Self::to_html`] the page.
#[derive(Serialize)]
pub struct Explanation {
    model: String,
    summary: String,
    target: Target,
    /// The tokens that a decode attends to, and the length of a prompt, in every figure.
    context: usize,
    memory: MemoryPlan,
    buckets: Vec<BucketReport>,
    texts: Texts,
}

/// Graphs and sources, which buckets mostly share, and so refer to by index.
#[derive(Default, Serialize)]
struct Texts(Vec<String>);

pub fn explain(model: &ModelOptions, options: &ExplainOptions) -> Result<Explanation> {
    let on_device = (model.device != Device::Auto).then(|| Opened::new(model, None)?.target()).transpose();
    let given = options.card.map(Card::target).transpose()?.or(options.target);
    let compilation = Compilation::new(&model.compile, if given.is_some() { given } else { on_device? })?;
    let (target, pool) = (compilation.target()?, pool_options(model, &compilation.config)?);
    if options.measure {
        refuse_ranks("--measure", compilation.settings.tensor_parallel_size)?;
    }
    let shown = shown_buckets(&compilation, &options.buckets)?;

    let (sender, stages) = mpsc::channel();
    let plan = compilation.plan(None, &|pass, optimised| {
        if optimised.module.bucket.is_none_or(|bucket| shown.contains(&bucket)) {
            _ = sender.send((pass, optimised.clone()));
        }
    })?;
    let stages: Vec<(Pass, Optimised)> = stages.try_iter().collect();
    let choose = &compilation.chooser();
    let mut generated =
        target.sm.map(|_| choices::generate(&compilation.settings.tuned, &plan, &target)).transpose()?;
    let memory = MemoryPlan::new(&plan, generated.as_ref().map(|it| &it.code), &target, pool, options)?;
    if let Some(generated) = generated.as_mut().filter(|_| !options.no_registers) {
        generated.code = compilation.run()?.code.context("the artifact has no GPU kernels")?;
    }
    let measured = options.measure.then(|| measure::buckets(model, &shown)).transpose()?.unwrap_or_default();

    let traced = compilation.trace()?.to_string();
    let compiled = Compiled { plan: &plan, target: &target, choose, generated, traced, stages, measured };
    let mut texts = Texts::default();
    let indices = plan.schedules.iter().positions(|schedule| shown.contains(&schedule.bucket));
    let buckets = indices.map(|index| compiled.report(index, &mut texts)).try_collect()?;
    Ok(Explanation {
        model: model.compile.model.clone(),
        summary: format!(
            "{compilation}: {} buckets, {} fused kernels",
            plan.schedules.len(),
            plan.kernels.len()
        ),
        target,
        context: TYPICAL_CONTEXT,
        memory,
        buckets,
        texts,
    })
}

fn shown_buckets(compilation: &Compilation, steps: &[Bucket]) -> Result<Vec<Bucket>> {
    let all = settings::pass_options(&compilation.settings)?.buckets;
    let running = |step: &Bucket| {
        let able = all.iter().copied().filter(|bucket| bucket.covers(*step));
        able.min().with_context(|| format!("no bucket can run {}", names::bucket(*step)))
    };
    if steps.is_empty() { Ok(all) } else { steps.iter().map(running).collect() }
}

impl Texts {
    fn add(&mut self, text: &str) -> usize {
        self.0.iter().position(|known| known == text).unwrap_or_else(|| {
            self.0.push(text.to_owned());
            self.0.len() - 1
        })
    }
}
