mod cli;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

fn main() -> ExitCode {
    start_logging();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output has seen enough, as with `| head`.
        Err(error)
            if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// `RUST_LOG` overrides the default: Ingot's own progress, and only errors from libraries.
fn start_logging() {
    let chosen = std::env::var("RUST_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter =
        chosen.unwrap_or_else(|| Targets::new().with_default(Level::ERROR).with_target("ingot", Level::INFO));
    let format = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry().with(format.with_ansi(io::stderr().is_terminal())).with(filter).init();
}
