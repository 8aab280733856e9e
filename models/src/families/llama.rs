//! Llama 2 and 3, and the models that share their layout, such as SmolLM2.

use ingot_ir::Tensor;
use serde_json::{Value, json};

use crate::{Attention, Family, Scope};

pub const FAMILY: Family = Family {
    architecture: "LlamaForCausalLM",
    model_type: "llama",
    defaults,
    adapt: |_| Ok(()),
    model: |root| Ok(root.decoder(layer)),
};

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>, attention: Attention<'t>) -> Tensor<'t> {
    let x = attend(layer, x, attention);
    x + layer.at("mlp").gated_mlp(layer.at("post_attention_layernorm").rms_norm(x))
}

/// The first half of a layer.
pub fn attend<'t>(layer: &Scope<'t>, x: Tensor<'t>, attention: Attention<'t>) -> Tensor<'t> {
    let heads = layer.at("self_attn");
    let qkv = heads.queries_keys_values(layer.at("input_layernorm").rms_norm(x));
    x + heads.attend(qkv, attention)
}

fn defaults() -> Value {
    json!({
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    })
}
