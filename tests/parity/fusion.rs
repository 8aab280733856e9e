//! How many kernels each family takes for a layer, at the widths of a published model.

use std::fs;

use ingot::ir::{Bucket, DType};
use ingot::models::{CONFIG_FILE, Config};
use ingot::passes::{Options, compile};
use serde_json::{Value, json};

/// In the plan that decodes one sequence on sm_90.
fn kernels_a_layer(config: &Value) -> usize {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(CONFIG_FILE), config.to_string()).unwrap();
    let options = Options::new("sm_90".parse().unwrap(), vec![Bucket::decode(1)]);
    let kernels = |num_hidden_layers| {
        let config = Config { num_hidden_layers, ..Config::read(&folder).unwrap() };
        compile(&config.trace(DType::BF16).unwrap(), &options).unwrap().schedules[0].calls.len()
    };
    kernels(4) - kernels(3)
}

macro_rules! at_most {
    ($($model:ident $kernels:literal $config:tt),*) => {$(
        #[test]
        fn $model() {
            let kernels = kernels_a_layer(&json!($config));
            assert!(kernels <= $kernels, "a layer takes {kernels} kernels");
        }
    )*};
}

// Gemma 3 and OPT-350m take two more: a norm after a matmul needs whole rows of its result. A mixture
// adds its norm, its router, the choice of experts and the sum of their results.
at_most!(
    llama_2_7b 5 {"model_type": "llama"},
    mistral_7b 5 {"model_type": "mistral"},
    qwen2_5_7b_with_yarn 5 {
        "model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28,
        "num_key_value_heads": 4, "rope_scaling": {"type": "yarn", "factor": 4}
    },
    qwen3_8b 5 {"model_type": "qwen3", "intermediate_size": 12288, "num_key_value_heads": 8},
    phi_3_mini 5 {"model_type": "phi3", "sliding_window": 2047},
    phi_4_mini 5 {
        "model_type": "phi3", "num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75,
        "max_position_embeddings": 131072,
        "rope_scaling": {"type": "longrope", "short_factor": vec![1; 48], "long_factor": vec![2; 48]}
    },
    gemma_3_4b 7 {"model_type": "gemma3", "hidden_size": 2560, "intermediate_size": 10240},
    gemma_3_27b 7 {
        "model_type": "gemma3", "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 128
    },
    llama_in_static_fp8 5 {"model_type": "llama", "quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
    llama_in_dynamic_fp8 5 {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}},
    llama_in_awq 5 {"model_type": "llama", "quantization_config": {"quant_method": "awq"}},
    qwen3_30b_a3b 9 {"model_type": "qwen3_moe", "head_dim": 128},
    mixtral_8x7b 9 {"model_type": "mixtral"},
    gpt2 5 {"model_type": "gpt2"},
    gpt2_xl 5 {"model_type": "gpt2", "n_embd": 1600, "n_head": 25},
    opt_350m 7 {
        "model_type": "opt", "hidden_size": 1024, "ffn_dim": 4096, "num_attention_heads": 16,
        "word_embed_proj_dim": 512, "do_layer_norm_before": false
    },
    opt_6_7b 5 {"model_type": "opt", "hidden_size": 4096, "ffn_dim": 16384, "num_attention_heads": 32}
);
