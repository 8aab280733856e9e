//! `ingot serve`.

use anyhow::Result;
use ingot::server::{HttpOptions, Server};

use super::flags::LlmFlags;
use super::vllm_flags::VllmFlags;

#[derive(clap::Args)]
#[command(after_help = "Flags may also come from a YAML file, with --config FILE.")]
pub struct Args {
    #[command(flatten)]
    llm: LlmFlags,
    #[command(flatten)]
    http: HttpOptions,
    #[command(flatten)]
    vllm: VllmFlags,
}

pub fn run(args: Args) -> Result<()> {
    args.vllm.check()?;
    let server = Server::bind(args.http)?;
    args.llm.load()?.serve(server)
}
