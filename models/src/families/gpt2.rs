//! GPT-2: learned positions, layer norms, and projections that are stored transposed.

use anyhow::Result;
use ingot_ir::Tensor;
use serde_json::{Value, json};

use crate::{Attention, Config, Family, Fields, Scope, View};

pub const FAMILY: Family =
    Family { architecture: "GPT2LMHeadModel", model_type: "gpt2", defaults, adapt, model };

fn model<'t>(root: &Scope<'t>) -> Result<Tensor<'t>> {
    let Config { vocab_size, hidden_size, context, .. } = *root.config;
    let model = root.at("transformer");
    let embeddings = model.at("wte").weight(vocab_size, hidden_size);
    let positions = model.at("wpe").weight(context, hidden_size);
    let x = embeddings.gather(root.tracer.token_ids()) + positions.gather(root.tracer.positions());
    let x = model.at("h").layers(x, |scope, _, x| layer(scope, x));
    Ok(root.logits(model.at("ln_f").layer_norm(x.output_rows()), embeddings))
}

fn layer<'t>(layer: &Scope<'t>, x: Tensor<'t>) -> Tensor<'t> {
    let Config { hidden_size, intermediate_size, hidden_act, .. } = *layer.config;
    let linear = |name, x: Tensor<'t>, width| {
        let module = layer.at(name);
        x.linear(module.weight_as(View::Transposed, width, x.ty().cols)) + module.bias(width)
    };

    let qkv = linear("attn.c_attn", layer.at("ln_1").layer_norm(x), 3 * hidden_size);
    let attended = Attention::plain(layer.config).attend(layer.split_heads(qkv));
    let x = x + linear("attn.c_proj", attended, hidden_size);

    let inner = linear("mlp.c_fc", layer.at("ln_2").layer_norm(x), intermediate_size);
    x + linear("mlp.c_proj", hidden_act.apply(inner), hidden_size)
}

fn adapt(fields: &mut Fields) -> Result<()> {
    fields.only("scale_attn_weights", true)?;
    fields.only("scale_attn_by_inverse_layer_idx", false)?;
    fields.only("add_cross_attention", false)?;
    for (key, own_key) in [
        ("num_hidden_layers", "n_layer"),
        ("hidden_size", "n_embd"),
        ("intermediate_size", "n_inner"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
        ("hidden_act", "activation_function"),
        ("rms_norm_eps", "layer_norm_epsilon"),
    ] {
        fields.alias(key, own_key);
    }
    Ok(())
}

fn defaults() -> Value {
    json!({
        "n_layer": 12,
        "n_embd": 768,
        "n_head": 12,
        "n_positions": 1024,
        "vocab_size": 50257,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": true,
    })
}
