//! What operators, routers and dashboards rely on.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, MODEL, Server, events, ingot, with};

const RUNNING: &str = "vllm:num_requests_running";

/// Takes far longer than any test waits.
fn endless() -> Value {
    json!({"prompt": "Hi", "n": 64, "max_tokens": 2000, "ignore_eos": true})
}

fn terminate(server: &Server) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill {}", server.process.id())]).status().unwrap().success()
    );
}

#[test]
fn the_model_answers_to_its_served_names_alone() {
    let odd = "b \"quoted\"\n\\name";
    let server = Server::start(&["--served-model-name", odd, "a"]);
    let models: Value = serde_json::from_str(&server.get("/v1/models").1).unwrap();
    assert_eq!([&models["data"][1]["id"], &models["data"][1]["root"]], ["a", MODEL]);
    assert_eq!(models["data"][0]["max_model_len"], 2048);
    assert_eq!(server.ok(COMPLETIONS, &json!({"model": "a", "prompt": "Hi"}))["model"], odd);
    let (status, reply) = server.post(COMPLETIONS, &json!({"model": "c", "prompt": "Hi"}));
    assert_eq!((status, &reply["error"]["type"]), (404, &json!("NotFoundError")));
    assert_eq!(server.metric("vllm:cache_config_info", r#"model_name="b \"quoted\"\n\\name""#), 1.0);
}

#[test]
fn a_key_guards_all_but_the_probes() {
    let server = Server::start(&["--api-key", "one", "two", "--enable-tokenizer-info-endpoint"]);
    for path in ["/health", "/ping", "/version", "/metrics"] {
        assert_eq!(server.get(path).0, 200, "{path}");
    }
    for path in ["/v1/models", "/load", "/health_generate", "/tokenizer_info"] {
        let status =
            |key| server.send("GET", path, &format!("Authorization: Bearer {key}\r\n"), "").finish().0;
        assert_eq!([status("two"), status("tw"), server.get(path).0], [200, 401, 401], "{path}");
    }
    for path in [COMPLETIONS, "/tokenize", "/elsewhere"] {
        assert_eq!(server.post(path, &json!({})), (401, json!({"error": "Unauthorized"})));
    }
}

#[test]
fn text_survives_tokenizing_and_detokenizing() {
    let server = Server::start(&[]);
    let reply = server.ok("/tokenize", &json!({"prompt": "é<|im_end|>", "return_token_strs": true}));
    assert_eq!((&reply["count"], &reply["token_strs"]), (&json!(3), &json!(["Ã", "©", "<|im_end|>"])));
    assert_eq!(server.ok("/detokenize", &json!({"tokens": reply["tokens"]}))["prompt"], "é<|im_end|>");
    assert_eq!(server.post("/detokenize", &json!({"tokens": [320]})).0, 400);
    assert_eq!(server.get("/tokenizer_info").0, 404);
}

#[test]
fn metrics_count_tokens_cache_hits_and_padding() {
    for (flag, hits) in [("--enable-prefix-caching", 64.0), ("--no-enable-prefix-caching", 0.0)] {
        let server = Server::start(&[flag]);
        for _ in 0..2 {
            server.complete(&json!({"prompt": vec![5; 70], "max_tokens": 3, "ignore_eos": true}));
        }
        for (name, value) in [
            ("vllm:prompt_tokens_total", 140.0),
            ("vllm:generation_tokens_total", 6.0),
            ("vllm:prefix_cache_hits_total", hits),
            ("vllm:request_success_total", 2.0),
            ("vllm:time_to_first_token_seconds_count", 2.0),
            ("vllm:inter_token_latency_seconds_count", 4.0),
            ("vllm:iteration_tokens_total_sum", 146.0 - hits),
            ("vllm:kv_cache_usage_perc", 0.0),
            ("ingot:step_tokens_count", 6.0),
            ("ingot:step_tokens_sum", 144.0 - hits),
        ] {
            assert_eq!(server.metric(name, r#"engine="0""#), value, "{name}");
        }
        assert!(server.metric("ingot:padded_tokens_total", "") > 0.0);
        let prompts = if hits > 0.0 { "mixed,6,1\nmixed,70,1" } else { "mixed,70,2" };
        assert_eq!(server.get("/traffic"), (200, format!("phase,tokens,steps\ndecode,1,4\n{prompts}\n")));
    }
}

#[test]
fn a_disconnect_cancels_every_choice() {
    let server = Server::start(&[]);
    for (stream, aborted) in [(false, 64.0), (true, 128.0)] {
        let exchange = server.begin(COMPLETIONS, &with(&endless(), json!({"stream": stream})));
        server.await_metric(RUNNING, "", 64.0);
        drop(exchange);
        server.await_metric("vllm:request_success_total", "abort", aborted);
        server.await_metric("vllm:kv_cache_usage_perc", "", 0.0);
    }
}

#[test]
fn a_full_queue_is_a_503() {
    let server = Server::start(&["--max-num-seqs", "8", "--max-num-queued-reqs", "56"]);
    let _busy = server.begin(COMPLETIONS, &endless());
    server.await_metric(RUNNING, "", 8.0);
    let (status, reply) = server.post(COMPLETIONS, &endless());
    assert_eq!((status, &reply["error"]["type"]), (503, &json!("Service Unavailable")));
}

#[test]
fn a_stream_that_waits_in_the_queue_can_be_kept_alive() {
    let server = Server::start(&["--max-num-seqs", "8", "--sse-keep-alive-interval", "1"]);
    let _busy = server.begin(COMPLETIONS, &with(&endless(), json!({"n": 1024})));
    server.await_metric(RUNNING, "", 8.0);
    let waiting = server.begin(COMPLETIONS, &json!({"prompt": "Hi", "stream": true}));
    assert_eq!(waiting.first_line_of_body(), ": keep-alive");
}

#[test]
fn sigterm_lets_running_requests_finish() {
    let mut server = Server::start(&["--shutdown-timeout", "600"]);
    let exchange = server.begin(COMPLETIONS, &with(&endless(), json!({"n": 4, "max_tokens": 1000})));
    server.await_metric("vllm:prefix_cache_queries_total", "", 8.0);
    terminate(&server);
    assert!(exchange.finish().1.contains(r#""completion_tokens":4000"#));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn past_the_shutdown_deadline_a_stream_ends_with_an_error() {
    let mut server = Server::start(&["--shutdown-timeout", "0"]);
    let exchange = server.begin(COMPLETIONS, &with(&endless(), json!({"stream": true})));
    server.await_metric(RUNNING, "", 64.0);
    terminate(&server);
    assert_eq!(
        events(&exchange.finish().1).last().unwrap()["error"]["message"],
        "the server is shutting down"
    );
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_port_in_use_or_a_flag_that_cannot_be_honoured_stops_the_start() {
    let server = Server::start(&["--trust-remote-code", "--block_size=16", "-tp", "1"]);
    let port = server.port.to_string();
    for (flags, message) in [(["--port", &port], "cannot listen"), (["-tp", "3"], "--tensor-parallel-size 3")]
    {
        let output = ingot("serve").args(flags).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    }
}

#[test]
fn a_soak_ends_with_flat_memory_and_an_idle_pool() {
    let server = Server::start(&["--kv-cache-memory-bytes", "1M"]);
    let mut soak = Command::new("python3");
    soak.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/soak.py"));
    soak.args([
        "--port",
        &server.port.to_string(),
        "--pid",
        &server.process.id().to_string(),
        "--requests",
        "900",
    ]);
    let output = soak.output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}
