//! Dense Qwen3, which normalises each head of its queries and keys.

use ingot_ir::Tensor;
use ingot_ir::trace::Rotation;
use serde_json::{Value, json};

use super::{Family, Scope};

pub const FAMILY: Family = Family { architecture: "Qwen3ForCausalLM", model_type: "qwen3", defaults, layer };

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>, rotation: Rotation<'t>) -> Tensor<'t> {
    let attention = layer.at("self_attn");
    let [q, k, v] = attention.queries_keys_values(layer.at("input_layernorm").rms_norm(x));
    let q = attention.at("q_norm").rms_norm_each_head(q);
    let k = attention.at("k_norm").rms_norm_each_head(k);
    let x = x + attention.attend([q, k, v], rotation);
    x + layer.at("mlp").gated_mlp(layer.at("post_attention_layernorm").rms_norm(x))
}

fn defaults() -> Value {
    json!({
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "use_sliding_window": false,
        "sliding_window": 4096,
        "max_window_layers": 28,
    })
}
