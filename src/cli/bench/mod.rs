//! `ingot bench`: times a model's buckets, or kernels on their own.

mod attention;
mod chain;
mod gemm;
mod steps;

use std::io::{self, Write};

use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    subject: Subject,
    /// Write CSV instead of a table
    #[arg(long, global = true)]
    csv: bool,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Time a full step of every bucket of a model
    Steps(Box<steps::Args>),
    /// Time matmuls, each with a residual epilogue, in a chain on the GPU
    Gemm(gemm::Args),
    /// Time paged attention, with its KV write, in a chain on the GPU
    Attention(attention::Args),
}

pub fn run(Args { subject, csv }: Args) -> Result<()> {
    let table = Table { csv };
    match subject {
        Subject::Steps(args) => steps::run(&args, table),
        Subject::Gemm(args) => gemm::run(&args, table),
        Subject::Attention(args) => attention::run(&args, table),
    }
}

/// Prints each row as soon as it is measured.
#[derive(Clone, Copy)]
struct Table {
    csv: bool,
}

impl Table {
    fn row(self, cells: &[&dyn ToString]) -> io::Result<()> {
        let cells = cells.iter().map(|cell| cell.to_string());
        let line = if self.csv {
            Vec::from_iter(cells).join(",")
        } else {
            cells.map(|cell| format!("{cell:>12}")).collect()
        };
        writeln!(io::stdout(), "{line}")
    }
}

/// Reads sizes such as `32x1024`.
fn parse_sizes<const N: usize>(text: &str) -> Result<[usize; N], String> {
    const LARGEST: usize = 1 << 20;
    let size = |size: &str| size.parse().ok().filter(|size| (1..=LARGEST).contains(size));
    let sizes: Option<Vec<usize>> = text.split('x').map(size).collect();
    sizes
        .and_then(|sizes| sizes.try_into().ok())
        .ok_or(format!("expected {N} sizes from 1 to {LARGEST}, joined by `x`"))
}

fn percent(limit_ns: f64, ns: f64) -> String {
    format!("{:.1}", 100.0 * limit_ns / ns)
}
