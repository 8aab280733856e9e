//! The supported architectures. Each is a layer, inside the decoder that they all share.

mod llama;
mod qwen3;
mod scope;

use anyhow::{Context, Result};
use ingot_ir::trace::Rotation;
use ingot_ir::{DType, Module, Tensor, Tracer};
use serde::Serialize;
use serde_json::Value;

use crate::Config;
use scope::Scope;

static FAMILIES: [Family; 2] = [llama::FAMILY, qwen3::FAMILY];

#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct Family {
    /// Its name in a config's `architectures`.
    pub architecture: &'static str,
    #[serde(skip)]
    model_type: &'static str,
    /// What transformers assumes for the keys that a config leaves out.
    #[serde(skip)]
    pub(crate) defaults: fn() -> Value,
    #[serde(skip)]
    layer: for<'t> fn(&Scope<'t>, Tensor<'t>, Rotation<'t>) -> Tensor<'t>,
}

impl Family {
    /// The family with this architecture or model type.
    pub(crate) fn named(name: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| [family.architecture, family.model_type].contains(&name)).with_context(
            || {
                let supported = FAMILIES.each_ref().map(|family| family.architecture).join(", ");
                format!("architecture `{name}` is not supported; the architectures are {supported}")
            },
        )
    }
}

pub fn trace(config: &Config, dtype: DType) -> Result<Module> {
    let tracer = Tracer::new(dtype);
    let model = Scope::new(&tracer, config, "model");
    let table = |name| tracer.weight(name, config.vocab_size, config.hidden_size);
    let embeddings = table("model.embed_tokens.weight");
    let rotation = tracer.rotation(&config.rope.frequencies(config.head_dim));

    let mut x = embeddings.gather(tracer.token_ids());
    for index in 0..config.num_hidden_layers {
        x = tracer.layer(|| (config.family.layer)(&model.at("layers").at(index), x, rotation));
    }
    let head = if config.tie_word_embeddings { embeddings } else { table("lm_head.weight") };
    tracer.finish(model.at("norm").rms_norm(x.output_rows()).logits(head))
}
