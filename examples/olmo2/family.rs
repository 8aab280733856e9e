//! OLMo 2, which normalises the output of each block, and its queries and keys across all their heads.

use ingot::ir::Tensor;
use ingot::models::{Attention, Family, Scope};
use serde_json::json;

pub static OLMO2: Family = Family {
    architecture: "Olmo2ForCausalLM",
    model_type: "olmo2",
    defaults: || json!({"rms_norm_eps": 1e-5}),
    adapt: |_| Ok(()),
    model: |root| Ok(root.decoder(layer)),
};

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>, attention: Attention<'t>) -> Tensor<'t> {
    let heads = layer.at("self_attn");
    let [q, k, v] = heads.queries_keys_values(x);
    let qkv = [heads.at("q_norm").rms_norm(q), heads.at("k_norm").rms_norm(k), v];
    let x = x + layer.at("post_attention_layernorm").rms_norm(heads.attend(qkv, attention));
    x + layer.at("post_feedforward_layernorm").rms_norm(layer.at("mlp").gated_mlp(x))
}
