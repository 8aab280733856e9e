//! The supported architectures.

mod experts;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod mixtral;
mod opt;
mod phi3;
mod projection;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod scope;

use anyhow::{Context, Result};
use ingot_ir::Tensor;
use serde::Serialize;
use serde_json::Value;

use crate::Fields;
pub use experts::Mixture;
pub use scope::{Attention, Scope};

static FAMILIES: [Family; 11] = [
    gemma3::FAMILY,
    gemma3::WITH_VISION,
    gpt2::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    opt::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
];

/// An architecture: how to read its config, and what it computes.
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct Family {
    /// Its name in a config's `architectures`.
    pub architecture: &'static str,
    /// Identifies a config that has no `architectures`.
    #[serde(skip)]
    pub model_type: &'static str,
    /// What transformers assumes for the keys that a config leaves out. `sliding_window` and
    /// `partial_rotary_factor` are refused unless they are among these.
    #[serde(skip)]
    pub defaults: fn() -> Value,
    /// Restates the config under the keys that [`Config`](crate::Config) reads, and refuses what the model
    /// does not compute.
    #[serde(skip)]
    pub adapt: fn(&mut Fields) -> Result<()>,
    /// Traces the logits, given the checkpoint's outermost module.
    #[serde(skip)]
    pub model: for<'t> fn(&Scope<'t>) -> Result<Tensor<'t>>,
}

impl Family {
    /// The first family with this architecture or model type, among `own` and then Ingot's.
    pub(crate) fn named(name: &str, own: &[&'static Self]) -> Result<&'static Self> {
        let all = || own.iter().copied().chain(&FAMILIES);
        all().find(|family| [family.architecture, family.model_type].contains(&name)).with_context(|| {
            let supported = Vec::from_iter(all().map(|family| family.architecture)).join(", ");
            format!("architecture `{name}` is not supported; the architectures are {supported}")
        })
    }
}
