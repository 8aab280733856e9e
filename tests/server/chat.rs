use serde_json::{Value, json};

use crate::harness::{CHAT, Server, joined, list, saying, user, with};

const HERMES: [&str; 3] = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"];

fn with_tools() -> Value {
    let tool =
        |name, parameters| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let unit = json!({
        "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"], "additionalProperties": false,
        "$defs": {"unit": {"enum": ["C", "F"]}},
    });
    json!({"messages": user("Hi"), "tools": [tool("weather", unit), tool("time", Value::Null)]})
}

#[test]
fn a_reply_is_the_same_whole_or_streamed() {
    let server = Server::start(&[]);
    let parts = json!([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]);
    let body = json!({"messages": parts, "temperature": 0, "max_tokens": 99, "max_completion_tokens": 20, "ignore_eos": true});
    let (whole, events) = (server.ok(CHAT, &body), server.stream(CHAT, &body));
    assert_eq!([&whole["object"], &events[0]["object"]], ["chat.completion", "chat.completion.chunk"]);
    let content = joined(&events, "/choices/0/delta/content");
    assert_eq!(whole["choices"][0]["message"], json!({"role": "assistant", "content": content}));
    assert_eq!(joined(&events, "/choices/0/delta/role"), "assistant");
    assert_eq!((events.len(), &whole["usage"]["completion_tokens"]), (20, &json!(20)));
}

#[test]
fn the_prompt_is_the_template_and_the_reply_may_fill_the_context() {
    let server = Server::start(&["--max-model-len", "60"]);
    let reply =
        server.ok(CHAT, &json!({"messages": user("Hi"), "ignore_eos": true, "return_token_ids": true}));
    let prompt = server.ok("/detokenize", &json!({"tokens": reply["prompt_token_ids"]}));
    assert_eq!(prompt["prompt"], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(server.ok("/tokenize", &json!({"messages": user("Hi")}))["tokens"], reply["prompt_token_ids"]);
    assert_eq!(reply["usage"]["total_tokens"], 60);
}

#[test]
fn logprobs_carry_the_bytes_of_split_characters() {
    let server = Server::start(&[]);
    let body = with(&saying("é😀"), json!({"messages": user("Hi"), "logprobs": true, "top_logprobs": 2}));
    let choice = server.ok(CHAT, &body)["choices"][0].take();
    let positions: Vec<Value> = list(&choice["logprobs"]["content"]);
    let bytes: Vec<u8> = positions.iter().flat_map(|position| list::<u8>(&position["bytes"])).collect();
    assert_eq!(String::from_utf8(bytes).unwrap(), "é😀<|im_end|>");
    assert!(positions.iter().all(|position| list::<Value>(&position["top_logprobs"]).len() == 2));
    assert_eq!(joined(&server.stream(CHAT, &body), "/choices/0/delta/content"), "é😀");
}

#[test]
fn reasoning_content_and_tool_calls_are_told_apart() {
    let server = Server::start(&[&HERMES[..], &["--reasoning-parser", "qwen3"]].concat());
    let text = "<think>Hm.</think>Wait.<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"unit\": \"C\"}}\n</tool_call>";
    let body = with(&with_tools(), saying(text));

    let choice = server.ok(CHAT, &body)["choices"][0].take();
    let message = &choice["message"];
    assert_eq!(
        [&message["reasoning"], &message["content"], &choice["finish_reason"]],
        ["Hm.", "Wait.", "tool_calls"]
    );
    assert_eq!(
        message["tool_calls"][0]["function"],
        json!({"name": "weather", "arguments": r#"{"unit": "C"}"#})
    );

    let events = server.stream(CHAT, &body);
    let delta = |path: &str| joined(&events, &format!("/choices/0/delta/{path}"));
    assert_eq!(
        [delta("reasoning"), delta("content"), delta("tool_calls/0/type")],
        ["Hm.", "Wait.", "function"]
    );
    assert_eq!(delta("tool_calls/0/function/arguments"), r#"{"unit": "C"}"#);

    let plain = server.ok(CHAT, &with(&body, json!({"tool_choice": "none", "include_reasoning": false})));
    let content = text.split_once("</think>").unwrap().1;
    assert_eq!(plain["choices"][0]["message"], json!({"role": "assistant", "content": content}));
}

#[test]
fn llama_calls_may_be_several_or_limited_to_one() {
    let server = Server::start(&["--enable-auto-tool-choice", "--tool-call-parser", "llama3_json"]);
    let body = with(
        &with_tools(),
        saying(r#"{"name": "time", "parameters": {}}; {"name": "time", "parameters": {}}"#),
    );
    let message = |body: &Value| server.ok(CHAT, body)["choices"][0]["message"].take();
    let both = message(&body);
    assert!(both["content"].is_null() && both["tool_calls"][1]["id"].is_string());
    assert_ne!(both["tool_calls"][0]["id"], both["tool_calls"][1]["id"]);
    assert_eq!(
        list::<Value>(&message(&with(&body, json!({"parallel_tool_calls": false})))["tool_calls"]).len(),
        1
    );
}

#[test]
fn a_call_can_be_required_or_named_without_a_parser() {
    let server = Server::start(&[]);
    let call = |more| server.ok(CHAT, &with(&with_tools(), more))["choices"][0].take();

    let named = call(json!({"tool_choice": {"type": "function", "function": {"name": "weather"}}}));
    let function = &named["message"]["tool_calls"][0]["function"];
    assert_eq!([&function["name"], &named["finish_reason"]], ["weather", "stop"]);
    assert!([r#"{"unit": "C"}"#, r#"{"unit": "F"}"#].contains(&function["arguments"].as_str().unwrap()));

    let required = call(json!({"tool_choice": "required", "parallel_tool_calls": false}));
    assert_eq!(required["finish_reason"], "tool_calls");
    assert!(
        ["weather", "time"]
            .contains(&required["message"]["tool_calls"][0]["function"]["name"].as_str().unwrap())
    );

    let (status, refusal) = server.post(CHAT, &with_tools());
    assert_eq!((status, &refusal["error"]["param"]), (400, &json!("tool_choice")));
}

#[test]
fn echo_repeats_the_message_that_the_reply_continues() {
    let server = Server::start(&[]);
    let asked = with(&saying("b"), json!({"messages": user("Hi"), "echo": true}));
    let messages = json!([user("Hi")[0], {"role": "assistant", "content": "a"}]);
    let continued = with(&asked, json!({"messages": messages, "continue_final_message": true}));
    for (body, content) in [(asked, "b"), (continued, "ab")] {
        assert_eq!(server.ok(CHAT, &body)["choices"][0]["message"]["content"], content);
        assert_eq!(joined(&server.stream(CHAT, &body), "/choices/0/delta/content"), content);
    }
}
