//! Qwen3 with a mixture of experts in place of its MLPs.

use anyhow::Result;
use ingot_ir::Tensor;
use serde_json::{Value, json};

use super::qwen3;
use crate::{Family, Fields, Mixture, Scope};

pub const FAMILY: Family =
    Family { architecture: "Qwen3MoeForCausalLM", model_type: "qwen3_moe", defaults, adapt, model };

fn model<'t>(root: &Scope<'t>) -> Result<Tensor<'t>> {
    let (mixture, fields) = (Mixture::read(root.config)?, &root.config.fields);
    let period = fields.count_or("decoder_sparse_step", usize::MAX, 1)?;
    let dense: Vec<usize> = fields.get("mlp_only_layers")?.unwrap_or_default();
    let is_sparse = |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&layer);
    Ok(root.decoder(|layer, x, attention| {
        let x = qwen3::attend(layer, x, attention);
        let (mlp, normed) = (layer.at("mlp"), layer.at("post_attention_layernorm").rms_norm(x));
        x + if layer.number().is_some_and(is_sparse) {
            mlp.mixture(normed, mixture)
        } else {
            mlp.gated_mlp(normed)
        }
    }))
}

fn adapt(fields: &mut Fields) -> Result<()> {
    // A window is for every layer or none.
    fields.set("max_window_layers", 0);
    Ok(())
}

fn defaults() -> Value {
    json!({
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "use_sliding_window": false,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    })
}
