//! Compiles and serves an architecture that Ingot does not have: `cargo run --example olmo2 -- MODEL`.

mod family;

use anyhow::Result;
use clap::Parser;
use ingot::server::{HttpOptions, Server};
use ingot::{Llm, ModelOptions, ServiceOptions};

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    http: HttpOptions,
}

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Args { mut model, http } = Args::parse();
    model.compile.families.push(&family::OLMO2);
    let server = Server::bind(http)?;
    Llm::with_options(&model, ServiceOptions::default())?.serve(server)
}
