//! Bad input ends in one message that names the cause.

use std::fs;

use serde_json::json;

use crate::{Sandbox, generate};

const SHARD: &str = "model/model-00002-of-00002.safetensors";

#[test]
fn an_unsupported_config() {
    for (key, value, cause) in [
        ("architectures", json!(["MambaForCausalLM"]), "`MambaForCausalLM` is not supported"),
        ("rope_scaling", json!({"rope_type": "dynamic"}), "`dynamic` is not supported"),
        ("quantization_config", json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
    ] {
        let sandbox = Sandbox::with("tiny-llama");
        sandbox.configure("model", key, value);
        sandbox.refuses("compile model", cause);
        sandbox.refuses(&generate("model"), cause);
    }
}

#[test]
fn a_missing_or_truncated_file() {
    for file in ["model/config.json", "model/tokenizer.json", SHARD] {
        let sandbox = Sandbox::with("tiny-llama");
        sandbox.edit(file, |bytes| bytes.truncate(bytes.len() / 2));
        sandbox.refuses(&generate("model"), file);
        fs::remove_file(sandbox.path(file)).unwrap();
        sandbox.refuses(&generate("model"), file.trim_start_matches("model/"));
    }
}

#[test]
fn a_model_that_is_not_there() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.refuses("compile ./typo", "`./typo` is neither a folder nor a Hub id");
    sandbox.refuses("compile owner/name", "HF_HUB_OFFLINE");
    sandbox.refuses(&generate("typo.ingot"), "cannot read typo.ingot");
    sandbox.refuses(&generate(SHARD), "is not an Ingot artifact");
}

#[test]
fn weights_that_do_not_fit_the_config() {
    for (key, value, cause) in [
        ("num_hidden_layers", 3, "no tensor `model.layers.2."),
        ("num_hidden_layers", 1, "no use for the checkpoint's tensor `model.layers.1."),
        ("intermediate_size", 256, "has shape"),
    ] {
        let sandbox = Sandbox::with("tiny-llama");
        sandbox.configure("model", key, json!(value));
        sandbox.refuses(&generate("model"), cause);
    }
}

#[test]
fn a_damaged_artifact() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model -o model.ingot");
    sandbox.edit("model.ingot", |bytes| *bytes.iter_mut().nth_back(100).unwrap() ^= 1);
    sandbox.refuses("serve model.ingot --port 0", "model.ingot is truncated or damaged");
}

#[test]
fn what_conflicts_with_an_artifact() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model -o model.ingot --max-num-seqs 4");
    sandbox.generate("model.ingot --max-num-seqs 4 --dtype bfloat16");
    for flag in
        ["--dtype half", "--max-num-seqs 5", "--max-num-batched-tokens 64", "--cudagraph-capture-sizes 2"]
    {
        sandbox.refuses(&generate(&format!("model.ingot {flag}")), flag.split(' ').next().unwrap());
    }
    sandbox.refuses(&generate("model.ingot --device cuda"), "target is cpu");

    sandbox.copy("tiny-llama", "other");
    sandbox.configure("other", "rope_parameters", json!({"rope_theta": 1000}));
    sandbox.refuses(&generate("model.ingot --weights other"), "they differ in rope");
}

#[test]
fn flags_out_of_range() {
    let sandbox = Sandbox::with("tiny-llama");
    for (flags, cause) in [
        ("--max-model-len 4K", "`max_position_embeddings` (2048)"),
        ("--max-num-seqs 0", "--max-num-seqs is 0"),
        ("--max-num-seqs 9 --max-num-batched-tokens 8", "--max-num-seqs is 9"),
        ("--max-num-batched-tokens 1g", "--max-num-batched-tokens is"),
        ("--cudagraph-capture-sizes 1 999", "--cudagraph-capture-sizes has 999"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization is 90"),
        ("--weights model", "--weights goes with an artifact"),
        ("--device cuda", "GPU"),
    ] {
        sandbox.refuses(&generate(&format!("model {flags}")), cause);
    }
    sandbox.refuses("compile model --target sm_90 --dtype float32", "float32 runs only on the CPU");
    sandbox.refuses("compile model -o model", "cannot write model");
}

#[test]
fn too_little_memory() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.refuses(&generate("model --kv-cache-memory-bytes 1000000G"), "not enough memory");
    sandbox.refuses(&generate("model --kv-cache-memory-bytes 100"), "smaller than one page");
}

#[test]
fn what_a_family_cannot_compute_exactly() {
    Sandbox::with("tiny-gemma3").refuses("compile model --dtype half", "overflows float16");
}

#[test]
fn a_key_of_one_family_that_conflicts_with_an_artifact() {
    let sandbox = Sandbox::with("tiny-gemma3");
    sandbox.run("compile model -o model.ingot");
    sandbox.configure("model", "query_pre_attn_scalar", json!(64));
    sandbox.refuses(&generate("model.ingot"), "they differ in the traced graph");
}

#[test]
fn a_tokenizer_that_its_files_do_not_define() {
    let sandbox = Sandbox::with("tiny-opt");
    fs::write(sandbox.path("model/tokenizer_config.json"), r#"{"tokenizer_class": "Qwen2Tokenizer"}"#)
        .unwrap();
    sandbox.refuses(&generate("model"), "`Qwen2Tokenizer` needs its tokenizer.json");
    fs::rename(sandbox.path("model/vocab.json"), sandbox.path("model/tokenizer.model")).unwrap();
    sandbox.refuses(&generate("model"), "does not read a SentencePiece tokenizer.model");
}
