use std::fs;

use ingot_ir::DType;
use serde_json::{Value, json};

use super::*;

pub const LLAMA: &str = "LlamaForCausalLM";
const MISTRAL: &str = "MistralForCausalLM";
const PHI3: &str = "Phi3ForCausalLM";
const GEMMA3: &str = "Gemma3ForCausalLM";
const GPT2: &str = "GPT2LMHeadModel";
const OPT: &str = "OPTForCausalLM";
const QWEN3: &str = "Qwen3ForCausalLM";

pub fn parse(architecture: &str, mut config: Value) -> Result<Config> {
    config["architectures"] = json!([architecture]);
    Config::parse(serde_json::from_value(config)?, &[])
}

pub fn llama(config: Value) -> Config {
    parse(LLAMA, config).unwrap()
}

fn plain_rope(theta: u32, head_dim: usize) -> Rope {
    llama(json!({"rope_theta": theta, "head_dim": head_dim})).rope
}

#[track_caller]
pub fn assert_refused(architecture: &str, config: Value, cause: &str) {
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
    let plain = plain_rope(500000, 128).frequencies;
    assert_eq!([old.frequencies[0], old.frequencies[63]], [plain[0], plain[63] / 8.0]);
}

#[test]
fn rope_keys_have_an_order_of_precedence() {
    let both = json!({"rope_scaling": llama3("rope_type"), "rope_parameters": {"rope_type": "default"}});
    assert!(llama(both).rope != plain_rope(10000, 128));
    assert_eq!(
        llama(json!({"rope_theta": 10, "rope_parameters": {"rope_theta": 20}})).rope,
        plain_rope(20, 128)
    );
    assert_eq!(
        llama(json!({"rope_scaling": {"rope_type": "default", "type": "yarn"}})).rope,
        plain_rope(10000, 128)
    );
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
    assert_eq!(parse(GEMMA3, json!({})).unwrap().head_dim, 256);
    assert_eq!(llama(json!({"head_dim": 96})).head_dim, 96);
}

#[test]
fn windows_follow_the_flag_then_the_layer_types_then_the_familys_rule() {
    let windows = |architecture, mut config: Value| {
        config["num_hidden_layers"] = json!(3);
        let Config { sliding_window, sliding_layers, .. } = parse(architecture, config).unwrap();
        [0, 1, 2]
            .map(|layer| sliding_window.filter(|_| sliding_layers.contains(&layer)).map_or(0, NonZero::get))
    };
    assert_eq!(windows(MISTRAL, json!({})), [4096; 3]);
    assert_eq!(windows(MISTRAL, json!({"sliding_window": null})), [0; 3]);
    assert_eq!(windows(PHI3, json!({"sliding_window": 2047})), [2047; 3]);
    assert_eq!(windows(GEMMA3, json!({"sliding_window_pattern": 2})), [4096, 0, 4096]);

    let mut qwen = json!({"sliding_window": 9, "use_sliding_window": true, "max_window_layers": 1});
    assert_eq!(windows(QWEN3, qwen.clone()), [0, 9, 9]);
    qwen["layer_types"] = json!(["sliding_attention", "full_attention", "full_attention"]);
    assert_eq!(windows(QWEN3, qwen.clone()), [9, 0, 0]);
    qwen["use_sliding_window"] = json!(false);
    assert_eq!(windows(QWEN3, qwen), [0; 3]);
}

#[test]
fn gemma_merges_its_text_config_with_defaults_and_scales_only_global_layers() {
    let linear = json!({"rope_type": "linear", "factor": 8});
    let text = json!({"num_hidden_layers": 7, "rope_scaling": linear, "rope_local_base_freq": 500});
    let outer = json!({"text_config": text, "torch_dtype": "bfloat16"});
    let old = parse("Gemma3ForConditionalGeneration", outer).unwrap();
    assert_eq!((old.hidden_size, old.dtype), (2304, Some(DType::BF16)));
    assert_eq!(old.sliding_layers, [0, 1, 2, 3, 4, 6].into());
    assert_eq!(old.rope.frequencies[1], plain_rope(1000000, 256).frequencies[1] / 8.0);
    assert_eq!(old.sliding_rope, Some(plain_rope(500, 256)));

    let nested = json!({"full_attention": linear, "sliding_attention": {"rope_theta": 500}});
    let new = parse(GEMMA3, json!({"rope_parameters": nested})).unwrap();
    assert_eq!((new.rope, new.sliding_rope), (old.rope, old.sliding_rope));
}

#[test]
fn phi3_has_three_names_for_longrope_whose_outer_original_context_is_the_switch() {
    for name in ["su", "yarn", "longrope"] {
        let scaling = json!({"type": name, "short_factor": vec![2; 24], "long_factor": vec![4; 24], "original_max_position_embeddings": 9});
        let config = json!({"rope_scaling": scaling, "partial_rotary_factor": 0.5,
                            "max_position_embeddings": 131072, "original_max_position_embeddings": 4096});
        let Config { rope, context, .. } = parse(PHI3, config).unwrap();
        assert_eq!((rope.frequencies.len(), rope.frequencies[0], context), (24, 0.5, 131072));
        assert_eq!(rope.long.map(|(tokens, long)| (tokens, long[0])), Some((4096, 0.25)));
        assert!((rope.gain - (17.0f32 / 12.0).sqrt()).abs() < 1e-6);
    }
}

#[test]
fn yarn_stretches_the_context() {
    let scaling = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768});
    assert_eq!(parse(QWEN3, json!({"rope_scaling": scaling})).unwrap().context, 131072);
}

#[test]
fn what_is_unsupported_is_refused_by_name() {
    assert_refused("Other", json!({}), "`Other` is not supported; the architectures are Gemma3ForCausalLM, ");
    assert_refused(GEMMA3, json!({"attn_logit_softcapping": 50}), "`attn_logit_softcapping`");
    assert_refused(GEMMA3, json!({"query_pre_attn_scalar": 0}), "`query_pre_attn_scalar`");
    assert_refused(GPT2, json!({"scale_attn_by_inverse_layer_idx": true}), "inverse_layer_idx");
    assert_refused(OPT, json!({"layer_norm_elementwise_affine": false}), "elementwise_affine");
    assert_refused("LlamaForSequenceClassification", json!({"model_type": "llama"}), "Classification");
    for (config, cause) in [
        (json!({"rope_scaling": {"rope_type": "dynamic"}}), "`dynamic`"),
        (json!({"rope_parameters": {"type": "longrope"}}), "`short_factor`"),
        (json!({"sliding_window": 512}), "`sliding_window`"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "`low_freq_factor`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`partial_rotary_factor`"),
        (json!({"rope_interleaved": true}), "`rope_interleaved`"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
        (json!({"compression_config": {}}), "`quant_method`"),
        (json!({"hidden_act": "mish"}), "`hidden_act`"),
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
    assert_eq!((config.family.architecture, config.rope), (QWEN3, plain_rope(100000, 128)));
}

#[test]
fn identical_layers_trace_to_one_function() {
    for architecture in [LLAMA, QWEN3, MISTRAL, PHI3, GPT2, OPT] {
        let module = parse(architecture, json!({})).unwrap().trace(DType::BF16).unwrap();
        assert_eq!(module.functions.len(), 1, "{architecture}");
    }
}
