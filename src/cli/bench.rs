//! `ingot bench`: times a model's buckets.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use ingot::ir::Phase;
use ingot::runtime::bench;
use ingot::{ModelOptions, load};

const BUDGET: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Args {
    /// Time a full step of every bucket
    Steps {
        #[command(flatten)]
        model: ModelOptions,
        /// The tokens that each decode attends to
        #[arg(long, default_value_t = 256)]
        context: usize,
        /// The length of each prompt in a prefill
        #[arg(long, default_value_t = 1024)]
        prompt: usize,
        /// Write CSV instead of a table
        #[arg(long)]
        csv: bool,
    },
}

pub fn run(Args::Steps { model, context, prompt, csv }: Args) -> Result<()> {
    let mut executor = load(&model)?.executor;
    let capacity = executor.capacity().clone();
    let print = |cells: [String; 3]| {
        let line = if csv { cells.join(",") } else { cells.map(|cell| format!("{cell:>9}")).concat() };
        writeln!(io::stdout(), "{line}")
    };
    print(["method", "size", "ms"].map(String::from))?;
    for (index, bucket) in capacity.buckets.iter().enumerate() {
        let (method, context) =
            if bucket.phase == Phase::Decode { ("decode", context) } else { ("prefill", prompt) };
        let step = bench::full_step(&capacity, index, context)?;
        let time = bench::time(executor.as_mut(), &step, BUDGET)?;
        print([method.into(), step.tokens.len().to_string(), format!("{:.3}", time.as_secs_f64() * 1e3)])?;
    }
    Ok(())
}
