//! `ingot opt`: runs passes on IR text.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ingot::ir::{Bucket, Module, Target};
use ingot::passes::{Optimised, Pass};

#[derive(clap::Args)]
pub struct Args {
    /// A module in the IR's text form
    file: PathBuf,
    /// Passes to run in order: canonicalise, shard, merge, specialise, rewrite, prune, fuse, memory
    #[arg(long, value_delimiter = ',')]
    passes: Vec<Pass>,
    /// How many ranks `shard` shares the module among
    #[arg(long, value_name = "N", default_value_t = 2)]
    tensor_parallel_size: usize,
    /// What `specialise` binds, such as decode:8, mixed:512 or mixed:512:8
    #[arg(long)]
    bucket: Option<Bucket>,
    /// Whose costs `rewrite` and `fuse` go by
    #[arg(long, default_value = "sm_90")]
    target: Target,
    /// Another cost for launching a kernel, in nanoseconds
    #[arg(long)]
    launch_ns: Option<u32>,
}

pub fn run(args: Args) -> Result<()> {
    let module = read_module(&args.file)?;
    let target = Target { launch_ns: args.launch_ns.map_or(args.target.launch_ns, f64::from), ..args.target };
    let optimised = Optimised::new(module).with_ranks(args.tensor_parallel_size).run(
        &args.passes,
        &target,
        args.bucket,
    )?;
    for rule in &optimised.fired {
        tracing::info!("applied {rule}");
    }
    if let Some(ns) = optimised.estimated_ns {
        tracing::info!("estimated at {:.1} µs a step", ns / 1e3);
    }
    Ok(write!(io::stdout(), "{optimised}")?)
}

pub fn read_module(path: &Path) -> Result<Module> {
    let read = || fs::read_to_string(path)?.parse::<Module>();
    read().with_context(|| format!("cannot read {}", path.display()))
}
