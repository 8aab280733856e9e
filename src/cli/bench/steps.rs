use std::time::Duration;

use anyhow::Result;
use ingot::ir::{Phase, Target};
use ingot::runtime::bench;
use ingot::{Device, ModelOptions};

use super::{Table, percent};

const BUDGET: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelOptions,
    /// The tokens that each decode attends to
    #[arg(long, default_value_t = 256)]
    context: usize,
    /// The length of each prompt in a prefill
    #[arg(long, default_value_t = 1024)]
    prompt: usize,
    /// Time these batch sizes, each padded to its bucket, instead of every bucket
    #[arg(long, value_name = "N", value_delimiter = ',')]
    batches: Vec<usize>,
    /// The same for prefills of these many tokens
    #[arg(long, value_name = "N", value_delimiter = ',')]
    prefills: Vec<usize>,
}

pub fn run(args: &Args, table: Table) -> Result<()> {
    let mut executor = ingot::load(&args.model)?.executor;
    let capacity = executor.capacity().clone();
    let on_cpu = (args.model.device == Device::Cpu).then_some(Target::CPU);
    let artifact = ingot::compile(&args.model.compile, on_cpu)?;
    let target: Target = artifact.header.settings.target.parse()?;

    let named = [(Phase::Decode, &args.batches), (Phase::Mixed, &args.prefills)];
    let mut sizes = Vec::from_iter(
        named.into_iter().flat_map(|(phase, sizes)| sizes.iter().map(move |&size| (phase, size))),
    );
    if sizes.is_empty() {
        sizes.extend(capacity.buckets.iter().map(|bucket| (bucket.phase, bucket.tokens)));
    }
    table.row(&[&"method", &"size", &"ms", &"limit_ms", &"percent"])?;
    for (phase, tokens) in sizes {
        let (method, context) =
            if phase == Phase::Decode { ("decode", args.context) } else { ("prefill", args.prompt) };
        let step = bench::step(&capacity, phase, tokens, context.min(capacity.context))?;
        let ns = bench::time(executor.as_mut(), &step, BUDGET)?.as_nanos() as f64;
        let limit_ns = bench::limit_ns(&artifact.plan, &step, &target);
        // Only a GPU's target has the figures of the hardware that it runs on.
        let known = |text: String| if target.sm.is_some() { text } else { "-".into() };
        let ms = |ns: f64| format!("{:.3}", ns / 1e6);
        table.row(&[
            &method,
            &step.tokens.len(),
            &ms(ns),
            &known(ms(limit_ns)),
            &known(percent(limit_ns, ns)),
        ])?;
    }
    Ok(())
}
