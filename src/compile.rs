//! From a model to an artifact, through the compile cache.

use anyhow::Result;
use ingot_codegen::Nvrtc;
use ingot_ir::{DType, Module, Target};
use ingot_models::Config;
use ingot_runtime::artifact::{Artifact, Cache, FORMAT, Header, Inputs, Miss, Settings, cache_dir, digest};
use ingot_runtime::cuda::Gpu;
use serde::Serialize;

use crate::source::{Source, artifact_path};
use crate::timing::timed;
use crate::{CompileOptions, settings};

/// The version of Ingot, and a hash of its compiler's source.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("INGOT_SOURCE_HASH"));

/// Everything that the compiler reads. The config and type add nothing to the graph, but let a change be named.
#[derive(Serialize)]
struct CompilerInput<'a> {
    config: &'a Config,
    dtype: DType,
    graph: String,
    #[serde(flatten)]
    options: &'a ingot_passes::Options,
}

/// Compiles a model, or takes it from the cache. Needs no GPU, and reads no weights.
///
/// `target` defaults to this machine's GPU, or to the CPU if it has none. Given an artifact of any release,
/// this compiles its model again for its target and with its settings, except where told otherwise.
pub fn compile(options: &CompileOptions, target: Option<Target>) -> Result<Artifact> {
    let old = artifact_path(&options.model).map(Header::read).transpose()?;
    let source = Source::new(options, old.as_ref())?;
    let config = Config::read_with(source.with_config()?, &options.families)?;
    let base = match (old, target) {
        (Some(old), None) => old.settings,
        (Some(old), Some(target)) => Settings { target: target.to_string(), ..old.settings },
        (None, Some(target)) => settings::defaults(&config, &target),
        (None, None) if Gpu::is_present() => settings::defaults(&config, &Gpu::open()?.target()?),
        (None, None) => settings::defaults(&config, &Target::CPU),
    };
    let mut artifact = compile_cached(&config, settings::with_flags(&base, options))?;
    artifact.header.model = Some(source.model);
    Ok(artifact)
}

pub(crate) fn compile_cached(config: &Config, settings: Settings) -> Result<Artifact> {
    let options = settings::pass_options(&settings)?;
    let module = config.trace(settings.dtype)?;
    let inputs = Inputs::of(&CompilerInput {
        config,
        dtype: settings.dtype,
        graph: graph_digest(&module),
        options: &options,
    })?;
    let cache = Cache::new(cache_dir().join("artifacts"));
    let subject = format!("{} in {} for {}", config.family.architecture, settings.dtype, settings.target);
    match cache.get(BUILD, &inputs).and_then(unless_nvrtc_changed) {
        Ok(artifact) => {
            tracing::info!("compile cache hit: {subject}");
            Ok(Artifact { header: Header { settings, ..artifact.header }, ..artifact })
        }
        Err(miss) => {
            tracing::info!("compile cache miss ({miss}): {subject}");
            let header = Header {
                format: FORMAT,
                build: BUILD.to_owned(),
                model: None,
                settings,
                inputs,
                nvrtc: None,
            };
            let artifact = build(&module, &options, header)?;
            if let Err(error) = cache.put(&artifact) {
                tracing::warn!("the next start will compile again: {error:#}");
            }
            Ok(artifact)
        }
    }
}

pub(crate) fn graph_digest(module: &Module) -> String {
    digest(&module.to_string())
}

/// An entry serves a machine that has no NVRTC, but gives way to a version that the user installed.
fn unless_nvrtc_changed(entry: Artifact) -> Result<Artifact, Miss> {
    let is_outdated = |version: &String| Nvrtc::installed().is_some_and(|nvrtc| nvrtc.version() != version);
    if entry.header.nvrtc.as_ref().is_some_and(is_outdated) {
        return Err(Miss::Changed(vec!["NVRTC".to_owned()]));
    }
    Ok(entry)
}

fn build(module: &Module, options: &ingot_passes::Options, header: Header) -> Result<Artifact> {
    let plan = timed("ran the passes", || ingot_passes::compile(module, options))?;
    if options.target.sm.is_none() {
        return Ok(Artifact { header, plan, code: None });
    }
    let nvrtc = Nvrtc::find(&cache_dir())?;
    let code = timed("compiled the kernels", || ingot_codegen::compile(&plan, &options.target, &nvrtc))?;
    Ok(Artifact {
        header: Header { nvrtc: Some(nvrtc.version().to_owned()), ..header },
        plan,
        code: Some(code),
    })
}
