//! Qwen2 and 2.5: Llama with biases on its queries, keys and values.

use anyhow::Result;
use serde_json::{Value, json};

use super::llama;
use crate::{Family, Fields};

pub const FAMILY: Family =
    Family { architecture: "Qwen2ForCausalLM", model_type: "qwen2", defaults, adapt, ..llama::FAMILY };

fn adapt(fields: &mut Fields) -> Result<()> {
    fields.set("qkv_bias", true);
    fields.set("attention_bias", false);
    Ok(())
}

pub fn defaults() -> Value {
    json!({
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "use_sliding_window": false,
        "sliding_window": 4096,
        "max_window_layers": 28,
    })
}
