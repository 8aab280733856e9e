//! `ingot generate --requests`: answers a file of API requests, in order. A bad line fails alone.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use ingot::server::{Error, ErrorKind, Reply, Route, Service};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokio::runtime::Runtime;

/// Enough to keep the largest batch full.
const LINES_AT_ONCE: usize = 4096;
const RETRY_PERIOD: Duration = Duration::from_millis(20);

pub struct Batch(Vec<u8>);

/// A line is a request's body, or wraps one as OpenAI's batch files do.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Line<'a> {
    custom_id: Value,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
    messages: Option<serde::de::IgnoredAny>,
    stream: Value,
}

#[derive(Serialize)]
struct Answer {
    line: usize,
    custom_id: Value,
    response: Response,
}

#[derive(Serialize)]
struct Response {
    status_code: u16,
    /// As a [`Value`], logprobs would take ten times the memory.
    body: Box<RawValue>,
}

impl Batch {
    pub fn open(path: &Path) -> Result<Self> {
        fs::read(path).map(Self).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn run(&self, service: &Arc<Service>) -> Result<()> {
        let text = self.0.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.0);
        let lines =
            text.split(|&byte| byte == b'\n').zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty());
        let total = lines.clone().count();
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {eta} left")?;
        let progress = ProgressBar::new(total as u64).with_style(style);

        // Lines are queued one by one, so a full queue costs one retry at a time.
        let queued = stream::iter(lines).then(async |(json, number): (&[u8], usize)| {
            // A line that cannot be read goes on as it is, for the API to say what is wrong.
            let Line { custom_id, body, .. } = serde_json::from_slice(json).unwrap_or_default();
            (number, custom_id, submit(service, body.map_or(json, |body| body.get().as_bytes())).await)
        });
        // On this thread, replies would go unread while it compiles a grammar or waits to write.
        let replies = queued.map(|(line, custom_id, reply)| {
            let progress = progress.clone();
            tokio::spawn(async move {
                let response = Response::new(async { reply?.into_json().await }.await);
                progress.inc(1);
                response.map(|response| Answer { line, custom_id, response })
            })
        });
        let mut failures = 0;
        Runtime::new()?.block_on(async {
            let mut answers = pin!(replies.buffered(LINES_AT_ONCE));
            while let Some(answer) = answers.next().await {
                let answer = answer??;
                failures += usize::from(answer.response.status_code != 200);
                let json = serde_json::to_string(&answer)?;
                progress.suspend(|| writeln!(io::stdout(), "{json}"))?;
            }
            anyhow::Ok(())
        })?;
        progress.finish_and_clear();
        ensure!(failures == 0, "{failures} of the {total} requests failed");
        Ok(())
    }
}

impl Response {
    fn new(reply: Result<Vec<u8>, Error>) -> Result<Self> {
        Ok(match reply {
            Ok(json) => Self { status_code: 200, body: serde_json::from_slice(&json)? },
            Err(error) => {
                Self { status_code: error.status().as_u16(), body: to_raw_value(&error.to_json())? }
            }
        })
    }
}

/// Waits for room in the queue.
async fn submit(service: &Arc<Service>, json: &[u8]) -> Result<Reply, Error> {
    let request: Line = serde_json::from_slice(json).unwrap_or_default();
    if request.stream == true {
        return Err(Error::invalid("stream", "a request in a file cannot be streamed"));
    }
    let route = if request.messages.is_some() { Route::Chat } else { Route::Completions };
    loop {
        match service.respond(route, json) {
            Err(error) if error.kind == ErrorKind::Unavailable => tokio::time::sleep(RETRY_PERIOD).await,
            result => return result,
        }
    }
}
