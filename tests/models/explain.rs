//! `ingot explain`.

use std::fs;

use serde_json::{Value, json};

use crate::Sandbox;

/// The explanation that a page holds.
fn page_data(sandbox: &Sandbox, words: &[&str]) -> Value {
    assert!(sandbox.command("explain --html page.html").args(words).status().unwrap().success());
    let page = fs::read_to_string(sandbox.path("page.html")).unwrap();
    assert_eq!(page.matches("</script>").count(), 2, "the data, and the script that draws it");
    let (_, rest) = page.split_once(r#"id="explanation">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn the_text_folds_layers_and_names_their_weights_and_rewrites() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.configure("model", "num_hidden_layers", json!(12));
    let outcome = sandbox.run("explain model --card h100 --no-registers --bucket decode:3");
    assert!(outcome.stdout.lines().count() < 70 && !outcome.stdout.contains("mixed:"));
    (outcome.prints("decode:4: 62 kernels"))
        .prints("model.layers.0–10.mlp.{gate_proj,up_proj}")
        .prints("queue warps=")
        .prints("defer-row-scale %")
        .prints("as written");
    sandbox.refuses("explain model --bucket mixed:513", "no bucket can run mixed:513");
}

#[test]
fn the_memory_plan_adds_up_and_follows_the_card() {
    let sandbox = Sandbox::with("tiny-llama");
    let parts = |flags: &str| -> Vec<u64> {
        let words = format!("model --no-registers --bucket decode:1 {flags}");
        let data = page_data(&sandbox, &Vec::from_iter(words.split_whitespace()));
        data["memory"]["parts"].as_array().unwrap().iter().map(|part| part[1].as_u64().unwrap()).collect()
    };
    let half = parts("--target sm_89 --card-memory 4G --gpu-memory-utilization 0.5");
    assert_eq!(half.iter().sum::<u64>(), 4 << 30);
    assert_eq!((half[3] + half[5]) >> 20, 2048 + 256, "the other half, and the driver's reserve");
    assert_eq!(
        parts("--card l4 --kv-cache-memory-bytes 1G")[..5],
        [half[0], half[1], half[2], half[3], 1 << 30]
    );
    for flags in ["--card-memory 1M", "--kv-cache-memory-bytes 99G"] {
        sandbox
            .run(&format!("explain model --card l4 --no-registers --bucket decode:1 {flags}"))
            .prints("does not fit");
    }
}

#[test]
fn the_page_has_graphs_sources_and_registers_and_keeps_names_as_text() {
    const NAME: &str = "<!--<script>&\"";
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.lend_nvrtc();
    let model = format!("{NAME}</script>");
    fs::create_dir(sandbox.path(&format!("{NAME}<"))).unwrap();
    sandbox.copy("tiny-llama", &model);
    let data = page_data(&sandbox, &[&model, "--target", "sm_80", "--max-num-batched-tokens", "1"]);
    assert_eq!(data["model"], model);

    let text = |index: &Value| data["texts"][index.as_u64().unwrap() as usize].as_str().unwrap();
    let bucket = &data["buckets"][0];
    assert_eq!(bucket["stages"][6][0], "fuse");
    assert!(text(&bucket["stages"][6][1]).starts_with("bucket decode tokens=1"));
    let launch = &bucket["groups"][0]["kernels"][0]["launches"][0];
    assert!(launch[0]["registers"].as_u64().is_some_and(|registers| (8..=255).contains(&registers)));
    assert!(text(&launch[1]).contains(launch[0]["entry"].as_str().unwrap()));
}

#[test]
fn steps_can_be_measured() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("explain model --measure --max-num-seqs 2").prints("ms measured");
}
