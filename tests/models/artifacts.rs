//! Artifacts and the compile cache.

use std::fs;
use std::path::Path;

use ingot::models::read_json;
use serde_json::{Value, json};

use crate::{FIXTURES, HIT, Sandbox, generate};

#[test]
fn generate_gives_the_greedy_text_of_transformers() {
    let reference: Value = read_json(&Path::new(FIXTURES).join("smollm2.reference.json")).unwrap();
    let greedy = &reference["greedy"];
    let folder = ingot::download("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let sandbox = Sandbox::with("tiny-llama");
    let output = (sandbox.command("generate --chat --dtype float32 --temperature 0 --max-tokens 24"))
        .args(["--prompt", greedy["question"].as_str().unwrap()])
        .arg("--")
        .arg(folder)
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap().trim_end(), greedy["text"]);
}

#[test]
fn fine_tunes_share_an_entry_and_an_artifact() {
    let sandbox = Sandbox::with("tiny-qwen3");
    sandbox.copy("tiny-qwen3", "tuned");
    sandbox.configure("tuned", "max_position_embeddings", json!(1000));
    // Flips the sign of every 16-bit weight near the end of the file.
    sandbox.edit("tuned/model.safetensors", |bytes| {
        bytes.rchunks_mut(2).take(1000).for_each(|weight| weight[1] ^= 0x80)
    });
    sandbox.run("compile model -o model.ingot");

    let tuned = sandbox.generate("tuned").logs(HIT).stdout;
    assert_eq!(sandbox.generate("model.ingot --weights tuned").stdout, tuned);
    assert_ne!(sandbox.generate("model.ingot").stdout, tuned);
}

#[test]
fn a_damaged_entry_is_rebuilt() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model");
    let entry = fs::read_dir(sandbox.path("cache/artifacts")).unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&entry).unwrap();
    for length in [0, whole.len() - 1] {
        fs::write(&entry, &whole[..length]).unwrap();
        sandbox.generate("model").logs("the entry is damaged");
        assert!(fs::read(&entry).unwrap() == whole, "the same inputs must give the same bytes");
    }
}

#[test]
fn a_cache_that_cannot_be_written_only_warns() {
    let sandbox = Sandbox::with("tiny-llama");
    fs::write(sandbox.path("cache"), "not a folder").unwrap();
    sandbox.generate("model").logs("the next start will compile again");
}

#[test]
fn compiling_and_dummy_loading_need_no_weights() {
    let sandbox = Sandbox::with("tiny-qwen3");
    fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    sandbox.run("compile model");
    sandbox.generate("model --load-format dummy").logs(HIT);
}

#[test]
fn a_head_stored_apart_is_kept_although_the_config_ties_it() {
    let sandbox = Sandbox::with("tiny-llama");
    let untied = sandbox.generate("model").stdout;
    sandbox.configure("model", "tie_word_embeddings", json!(true));
    assert_eq!(sandbox.generate("model").logs("keeping both").stdout, untied);
}

#[test]
fn an_artifact_of_another_format_migrates_from_its_header() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model -o new.ingot --dtype half --max-num-seqs 6 --cudagraph-capture-sizes 1 4");
    let new = fs::read(sandbox.path("new.ingot")).unwrap();
    let header =
        String::from_utf8_lossy(&new).lines().nth(1).unwrap().replace(r#""format":1"#, r#""format":0"#);
    fs::write(sandbox.path("old.ingot"), format!("ingot artifact\n{header}\nunreadable")).unwrap();
    fs::remove_dir_all(sandbox.path("cache")).unwrap();

    sandbox.refuses(&generate("old.ingot"), "`ingot compile old.ingot -o NEW.ingot`");
    sandbox.run("compile old.ingot -o migrated.ingot");
    assert!(fs::read(sandbox.path("migrated.ingot")).unwrap() == new);
}

#[test]
fn a_gpu_artifact_is_built_without_a_gpu_and_reused_without_nvrtc() {
    const COMPILE: &str = "compile model --target sm_90 --max-num-batched-tokens 16 --max-num-seqs 1";
    let sandbox = Sandbox::with("tiny-qwen3");
    let links = sandbox.lend_nvrtc();
    sandbox.run(COMPILE).logs("compiled the kernels");

    links.iter().for_each(|link| fs::remove_file(link).unwrap());
    sandbox.run(&format!("{COMPILE} -o gpu.ingot")).logs(HIT);
    fs::remove_dir_all(sandbox.path("cache")).unwrap();
    sandbox.refuses(&generate("gpu.ingot"), "target is sm_90");
    sandbox.generate("gpu.ingot --device cpu");
    assert!(!sandbox.path("cache").exists(), "an artifact is never compiled");
}
