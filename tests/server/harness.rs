//! Starts `ingot serve`, and talks to it over loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

/// It has 320 byte-level tokens and a context of 2048.
pub const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny-llama");
pub const EOS: u32 = 2;
pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

/// A subcommand, on the tiny model.
pub fn ingot(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ingot"));
    command
        .env("INGOT_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"))
        .env_remove("VLLM_API_KEY")
        .env_remove("RUST_LOG");
    command.args([
        subcommand,
        MODEL,
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--kv-cache-memory-bytes",
        "64M",
    ]);
    command
}

pub struct Server {
    pub process: Child,
    pub port: u16,
}

impl Server {
    pub fn start(flags: &[&str]) -> Self {
        let mut process =
            ingot("serve").args(["--port", "0"]).args(flags).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let port = log.by_ref().inspect(|line| eprintln!("{line}")).find_map(|line| {
            line.split_once("listening on http://127.0.0.1:").and_then(|(_, port)| port.parse().ok())
        });
        thread::spawn(|| log.for_each(|line| eprintln!("{line}")));
        Self { process, port: port.expect("the server did not start") }
    }

    /// HTTP/1.0 ends a reply by closing the connection, which leaves nothing to decode.
    pub fn send(&self, method: &str, path: &str, headers: &str, body: &str) -> Exchange {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        let request =
            format!("{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        Exchange(BufReader::new(stream))
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.send("GET", path, "", "").finish()
    }

    pub fn begin(&self, path: &str, body: &Value) -> Exchange {
        self.send("POST", path, "", &body.to_string())
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, text) = self.begin(path, body).finish();
        (status, serde_json::from_str(&text).unwrap())
    }

    #[track_caller]
    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// The first choice.
    #[track_caller]
    pub fn complete(&self, body: &Value) -> Value {
        self.ok(COMPLETIONS, body)["choices"][0].take()
    }

    /// The request's events, after checking how they are framed.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.begin(path, &with(body, json!({"stream": true}))).finish();
        assert_eq!(status, 200, "{text}");
        events(&text)
    }

    /// The sum of the samples whose lines start with `name` and contain `label`.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let text = self.get("/metrics").1;
        let lines =
            text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(label));
        let values = lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("there is no {name} in {text}"))
    }

    pub fn await_metric(&self, name: &str, label: &str, value: f64) {
        let mut polls = (0..6000).inspect(|_| thread::sleep(Duration::from_millis(10)));
        assert!(polls.any(|_| self.metric(name, label) == value), "{name} never became {value}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// A request that has been sent. Dropping it disconnects.
pub struct Exchange(BufReader<TcpStream>);

impl Exchange {
    pub fn first_line_of_body(self) -> String {
        self.0.lines().map(Result::unwrap).skip_while(|line| !line.is_empty()).nth(1).unwrap()
    }

    pub fn finish(mut self) -> (u16, String) {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }
}

pub fn events(text: &str) -> Vec<Value> {
    let frames = text.strip_suffix("data: [DONE]\n\n").expect("a stream must end with [DONE]");
    let parse = |frame: &str| {
        assert!(!frame.contains(['\r', '\n']), "{frame:?}");
        serde_json::from_str(frame.strip_prefix("data: ").unwrap()).unwrap()
    };
    frames.split_terminator("\n\n").map(parse).collect()
}

/// The strings at `pointer` in each event, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

pub fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The fields that make even a random model write exactly `text`.
pub fn saying(text: &str) -> Value {
    json!({"structured_outputs": {"choice": [text]}, "max_tokens": 400, "temperature": 0})
}

pub fn user(text: &str) -> Value {
    json!([{"role": "user", "content": text}])
}

pub fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}
