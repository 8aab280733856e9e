//! `ingot explain`: what was fused and why, and where the memory goes.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ingot::ModelOptions;
use ingot::explain::{ExplainOptions, explain};
use tabwriter::TabWriter;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    options: ExplainOptions,
    /// Write one self-contained page instead, which adds each pass's graph, the sources and a roofline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let explanation = explain(&args.model, &args.options)?;
    if let Some(path) = &args.html {
        return fs::write(path, explanation.to_html()?)
            .with_context(|| format!("cannot write {}", path.display()));
    }
    let mut out = TabWriter::new(io::stdout());
    write!(out, "{explanation}")?;
    Ok(out.flush()?)
}
