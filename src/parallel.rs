//! What `--tensor-parallel-size` needs of the model, the machine and the other flags.

use anyhow::{Result, ensure};
use ingot_ir::Numerics;
use ingot_models::Config;
use ingot_runtime::artifact::Settings;
use ingot_runtime::cuda::{Gpu, Nccl};

use crate::ModelOptions;

/// Refuses what cannot start, before any weights are downloaded.
pub fn refuse_early(
    options: &ModelOptions,
    settings: &Settings,
    config: &Config,
    is_on_gpu: bool,
) -> Result<()> {
    let ranks = settings.tensor_parallel_size;
    if ranks == 1 {
        return Ok(());
    }
    ingot_passes::shard(&config.trace(settings.dtype)?, ranks)?;
    if is_on_gpu {
        // NCCL's order of summing depends on the size of the step.
        ensure!(
            settings.numerics == Numerics::Fast,
            "on GPUs, --tensor-parallel-size cannot go with --batch-invariant"
        );
        ensure!(
            options.speculative_config.is_none(),
            "on GPUs, --tensor-parallel-size cannot go with --speculative-config"
        );
        Gpu::require(ranks)?;
        Nccl::open()?;
    }
    Ok(())
}

/// For a tool that looks inside one executor.
pub fn refuse_ranks(tool: &str, ranks: usize) -> Result<()> {
    ensure!(ranks == 1, "{tool} needs --tensor-parallel-size 1, not {ranks}");
    Ok(())
}
