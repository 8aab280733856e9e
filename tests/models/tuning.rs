//! Tuning, and the files that it leaves.

use std::fs;
use std::path::Path;

use ingot::codegen::{BEST, Tiled};
use ingot::ir::{Bucket, Numerics};
use ingot::models::read_json;
use ingot::runtime::artifact::{Artifact, Header, digest};
use ingot::runtime::cuda::Gpu;
use ingot::tune::Tuning;
use serde_json::{Value, json};

use crate::{FIXTURES, HIT, Sandbox};

/// Few kernels, so that they compile quickly.
const SMALL: &str = "--max-num-batched-tokens 1";
const TABLES: [&str; 3] = ["matmuls", "fusions", "attentions"];

/// A tuning with only tilings, as it would be exported for the sandbox's model, in which the LM head of `decode:1` gains.
/// The winner comes with it: the least promising tiling, which nothing else would choose.
fn exported(sandbox: &Sandbox) -> (Value, String) {
    sandbox.run(&format!("compile model {SMALL} --target sm_80 -o usual.ingot"));
    let artifact = Artifact::read(&sandbox.path("usual.ingot"), ingot::BUILD).unwrap();
    let head = &artifact.plan.kernels[artifact.plan.schedules[0].calls.last().unwrap().kernel];
    let tiled = Tiled::new(head, Bucket::decode(1), Numerics::Fast, &"sm_80".parse().unwrap(), BEST);
    let faster = tiled.unwrap().unwrap().tilings.last().unwrap().to_string();
    let timed = |step_ns: u64| json!({"timed": {"step_ns": step_ns, "usual_step_ns": 1000}});
    let tuning = json!({
        "version": 1,
        "card": "NVIDIA A100",
        "target": "sm_80",
        "graph": artifact.header.inputs["graph"],
        "matmuls": {
            format!("1x320x128-{:.8}", digest(&head.to_string())): {"a": timed(950), &faster: timed(900), "b": "wrong"},
            "within noise": {"a": timed(999)},
        },
    });
    (tuning, faster)
}

#[test]
fn an_exported_tuning_needs_no_gpu_and_stays_in_the_artifact() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.lend_nvrtc();
    let (tuning, faster) = exported(&sandbox);
    fs::write(sandbox.path("tuning.json"), tuning.to_string()).unwrap();
    assert!(!sandbox.run("explain usual.ingot").stdout.contains(&faster));

    sandbox.run("compile usual.ingot --tuning tuning.json -o tuned.ingot").logs("miss (tuning changed)");
    sandbox.run("compile tuned.ingot -o again.ingot").logs(HIT);
    sandbox.run("explain again.ingot").prints(&faster);
    let tilings = |name| Header::read(&sandbox.path(name)).unwrap().settings.tuned;
    assert!(tilings("again.ingot").values().eq([&faster]));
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
fn a_file_from_before_fusions_were_tuned_opens_whole() {
    let (sandbox, old) = (Sandbox::with("tiny-llama"), Path::new(FIXTURES).join("tuning-version-1.json"));
    let tuning = Tuning::read(&old).unwrap();
    tuning.write(&sandbox.path("again.json")).unwrap();
    let [old, again] = [old, sandbox.path("again.json")].map(|path| read_json::<Value>(&path).unwrap());
    assert!(old.as_object().unwrap().iter().all(|(key, value)| again[key] == *value));
    assert!(tuning.to_string().contains("8 of 9 matmuls have a faster tiling"), "{tuning}");
}

#[test]
fn tuned_fusions_and_attention_kernels_reach_the_artifact() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.lend_nvrtc();
    let (mut tuning, wins) = (exported(&sandbox).0, json!({"timed": {"step_ns": 1, "usual_step_ns": 2}}));
    tuning["fusions"] = json!({"fusion of decode:1": {"without defer-row-scale": wins}, "fusion of mixed:1": {"unknown": wins}});
    tuning["attentions"] = json!({"attention of decode:1": {"decode warps=6": wins}});
    fs::write(sandbox.path("tuning.json"), tuning.to_string()).unwrap();
    sandbox.run("compile usual.ingot --tuning tuning.json -o tuned.ingot");

    let [usual, tuned] = ["usual.ingot", "tuned.ingot"].map(|name| {
        let Artifact { plan, code, .. } = Artifact::read(&sandbox.path(name), ingot::BUILD).unwrap();
        let kernels = |bucket: usize| {
            Vec::from_iter(plan.schedules[bucket].calls.iter().map(|call| plan.kernels[call.kernel].clone()))
        };
        let mut launches = code.unwrap().schedules.remove(0).kernels.into_values().flatten();
        let attention = launches.find(|launch| launch.entry.contains("decode_attention")).unwrap();
        (kernels(0), kernels(1), attention.threads / 32)
    });
    assert!(usual.0 != tuned.0 && usual.1 == tuned.1);
    assert!(usual.2 != 6 && tuned.2 == 6);
    sandbox.run("verify tuned.ingot --device cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn tuning_resumes_and_later_compiles_take_it_up() {
    let sandbox = Sandbox::with("tiny-llama").with_gpu();
    let tune = || {
        sandbox
            .run(&format!("compile model {SMALL} --tune --tune-seconds 0 --export-tuning tuning.json"))
            .prints("0 were wrong");
        read_json::<Value>(&sandbox.path("tuning.json")).unwrap()
    };
    let tried = |tuning: &Value| -> [usize; 3] {
        TABLES.map(|table| {
            tuning[table].as_object().unwrap().values().map(|it| it.as_object().unwrap().len()).sum()
        })
    };
    let mut tuning = tune();
    loop {
        let before: usize = tried(&tuning).iter().sum();
        tuning = tune();
        assert!(0 < before && before < tried(&tuning).iter().sum());
        if !tried(&tuning).contains(&0) {
            break;
        }
    }
    assert_eq!(tuning["card"], Gpu::open().unwrap().name().unwrap());

    // Real timings may have no winner.
    for table in TABLES {
        let subjects = tuning[table].as_object_mut().unwrap().values_mut();
        let outcomes = subjects.flat_map(|it| it.as_object_mut().unwrap().values_mut());
        outcomes.for_each(|outcome| outcome["timed"]["step_ns"] = json!(1));
    }
    let only_file = |folder| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    fs::write(only_file(only_file(sandbox.path("cache/tuning"))), tuning.to_string()).unwrap();
    sandbox.run(&format!("compile model {SMALL} -o tuned.ingot"));
    assert!(!Header::read(&sandbox.path("tuned.ingot")).unwrap().settings.tuned.is_empty());
    sandbox.run(&format!("verify model {SMALL} --context 2")).logs(HIT);

    tuning["card"] = json!("Another");
    fs::write(sandbox.path("other.json"), tuning.to_string()).unwrap();
    sandbox.refuses("compile tuned.ingot --tuning other.json", "but this GPU is the");
}
