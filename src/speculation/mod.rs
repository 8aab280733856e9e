//! Loads a model to speculate, with its draft model if it has one.

mod config;
mod vocabulary;

use anyhow::{Context, Result, ensure};
use ingot_ir::Numerics;
use ingot_runtime::cuda::{CudaExecutor, CudaSpeculator, Footprint, LaunchOptions, Role};
use ingot_runtime::speculation::{Costs, HostSpeculator, Method, Speculation};
use ingot_runtime::step::{Executor, PoolOptions};

use self::config::DraftSource;
pub use self::config::SpeculativeConfig;
use crate::load::Prepared;
use crate::source::artifact_path;
use crate::{CompileOptions, Device, ModelOptions};

/// The target model, and the draft model if there is one.
pub fn prepare(options: &ModelOptions, config: &SpeculativeConfig) -> Result<(Prepared, Option<Prepared>)> {
    let (target, draft) = match &config.source {
        DraftSource::Lookup(_) => (Prepared::new(options)?, None),
        DraftSource::Model { name, revision } => {
            let flags = CompileOptions { revision: revision.clone(), ..options.compile.beside(name) };
            vocabulary::refuse_another(&options.compile, &flags)?;
            let mut target = Prepared::new(options)?;
            let mut draft = prepare_draft(flags, options, &target).context("cannot load the draft model")?;
            share_pool(&mut target, &mut draft)?;
            (target, Some(draft))
        }
    };
    ensure!(
        target.device.gpu.is_none() || target.artifact.plan.numerics == Numerics::Fast,
        "on a GPU, --speculative-config cannot go with --batch-invariant"
    );
    let outputs = target.artifact.header.settings.max_num_seqs;
    if outputs <= config.most_drafts {
        tracing::warn!("each draft counts as a sequence, so --max-num-seqs allows only {}", outputs - 1);
    }
    Ok((target, draft))
}

/// It runs on the target's device. Unless it is an artifact, it is compiled with the target's type and limits.
fn prepare_draft(mut flags: CompileOptions, options: &ModelOptions, target: &Prepared) -> Result<Prepared> {
    if artifact_path(&flags.model).is_none() {
        let settings = &target.artifact.header.settings;
        flags.dtype = options.compile.dtype;
        flags.max_num_batched_tokens = Some(settings.max_num_batched_tokens);
        flags.max_num_seqs = Some(settings.max_num_seqs);
        flags.cudagraph_capture_sizes.clone_from(&settings.cudagraph_capture_sizes);
    }
    let device = if target.device.gpu.is_some() { Device::Cuda } else { Device::Cpu };
    let mut draft =
        Prepared::new(&ModelOptions { compile: flags, device, max_model_len: None, ..options.clone() })?;
    draft.pool.context = draft.pool.context.min(target.pool.context);
    Ok(draft)
}

/// Gives the two models as many pages each, out of what one would have had.
fn share_pool(target: &mut Prepared, draft: &mut Prepared) -> Result<()> {
    let footprint = |model: &Prepared| {
        anyhow::Ok(Footprint::new(&model.artifact.plan, model.code()?, model.pool.context))
    };
    let bytes = match (&target.device.gpu, target.pool.bytes) {
        (Some(gpu), _) => gpu.pool_bytes(&[footprint(target)?, footprint(draft)?], target.pool)?,
        (None, Some(bytes)) => bytes,
        (None, None) => return Ok(()),
    };
    let pages = bytes / (target.artifact.plan.page_bytes() + draft.artifact.plan.page_bytes()).max(1);
    for model in [target, draft] {
        model.pool = PoolOptions { bytes: Some(pages * model.artifact.plan.page_bytes()), ..model.pool };
    }
    Ok(())
}

pub fn start(
    target: Prepared,
    draft: Option<Prepared>,
    config: &SpeculativeConfig,
) -> Result<Box<dyn Executor>> {
    let costs = if target.device.gpu.is_some() { Costs::GPU } else { Costs::CPU };
    let costs =
        draft.as_ref().map_or(costs, |draft| costs.with_draft(&target.artifact.plan, &draft.artifact.plan));
    let speculation = |draft: Option<&dyn Executor>| {
        let method = match &config.source {
            DraftSource::Lookup(lengths) => Method::Lookup(lengths.clone()),
            DraftSource::Model { .. } => {
                Method::Model(draft.context("there is no draft model")?.capacity().clone())
            }
        };
        anyhow::Ok(Speculation { method, most_drafts: config.most_drafts, costs })
    };
    let Some(gpu) = target.device.gpu.clone() else {
        let (target, draft) = (target.start()?, draft.map(Prepared::start).transpose()?);
        let speculation = speculation(draft.as_deref())?;
        return Ok(Box::new(HostSpeculator::new(target, draft, speculation)));
    };
    let start = |role, model: Prepared| {
        let (plan, launch) = (&model.artifact.plan, LaunchOptions { settles: true, ..model.device.launch });
        CudaExecutor::in_role(role, gpu.clone(), plan, model.code()?, &model.weights, model.pool, launch)
    };
    let target = start(Role::Target, target)?;
    let draft = draft.map(|draft| start(target.draft_role(config.most_drafts), draft)).transpose()?;
    let speculation = speculation(draft.as_ref().map(|draft| draft as &dyn Executor))?;
    Ok(Box::new(CudaSpeculator::new(target, draft, speculation)?))
}
