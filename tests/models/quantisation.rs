//! The flags that quantise, and the tools on quantised models and mixtures.

use serde_json::json;

use crate::{HIT, Sandbox, generate};

#[test]
fn an_artifact_keeps_what_its_flags_quantised() {
    let sandbox = Sandbox::with("tiny-llama");
    let flags = "--quantization fp8 --kv-cache-dtype fp8 --batch-invariant";
    let quantised = sandbox.generate(&format!("model {flags}")).stdout;
    assert_ne!(quantised, sandbox.generate("model").stdout);
    sandbox.run(&format!("compile model -o old.ingot {flags}")).logs(HIT);
    sandbox.run("compile old.ingot -o new.ingot").logs(HIT);
    assert_eq!(sandbox.generate("new.ingot").stdout, quantised);
    assert_eq!(sandbox.generate(&format!("new.ingot {flags}")).stdout, quantised);

    sandbox.run("compile model -o plain.ingot");
    for flag in ["--quantization fp8", "--kv-cache-dtype fp8_e4m3", "--batch-invariant"] {
        sandbox.refuses(&generate(&format!("plain.ingot {flag}")), flag.split(' ').next().unwrap());
    }
}

#[test]
fn a_method_must_be_the_checkpoints_own() {
    let sandbox = Sandbox::with("tiny-awq");
    let plain = sandbox.generate("model").stdout;
    for kernel in ["awq_marlin", "moe_wna16"] {
        assert_eq!(sandbox.generate(&format!("model --quantization {kernel}")).stdout, plain);
    }
    sandbox.refuses(&generate("model --quantization fp8"), "the checkpoint's is awq");
    sandbox.configure("model", "quantization_config", json!(null));
    sandbox.refuses(&generate("model --quantization awq"), "needs a checkpoint that has it");
    sandbox.refuses(&generate("model"), "no tensor `model.layers.0.self_attn.q_proj.weight`");
}

#[test]
fn each_kind_verifies_and_is_explained() {
    for (fixture, flags, op) in [
        ("tiny-fp8-static", "--kv-cache-dtype fp8", "quantise"),
        ("tiny-gptq", "--without fuse", "permute"),
        ("tiny-qwen3-moe-fp8", "", "experts"),
    ] {
        let sandbox = Sandbox::with(fixture);
        sandbox.run(&format!("verify model {flags}")).prints("Every bucket agrees");
        sandbox.run(&format!("explain model --card h100 --no-registers {flags}")).prints(op);
    }
}
