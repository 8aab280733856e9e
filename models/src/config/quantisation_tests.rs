use ingot_ir::{DType, Op};
use serde_json::{Value, json};

use super::tests::{LLAMA, assert_refused, llama, parse};
use super::{Activations, Int4Format, Scheme, Storage};

const DOWN: &str = "model.layers.1.mlp.down_proj";

fn scheme(quantisation: &Value, module: &str) -> Option<Scheme> {
    llama(json!({"quantization_config": quantisation})).quantisation.scheme(module)
}

fn compressed(weights: Value, inputs: Value) -> Value {
    let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": inputs});
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]})
}

fn fp8(strategy: &str) -> Value {
    json!({"type": "float", "num_bits": 8, "strategy": strategy, "dynamic": strategy == "token"})
}

#[test]
fn each_method_says_how_projections_are_stored_and_leaves_the_head_alone() {
    let int4 = |format, group, symmetric| Storage::Int4 { format, group, symmetric, scattered: false };
    let blocks = |cols, scales| Storage::Fp8Blocks { rows: 128, cols, scales };
    let by_block = json!({"type": "float", "strategy": "block", "block_structure": [128, 128]});
    let per_128 = json!({"type": "float", "strategy": "group", "group_size": 128, "dynamic": true});
    let by_group = json!({"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "weight"});
    for (config, weights, activations) in [
        (compressed(fp8("tensor"), fp8("tensor")), Storage::Fp8 { by_row: false }, Activations::Static),
        (compressed(fp8("channel"), fp8("token")), Storage::Fp8 { by_row: true }, Activations::Dynamic),
        (
            compressed(by_group, Value::Null),
            int4(Int4Format::CompressedTensors, Some(32), true),
            Activations::Exact,
        ),
        (
            json!({"quant_method": "fp8", "activation_scheme": "static"}),
            Storage::Fp8 { by_row: false },
            Activations::Static,
        ),
        (
            json!({"quant_method": "fp8", "weight_block_size": [128, 64]}),
            blocks(64, "weight_scale_inv"),
            Activations::Exact,
        ),
        (
            json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
            blocks(128, "weight_scale_inv"),
            Activations::Grouped,
        ),
        (compressed(by_block.clone(), per_128), blocks(128, "weight_scale"), Activations::Grouped),
        (compressed(by_block, Value::Null), blocks(128, "weight_scale"), Activations::Exact),
        (
            json!({"quant_method": "awq", "version": "GEMM"}),
            int4(Int4Format::Awq, Some(128), false),
            Activations::Exact,
        ),
        (
            json!({"quant_method": "gptq", "group_size": -1, "desc_act": true}),
            int4(Int4Format::GptqV1, None, true),
            Activations::Exact,
        ),
        (
            json!({"quant_method": "gptq", "sym": false, "checkpoint_format": "gptq_v2"}),
            int4(Int4Format::GptqV2, Some(128), false),
            Activations::Exact,
        ),
    ] {
        assert_eq!(scheme(&config, DOWN), Some(Scheme { weights, activations }), "{config}");
        assert_eq!(scheme(&config, "lm_head"), None, "{config}");
    }
}

#[test]
fn older_compressed_tensors_configs_have_another_key_and_no_method() {
    let mut config = compressed(fp8("tensor"), fp8("tensor"));
    config["quant_method"].take();
    assert!(llama(json!({"compression_config": config})).quantisation.scheme(DOWN).is_some());
}

#[test]
fn every_list_of_ignored_modules_is_honoured() {
    for key in ["ignore", "ignored_layers", "modules_to_not_convert"] {
        let is_ignored = |entry: &str| scheme(&json!({"quant_method": "fp8", key: [entry]}), DOWN).is_none();
        for entry in [DOWN, "down_proj", "model.layers.1", "re:.*down_proj$", r"re:model\.layers\.[01]\."] {
            assert!(is_ignored(entry), "{key}: {entry}");
        }
        for entry in ["down", "model.layers.11", "re:mlp", "re:.*up_proj"] {
            assert!(!is_ignored(entry), "{key}: {entry}");
        }
    }
}

#[test]
fn merged_projections_share_the_largest_input_scale() {
    let quantisation =
        json!({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["k_proj"]});
    let config = llama(json!({"num_hidden_layers": 1, "quantization_config": quantisation}));
    let main = config.trace(DType::BF16).unwrap().inlined();
    let scales_behind = |weight: &str| {
        let reads = |op: &Op| matches!(op, Op::Weight(name, _) if name.contains(weight));
        let (_, linear) = main
            .nodes()
            .find(|(_, node)| node.op == Op::Linear && reads(&main[node.operands[1]].op))
            .unwrap();
        let names = main.ancestors(&linear.operands[..1]).into_iter().map(|value| main[value].op.to_string());
        Vec::from_iter(names.filter_map(|name| name.strip_suffix("_proj.input_scale/flat")?.chars().last()))
    };
    assert_eq!(["q_proj", "k_proj", "v_proj"].map(scales_behind), [vec!['q', 'v'], vec![], vec!['q', 'v']]);
}

#[test]
fn layouts_that_we_lack_are_refused_by_name() {
    let int8 = json!({"type": "int", "num_bits": 8, "strategy": "channel"});

    for (quantisation, cause) in [
        (json!({"quant_method": "gptq", "bits": 3}), "`bits` is 3"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "`marlin`"),
        (json!({"quant_method": "awq", "version": "gemv"}), "`gemv`"),
        (json!({"quant_method": "awq", "group_size": 0}), "`group_size`"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 0]}), "block"),
        (json!({"quant_method": "fp8", "ignore": ["re:("]}), "`re:(`"),
        (compressed(int8.clone(), Value::Null), "8-bit int weights"),
        (compressed(fp8("channel"), int8), "8-bit int activations"),
    ] {
        assert_refused(LLAMA, json!({"quantization_config": quantisation}), cause);
    }
    let gpt2 = parse("GPT2LMHeadModel", json!({"quantization_config": {"quant_method": "awq"}})).unwrap();
    assert!(gpt2.trace(DType::F16).unwrap_err().to_string().contains("none of the projections"));
}

#[test]
fn a_width_that_four_bit_codes_cannot_fill_is_named() {
    for (mut changes, cause) in [
        (json!({"intermediate_size": 100}), "`intermediate_size` is 100, but 4-bit"),
        (json!({"hidden_size": 68, "head_dim": 16}), "`hidden_size` is 68, but 4-bit"),
        (json!({"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 6}), "`head_dim` is 12, but"),
    ] {
        changes["quantization_config"] = json!({"quant_method": "awq"});
        assert_refused(LLAMA, changes, cause);
    }
    let spared = json!({"quant_method": "awq", "modules_to_not_convert": ["down_proj"]});
    llama(json!({"intermediate_size": 100, "quantization_config": spared}));
}
