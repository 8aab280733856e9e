//! `--speculative-config`, through the binary.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, MODEL, Server, ingot, joined, saying, with};

const LOOKUP: &str = r#"{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}"#;

/// The bias makes the random model repeat itself.
fn repetitive() -> Value {
    json!({"prompt": "abc", "max_tokens": 90, "seed": 1, "logit_bias": {"70": 12, "71": 10}})
}

fn draft_model(model: &str) -> String {
    json!({"model": model, "num_speculative_tokens": 4}).to_string()
}

#[test]
fn answers_stay_the_same_and_the_metrics_count_the_drafts() {
    let small = MODEL.replace("tiny-llama", "tiny-qwen2");
    let changes = [
        json!({}),
        json!({"temperature": 0, "max_tokens": 23}),
        json!({"stop": "dd", "min_tokens": 30}),
        json!({"stop_token_ids": [71], "min_tokens": 20}),
        json!({"frequency_penalty": 0.3}),
        saying("again and again and again"),
    ];
    let answers = |server: &Server| {
        let answer = |change: &Value| {
            let body = with(&repetitive(), change.clone());
            (server.complete(&body), joined(&server.stream(COMPLETIONS, &body), "/choices/0/text"))
        };
        changes.iter().map(answer).collect::<Vec<_>>()
    };
    let plain = answers(&Server::start(&[]));
    for (config, least_accepted) in [(LOOKUP, 30.0), (&draft_model(&small), 0.0)] {
        let server = Server::start(&["--speculative-config", config]);
        assert_eq!(answers(&server), plain);
        let metric = |name: &str, label| server.metric(&format!("vllm:spec_decode_num_{name}_total"), label);
        let (runs, drafted, accepted) =
            (metric("drafts", ""), metric("draft_tokens", ""), metric("accepted_tokens", ""));
        assert!(runs > 0.0 && (runs..=4.0 * runs).contains(&drafted), "{runs} runs of {drafted}");
        assert!((least_accepted..drafted).contains(&accepted), "{accepted} of {drafted}");
        assert_eq!(metric("accepted_tokens_per_pos", ""), accepted);
        assert!(metric("accepted_tokens_per_pos", r#"position="0""#) <= runs);
    }
}

#[test]
fn another_vocabulary_method_or_key_is_refused_at_start() {
    let refusal = |config: &str| {
        let output =
            ingot("generate").args(["--prompt", "a", "--speculative-config", config]).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let larger = refusal(&draft_model(&MODEL.replace("tiny-llama", "tiny-gpt2")));
    assert!(
        larger.contains("tiny-gpt2 has another vocabulary") && larger.contains("321, not 320"),
        "{larger}"
    );

    let shuffled = tempfile::tempdir().unwrap();
    fs::copy(format!("{MODEL}/config.json"), shuffled.path().join("config.json")).unwrap();
    fs::write(shuffled.path().join("vocab.json"), r#"{"a": 7}"#).unwrap();
    assert!(refusal(&draft_model(shuffled.path().to_str().unwrap())).contains(r#"its token "a" is 7"#));

    assert!(refusal(r#"{"method": "medusa"}"#).contains("`medusa` is not supported"));
    assert!(
        refusal(r#"{"method": "ngram", "quantization": "fp8"}"#).contains("unknown field `quantization`")
    );
}
