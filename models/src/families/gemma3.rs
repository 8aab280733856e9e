//! Gemma 3's text model, which has a norm on each side of every block, and mostly sliding layers.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ingot_ir::{DType, Tensor};
use serde_json::{Value, json};

use crate::{Attention, Config, Family, Fields, Scope};

pub const FAMILY: Family =
    Family { architecture: "Gemma3ForCausalLM", model_type: "gemma3_text", defaults, adapt, model };

/// Only its text model runs.
pub const WITH_VISION: Family =
    Family { architecture: "Gemma3ForConditionalGeneration", model_type: "gemma3", ..FAMILY };

fn model<'t>(root: &Scope<'t>) -> Result<Tensor<'t>> {
    let Config { vocab_size, hidden_size, ref fields, .. } = *root.config;
    let scale = fields.positive("query_pre_attn_scalar")?.sqrt().recip();
    let model = root.at("model");
    let embeddings = model.at("embed_tokens").weight(vocab_size, hidden_size);
    let dtype = embeddings.ty().dtype;
    ensure!(dtype != DType::F16, "Gemma 3 overflows float16; pass --dtype bfloat16");

    let x = embeddings.gather(root.tracer.token_ids()) * dtype.round((hidden_size as f32).sqrt());
    let x = model
        .at("layers")
        .rotary_layers(x, |scope, x, attention| layer(scope, x, Attention { scale, ..attention }));
    Ok(root.logits(norm(model.at("norm"), x.output_rows(), hidden_size), embeddings))
}

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>, attention: Attention<'t>) -> Tensor<'t> {
    let Config { hidden_size, head_dim, .. } = *layer.config;
    let row_norm = |name, x| norm(layer.at(name), x, hidden_size);

    let heads = layer.at("self_attn");
    let [q, k, v] = heads.queries_keys_values(row_norm("input_layernorm", x));
    let [q, k] = [("q_norm", q), ("k_norm", k)].map(|(name, x)| norm(heads.at(name), x, head_dim));
    let x = x + row_norm("post_attention_layernorm", heads.attend([q, k, v], attention));

    let mixed = layer.at("mlp").gated_mlp(row_norm("pre_feedforward_layernorm", x));
    x + row_norm("post_feedforward_layernorm", mixed)
}

/// The checkpoint stores each weight less one.
fn norm<'t>(norm: Scope<'t>, x: Tensor<'t>, width: usize) -> Tensor<'t> {
    x.in_f32(|x| x.rms_norm(norm.weight(1, width).cast(DType::F32) + 1.0, norm.config.norm_eps))
}

fn adapt(fields: &mut Fields) -> Result<()> {
    fields.refuse("attn_logit_softcapping")?;
    fields.refuse("final_logit_softcapping")?;
    fields.only("use_bidirectional_attention", false)?;
    fields.alias("hidden_act", "hidden_activation");

    let mut by_layer: BTreeMap<String, Option<Fields>> = fields.get("rope_parameters")?.unwrap_or_default();
    let [full, sliding] = ["full_attention", "sliding_attention"]
        .map(|kind| by_layer.remove(kind).flatten().unwrap_or_default());
    let scaling: Fields = fields.get("rope_scaling")?.unwrap_or_default();
    let sliding_theta = json!({"rope_theta": fields.positive("rope_local_base_freq")?});
    fields.set("rope_scaling", scaling.with_defaults(&full.into()));
    fields.set("sliding_rope_parameters", sliding.with_defaults(&sliding_theta));
    Ok(())
}

fn defaults() -> Value {
    json!({
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "rope_local_base_freq": 10000,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": true,
    })
}
