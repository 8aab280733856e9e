//! Tuning, and the files that it leaves.

use std::fs;

use ingot::runtime::artifact::{Artifact, Header, digest};
use ingot::runtime::cuda::Gpu;
use serde_json::{Value, json};

use crate::{HIT, Sandbox};

/// Few kernels, so that they compile quickly.
const SMALL: &str = "--max-num-batched-tokens 1";
const FASTER: &str = "stream warps=4 tile=1x32 stages=1 resident=5 sharers=1";

/// A tuning as it would be exported for the sandbox's model, in which the LM head of `decode:1` gains.
fn exported(sandbox: &Sandbox) -> Value {
    sandbox.run(&format!("compile model {SMALL} --target sm_80 -o usual.ingot"));
    let artifact = Artifact::read(&sandbox.path("usual.ingot"), ingot::BUILD).unwrap();
    let head = &artifact.plan.kernels[artifact.plan.schedules[0].calls.last().unwrap().kernel];
    let timed = |step_ns: u64| json!({"timed": {"step_ns": step_ns, "usual_step_ns": 1000}});
    json!({
        "version": 1,
        "card": "NVIDIA A100",
        "target": "sm_80",
        "graph": artifact.header.inputs["graph"],
        "matmuls": {
            format!("1x320x128-{:.8}", digest(&head.to_string())): {"a": timed(950), FASTER: timed(900), "b": "wrong"},
            "within noise": {"a": timed(999)},
        },
    })
}

#[test]
fn an_exported_tuning_needs_no_gpu_and_stays_in_the_artifact() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.lend_nvrtc();
    let tuning = exported(&sandbox);
    fs::write(sandbox.path("tuning.json"), tuning.to_string()).unwrap();
    assert!(!sandbox.run("explain usual.ingot").stdout.contains(FASTER));

    sandbox.run("compile usual.ingot --tuning tuning.json -o tuned.ingot").logs("miss (tuning changed)");
    sandbox.run("compile tuned.ingot -o again.ingot").logs(HIT);
    sandbox.run("explain again.ingot").prints(FASTER);
    let tilings = |name| Header::read(&sandbox.path(name)).unwrap().settings.tilings;
    assert!(tilings("again.ingot").values().eq([FASTER]));
    sandbox.run("compile tuned.ingot --target cpu -o cpu.ingot");
    assert!(tilings("cpu.ingot").is_empty());

    sandbox.refuses("compile model --target sm_90 --tuning tuning.json", "it is for the NVIDIA A100");
    for (key, value, cause) in [
        ("version", json!(2), "has version 2"),
        ("version", json!(null), "is not a tuning file"),
        ("graph", json!("other"), "another model"),
        ("matmuls", json!([1]), "is damaged"),
    ] {
        let mut changed = tuning.clone();
        changed[key] = value;
        fs::write(sandbox.path("bad.json"), changed.to_string()).unwrap();
        sandbox.refuses("compile usual.ingot --tuning bad.json", cause);
    }
    sandbox.refuses("compile usual.ingot --tune", "--tune needs a GPU");
}

#[test]
#[ignore = "needs a GPU"]
fn tuning_resumes_and_later_compiles_take_it_up() {
    let sandbox = Sandbox::with("tiny-llama").with_gpu();
    let tune = || {
        sandbox
            .run(&format!("compile model {SMALL} --tune --tune-seconds 0 --export-tuning tuning.json"))
            .prints("0 were wrong");
        ingot::models::read_json::<Value>(&sandbox.path("tuning.json")).unwrap()
    };
    let tried = |tuning: &Value| -> usize {
        tuning["matmuls"].as_object().unwrap().values().map(|tried| tried.as_object().unwrap().len()).sum()
    };
    let (first, mut second) = (tune(), tune());
    assert!(0 < tried(&first) && tried(&first) < tried(&second));
    assert_eq!(second["card"], Gpu::open().unwrap().name().unwrap());

    // Real timings may have no winner.
    let outcomes = second["matmuls"]
        .as_object_mut()
        .unwrap()
        .values_mut()
        .flat_map(|it| it.as_object_mut().unwrap().values_mut());
    outcomes.for_each(|outcome| outcome["timed"]["step_ns"] = json!(1));
    let only_file = |folder| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    fs::write(only_file(only_file(sandbox.path("cache/tuning"))), second.to_string()).unwrap();
    sandbox.run(&format!("compile model {SMALL} -o tuned.ingot"));
    assert!(!Header::read(&sandbox.path("tuned.ingot")).unwrap().settings.tilings.is_empty());
    sandbox.run(&format!("verify model {SMALL} --context 2")).logs(HIT);

    second["card"] = json!("Another");
    fs::write(sandbox.path("other.json"), second.to_string()).unwrap();
    sandbox.refuses("compile tuned.ingot --tuning other.json", "but this GPU is the");
}
