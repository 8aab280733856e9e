use std::collections::HashSet;

use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, EOS, Server, joined, list, saying, with};

fn greedy(max_tokens: usize) -> Value {
    json!({"prompt": "Once upon", "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true})
}

fn tokens(server: &Server, body: &Value) -> Vec<u32> {
    list(&server.complete(&with(body, json!({"return_token_ids": true})))["token_ids"])
}

#[test]
fn a_stream_has_an_event_for_each_token_and_the_same_text() {
    let server = Server::start(&[]);
    // A random model writes many broken characters.
    let (whole, events) = (server.ok(COMPLETIONS, &greedy(100)), server.stream(COMPLETIONS, &greedy(100)));
    assert_eq!(events.len(), 100);
    assert_eq!(joined(&events, "/choices/0/text"), whole["choices"][0]["text"]);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "length");
    assert_eq!(whole["usage"]["completion_tokens"], 100);
    assert_eq!(whole["object"], "text_completion");
}

#[test]
fn the_current_benchmark_client_gets_usage_in_an_event_of_its_own() {
    let server = Server::start(&[]);
    let body = json!({
        "model": crate::harness::MODEL, "prompt": [5, 6, 7], "max_tokens": 4, "repetition_penalty": 1.0,
        "logprobs": null, "ignore_eos": true, "stream_options": {"include_usage": true},
    });
    let events = server.stream(COMPLETIONS, &body);
    let (last, tokens) = events.split_last().unwrap();
    assert!(tokens.iter().all(|event| event["choices"][0]["text"].is_string() && event["usage"].is_null()));
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"], json!({"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}));

    let continuous = json!({"stream_options": {"include_usage": true, "continuous_usage_stats": true}});
    let events = server.stream(COMPLETIONS, &with(&body, continuous));
    assert_eq!(
        Value::from_iter(events.iter().map(|it| it["usage"]["completion_tokens"].clone())),
        json!([1, 2, 3, 4, 4])
    );
}

#[test]
fn the_old_benchmark_client_never_sees_an_event_without_choices() {
    let server = Server::start(&[]);
    let body = json!({"prompt": "Hi", "temperature": 0.0, "best_of": 1, "max_tokens": 8, "stream": true});
    let (status, text) =
        server.send("POST", COMPLETIONS, "Authorization: Bearer None\r\n", &body.to_string()).finish();
    let events = crate::harness::events(&text);
    assert_eq!(status, 200);
    assert!(!events.is_empty() && events.iter().all(|event| event["choices"][0]["text"].is_string()));
}

#[test]
fn a_thousand_connections_at_once_are_all_served() {
    rlimit::increase_nofile_limit(4096).unwrap();
    let server = Server::start(&[]);
    let exchanges: Vec<_> = (0..1000).map(|_| server.begin(COMPLETIONS, &greedy(2))).collect();
    assert!(exchanges.into_iter().all(|exchange| exchange.finish().0 == 200));
}

#[test]
fn choices_are_numbered_by_prompt_and_seeds_repeat() {
    let server = Server::start(&[]);
    let body =
        json!({"prompt": [[5, 6], [7]], "n": 2, "seed": 0, "ignore_eos": true, "return_token_ids": true});
    let reply = server.ok(COMPLETIONS, &body);
    let choices: Vec<Value> = list(&reply["choices"]);
    let column = |key: &str| Value::from_iter(choices.iter().map(|choice| choice[key].clone()));
    assert_eq!(column("index"), json!([0, 1, 2, 3]));
    assert_eq!(column("prompt_token_ids"), json!([[5, 6], [5, 6], [7], [7]]));
    assert_eq!(reply["usage"], json!({"prompt_tokens": 3, "completion_tokens": 64, "total_tokens": 67}));
    assert_ne!(choices[0]["token_ids"], choices[1]["token_ids"]);
    assert_eq!(server.ok(COMPLETIONS, &body)["choices"], reply["choices"]);
    assert_eq!(joined(&server.stream(COMPLETIONS, &body), "/choices/0/finish_reason"), "length".repeat(4));

    let alone = with(&body, json!({"prompt": [7], "n": 1}));
    assert_eq!(server.complete(&alone)["token_ids"], choices[2]["token_ids"]);
    let unseeded = with(&alone, json!({"seed": null}));
    assert_ne!(tokens(&server, &unseeded), tokens(&server, &unseeded));
}

#[test]
fn extreme_sampling_values_are_greedy_or_harmless() {
    let server = Server::start(&[]);
    let expected = tokens(&server, &greedy(12));
    for extreme in
        [json!({"temperature": 1e-8}), json!({"top_p": 1e-9}), json!({"top_k": 1}), json!({"min_p": 1})]
    {
        let body = with(&with(&greedy(12), json!({"temperature": 1})), extreme);
        assert_eq!(tokens(&server, &body), expected, "{body}");
    }
    let sampled = |top_k: i64| {
        tokens(&server, &with(&greedy(12), json!({"temperature": 1, "seed": 3, "top_k": top_k})))
    };
    assert!([-1, 100_000, i64::MAX].into_iter().all(|top_k| sampled(top_k) == sampled(0)));
}

#[test]
fn a_stop_string_cuts_the_text_and_the_usage() {
    let server = Server::start(&[]);
    let body = with(&saying("one two three four"), json!({"prompt": "wo th", "stop": ["four", "wo th"]}));
    let reply = server.ok(COMPLETIONS, &with(&body, json!({"return_token_ids": true})));
    let choice = &reply["choices"][0];
    assert_eq!(
        [&choice["text"], &choice["finish_reason"], &choice["stop_reason"]],
        ["one t", "stop", "wo th"]
    );
    assert_eq!(reply["usage"]["completion_tokens"], list::<u32>(&choice["token_ids"]).len());
    assert_eq!(joined(&server.stream(COMPLETIONS, &body), "/choices/0/text"), "one t");
    assert_eq!(
        server.complete(&with(&body, json!({"include_stop_str_in_output": true})))["text"],
        "one two th"
    );
    assert_eq!(server.complete(&with(&body, json!({"stop": "four!"})))["text"], "one two three four");
}

#[test]
fn stop_tokens_end_a_completion_but_not_before_min_tokens() {
    let server = Server::start(&[]);
    let eager = json!({"prompt": "Hi", "temperature": 0, "logit_bias": {EOS.to_string(): 100}});
    assert_eq!(
        server.complete(&eager),
        json!({"index": 0, "text": "", "logprobs": null, "finish_reason": "stop", "stop_reason": null})
    );
    assert_eq!(tokens(&server, &with(&eager, json!({"min_tokens": 3}))).len(), 4);
    assert_eq!(tokens(&server, &with(&eager, json!({"min_tokens": 3, "allowed_token_ids": [EOS]}))), [EOS]);
    for (regex, text) in [("é+", "ééé"), ("é", "é")] {
        let constrained = with(&eager, json!({"min_tokens": 6, "guided_regex": regex}));
        assert_eq!(server.complete(&constrained)["text"], text);
    }

    let endless = with(&eager, json!({"ignore_eos": true, "max_tokens": 2}));
    assert_eq!(server.complete(&endless)["text"], "");
    assert_eq!(
        server.complete(&with(&endless, json!({"skip_special_tokens": false})))["text"],
        "<|im_end|><|im_end|>"
    );

    let first = tokens(&server, &greedy(1))[0];
    assert_eq!(server.complete(&with(&greedy(9), json!({"stop_token_ids": [first]})))["stop_reason"], first);
}

#[test]
fn penalties_and_bans_change_what_is_drawn() {
    let server = Server::start(&[]);
    server.complete(&json!({"prompt": Vec::from_iter(0..320), "repetition_penalty": 1e-44}));
    let distinct = |more| tokens(&server, &with(&greedy(150), more)).into_iter().collect::<HashSet<_>>();
    let plain = distinct(json!({}));
    for penalty in
        [json!({"repetition_penalty": 2}), json!({"presence_penalty": 2}), json!({"frequency_penalty": 2})]
    {
        assert!(distinct(penalty.clone()).len() > plain.len(), "{penalty}");
    }
    assert!(distinct(json!({"allowed_token_ids": [40, 300]})).is_subset(&[40, 300].into()));

    let letters = server.ok("/tokenize", &json!({"prompt": "QZ"}))["tokens"].take();
    let bias = json!({letters[0].to_string(): 100});
    let body =
        with(&greedy(4), json!({"allowed_token_ids": letters, "logit_bias": bias, "bad_words": ["QQ"]}));
    assert_eq!(server.complete(&body)["text"], "QZQZ");
}

/// What lm-eval's `local-completions` relies on.
#[test]
fn echo_scores_the_prompt_as_generation_did() {
    let server = Server::start(&["--max-num-batched-tokens", "32", "--max-num-seqs", "8"]);
    let body = with(&greedy(80), json!({"prompt": [5, 6], "logprobs": 0, "return_token_ids": true}));
    let generated = server.complete(&body);
    let prompt = [vec![5, 6], list(&generated["token_ids"])].concat();

    let scored = server.complete(
        &json!({"prompt": [prompt], "echo": true, "max_tokens": 1, "logprobs": 1, "temperature": 0}),
    );
    let logprobs: Vec<Option<f64>> = list(&scored["logprobs"]["token_logprobs"]);
    assert_eq!((logprobs.len(), logprobs[0]), (prompt.len() + 1, None));
    for (position, expected) in (2..).zip(list::<f64>(&generated["logprobs"]["token_logprobs"])) {
        assert!((logprobs[position].unwrap() - expected).abs() < 1e-4);
        let top = scored["logprobs"]["top_logprobs"][position].as_object().unwrap();
        assert_eq!(top.values().filter_map(Value::as_f64).reduce(f64::max), logprobs[position]);
    }
}

#[test]
fn a_prompt_can_be_scored_without_generating() {
    let server = Server::start(&[]);
    let reply =
        server.ok(COMPLETIONS, &json!({"prompt": "QZ!", "echo": true, "max_tokens": 0, "logprobs": 0}));
    let choice = &reply["choices"][0];
    assert_eq!((&choice["text"], &reply["usage"]["completion_tokens"]), (&json!("QZ!"), &json!(0)));
    assert_eq!(choice["logprobs"]["tokens"], json!(["Q", "Z", "!"]));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 2]));

    let ranked =
        server.complete(&json!({"prompt": [5, 6], "max_tokens": 1, "prompt_logprobs": 2}))["prompt_logprobs"]
            .take();
    assert!(
        ranked[0].is_null() && ranked[1]["6"]["rank"].is_u64() && ranked[1].as_object().unwrap().len() >= 2
    );
    let lone = server.complete(&json!({"prompt": [5], "echo": true, "max_tokens": 0, "logprobs": 1}));
    assert_eq!(lone["logprobs"]["token_logprobs"], json!([null]));
}

#[test]
fn a_prompt_is_truncated_from_its_start() {
    let server = Server::start(&["--max-model-len", "8"]);
    let kept = |keep: i64| {
        let body = json!({"prompt": Vec::from_iter(1..20), "max_tokens": 5, "truncate_prompt_tokens": keep});
        server.complete(&with(&body, json!({"return_token_ids": true})))["prompt_token_ids"].take()
    };
    assert_eq!([kept(2), kept(-1)], [json!([18, 19]), json!([17, 18, 19])]);
}
