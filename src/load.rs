//! From a model or an artifact to an executor that is ready to run.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ingot_ir::launch::DeviceCode;
use ingot_models::{Config, Weights};
use ingot_runtime::artifact::{Artifact, Header, Inputs};
use ingot_runtime::cpu::CpuExecutor;
use ingot_runtime::cuda::{CudaExecutor, Gpu, Link};
use ingot_runtime::step::{Executor, PoolOptions};
use serde_json::json;

use crate::compile::{BUILD, Compilation, graph_digest, read_config};
use crate::device::Opened;
use crate::source::{Source, artifact_path};
use crate::timing::timed;
use crate::{LoadFormat, ModelOptions, parallel, settings, speculation};

pub struct Loaded {
    pub executor: Box<dyn Executor>,
    /// Holds the model's config, tokenizer and chat template.
    pub folder: PathBuf,
    /// What clients call the model.
    pub name: String,
}

/// All that an executor is made from.
pub(crate) struct Prepared {
    pub device: Opened,
    pub artifact: Artifact,
    pub config: Config,
    pub weights: Arc<Weights>,
    pub pool: PoolOptions,
    pub folder: PathBuf,
}

/// Loads a model, compiling it on a cache miss, or an artifact, which is never compiled.
pub fn load(options: &ModelOptions) -> Result<Loaded> {
    let (target, draft) = match &options.speculative_config {
        Some(config) => speculation::prepare(options, config)?,
        None => (Prepared::new(options)?, None),
    };
    let folder = target.folder.clone();
    let executor = timed("loaded the model", || match &options.speculative_config {
        Some(config) => speculation::start(target, draft, config),
        None => target.start(),
    })?;
    Ok(Loaded { executor, folder, name: options.compile.model.clone() })
}

impl Prepared {
    pub fn new(options: &ModelOptions) -> Result<Self> {
        let flags = &options.compile;
        let given = artifact_path(&flags.model)
            .map(|path| timed("read the artifact", || Artifact::read(path, BUILD)));
        let given = given.transpose()?;
        let header = given.as_ref().map(|artifact| &artifact.header);
        let source = Source::new(flags, header)?;

        // Whatever can be refused from the config alone is refused before any large download.
        let mut config = read_config(&source, flags, header)?;
        let pool = pool_options(options, &config)?;
        if let Some(header) = header {
            settings::refuse_conflicts(&header.settings, flags, &config)?;
            refuse_other_config(header, &config, &source.model.name)?;
        }
        let device = Opened::new(options, header)?;
        let settings = match header {
            Some(header) => header.settings.clone(),
            None => settings::with_flags(&settings::defaults(&config, &device.target()?), flags),
        };
        parallel::refuse_early(options, &settings, &config, device.gpu.is_some())?;
        let (folder, weights) =
            timed("opened the checkpoint", || open_weights(&source, options.load_format))?;

        let artifact = match given {
            Some(artifact) => artifact,
            None => timed("got the compiled model", || {
                untie_if_stored_apart(&mut config, &weights);
                Compilation::settled(config.clone(), settings, source.model)?.run()
            })?,
        };
        weights.check(&artifact.plan.weights).with_context(|| format!("cannot load {}", folder.display()))?;
        Ok(Self { device, artifact, config, weights: Arc::new(weights), pool, folder })
    }

    pub fn start(self) -> Result<Box<dyn Executor>> {
        let (device, plan, weights, pool) = (&self.device, &self.artifact.plan, &self.weights, self.pool);
        Ok(match (plan.ranks(), &device.gpu) {
            (1, _) => device.start(self.artifact.plan, self.artifact.code, weights, pool)?,
            (_, None) => Box::new(CpuExecutor::ranks(plan, weights, pool)?),
            (ranks, Some(_)) => {
                let links = timed("connected the GPUs", || Link::over_nccl(Gpu::open_several(ranks)?))?;
                Box::new(CudaExecutor::ranks(links, plan, self.code()?, weights, pool, device.launch)?)
            }
        })
    }

    pub fn code(&self) -> Result<&DeviceCode> {
        self.artifact.code.as_ref().context("the artifact has no GPU kernels")
    }
}

pub(crate) fn pool_options(options: &ModelOptions, config: &Config) -> Result<PoolOptions> {
    let &ModelOptions { gpu_memory_utilization, kv_cache_memory_bytes: bytes, .. } = options;
    let context = options.max_model_len.unwrap_or(config.context);
    ensure!(
        (1..=config.context).contains(&context),
        "--max-model-len is {context}, but must be from 1 to the model's `max_position_embeddings` ({})",
        config.context
    );
    ensure!(
        gpu_memory_utilization > 0.0 && gpu_memory_utilization <= 1.0,
        "--gpu-memory-utilization is {gpu_memory_utilization}, but must be above 0 and at most 1"
    );
    Ok(PoolOptions { context, bytes, gpu_memory_utilization, poison: options.poison_memory })
}

/// Weights of the right shapes can still belong to another function, as when only the RoPE base differs.
fn refuse_other_config(artifact: &Header, config: &Config, model: &str) -> Result<()> {
    let changed = artifact.inputs.within("config")?.differences(&Inputs::of(config)?).join(", ");
    ensure!(
        changed.is_empty(),
        "the artifact was compiled for another config than {model}'s: they differ in {changed}"
    );
    // The keys that only one family reads show only in the graph.
    let graph = json!({"graph": graph_digest(&config.trace(artifact.settings.dtype)?)});
    ensure!(
        !artifact.inputs.differences(&Inputs::of(&graph)?).iter().any(|input| input == "graph"),
        "the artifact was compiled for another config than {model}'s: they differ in the traced graph"
    );
    Ok(())
}

fn open_weights(source: &Source, format: LoadFormat) -> Result<(PathBuf, Weights)> {
    match format {
        LoadFormat::Auto => {
            let folder = source.with_weights()?;
            Weights::open(&folder).map(|weights| (folder, weights))
        }
        LoadFormat::Dummy => Ok((source.with_text()?, Weights::dummy())),
    }
}

/// Like transformers, believes the tensors over the config.
fn untie_if_stored_apart(config: &mut Config, weights: &Weights) {
    if config.tie_word_embeddings && weights.has_own_head() {
        tracing::warn!("the config ties the LM head to the embeddings, but they differ; keeping both");
        config.tie_word_embeddings = false;
    }
}
