//! `--tensor-parallel-size`.

use std::fs;

use crate::{HIT, Sandbox, generate};

#[test]
fn the_size_is_compiled_in_and_leaves_the_text_as_it_was() {
    let sandbox = Sandbox::with("tiny-llama");
    let alone = sandbox.generate("model --dtype float32").stdout;
    sandbox
        .run("compile model --dtype float32 --tensor-parallel-size 4 -o four.ingot")
        .logs("ranks")
        .prints("on each of 4 ranks");

    assert_eq!(sandbox.generate("model --dtype float32 --tensor-parallel-size 4").logs(HIT).stdout, alone);
    assert_eq!(sandbox.generate("four.ingot").stdout, alone);
    let drafts = r#"--speculative-config {"method":"ngram","num_speculative_tokens":3}"#;
    assert_eq!(sandbox.generate(&format!("four.ingot {drafts}")).stdout, alone);
    sandbox.refuses(
        &generate("four.ingot --tensor-parallel-size 2"),
        "--tensor-parallel-size is 2, but the artifact has 4",
    );
}

#[test]
fn a_size_that_does_not_divide_is_refused_before_the_weights_are_read() {
    let sandbox = Sandbox::with("tiny-llama");
    fs::remove_file(sandbox.path("model/model.safetensors.index.json")).unwrap();
    sandbox.refuses(&generate("model --tensor-parallel-size 3"), "(the sizes that do: 1, 2, 4)");
    sandbox.refuses("compile model --tensor-parallel-size 8", "(the sizes that do: 1, 2, 4)");
    sandbox.refuses("compile model --tensor-parallel-size 0", "must be from 1 to 64");
    sandbox.refuses("compile model --tensor-parallel-size 2 --without shard", "cannot be switched off");
    Sandbox::with("tiny-awq")
        .refuses("compile model --tensor-parallel-size 2", "a group of quantised weights");
}

#[test]
fn each_tool_takes_a_sharded_model_or_says_that_it_cannot() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox
        .run("explain model --tensor-parallel-size 2 --card h100 --no-registers --bucket decode:1")
        .prints("all_reduce");
    sandbox.run("bench steps model --tensor-parallel-size 2 --device cpu --batches 1").prints("decode");
    for tool in ["verify model", "explain model --measure", "compile model --tune"] {
        sandbox.refuses(&format!("{tool} --tensor-parallel-size 2"), "needs --tensor-parallel-size 1");
    }
}

#[test]
fn an_artifact_from_before_the_flag_migrates_as_one_rank() {
    const HEADER: &str = r#"{"format":1,"build":"0.1.0+0","model":{"name":"model","revision":null},"settings":{"target":"cpu","dtype":"bf16","max_num_batched_tokens":512,"max_num_seqs":128,"cudagraph_capture_sizes":[],"mixed_sizes":[],"without":[],"tilings":{},"fp8_on_load":false,"fp8_cache":false,"numerics":"fast"},"inputs":{},"nvrtc":null}"#;
    let sandbox = Sandbox::with("tiny-llama");
    fs::write(sandbox.path("old.ingot"), format!("ingot artifact\n{HEADER}\nunreadable")).unwrap();
    sandbox.refuses(&generate("old.ingot"), "`ingot compile old.ingot -o NEW.ingot`");

    sandbox.run("compile old.ingot -o one.ingot");
    sandbox.generate("one.ingot --tensor-parallel-size 1");
    sandbox.run("compile old.ingot -o two.ingot --tensor-parallel-size 2");
    sandbox.run("compile two.ingot").prints("on each of 2 ranks");
}
