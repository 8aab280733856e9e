//! `ingot compile`: builds an artifact, with no GPU and no weights.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ingot::ir::Target;
use ingot::traffic::Traffic;
use ingot::tune::Tuning;
use ingot::{Compilation, CompileOptions};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: CompileOptions,
    /// Write the artifact here, as well as to the cache
    #[arg(short, long, value_name = "FILE.ingot")]
    output: Option<PathBuf>,
    /// cpu, or a GPU such as sm_90 [default: this machine's GPU, or cpu]
    #[arg(long)]
    target: Option<Target>,
    /// Fit the buckets to a server's saved /traffic, or to a /metrics page from Ingot or vLLM
    #[arg(long, value_name = "FILE", conflicts_with = "cudagraph_capture_sizes")]
    traffic: Option<PathBuf>,
    /// The most buckets to fit [default: as many as there were]
    #[arg(long, value_name = "N", requires = "traffic")]
    max_buckets: Option<usize>,
    /// Time other tilings, fusions and attention kernels on this machine's GPU, and keep the faster ones for later compiles too
    #[arg(long)]
    tune: bool,
    /// About how long to tune for. Another run goes on from where this one stops
    #[arg(long, value_name = "SECONDS", default_value_t = 300, requires = "tune")]
    tune_seconds: u64,
    /// Write all that has been measured here, for --tuning
    #[arg(long, value_name = "FILE.json", requires = "tune")]
    export_tuning: Option<PathBuf>,
    /// Use a tuning that was exported. Needs no GPU
    #[arg(long, value_name = "FILE.json", conflicts_with = "tune")]
    tuning: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let traffic = args.traffic.as_deref().map(Traffic::read).transpose()?;
    let mut compilation = Compilation::new(&args.options, args.target)?;
    let fit = traffic.map(|traffic| compilation.fit_buckets(&traffic, args.max_buckets)).transpose()?;
    if let Some(path) = &args.tuning {
        compilation
            .use_tuning(&Tuning::read(path)?)
            .with_context(|| format!("cannot use {}", path.display()))?;
    }
    if args.tune {
        let tuning = compilation.tune(Duration::from_secs(args.tune_seconds))?;
        args.export_tuning.as_deref().map(|path| tuning.write(path)).transpose()?;
        writeln!(io::stdout(), "{tuning}")?;
    }
    let artifact = compilation.run()?;
    if let Some(path) = &args.output {
        artifact.write(path)?;
    }
    if let Some(fit) = fit {
        write!(io::stdout(), "{fit}")?;
        if args.output.is_none() {
            tracing::warn!("only an artifact keeps fitted buckets: write one with -o, and serve that");
        }
    }
    let (plan, settings) = (&artifact.plan, &artifact.header.settings);
    writeln!(
        io::stdout(),
        "{}: {} for {}, {} buckets, {} fused kernels, {:.1} MB of weights, {:.1} MB of activations{}",
        args.output.map_or(args.options.model, |path| path.display().to_string()),
        settings.dtype,
        settings.target,
        plan.schedules.len(),
        plan.kernels.len(),
        plan.weight_bytes() as f64 / 1e6,
        plan.arena_bytes as f64 / 1e6,
        if plan.ranks() > 1 { format!(", on each of {} ranks", plan.ranks()) } else { String::new() },
    )?;
    Ok(())
}
