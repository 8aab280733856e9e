//! Mistral: Llama with a sliding window.

use serde_json::{Value, json};

use super::llama;
use crate::Family;

pub const FAMILY: Family =
    Family { architecture: "MistralForCausalLM", model_type: "mistral", defaults, ..llama::FAMILY };

pub fn defaults() -> Value {
    json!({
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    })
}
