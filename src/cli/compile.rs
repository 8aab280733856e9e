//! `ingot compile`: builds an artifact, with no GPU and no weights.

use std::path::PathBuf;

use anyhow::Result;
use ingot::CompileOptions;
use ingot::ir::Target;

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
}

pub fn run(args: Args) -> Result<()> {
    let artifact = ingot::compile(&args.options, args.target)?;
    if let Some(path) = &args.output {
        artifact.write(path)?;
    }
    let (plan, settings) = (&artifact.plan, &artifact.header.settings);
    println!(
        "{}: {} for {}, {} buckets, {} fused kernels, {:.1} MB of weights, {:.1} MB of activations",
        args.output.map_or(args.options.model, |path| path.display().to_string()),
        settings.dtype,
        settings.target,
        plan.schedules.len(),
        plan.kernels.len(),
        plan.weight_bytes() as f64 / 1e6,
        plan.arena_bytes as f64 / 1e6,
    );
    Ok(())
}
