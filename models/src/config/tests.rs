use std::fs;

use ingot_ir::DType;
use serde_json::{Value, json};

use super::*;

const LLAMA: &str = "LlamaForCausalLM";
const QWEN3: &str = "Qwen3ForCausalLM";

fn parse(architecture: &str, mut config: Value) -> Result<Config> {
    config["architectures"] = json!([architecture]);
    Config::parse(serde_json::from_value(config)?)
}

fn llama(config: Value) -> Config {
    parse(LLAMA, config).unwrap()
}

#[track_caller]
fn assert_refused(architecture: &str, config: Value, cause: &str) {
    let message = format!("{:#}", parse(architecture, config).unwrap_err());
    assert!(message.contains(cause), "{message}");
}

fn llama3(type_key: &str) -> Value {
    json!({type_key: "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 8192})
}

#[test]
fn rope_reads_alike_from_transformers_4_and_5() {
    let old = llama(json!({"rope_theta": 500000, "rope_scaling": llama3("type")})).rope;
    let mut parameters = llama3("rope_type");
    parameters["rope_theta"] = json!(500000.0);
    assert_eq!(llama(json!({"rope_scaling": null, "rope_parameters": parameters})).rope, old);
    let scaling =
        Llama3Scaling { factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_context: 8192.0 };
    assert_eq!(old, Rope { theta: 500000.0, scaling: Some(scaling) });
}

#[test]
fn rope_keys_have_an_order_of_precedence() {
    let both = json!({"rope_scaling": llama3("rope_type"), "rope_parameters": {"rope_type": "default"}});
    assert!(llama(both).rope.scaling.is_some());
    assert_eq!(llama(json!({"rope_theta": 10, "rope_parameters": {"rope_theta": 20}})).rope.theta, 20.0);
    assert_eq!(llama(json!({"rope_scaling": {"rope_type": "default", "type": "yarn"}})).rope.scaling, None);
}

#[test]
fn dtype_beats_torch_dtype_and_both_are_optional() {
    assert_eq!(llama(json!({"dtype": "float16", "torch_dtype": "bfloat16"})).dtype, Some(DType::F16));
    assert_eq!(llama(json!({"dtype": null, "torch_dtype": "bfloat16"})).dtype, Some(DType::BF16));
    assert_eq!(llama(json!({})).dtype, None);
}

#[test]
fn an_absent_key_takes_the_default_and_a_null_one_does_not() {
    let kv_heads = |config| parse(QWEN3, config).unwrap().num_key_value_heads;
    assert_eq!(kv_heads(json!({"num_attention_heads": 64})), 32);
    assert_eq!(kv_heads(json!({"num_attention_heads": 64, "num_key_value_heads": null})), 64);
    assert_eq!(llama(json!({"num_attention_heads": 64})).num_key_value_heads, 64);
}

#[test]
fn head_dim_is_explicit_or_the_familys_own() {
    let shape = json!({"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8});
    assert_eq!(llama(shape.clone()).head_dim, 64);
    assert_eq!(parse(QWEN3, shape).unwrap().head_dim, 128);
    assert_eq!(llama(json!({"head_dim": 96})).head_dim, 96);
}

#[test]
fn a_window_that_no_layer_uses_is_accepted() {
    for config in [
        json!({"sliding_window": 128, "use_sliding_window": false, "max_window_layers": 0}),
        json!({"sliding_window": 128, "use_sliding_window": true, "max_window_layers": 32}),
        json!({"sliding_window": null, "use_sliding_window": true}),
        json!({"sliding_window": 32768, "use_sliding_window": true}),
        json!({"use_sliding_window": true, "layer_types": ["full_attention"]}),
    ] {
        assert!(parse(QWEN3, config.clone()).is_ok(), "{config}");
    }
}

#[test]
fn sliding_windows_are_refused() {
    let by_type =
        json!({"use_sliding_window": true, "max_window_layers": 32, "layer_types": ["sliding_attention"]});
    assert_refused(QWEN3, by_type, "`sliding_window` is 4096");
    assert_refused(QWEN3, json!({"use_sliding_window": true}), "`sliding_window` is 4096");
    assert_refused(LLAMA, json!({"sliding_window": 512}), "`sliding_window` is 512");
}

#[test]
fn what_is_unsupported_is_refused_by_name() {
    assert_refused("GPT2LMHeadModel", json!({}), "`GPT2LMHeadModel` is not supported");
    assert_refused("LlamaForSequenceClassification", json!({"model_type": "llama"}), "Classification");
    for (config, cause) in [
        (json!({"rope_scaling": {"rope_type": "yarn"}}), "`yarn`"),
        (json!({"rope_parameters": {"type": "longrope"}}), "`longrope`"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "`low_freq_factor`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`partial_rotary_factor`"),
        (json!({"rope_interleaved": true}), "`rope_interleaved`"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
        (json!({"compression_config": {}}), "`compression_config`"),
        (json!({"hidden_act": "gelu"}), "`hidden_act`"),
        (json!({"layer_types": ["linear_attention"]}), "`linear_attention`"),
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"torch_dtype": "float64"}), "`float64`"),
    ] {
        assert_refused(LLAMA, config, cause);
    }
}

#[test]
fn nonsense_is_refused_by_name() {
    for (key, value) in [
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(5)),
        ("num_hidden_layers", json!(1_000_000_000)),
        ("hidden_size", json!("4096")),
        ("hidden_size", json!(null)),
        ("vocab_size", json!(-1)),
        ("head_dim", json!(7)),
        ("rope_theta", json!(0)),
        ("rms_norm_eps", json!(1e300)),
    ] {
        assert_refused(LLAMA, json!({key: value}), key);
    }
}

#[test]
fn a_file_parses_as_people_save_it() {
    let folder = tempfile::tempdir().unwrap();
    let text = "\u{feff}{\r\n\"model_type\": \"qwen3\",\r\n\"rope_theta\": 100000,\r\n\"new_key\": {},\r\n\
                \"model_max_length\": 1000000000000000019884624838656\r\n}\r\n";
    fs::write(folder.path().join(CONFIG_FILE), text).unwrap();
    let config = Config::read(&folder).unwrap();
    assert_eq!((config.family.architecture, config.rope.theta), (QWEN3, 100000.0));
}

#[test]
fn identical_layers_trace_to_one_function() {
    for architecture in [LLAMA, QWEN3] {
        let module = parse(architecture, json!({})).unwrap().trace(DType::BF16).unwrap();
        assert_eq!(module.functions.len(), 1, "{architecture}");
    }
}
