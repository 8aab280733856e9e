//! From a model to an artifact, through the compile cache.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use anyhow::Result;
use ingot_codegen::{Builder, Nvrtc};
use ingot_ir::{Bucket, DType, Module, Plan, Target};
use ingot_models::Config;
use ingot_passes::{Options, Watcher};
use ingot_runtime::artifact::{
    Artifact, FORMAT, Header, Inputs, Miss, ModelName, Settings, cache_dir, digest,
};
use ingot_runtime::cuda::Gpu;
use serde::Serialize;

use crate::source::{Source, artifact_path};
use crate::timing::timed;
use crate::tune::choices;
use crate::{CompileOptions, compile_cache, settings};

/// The version of Ingot, and a hash of its compiler's source.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("INGOT_SOURCE_HASH"));

/// Everything that the compiler reads. The config and type add nothing to the graph, but let a change be named.
#[derive(Serialize)]
struct CompilerInput<'a> {
    config: &'a Config,
    dtype: DType,
    graph: String,
    /// Those that are switched off.
    passes: &'a BTreeSet<String>,
    tuning: &'a BTreeMap<String, String>,
    #[serde(flatten)]
    options: &'a Options,
}

/// A model and the settings to compile it with.
#[derive(Clone)]
pub struct Compilation {
    pub config: Config,
    pub settings: Settings,
    pub model: ModelName,
}

/// Compiles a model, or takes it from the cache. Needs no GPU, and reads no weights.
///
/// `target` defaults to this machine's GPU, or to the CPU if it has none. Given an artifact of any release,
/// this compiles its model again for its target and with its settings, except where told otherwise.
pub fn compile(options: &CompileOptions, target: Option<Target>) -> Result<Artifact> {
    Compilation::new(options, target)?.run()
}

impl Compilation {
    /// Settles what [`compile()`] would build, so that it can be changed first.
    pub fn new(options: &CompileOptions, target: Option<Target>) -> Result<Self> {
        let old = artifact_path(&options.model).map(Header::read).transpose()?;
        let source = Source::new(options, old.as_ref())?;
        let config = read_config(&source, options, old.as_ref())?;
        let base = match (old, target) {
            (Some(old), None) => old.settings,
            (Some(old), Some(target)) => settings::with_target(old.settings, &target),
            (None, Some(target)) => settings::defaults(&config, &target),
            (None, None) if Gpu::is_present() => settings::defaults(&config, &Gpu::open()?.target()?),
            (None, None) => settings::defaults(&config, &Target::CPU),
        };
        Self::settled(config, settings::with_flags(&base, options), source.model)
    }

    /// Completes `settings` with the config's quantisation, and with any tuning that is stored.
    pub(crate) fn settled(config: Config, settings: Settings, model: ModelName) -> Result<Self> {
        Self { settings: settings::with_quantisation(settings, &config), config, model }.with_stored_tuning()
    }

    /// Takes the artifact from the cache, or builds it and leaves it there.
    pub fn run(&self) -> Result<Artifact> {
        let (cache, inputs) = (compile_cache()?, self.inputs()?);
        let mut artifact = match cache.get(BUILD, &inputs).and_then(unless_nvrtc_changed) {
            Ok(artifact) => {
                tracing::info!("compile cache hit: {self}");
                artifact
            }
            Err(miss) => {
                tracing::info!("compile cache miss ({miss}): {self}");
                let artifact = self.build(inputs)?;
                if let Err(error) = cache.put(&artifact) {
                    tracing::warn!("the next start will compile again: {error:#}");
                }
                artifact
            }
        };
        (artifact.header.model, artifact.header.settings) = (Some(self.model.clone()), self.settings.clone());
        Ok(artifact)
    }

    pub(crate) fn target(&self) -> Result<Target> {
        self.settings.target.parse()
    }

    pub(crate) fn trace(&self) -> Result<Module> {
        self.config.trace(self.settings.dtype)
    }

    /// Runs the passes, for the settings' own buckets unless others are given.
    pub(crate) fn plan(&self, buckets: Option<Vec<Bucket>>, watch: Watcher) -> Result<Plan> {
        let own = settings::pass_options(&self.settings)?;
        let buckets = buckets.unwrap_or(own.buckets);
        let variants = buckets.iter().map(|&bucket| choices::variant(&self.settings.tuned, bucket)).collect();
        self.plan_with(&Options { buckets, variants, ..own }, watch)
    }

    pub(crate) fn plan_with(&self, options: &Options, watch: Watcher) -> Result<Plan> {
        ingot_passes::compile_without(&self.trace()?, options, &settings::passes_off(&self.settings)?, watch)
    }

    fn inputs(&self) -> Result<Inputs> {
        Inputs::of(&CompilerInput {
            options: &settings::pass_options(&self.settings)?,
            config: &self.config,
            dtype: self.settings.dtype,
            graph: graph_digest(&self.trace()?),
            passes: &self.settings.without,
            tuning: &self.settings.tuned,
        })
    }

    fn build(&self, inputs: Inputs) -> Result<Artifact> {
        let (target, settings) = (self.target()?, self.settings.clone());
        let mut header =
            Header { format: FORMAT, build: BUILD.into(), model: None, settings, inputs, nvrtc: None };
        let plan = timed("ran the passes", || self.plan(None, &|_, _| {}))?;
        let Some(sm) = target.sm else { return Ok(Artifact { header, plan, code: None }) };
        let nvrtc = Nvrtc::find(&cache_dir())?;
        header.nvrtc = Some(nvrtc.version().to_owned());
        let generated = choices::generate(&self.settings.tuned, &plan, &target)?;
        let mut codes = timed("compiled the kernels", || Builder::new(&nvrtc, sm).build(vec![generated]))?;
        Ok(Artifact { header, plan, code: codes.pop() })
    }
}

impl Display for Compilation {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(
            f,
            "{} in {} for {}",
            self.config.family.architecture, self.settings.dtype, self.settings.target
        )?;
        match self.settings.tensor_parallel_size {
            1 => Ok(()),
            ranks => write!(f, ", as each of {ranks} ranks"),
        }
    }
}

/// The model's config, quantised as the options or an artifact ask.
pub(crate) fn read_config(
    source: &Source,
    options: &CompileOptions,
    artifact: Option<&Header>,
) -> Result<Config> {
    let mut config = Config::read_with(source.with_config()?, &options.families)?;
    settings::quantise(&mut config, options, artifact.map(|header| &header.settings))?;
    Ok(config)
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
