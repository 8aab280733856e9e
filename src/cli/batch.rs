//! `ingot generate --requests`: answers a file of API requests, in order. A bad line fails alone.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use ingot::server::{Error, ErrorKind, Route, Service};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// Enough to keep the largest batch full.
const LINES_AT_ONCE: usize = 4096;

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

        let mut failures = 0;
        let replies = stream::iter(lines).map(async |(json, number): (&[u8], usize)| {
            // A line that cannot be read goes on as it is, for the API to say what is wrong.
            let line: Line = serde_json::from_slice(json).unwrap_or_default();
            let (status, body) =
                match answer(service, line.body.map_or(json, |body| body.get().as_bytes())).await {
                    Ok(body) => (200, body),
                    Err(error) => (error.status().as_u16(), error.to_json()),
                };
            progress.inc(1);
            let response = json!({"status_code": status, "body": body});
            (status == 200, json!({"line": number, "custom_id": line.custom_id, "response": response}))
        });
        tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
            let mut replies = replies.buffered(LINES_AT_ONCE);
            while let Some((succeeded, reply)) = replies.next().await {
                failures += usize::from(!succeeded);
                progress.suspend(|| writeln!(io::stdout(), "{reply}"))?;
            }
            anyhow::Ok(())
        })?;
        progress.finish_and_clear();
        ensure!(failures == 0, "{failures} of the {total} requests failed");
        Ok(())
    }
}

async fn answer(service: &Arc<Service>, json: &[u8]) -> Result<Value, Error> {
    let request: Line = serde_json::from_slice(json).unwrap_or_default();
    if request.stream == true {
        return Err(Error::invalid("stream", "a request in a file cannot be streamed"));
    }
    let route = if request.messages.is_some() { Route::Chat } else { Route::Completions };
    let reply = loop {
        match service.respond(route, json) {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            result => break result?,
        }
    };
    Ok(serde_json::from_slice(&reply.into_json().await?).unwrap_or_default())
}
