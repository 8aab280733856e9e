//! `ingot verify`, on sound models and on planted faults.

use std::fs;
use std::path::Path;

use ingot::codegen::{BEST, Builder, Nvrtc, generate};
use ingot::ir::{Function, Plan, Target};
use ingot::runtime::artifact::Artifact;
use ingot::runtime::cpu::CpuExecutor;
use ingot::verify::{Culprit, Fault, Subject, VerifyOptions};
use ingot::{BUILD, Device, LoadFormat, ModelOptions};
use serde_json::json;

use crate::{FIXTURES, Sandbox};

const AGREES: &str = "Every bucket agrees";

fn on_cpu(fixture: &str) -> ModelOptions {
    ModelOptions {
        device: Device::Cpu,
        ..ModelOptions::new(Path::new(FIXTURES).join(fixture).to_str().unwrap())
    }
}

/// Changes the text of every kernel that has `right` in it.
fn plant(plan: &mut Plan, [right, wrong]: [&str; 2]) {
    let planted = |kernel: &Function| kernel.to_string().replace(right, wrong).parse().unwrap();
    plan.kernels = plan.kernels.iter().map(planted).collect();
}

/// What `verify` finds when the executor runs other kernels than the plan says.
fn fault_with(subject: &Subject, change: [&str; 2]) -> Option<Fault> {
    let report = subject.verify_on(VerifyOptions::default(), |mut plan, _, pool| {
        plant(&mut plan, change);
        Ok(Box::new(CpuExecutor::new(plan, subject.weights.clone(), pool)?))
    });
    report.unwrap().fault
}

#[test]
fn a_planted_kernel_is_named_and_its_reproducer_shows_the_same_fault() {
    let options = on_cpu("tiny-llama");
    let model = Subject::from_model(&options).unwrap();
    for (change, name) in [
        (["sigmoid", "tanh"], "model.layers.0.mlp.{gate_proj,up_proj}"),
        (["scale=0.125", "scale=0.125 window=64"], "`attention`"),
        (["slice start=384", "slice start=256"], "model.layers.0.self_attn.{q_proj,k_proj,v_proj}"),
    ] {
        let fault = fault_with(&model, change).expect(name);
        assert!(fault.to_string().contains(name), "{fault}");

        let Culprit::Kernel(kernel) = &fault.culprit else { panic!("{fault}") };
        let text = kernel.reproducer.to_string();
        let reproducer = Subject::from_module(text.parse().unwrap(), &options).unwrap();
        assert!(reproducer.verify(VerifyOptions::default()).unwrap().fault.is_none(), "{text}");
        assert!(fault_with(&reproducer, change).is_some(), "{text}");
    }
}

#[test]
fn a_wrong_plan_shows_in_the_logits() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model -o model.ingot");
    sandbox.run("verify model.ingot").prints(AGREES);
    let mut artifact = Artifact::read(&sandbox.path("model.ingot"), BUILD).unwrap();
    plant(&mut artifact.plan, ["sigmoid", "tanh"]);
    artifact.write(&sandbox.path("model.ingot")).unwrap();
    sandbox.refuses("verify model.ingot", "the logits of decode:128 differ");
    sandbox.run("verify model.ingot --kernels-only").prints(AGREES);
}

#[test]
fn a_bad_weight_is_traced_to_its_layer_and_the_kernel_is_written_out() {
    let sandbox = Sandbox::with("tiny-qwen3");
    sandbox.edit("model/model.safetensors", |bytes| {
        let length = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let header: serde_json::Value = serde_json::from_slice(&bytes[8..8 + length]).unwrap();
        let start = header["model.layers.1.self_attn.o_proj.weight"]["data_offsets"][0].as_u64().unwrap();
        bytes[8 + length + start as usize..][..2].fill(0xff);
    });
    // Unpruned, the last layer has the first one's kernels.
    sandbox.refuses("verify model --without prune", "is given a NaN or an infinity; --every-call");
    sandbox.refuses("verify model --without prune --every-call", "of model.layers.1.self_attn.o_proj");
    assert!(fs::metadata(sandbox.path("wrong-kernel.ir")).unwrap().len() < 4096);
    sandbox.run("verify wrong-kernel.ir").prints(AGREES);
}

#[test]
fn every_family_agrees() {
    for family in ["gemma3", "gpt2", "llama-biased", "mistral", "opt-post-norm", "phi3", "qwen2", "qwen3"] {
        let subject = Subject::from_model(&on_cpu(&format!("tiny-{family}"))).unwrap();
        let report = subject.verify(VerifyOptions::default()).unwrap();
        assert!(report.fault.is_none(), "{family}: {report:?}");
        assert!(report.buckets.iter().all(|bucket| bucket.calls > 0 && bucket.logits.is_some()));
    }
}

#[test]
fn near_ties_between_experts_neither_fail_nor_widen_the_bound() {
    let sandbox = Sandbox::with("tiny-qwen3-moe");
    sandbox.configure("model", "num_local_experts", json!(128));
    sandbox.configure("model", "num_experts_per_tok", json!(8));
    for theta in 2..10 {
        sandbox.configure("model", "rope_parameters", json!({"rope_theta": theta}));
        let mut options = ModelOptions {
            device: Device::Cpu,
            ..ModelOptions::new(sandbox.path("model").to_str().unwrap())
        };
        options.load_format = LoadFormat::Dummy;
        let report = Subject::from_model(&options).unwrap().verify(VerifyOptions::default()).unwrap();
        assert!(report.fault.is_none(), "{report:?}");
        assert!(report.buckets.iter().all(|bucket| bucket.logits.unwrap().allowed < 0.06), "{report:?}");
    }
}

#[test]
fn each_pass_can_be_switched_off_and_any_limits_work() {
    let sandbox = Sandbox::with("tiny-qwen3");
    let usual = sandbox.run("explain model").stdout;
    for pass in ["canonicalise", "merge", "rewrite", "prune", "fuse", "memory"] {
        sandbox.run(&format!("verify model --without {pass}")).prints(AGREES);
        assert_ne!(sandbox.run(&format!("explain model --without {pass}")).stdout, usual, "{pass}");
    }
    for flags in ["--max-num-batched-tokens 1", "--max-num-seqs 2 --context 0", "--max-model-len 1"] {
        sandbox.run(&format!("verify model {flags}")).prints(AGREES);
    }
    sandbox.configure("model", "vocab_size", json!(7));
    sandbox.run("verify model --load-format dummy --dtype float32").prints(AGREES);
    sandbox.refuses("verify model --without specialise", "cannot be switched off");
    fs::write(
        sandbox.path("a.ir"),
        "fn @main(%x: f32[tokens,8]) {\n%y = neg %x : f32[tokens,8]\nreturn %y\n}",
    )
    .unwrap();
    sandbox.refuses("verify a.ir", "must only call kernels");
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_the_kernels_agree_and_a_planted_cubin_is_named() {
    let sandbox = Sandbox::with("tiny-llama").with_gpu();
    sandbox.run("compile model --max-num-batched-tokens 32 --max-num-seqs 2 -o model.ingot");
    sandbox.run("verify model.ingot --context 70").prints(AGREES);

    let mut artifact = Artifact::read(&sandbox.path("model.ingot"), BUILD).unwrap();
    let mut wrong = artifact.plan.clone();
    plant(&mut wrong, ["sigmoid", "tanh"]);
    let (target, nvrtc) =
        (artifact.header.settings.target.parse().unwrap(), Nvrtc::find(&ingot::cache_dir()).unwrap());
    artifact.code = Some(ingot::codegen::compile(&wrong, &target, &nvrtc).unwrap());
    artifact.write(&sandbox.path("model.ingot")).unwrap();
    sandbox.refuses("verify model.ingot", "model.layers.0.mlp.{gate_proj,up_proj}");
    sandbox.run("verify wrong-kernel.ir --context 2").prints(AGREES);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_wrong_sampler_or_shared_prefix_is_found() {
    let sandbox = Sandbox::with("tiny-llama").with_gpu();
    sandbox.run("compile model --max-num-batched-tokens 16 --max-num-seqs 4 --cudagraph-capture-sizes 4 -o model.ingot");
    sandbox.run("verify model.ingot --context 130").prints(AGREES);

    let artifact = Artifact::read(&sandbox.path("model.ingot"), BUILD).unwrap();
    let (target, nvrtc): (Target, _) =
        (artifact.header.settings.target.parse().unwrap(), Nvrtc::find(&ingot::cache_dir()).unwrap());
    let mut builder = Builder::new(&nvrtc, target.sm.unwrap());
    let mut write = |generated| {
        let code = builder.build(vec![generated]).unwrap().pop();
        Artifact { code, ..artifact.clone() }.write(&sandbox.path("wrong.ingot")).unwrap();
    };

    // A prefill kernel takes this logarithm only to pass a shared prefix's weight on.
    let mut generated = generate(&artifact.plan, &target, BEST).unwrap();
    let prefills = generated.sources.iter_mut().filter(|source| source.contains("prefill_attention"));
    prefills.for_each(|source| source.insert_str(0, "#define __log2f(mass) -99.0f\n"));
    write(generated);
    sandbox.run("verify wrong.ingot --context 70").prints(AGREES);
    sandbox.refuses("verify wrong.ingot --context 130", "`attention`");

    let half = Plan { vocabulary: artifact.plan.vocabulary / 2, ..artifact.plan.clone() };
    write(generate(&half, &target, BEST).unwrap());
    sandbox.refuses("verify wrong.ingot --context 2", "the sampler of decode:4 differs");
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_mixture_agrees() {
    let sandbox = Sandbox::with("tiny-mixtral").with_gpu();
    sandbox.run("verify model --max-num-batched-tokens 16 --max-num-seqs 2 --context 70").prints(AGREES);
}
