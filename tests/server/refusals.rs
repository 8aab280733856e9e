use ingot::server::limits;
use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, Server, user, with};

/// Each case is the fields to add, and a part of the message that must refuse them.
fn check(server: &Server, path: &str, base: Value, kind: &str, cases: Value) {
    for case in cases.as_array().unwrap() {
        let (status, reply) = server.post(path, &with(&base, case[0].clone()));
        let (error, expected) = (&reply["error"], case[1].as_str().unwrap());
        assert_eq!(
            (status, &error["code"], &error["type"]),
            (400, &json!(400), &json!(kind)),
            "{expected}: {reply}"
        );
        assert!(error["message"].as_str().unwrap().contains(expected), "{expected}: {reply}");
    }
    server.ok(path, &base);
}

#[test]
fn a_bad_value_is_refused_by_name() {
    let cases = json!([
        [{"prompt": ""}, "prompt is empty"],
        [{"prompt": []}, "prompt is empty"],
        [{"prompt": [320]}, "prompt holds token 320"],
        [{"prompt": vec![5; 2040]}, "maximum context length"],
        [{"prompt": "a".repeat(1 << 20)}, "maximum context length"],
        [{"max_tokens": u64::MAX}, "maximum context length"],
        [{"max_tokens": 0}, "max_tokens"],
        [{"min_tokens": 17}, "min_tokens"],
        [{"temperature": -1}, "temperature"],
        [{"top_p": 0}, "top_p"],
        [{"top_k": -2}, "top_k"],
        [{"min_p": 2}, "min_p"],
        [{"repetition_penalty": 0}, "repetition_penalty"],
        [{"frequency_penalty": 3}, "frequency_penalty"],
        [{"stop": [""]}, "stop"],
        [{"stop_token_ids": [320]}, "stop_token_ids"],
        [{"logit_bias": {"320": 1}}, "logit_bias"],
        [{"allowed_token_ids": []}, "allowed_token_ids"],
        [{"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"],
        [{"priority": 1}, "--scheduling-policy"],
        [{"stream_options": {"include_usage": true}}, "stream_options"],
        [{"stream": true, "prompt_logprobs": 1}, "prompt_logprobs"],
        [{"best_of": 2}, "best_of"],
        [{"use_beam_search": true}, "use_beam_search"],
        [{"suffix": "end"}, "suffix"],
        [{"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"],
        [{"guided_regex": "a", "guided_choice": ["a"]}, "only one"],
        [{"guided_choice": ["a"], "allowed_token_ids": [5]}, "allow no token"],
        [{"guided_regex": "("}, "cannot constrain"],
        [{"guided_grammar": "root ::= ["}, "cannot constrain"],
        [{"guided_json": {"type": "banana"}}, "cannot constrain"],
        [{"guided_json": {"$ref": "#/nowhere"}}, "cannot constrain"],
    ]);
    check(&Server::start(&[]), COMPLETIONS, json!({"prompt": "Hi"}), "BadRequestError", cases);
}

#[test]
fn each_size_and_their_products_are_limited() {
    let server = Server::start(&[]);
    let cases = json!([
        [{"n": 0}, "n times"],
        [{"n": u64::MAX}, "n times"],
        [{"n": limits::CHOICES, "prompt": ["a", "b"]}, "n times"],
        [{"prompt": vec!["a"; limits::CHOICES + 1]}, "prompt"],
        [{"logprobs": 21}, "logprobs may be at most 20"],
        [{"prompt_logprobs": u64::MAX}, "prompt_logprobs"],
        [{"n": 1000, "max_tokens": 1000, "logprobs": 20}, "over all choices"],
        [{"stop": vec!["a"; limits::PHRASES + 1]}, "stop"],
        [{"bad_words": ["a".repeat(limits::PHRASE_BYTES + 1)]}, "bad_words"],
        [{"stop_token_ids": vec![1; limits::LISTED_TOKENS + 1]}, "stop_token_ids"],
        [{"request_id": "a".repeat(limits::LABEL_BYTES + 1)}, "request_id"],
        [{"guided_regex": "a".repeat(limits::GRAMMAR_BYTES + 1)}, "larger than"],
    ]);
    check(&server, COMPLETIONS, json!({"prompt": "Hi"}), "BadRequestError", cases);
    assert_eq!(server.send("POST", COMPLETIONS, "", &" ".repeat(limits::BODY_BYTES + 1)).finish().0, 413);
}

#[test]
fn a_wrong_shape_is_a_400_that_names_its_field() {
    let server = Server::start(&[]);
    let cases = json!([
        [{"prompt": null}, "prompt"],
        [{"prompt": [-1]}, "prompt"],
        [{"prompt": [1, "a"]}, "prompt"],
        [{"temperature": "hot"}, "temperature"],
        [{"max_tokens": -1}, "max_tokens"],
        [{"stop": 5}, "stop"],
        [{"logit_bias": {"x": 1}}, "logit_bias"],
        [{"response_format": {"type": "yaml"}}, "response_format"],
    ]);
    let harmless =
        json!({"prompt": "Hi", "unknown": [1], "stop": null, "echo": null, "use_beam_search": false});
    check(&server, COMPLETIONS, harmless, "Bad Request", cases);
    assert_eq!(server.send("POST", COMPLETIONS, "", "\u{feff}{\"prompt\": \"a\"}").finish().0, 200);
    for body in [
        "",
        "{",
        "[]",
        &format!(r#"{{"prompt": "a", "guided_json": {}{}}}"#, "[".repeat(9999), "]".repeat(9999)),
    ] {
        assert_eq!(server.send("POST", COMPLETIONS, "", body).finish().0, 400);
    }
}

#[test]
fn a_bad_chat_is_refused() {
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let cases = json!([
        [{"messages": []}, "messages"],
        [{"messages": image}, "image_url"],
        [{"top_logprobs": 2}, "top_logprobs"],
        [{"chat_template": "{{ 1 }}"}, "chat_template"],
        [{"continue_final_message": true, "add_generation_prompt": true}, "continue_final_message"],
        [{"tool_choice": "required"}, "tool_choice"],
        [{"tools": [{"type": "function"}]}, "tool"],
    ]);
    check(
        &Server::start(&[]),
        CHAT,
        json!({"messages": user("Hi"), "max_tokens": 1}),
        "BadRequestError",
        cases,
    );
}

#[test]
fn a_request_that_fits_the_context_but_not_the_pool_is_refused() {
    let server = Server::start(&["--kv-cache-memory-bytes", "512K"]);
    let cases = json!([[{"max_tokens": 255}, "maximum context length is 256"]]);
    check(
        &server,
        COMPLETIONS,
        json!({"prompt": [5, 6], "max_tokens": 254, "ignore_eos": true}),
        "BadRequestError",
        cases,
    );
}
