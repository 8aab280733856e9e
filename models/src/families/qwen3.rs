//! Dense Qwen3, which normalises each head of its queries and keys.

use ingot_ir::Tensor;
use serde_json::Value;

use super::qwen2;
use crate::{Attention, Family, Scope};

pub const FAMILY: Family = Family {
    architecture: "Qwen3ForCausalLM",
    model_type: "qwen3",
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
    let [q, k, v] = heads.queries_keys_values(layer.at("input_layernorm").rms_norm(x));
    let q = heads.at("q_norm").rms_norm_each_head(q);
    let k = heads.at("k_norm").rms_norm_each_head(k);
    x + heads.attend([q, k, v], attention)
}

fn defaults() -> Value {
    let mut defaults = qwen2::defaults();
    defaults["head_dim"] = 128.into();
    defaults
}
