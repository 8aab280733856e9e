//! Downloads, from a stand-in for the Hub on this machine's loopback.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::thread;

use ingot::models::read_json;
use serde_json::{Value, json};

use crate::{FIXTURES, Sandbox};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A sandbox whose Hub has its `model` folder as `test/tiny`.
fn online(fixture: &str) -> Sandbox {
    let mut sandbox = Sandbox::with(fixture);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    sandbox.variables = vec![("HF_ENDPOINT", endpoint), ("HF_HUB_OFFLINE", "0".to_owned())];
    let folder = sandbox.path("model");
    thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &folder)));
    sandbox
}

fn answer(mut stream: TcpStream, folder: &Path) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let path = request[0].split([' ', '?']).nth(1).unwrap();
    let error = |status, code| (status, format!("x-error-code: {code}"), Vec::new());
    let found = |etag, body| (200, format!("etag: \"{etag}\""), body);
    let (status, header, body) = match path.split('/').collect::<Vec<_>>()[1..] {
        _ if !request.iter().any(|line| line == "authorization: Bearer test") => error(401, "NoToken"),
        ["api", "models", "test", "tiny", "revision", "main"] => {
            found("info", json!({"sha": COMMIT}).to_string().into())
        }
        ["api", "models", "test", "tiny", "revision", _] => error(404, "RevisionNotFound"),
        ["api", "models", "test", "tiny", "tree", COMMIT] => {
            found("tree", listing(folder).to_string().into())
        }
        ["test", "tiny", "resolve", COMMIT, file] => found(file, fs::read(folder.join(file)).unwrap()),
        ["api", "models", "test", "gated", ..] => error(403, "GatedRepo"),
        _ => error(404, "RepoNotFound"),
    };
    let head = format!(
        "HTTP/1.1 {status} -\r\n{header}\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    );
    let body = if request[0].starts_with("HEAD") { &[][..] } else { &body };
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
}

fn file_names(folder: &Path) -> BTreeSet<String> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

fn listing(folder: &Path) -> Value {
    file_names(folder)
        .iter()
        .map(|name| json!({"type": "file", "oid": "0", "size": 0, "path": name}))
        .collect()
}

fn snapshot(sandbox: &Sandbox, cache: &str) -> PathBuf {
    sandbox.path(cache).join("models--test--tiny/snapshots").join(COMMIT)
}

#[test]
fn each_command_downloads_only_what_it_needs() {
    let sandbox = online("tiny-llama");
    let needed = file_names(&sandbox.path("model"));
    for surplus in ["consolidated.safetensors", "pytorch_model.bin", "vocab.json", "modeling.py"] {
        fs::write(sandbox.path("model").join(surplus), "surplus").unwrap();
    }
    let downloaded = || file_names(&snapshot(&sandbox, "hub"));

    sandbox.run("compile test/tiny");
    assert_eq!(Vec::from_iter(downloaded()), ["config.json"]);
    sandbox.generate("test/tiny --load-format dummy");
    assert!(!downloaded().iter().any(|name| name.contains("safetensors")));
    assert_eq!(sandbox.generate("test/tiny").stdout, sandbox.generate("model").stdout);
    assert_eq!(downloaded(), needed);
}

#[test]
fn a_model_published_as_opt_is_gives_the_text_of_transformers() {
    for fixture in ["tiny-opt", "tiny-opt-post-norm"] {
        let reference: Value =
            read_json(&Path::new(FIXTURES).join(format!("{fixture}.reference.json"))).unwrap();
        let (sandbox, greedy) = (online(fixture), &reference["greedy"]);
        for model in ["model", "test/tiny"] {
            let words = format!("generate {model} --dtype float32 --temperature 0 --max-tokens 24 --prompt");
            let output = sandbox.command(&words).arg(greedy["question"].as_str().unwrap()).output().unwrap();
            let expected = format!("{}\n", greedy["text"].as_str().unwrap());
            assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{output:?}");
        }
        assert_eq!(file_names(&snapshot(&sandbox, "hub")), file_names(&sandbox.path("model")));
    }
}

#[test]
fn a_cached_model_starts_without_the_hub() {
    let mut sandbox = online("tiny-llama");
    let text = sandbox.generate("test/tiny --download-dir elsewhere").stdout;
    assert!(snapshot(&sandbox, "elsewhere").is_dir() && !sandbox.path("hub").exists());

    // Any download would now fail, with the endpoint's fault or for being offline.
    for variables in [vec![("HF_ENDPOINT", "no URL".to_owned()), ("HF_HUB_OFFLINE", "0".to_owned())], vec![]]
    {
        sandbox.variables = variables;
        assert_eq!(sandbox.generate("test/tiny --download-dir elsewhere").stdout, text);
        sandbox.run(&format!("compile test/tiny --download-dir elsewhere --revision {COMMIT}"));
    }
}

#[test]
fn another_models_tokenizer_goes_to_the_download_folder() {
    let sandbox = online("tiny-llama");
    sandbox.generate("model --tokenizer test/tiny --download-dir elsewhere");
    assert!(snapshot(&sandbox, "elsewhere").join("tokenizer.json").exists() && !sandbox.path("hub").exists());
}

#[test]
fn gated_and_missing_models_come_with_advice() {
    let sandbox = online("tiny-llama");
    sandbox.refuses("compile test/gated", "is gated: accept its terms");
    sandbox.refuses("compile test/absent", "the Hub shows no such model");
    sandbox.refuses("compile test/tiny --revision v9", "has no revision `v9`");
}
