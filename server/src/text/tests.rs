//! Reading a checkpoint's text files, in the many forms that they take.

use serde_json::json;

use super::*;
use crate::{Conversation, SamplingParams};

/// SentencePiece's conventions, and a truncation that must not apply.
fn tokenizer_json() -> Value {
    let added = |id, content| {
        json!({"id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false,
               "normalized": false, "special": true})
    };
    let words = ["<s>", "</s>", "▁", "a", "▁a"].map(String::from).into_iter();
    let words = words.chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
    let (start, text) = (
        json!({"SpecialToken": {"id": "<s>", "type_id": 0}}),
        json!({"Sequence": {"id": "A", "type_id": 0}}),
    );
    json!({
        "version": "1.0", "added_tokens": [added(0, "<s>"), added(1, "</s>")], "normalizer": null, "padding": null,
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {"type": "TemplateProcessing", "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
            "vocab": words.zip(0..).map(|(word, id)| (word, json!(id))).collect::<Map<_, _>>()},
    })
}

fn load_with(files: Value, options: &ServiceOptions) -> ModelText {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer_json().to_string()).unwrap();
    for (name, content) in files.as_object().unwrap() {
        fs::write(folder.path().join(name), content.as_str().map_or(content.to_string(), str::to_owned))
            .unwrap();
    }
    ModelText::load(folder.path(), folder.path(), options).unwrap()
}

fn load(files: Value) -> ModelText {
    load_with(files, &ServiceOptions::default())
}

fn render(model: &ModelText, mut request: Value) -> Result<String, String> {
    request
        .as_object_mut()
        .unwrap()
        .entry("messages")
        .or_insert(json!([{"role": "user", "content": " a,b "}]));
    Conversation::deserialize(request).unwrap().render(model).map_err(|error| error.message)
}

#[track_caller]
fn check(template: &str, request: Value, expected: &str) {
    assert_eq!(render(&load(json!({"chat_template.jinja": template})), request).unwrap(), expected);
}

#[test]
fn tokens_keep_their_leading_space_and_raw_bytes() {
    let tokenizer = load(json!({"tokenizer_config.json": {"add_bos_token": false}})).tokenizer;
    let ids = tokenizer.encode("a aé", true).unwrap();
    assert_eq!(ids, [0, 4, 4, 5 + 0xc3, 5 + 0xa9]);
    assert_eq!(
        ids[1..].iter().flat_map(|&id| tokenizer.bytes(id)).copied().collect::<Vec<_>>(),
        " a aé".as_bytes()
    );
    assert_eq!(tokenizer.bytes(2), b" ");
    assert_eq!([0, 2, 4].map(|id| tokenizer.is_special(id)), [true, false, false]);
    assert_eq!(tokenizer.bytes(999), b"");
}

#[test]
fn every_file_adds_to_the_end_of_sequence_tokens() {
    let model = load(json!({
        "config.json": {"eos_token_id": 4},
        "generation_config.json": {"eos_token_id": [3, 4]},
        "tokenizer_config.json": {"eos_token": {"content": "</s>"}, "bos_token": null},
    }));
    assert_eq!(model.eos, [1, 3, 4]);
    assert!(load(json!({"config.json": {"eos_token_id": null}})).eos.is_empty());
}

#[test]
fn a_request_beats_the_generation_config_which_beats_the_api() {
    let files = json!({"generation_config.json": {"temperature": 0.5, "top_p": 0.25}});
    let draw = |model: &ModelText, temperature| {
        let draw = SamplingParams { temperature, ..Default::default() }.to_request(model).unwrap().draw;
        (draw.temperature, draw.top_p, draw.top_k)
    };
    let model = load(files.clone());
    assert_eq!(
        [None, Some(2.0), Some(0.0)].map(|it| draw(&model, it)),
        [(0.5, 0.25, 0), (2.0, 0.25, 0), (0.0, 1.0, 0)]
    );
    let plain = ServiceOptions { generation_config: "vllm".into(), ..Default::default() };
    assert_eq!(draw(&load_with(files, &plain), None), (1.0, 1.0, 0));
}

#[test]
fn templates_are_looked_for_in_order() {
    let mut files = json!({
        "chat_template.jinja": "file",
        "tokenizer_config.json": {"chat_template": "config"},
        "chat_template.json": {"chat_template": "legacy"},
    });
    let chosen = ServiceOptions { chat_template: Some("{{ 'flag' }}".into()), ..Default::default() };
    assert_eq!(render(&load_with(files.clone(), &chosen), json!({})).unwrap(), "flag");
    for (file, text) in [
        ("chat_template.jinja", "file"),
        ("tokenizer_config.json", "config"),
        ("chat_template.json", "legacy"),
    ] {
        assert_eq!(render(&load(files.clone()), json!({})).unwrap(), text);
        files.as_object_mut().unwrap().remove(file);
    }
    assert!(render(&load(files), json!({})).unwrap_err().contains("no chat template"));
}

#[test]
fn a_named_template_serves_conversations_with_tools() {
    let templates = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ bos_token }}"}]);
    let model = load(json!({"tokenizer_config.json": {"chat_template": templates, "bos_token": "<s>"}}));
    assert_eq!(render(&model, json!({"tools": [{}]})).unwrap(), "tools");
    let conversation = Conversation::new(vec![crate::Message::new("user", "")]);
    let text = conversation.render(&model).unwrap();
    assert_eq!(model.tokenizer.encode(&text, conversation.add_special_tokens).unwrap(), [0]);
}

#[test]
fn templates_may_use_python() {
    let none = || json!({});
    check("{{ messages[0].content.strip().split(',')[::-1] | join }}", none(), "ba");
    check("{{ 'y' if messages[0].get('role').startswith('us') }}{{ messages[0].get('x', 1) }}", none(), "y1");
    check("{% for key, _ in messages[0].items() %}{{ key }}{% break %}{% endfor %}", none(), "role");
    check(
        "{% set n = namespace(i=0) %}{% for _ in 'ab' %}{% set n.i = n.i + 1 %}{% endfor %}{{ n.i }}",
        none(),
        "2",
    );
    check("  {% if true %}\n<a>\r\n  {% endif %}\n", none(), "<a>\n");
    check("a {%- generation %}\nb{% endgeneration -%} c", none(), "abc");
    check("{{ tools is iterable }} {{ messages is iterable }}", none(), "False True");
    check("{{ strftime_now('%d %b %Y') | length }}", none(), "11");
    check("{{ true }} {{ none }} {{ [1, 'a'] }} {{ {'k': 1.0} }}", none(), "True None [1, 'a'] {'k': 1.0}");
    check(
        "{{ enable_thinking is false }}",
        json!({"chat_template_kwargs": {"enable_thinking": false}}),
        "True",
    );

    let strict = load(json!({"chat_template.jinja": "{{ raise_exception('Roles must alternate') }}"}));
    assert!(render(&strict, none()).unwrap_err().contains("Roles must alternate"));
}

#[test]
fn tojson_writes_what_python_does() {
    let tools = || json!({"tools": [{"z": "<é😀>", "a": [1, 2.5, null], "e": {}}]});
    check("{{ tools[0] | tojson }}", tools(), r#"{"z": "<é😀>", "a": [1, 2.5, null], "e": {}}"#);
    check("{{ tools[0].z | tojson(ensure_ascii=true) }}", tools(), r#""<\u00e9\ud83d\ude00>""#);
    check(
        "{{ {'b': [1], 'a': []} | tojson(indent=2, sort_keys=true) }}",
        tools(),
        "{\n  \"a\": [],\n  \"b\": [\n    1\n  ]\n}",
    );
    check("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':')) }}", tools(), r#"{"b":1,"a":2}"#);
}

#[test]
fn messages_are_normalised() {
    let messages = json!([
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "tool_calls": []},
        {"role": "assistant", "content": null, "reasoning": "r", "tool_calls": [{"function": {"arguments": "{\"x\": 1}"}}]},
    ]);
    let template = "{% for m in messages %}[{{ m.content }}{{ m.reasoning_content }}\
                    {% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.x }}{% endif %}]{% endfor %}";
    check(template, json!({"messages": messages}), "[a\nb][r1]");
}

#[test]
fn a_final_message_can_be_left_open() {
    let open = || json!({"continue_final_message": true});
    check("<{{ messages[0].content }}>{{ 'next' if add_generation_prompt }}", open(), "< a,b ");
    check("<{{ messages[0].content | trim }}>", open(), "<a,b");
}

#[test]
fn a_byte_order_mark_stays_out_of_the_prompt() {
    let model = load(json!({
        "chat_template.jinja": "\u{feff}{{ bos_token }}",
        "tokenizer_config.json": "\u{feff}{\"bos_token\": \"<s>\"}",
    }));
    assert_eq!(render(&model, json!({})).unwrap(), "<s>");
}
