use serde_json::{Value, json};

use crate::harness::{COMPLETIONS, Server, list, with};

/// Eight sampled completions, each of which ran to its grammar's end.
fn texts(server: &Server, constraint: Value) -> Vec<String> {
    let body = with(&json!({"prompt": "Hi", "n": 8, "seed": 1, "max_tokens": 200}), constraint);
    let choices: Vec<Value> = list(&server.ok(COMPLETIONS, &body)["choices"]);
    assert!(choices.iter().all(|choice| choice["finish_reason"] == "stop"), "{choices:?}");
    choices.iter().map(|choice| choice["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn output_follows_a_schema_under_each_of_its_spellings() {
    let server = Server::start(&[]);
    let schema = json!({
        "type": "object", "required": ["age", "name"], "additionalProperties": false,
        "properties": {"age": {"type": "integer", "minimum": 1, "maximum": 99}, "name": {"type": "string", "maxLength": 4}},
    });
    let expected = texts(&server, json!({"structured_outputs": {"json": schema}}));
    for text in &expected {
        let person: Value = serde_json::from_str(text).unwrap();
        assert!((1..=99).contains(&person["age"].as_u64().unwrap()), "{text}");
        assert!(person["name"].as_str().unwrap().chars().count() <= 4, "{text}");
    }
    let format = json!({"type": "json_schema", "json_schema": {"name": "person", "schema": schema}});
    assert_eq!(texts(&server, json!({"response_format": format})), expected);
    assert_eq!(texts(&server, json!({"guided_json": schema.to_string()})), expected);

    let object = server.complete(&json!({"prompt": "Hi", "response_format": {"type": "json_object"}}));
    assert!(object["text"].as_str().unwrap().starts_with('{'));
}

#[test]
fn a_grammar_that_recurses_deeply_leaves_the_server_running() {
    let server = Server::start(&[]);
    let properties: serde_json::Map<_, _> = (0..10_000).map(|key| (key.to_string(), json!({}))).collect();
    let chain = |name: &str| {
        let links = (0..5000).map(|link| format!("{name}{link}: \"a\" {name}{}\n", link + 1));
        format!("start: {name}0\n{}{name}5000: \"b\"", links.collect::<String>())
    };
    for constraint in [
        json!({"json": {"properties": properties}}),
        json!({"grammar": chain("r")}),
        json!({"grammar": chain("T")}),
    ] {
        let (status, reply) =
            server.post(COMPLETIONS, &json!({"prompt": "Hi", "structured_outputs": constraint}));
        assert!(status == 200 || status == 400, "{reply}");
    }
    assert_eq!(server.get("/health_generate").0, 200);
}

#[test]
fn output_follows_a_regex_a_choice_or_a_grammar() {
    let server = Server::start(&[]);
    let gbnf = "# A fraction.\nroot ::= top-Half \"/\"\n  [x/]\ntop-Half ::= (\"1\" | \"2\"){1,1}";
    for constraint in [
        json!({"regex": "[12]/[x/]"}),
        json!({"choice": ["1/x", "2/x", "1//", "2//"]}),
        json!({"grammar": "start: (\"1\" | \"2\") \"/\" /[x\\/]/"}),
        json!({"grammar": gbnf}),
    ] {
        let texts = texts(&server, json!({"structured_outputs": constraint, "ignore_eos": true}));
        assert!(texts.iter().all(|text| ["1/x", "2/x", "1//", "2//"].contains(&text.as_str())), "{texts:?}");
    }
}

#[test]
fn literals_keep_their_meaning_in_a_grammar() {
    let server = Server::start(&[]);
    let grammar = |rule: &str| json!({"guided_grammar": format!("root ::= {rule}")});
    assert_eq!(texts(&server, json!({"guided_choice": ["\"\\\n\u{7f}"]})), ["\"\\\n\u{7f}"; 8]);
    assert_eq!(texts(&server, grammar("\"\\[\\U0001F600\\]\t\n\\x41\\\\[\\\"\"")), ["[😀]\t\nA\\[\""; 8]);

    for (class, member) in
        [("[+--]", ","), ("[--/]", "."), (r"[\x2b-\x2d]", ","), ("[^--/]", ","), ("[,-]", "-")]
    {
        let token =
            &server.ok("/tokenize", &json!({"prompt": member, "add_special_tokens": false}))["tokens"][0];
        let urged = with(&grammar(class), json!({"logit_bias": {token.to_string(): 100}}));
        assert_eq!(texts(&server, urged), [member; 8], "{class}");
    }
}

#[test]
fn a_whitespace_pattern_sets_the_spacing_of_json() {
    let server = Server::start(&[]);
    let schema = json!({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2});
    let spaced = |pattern| {
        texts(&server, json!({"structured_outputs": {"json": schema, "whitespace_pattern": pattern}}))
    };
    assert_eq!(spaced(""), ["[1,1]"; 8]);
    let tabbed = spaced(r"\t?");
    assert!(tabbed.iter().any(|text| text.contains('\t')), "{tabbed:?}");
    assert!(
        tabbed.iter().all(|text| text.replace('\t', "") == "[1,1]" && !text.contains("\t\t")),
        "{tabbed:?}"
    );
}
