//! `ingot serve`.

use anyhow::Result;
use ingot::server::{HttpOptions, Server};
use tokio::signal::unix::{SignalKind, signal};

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
    let llm = args.llm.load()?;

    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let shutdown = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        server.run(llm.service().clone(), shutdown).await
    });
    runtime.shutdown_background();
    result
}
