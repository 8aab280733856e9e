//! OPT. Its 350m size normalises after each block, and has embeddings narrower than its layers.

use anyhow::Result;
use ingot_ir::Tensor;
use serde_json::{Value, json};

use crate::config::MAX_EXTENT;
use crate::{Attention, Config, Family, Fields, Scope, View};

pub const FAMILY: Family =
    Family { architecture: "OPTForCausalLM", model_type: "opt", defaults, adapt, model };

/// The table of positions begins with two rows for padding.
const POSITIONS: View = View::FromRow(2);

fn model<'t>(root: &Scope<'t>) -> Result<Tensor<'t>> {
    let Config { vocab_size, hidden_size, context, ref fields, .. } = *root.config;
    let embedding_size = fields.count_or("word_embed_proj_dim", MAX_EXTENT, hidden_size)?;
    let norm_first = fields.flag("do_layer_norm_before")?;
    let model = root.at("model.decoder");
    let project = |name, x: Tensor<'t>, width| {
        if x.ty().cols == width { x } else { model.at(name).linear(x, width, false) }
    };

    let embeddings = model.at("embed_tokens").weight(vocab_size, embedding_size);
    let positions = model.at("embed_positions").weight_as(POSITIONS, context, hidden_size);
    let x = project("project_in", embeddings.gather(root.tracer.token_ids()), hidden_size);
    let x = x + positions.gather(root.tracer.positions());
    let mut x = model.at("layers").layers(x, |scope, _, x| layer(scope, x, norm_first)).output_rows();
    if norm_first && !fields.flag("_remove_final_layer_norm")? {
        x = model.at("final_layer_norm").layer_norm(x);
    }
    Ok(root.logits(project("project_out", x, embedding_size), embeddings))
}

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>, norm_first: bool) -> Tensor<'t> {
    let Config { hidden_size, intermediate_size, hidden_act, attention_bias, mlp_bias, .. } = *layer.config;
    let residual = |norm, x: Tensor<'t>, block: &dyn Fn(Tensor<'t>) -> Tensor<'t>| {
        let norm = |x| layer.at(norm).layer_norm(x);
        if norm_first { x + block(norm(x)) } else { norm(x + block(x)) }
    };

    let x = residual("self_attn_layer_norm", x, &|x| {
        let heads = layer.at("self_attn");
        let attended = Attention::plain(layer.config).attend(heads.queries_keys_values(x));
        heads.at("out_proj").linear(attended, hidden_size, attention_bias)
    });
    residual("final_layer_norm", x, &|x| {
        let inner = layer.at("fc1").linear(x, intermediate_size, mlp_bias);
        layer.at("fc2").linear(hidden_act.apply(inner), hidden_size, mlp_bias)
    })
}

fn adapt(fields: &mut Fields) -> Result<()> {
    fields.only("layer_norm_elementwise_affine", true)?;
    fields.set("rms_norm_eps", 1e-5);
    fields.alias("intermediate_size", "ffn_dim");
    fields.alias("hidden_act", "activation_function");
    fields.alias("attention_bias", "enable_bias");
    fields.alias("mlp_bias", "enable_bias");
    Ok(())
}

fn defaults() -> Value {
    json!({
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "ffn_dim": 3072,
        "num_attention_heads": 12,
        "vocab_size": 50272,
        "max_position_embeddings": 2048,
        "activation_function": "relu",
        "do_layer_norm_before": true,
        "enable_bias": true,
        "tie_word_embeddings": true,
    })
}
