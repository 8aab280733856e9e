//! The command line. Results go to standard output, and progress to standard error.

mod arguments;
mod batch;
mod bench;
mod cache;
mod chat;
mod compile;
mod explain;
mod flags;
mod generate;
mod opt;
mod serve;
mod verify;
mod vllm_flags;

use std::io::{self, Write};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// A compiler and server for language models
#[derive(Parser)]
#[command(name = "ingot", version, args_override_self = true)]
enum Command {
    /// Serve a model behind the OpenAI API
    Serve(serve::Args),
    /// Complete prompts, or a file of requests
    Generate(generate::Args),
    /// Talk to a model in the terminal
    Chat(chat::Args),
    /// Build a model's artifact, with no GPU and no weights
    Compile(compile::Args),
    /// Show what was fused in each bucket and why, and what the model needs of a card
    Explain(explain::Args),
    /// Check every bucket against the interpreter, and name the first kernel that differs
    Verify(verify::Args),
    /// Run compiler passes on IR text
    Opt(opt::Args),
    /// Time a model's steps, or kernels on their own
    Bench(bench::Args),
    /// List or prune the compile cache
    #[command(subcommand)]
    Cache(cache::Action),
    /// Print a shell's completion script
    Completions { shell: Shell },
}

pub fn run() -> Result<()> {
    match Command::parse_from(arguments::expand(std::env::args_os())?) {
        Command::Serve(args) => serve::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Compile(args) => compile::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Opt(args) => opt::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Cache(action) => cache::run(action),
        Command::Completions { shell } => print_completions(shell),
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "ingot", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
