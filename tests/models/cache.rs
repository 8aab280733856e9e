//! What hits and misses the compile cache, and how it is kept small and sound.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;

use crate::{HIT, Sandbox};

impl Sandbox {
    fn cache_files(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.path("cache/artifacts")).into_iter().flatten();
        files.map(|file| file.unwrap().path()).collect()
    }

    fn age_cache(&self, days: u64) {
        let then = SystemTime::now() - Duration::from_hours(24 * days);
        self.cache_files().iter().for_each(|file| File::open(file).unwrap().set_modified(then).unwrap());
    }
}

#[test]
fn every_changed_input_misses_and_is_named() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model").logs("miss (the cache is empty)");
    sandbox.generate("model").logs(HIT);
    for (flags, changed) in [
        ("--max-num-seqs 3", "buckets"),
        ("--max-num-batched-tokens 300", "buckets"),
        ("--cudagraph-capture-sizes 5", "buckets"),
        ("--dtype float16", "dtype, graph"),
        ("--without merge", "passes"),
    ] {
        sandbox.run(&format!("compile model {flags}")).logs(&format!("miss ({changed} changed)"));
    }
    sandbox.lend_nvrtc();
    sandbox.run("compile model --max-num-batched-tokens 1");
    sandbox.run("compile model --max-num-batched-tokens 1 --target sm_80").logs("miss (target changed)");
    for (key, value) in
        [("rms_norm_eps", json!(0.001)), ("hidden_act", json!("gelu")), ("vocab_size", json!(64))]
    {
        sandbox.configure("model", key, value);
        sandbox.run("compile model").logs("miss (config, graph changed)");
    }
}

#[test]
fn what_the_compiler_does_not_read_still_hits() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model");
    fs::rename(sandbox.path("model"), sandbox.path("moved")).unwrap();
    for (key, value) in [("transformers_version", json!("9")), ("max_position_embeddings", json!(999))] {
        sandbox.configure("moved", key, value);
    }
    sandbox.run("compile moved --dtype bfloat16 --max-num-seqs 128 --cudagraph-capture-sizes 128").logs(HIT);
    sandbox.generate("moved --max-model-len 64 --kv-cache-memory-bytes 1M --enforce-eager").logs(HIT);
    assert_eq!(sandbox.cache_files().len(), 1);
}

#[test]
fn concurrent_and_killed_compiles_leave_the_cache_sound() {
    const KILLS: u32 = 8;
    let sandbox = Sandbox::with("tiny-llama");
    let compile =
        |words: &str| sandbox.command(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let start = Instant::now();
    sandbox.run("compile model -o alone.ingot");
    let (duration, alone) = (start.elapsed(), fs::read(sandbox.path("alone.ingot")).unwrap());
    for round in 1..=KILLS {
        sandbox.run("cache prune --all");
        let mut victim = compile("compile model");
        let survivors = [0, 1].map(|index| compile(&format!("compile model -o {index}.ingot")));
        thread::sleep(duration * round / KILLS);
        victim.kill().and_then(|()| victim.wait()).unwrap();
        assert!(survivors.map(|mut survivor| survivor.wait().unwrap().success()) == [true; 2]);
        sandbox.run("compile model -o 2.ingot").logs(HIT);
        assert!((0..3).all(|index| fs::read(sandbox.path(&format!("{index}.ingot"))).unwrap() == alone));
    }
}

#[test]
fn a_killed_writer_leaves_no_entry_and_its_file_is_swept_later() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("compile model");
    let (entry, unfinished) = (sandbox.cache_files().remove(0), sandbox.path("cache/artifacts/.tmpAbc123"));
    fs::rename(entry, &unfinished).unwrap();
    sandbox.run("compile model --max-num-seqs 3").logs("the cache is empty");
    assert!(unfinished.exists(), "its writer may still be running");
    sandbox.age_cache(1);
    sandbox.run("compile model");
    assert!(!unfinished.exists());
}

#[test]
fn the_cap_evicts_the_least_recently_used() {
    let mut sandbox = Sandbox::with("tiny-llama");
    let compile = |sandbox: &Sandbox, sequences: usize| {
        sandbox.run(&format!("compile model --max-num-seqs {sequences}"))
    };
    compile(&sandbox, 20);
    let bytes = fs::metadata(&sandbox.cache_files()[0]).unwrap().len();
    sandbox.variables = vec![("INGOT_CACHE_SIZE", (5 * bytes / 2).to_string())];
    compile(&sandbox, 21);
    sandbox.age_cache(1);
    compile(&sandbox, 20).logs(HIT);
    compile(&sandbox, 22);
    compile(&sandbox, 20).logs(HIT);
    compile(&sandbox, 21).logs("miss");

    sandbox.variables = vec![("INGOT_CACHE_SIZE", "1".into())];
    compile(&sandbox, 23);
    compile(&sandbox, 23).logs(HIT);
    assert_eq!(sandbox.cache_files().len(), 1);
    sandbox.variables = vec![("INGOT_CACHE_SIZE", "lots".into())];
    sandbox.refuses("compile model", "INGOT_CACHE_SIZE is `lots`");
}

#[test]
fn entries_are_listed_and_pruned() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.run("cache list").prints("0 files");
    sandbox.run("compile model --dtype float16");
    fs::write(sandbox.path("cache/artifacts/broken.ingot"), "?").unwrap();
    fs::write(sandbox.path("cache/artifacts/notes.txt"), "not the cache's").unwrap();
    sandbox.age_cache(10);
    sandbox.run("compile model");
    sandbox.run("cache list").prints("LlamaForCausalLM 2×128, f16 for cpu, 2 buckets").prints("damaged");

    sandbox.run("cache prune").prints("removed 1 file (1 B), and kept 2");
    sandbox.run("cache prune --older-than 11").prints("removed 0");
    sandbox.run("cache prune --older-than 9").prints("removed 1");
    sandbox.run("compile model").logs(HIT);
    sandbox.run("cache prune --max-size 1k").prints("kept 0");
    assert_eq!(sandbox.cache_files(), [sandbox.path("cache/artifacts/notes.txt")]);
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    let sandbox = Sandbox::with("tiny-llama");
    for shell in ["bash", "zsh", "fish"] {
        sandbox.run(&format!("completions {shell}")).prints("prune").prints("max-buckets");
    }
}
