//! Buckets fitted to traffic.

use std::fs;
use std::path::Path;

use ingot::runtime::artifact::Header;
use ingot::traffic::Traffic;
use ingot::{Compilation, CompileOptions, Llm, ModelOptions, SamplingParams, ServiceOptions};
use serde_json::json;

use crate::{FIXTURES, HIT, Sandbox};

/// Just past the default sizes.
const AWKWARD: &str = "phase,tokens,steps\ndecode,70,900\ndecode,130,900\nmixed,1100,100\nmixed,2200,100\n";

/// Only a large model gains from other tiles. Fitting needs no weights.
fn large_model() -> Compilation {
    let sandbox = Sandbox::with("tiny-llama");
    for (key, value) in [("hidden_size", 4096), ("intermediate_size", 14336), ("num_attention_heads", 64)] {
        sandbox.configure("model", key, json!(value));
    }
    let options = CompileOptions::new(sandbox.path("model").to_str().unwrap());
    Compilation::new(&options, "sm_90".parse().ok()).unwrap()
}

#[test]
fn fitted_buckets_are_faster_and_no_more_numerous() {
    let traffic = Traffic::parse(AWKWARD).unwrap();
    let mut model = large_model();
    let fit = model.fit_buckets(&traffic, None).unwrap();
    assert!(fit.after.step_ns < fit.before.step_ns, "{fit}");
    assert!([1152, 2304].iter().all(|size| model.settings.mixed_sizes.contains(size)), "{fit}");
    assert!(
        (20..=fit.before.buckets.len()).contains(&fit.after.buckets.len()),
        "spare buckets keep usual sizes"
    );

    // Padding costs a decode next to nothing, so it gets a snug bucket only if no usual size has to go.
    let roomy = large_model().fit_buckets(&traffic, Some(fit.before.buckets.len() + 4)).unwrap();
    assert!(roomy.after.padding < roomy.before.padding / 4.0, "{roomy}");

    let mut model = large_model();
    let few = model.fit_buckets(&traffic, Some(6)).unwrap();
    assert!(matches!(model.settings.cudagraph_capture_sizes[..], [70..=128, 130..=192, 1024]), "{few}");
    assert_eq!(model.settings.mixed_sizes, [1152, 2304, 8192]);
    assert!(few.after.step_ns < few.before.step_ns, "{few}");
}

#[test]
fn a_servers_counts_and_its_metrics_page_are_both_traffic() {
    let options = ModelOptions::new(Path::new(FIXTURES).join("tiny-llama").to_str().unwrap());
    let llm = Llm::with_options(&options, ServiceOptions::default()).unwrap();
    let params = SamplingParams { max_tokens: Some(9), ignore_eos: true, ..Default::default() };
    llm.generate([vec![5; 300]], &params).unwrap();
    for text in [llm.metrics().traffic(), llm.metrics().to_text()] {
        let fit = large_model().fit_buckets(&Traffic::parse(&text).unwrap(), Some(4)).unwrap();
        assert_eq!(fit.steps.round(), 9.0);
    }
}

#[test]
fn an_artifact_keeps_its_fitted_buckets_through_a_rebuild() {
    let sandbox = Sandbox::with("tiny-llama");
    sandbox.lend_nvrtc();
    fs::write(sandbox.path("traffic.csv"), "phase,tokens,steps\nmixed,23,5\n").unwrap();
    let flags = "--target sm_80 --max-num-batched-tokens 64 --max-num-seqs 1 --without rewrite";
    sandbox
        .run(&format!("compile model {flags} --traffic traffic.csv --max-buckets 5 -o old.ingot"))
        .prints("4.2% padding");
    assert_eq!(Header::read(&sandbox.path("old.ingot")).unwrap().settings.mixed_sizes, [8, 24, 32, 64]);

    sandbox.run("compile old.ingot -o new.ingot").logs(HIT);
    assert!(fs::read(sandbox.path("old.ingot")).unwrap() == fs::read(sandbox.path("new.ingot")).unwrap());
    sandbox.generate("new.ingot --device cpu");
}

#[test]
fn bad_traffic_is_refused_with_the_reason() {
    let sandbox = Sandbox::with("tiny-llama");
    let bin =
        |bound: &str, count: &str| format!("vllm:iteration_tokens_total_bucket{{le=\"{bound}\"}} {count}\n");
    for (text, cause) in [
        (" \n".to_owned(), "it is empty"),
        ("phase,tokens,steps\ndecode,3,0\n".into(), "it counts no steps"),
        (r#"{"error": "Unauthorized"}"#.into(), "neither /traffic"),
        ("phase,tokens,steps\ndecode,1,1\nprefill,3,1\n".into(), "line 3: phase is `prefill`"),
        ("phase,tokens,steps\ndecode,0,1\n".into(), "tokens is 0"),
        ("phase,tokens,steps\ndecode,1,-4\n".into(), "steps is `-4`"),
        ("# TYPE up gauge\nup 1\n".into(), "no histogram"),
        (bin("8", "3"), "cut short"),
        (bin("8", "NaN"), "line 1: `NaN` is not a count"),
        (bin("8", "3") + &bin("+Inf", "2"), "counts fall"),
        (bin("8", "0") + &bin("+Inf", "0"), "it counts no steps"),
    ] {
        fs::write(sandbox.path("traffic"), text).unwrap();
        sandbox.refuses("compile model --target sm_90 --traffic traffic", cause);
    }
    fs::write(sandbox.path("traffic"), AWKWARD).unwrap();
    sandbox.refuses("compile model --traffic traffic", "a GPU's --target");
    sandbox.refuses("compile model --target sm_90 --traffic traffic --max-buckets 1", "--max-buckets is 1");
    sandbox.refuses("compile model --traffic absent", "cannot use the traffic in absent");
}
