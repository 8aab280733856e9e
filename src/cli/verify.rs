//! `ingot verify`: checks every bucket against the interpreter.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ingot::verify::{Culprit, Deviation, Passed, Report, Subject, VerifyOptions};
use ingot::{ModelOptions, names};
use tabwriter::TabWriter;

#[derive(clap::Args)]
#[command(after_help = "MODEL may also be a FILE.ir that an earlier run wrote.")]
pub struct Args {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    options: VerifyOptions,
    /// Where to write a kernel that differs
    #[arg(short, long, value_name = "FILE.ir", default_value = "wrong-kernel.ir")]
    output: PathBuf,
}

pub fn run(Args { model, options, output }: Args) -> Result<()> {
    let path = Path::new(&model.compile.model);
    let is_module = path.extension().is_some_and(|extension| extension == "ir") && !path.is_dir();
    let subject = if is_module {
        Subject::from_module(super::opt::read_module(path)?, &model)?
    } else {
        Subject::from_model(&model)?
    };
    let Report { buckets, fault } = subject.verify(options)?;
    let Some(fault) = fault else { return print(&buckets) };
    if let Culprit::Kernel(kernel) = &fault.culprit
        && !is_module
    {
        let text =
            format!("; {fault}\n; The kernel is @f0. `ingot verify` runs this file.\n{}", kernel.reproducer);
        fs::write(&output, text).with_context(|| format!("{fault}\ncannot write {}", output.display()))?;
        tracing::info!("wrote the kernel to {}, which `ingot verify` can run", output.display());
    }
    bail!("{fault}")
}

fn print(buckets: &[Passed]) -> Result<()> {
    let mut out = TabWriter::new(io::stdout());
    let cell = |deviation: Option<Deviation>| deviation.map_or("-".to_owned(), |it| it.to_string());
    writeln!(out, "BUCKET\tCALLS\tWORST KERNEL\tLOGITS")?;
    for &Passed { bucket, calls, kernels, logits } in buckets {
        writeln!(out, "{}\t{calls}\t{}\t{}", names::bucket(bucket), cell(kernels), cell(logits))?;
    }
    writeln!(out, "Every bucket agrees with the interpreter.")?;
    Ok(out.flush()?)
}
