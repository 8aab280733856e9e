//! Phi-3, 3.5 and 4: Llama with its projections already merged.

use anyhow::Result;
use ingot_ir::Tensor;
use serde_json::{Value, json};

use crate::{Attention, Config, Family, Fields, Scope};

pub const FAMILY: Family = Family {
    architecture: "Phi3ForCausalLM",
    model_type: "phi3",
    defaults,
    adapt,
    model: |root| Ok(root.decoder(layer)),
};

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>, attention: Attention<'t>) -> Tensor<'t> {
    let Config { hidden_size, intermediate_size: inner, hidden_act, .. } = *layer.config;

    let (heads, normed) = (layer.at("self_attn"), layer.at("input_layernorm").rms_norm(x));
    let qkv = heads.at("qkv_proj").linear(normed, heads.qkv_widths().iter().sum(), false);
    let x = x + heads.attend(heads.split_heads(qkv), attention);

    let (mlp, normed) = (layer.at("mlp"), layer.at("post_attention_layernorm").rms_norm(x));
    let both = mlp.at("gate_up_proj").linear(normed, 2 * inner, false);
    let (gate, up) = (both.slice(0, inner), both.slice(inner, inner));
    x + mlp.at("down_proj").linear(hidden_act.apply(gate) * up, hidden_size, false)
}

/// Early checkpoints have other names for LongRoPE.
fn adapt(fields: &mut Fields) -> Result<()> {
    let mut rope: Fields = fields.first(&["rope_scaling", "rope_parameters"])?.unwrap_or_default();
    if let Some("su" | "yarn") = rope.first::<String>(&["rope_type", "type"])?.as_deref() {
        rope.set("rope_type", "longrope");
        fields.set("rope_scaling", rope);
    }
    Ok(())
}

fn defaults() -> Value {
    json!({
        "num_hidden_layers": 32,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "sliding_window": null,
    })
}
