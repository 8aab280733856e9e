//! Mixtral: Mistral with a mixture of experts in place of each MLP.

use anyhow::Result;
use ingot_ir::Tensor;
use serde_json::{Value, json};

use super::{llama, mistral};
use crate::{Family, Fields, Mixture, Scope};

pub const FAMILY: Family =
    Family { architecture: "MixtralForCausalLM", model_type: "mixtral", defaults, adapt: |_| Ok(()), model };

fn model<'t>(root: &Scope<'t>) -> Result<Tensor<'t>> {
    let mixture = Mixture { normalise: true, projections: ["w1", "w3", "w2"], ..Mixture::read(root.config)? };
    Ok(root.decoder(|layer, x, attention| {
        let x = llama::attend(layer, x, attention);
        x + layer.at("block_sparse_moe").mixture(layer.at("post_attention_layernorm").rms_norm(x), mixture)
    }))
}

fn defaults() -> Value {
    let own = json!({
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": null,
    });
    Fields::default().with_defaults(&own).with_defaults(&mistral::defaults()).into()
}
