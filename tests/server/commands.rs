//! `ingot generate` and `ingot chat`.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{CHAT, Server, ingot, user};

const GREEDY: [&str; 4] = ["--temperature", "0", "--max-tokens", "12"];

fn printed(command: &mut Command) -> String {
    let output = command.args(GREEDY).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn generate_and_chat_print_what_the_server_answers() {
    let server = Server::start(&[]);
    let text = |prompt| {
        let choice = server.complete(&json!({"prompt": prompt, "temperature": 0, "max_tokens": 12}));
        choice["text"].as_str().unwrap().to_owned()
    };
    assert_eq!(
        printed(ingot("generate").args(["--prompt", "a", "b"])),
        format!("{}\n---\n{}\n", text("a"), text("b"))
    );

    let answer = |messages| {
        let reply = server.ok(CHAT, &json!({"messages": messages, "temperature": 0, "max_tokens": 12}));
        reply["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
    };
    let first = answer(user("Hi"));
    assert_eq!(printed(ingot("generate").args(["--chat", "--prompt", "Hi"])), format!("{first}\n"));

    let second = answer(json!([user("Hi")[0], {"role": "assistant", "content": first}, user("More")[0]]));
    let typed = tempfile::NamedTempFile::new().unwrap();
    fs::write(&typed, "Hi\nMore\n/clear\nHi\n").unwrap();
    assert_eq!(
        printed(ingot("chat").stdin(File::open(&typed).unwrap())),
        format!("{first}\n{second}\n{first}\n")
    );
}

#[test]
fn in_a_file_of_requests_a_bad_line_fails_alone() {
    let chat = json!({"custom_id": "c", "body": {"messages": user("Hi"), "max_tokens": 2}});
    let many = json!({"prompt": "Hi", "n": 4, "max_tokens": 2});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("\u{feff}{chat}\r\n{{broken\n\n{many}\n{{\"prompt\": [999]}}\n{many}")).unwrap();

    let no_queue = ["--max-num-seqs", "4", "--max-num-queued-reqs", "0"];
    let output = ingot("generate").args(no_queue).arg("--requests").arg(file.path()).output().unwrap();
    let replies: Vec<Value> =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect();
    let statuses = replies.iter().map(|reply| json!([reply["line"], reply["response"]["status_code"]]));
    assert_eq!(Value::from_iter(statuses), json!([[1, 200], [2, 400], [4, 200], [5, 400], [6, 200]]));
    assert_eq!(
        [&replies[0]["custom_id"], &replies[0]["response"]["body"]["object"]],
        ["c", "chat.completion"]
    );
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("2 of the 5"));
}
