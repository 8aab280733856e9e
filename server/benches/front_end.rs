//! Times everything but the model: `cargo bench -p ingot-server`. The clients share the server's cores.

#[path = "../tests/support/mod.rs"]
mod support;

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use ingot_runtime::request::Request;
use ingot_runtime::scheduler::{Scheduler, Sequence};
use ingot_runtime::step::Executor;
use support::{IdleModel, serve};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const CONNECTIONS: usize = 1000;
const TOKENS: usize = 1000;
const BATCH: usize = 256;
const PROMPT: u32 = 1024;

fn main() -> Result<()> {
    time_scheduling()?;
    for step in [10, 4, 0].map(Duration::from_millis) {
        time_streaming(step)?;
    }
    Ok(())
}

/// Building a step of decodes and committing the one before it, as the engine does.
fn time_scheduling() -> Result<()> {
    let mut model = IdleModel::new(BATCH, || Ok(()));
    let mut scheduler = Scheduler::new(model.capacity(), None, true)?;
    for arrival in 0..BATCH as u64 {
        let prompt = (0..PROMPT).map(|_| fastrand::u32(..320)).collect();
        let request = Request { prompt, max_tokens: TOKENS, ..Request::default() };
        scheduler.submit(Sequence::new(request, arrival, model.capacity())?);
    }
    let mut times = Vec::new();
    loop {
        let start = Instant::now();
        let Some(batch) = scheduler.schedule() else { break };
        let is_full_decode = batch.step.tokens.len() == BATCH && batch.draws == BATCH;
        model.launch(&batch.step)?;
        if scheduler.steps_in_flight() == 2 {
            scheduler.commit(model.finish()?, &[]);
            scheduler.events().for_each(drop);
        }
        times.extend(is_full_decode.then(|| start.elapsed()));
    }
    times.sort();
    let [median, slow] = [50, 99].map(|percentile| times[times.len() * percentile / 100]);
    println!("scheduling {BATCH} sequences: median {median:.1?}, 99th percentile {slow:.1?}");
    Ok(())
}

fn time_streaming(step: Duration) -> Result<()> {
    let mut step_end = Instant::now();
    let (address, _) = serve(IdleModel::new(CONNECTIONS, move || {
        // As on a GPU, the next step is already running while the host handles this one.
        step_end = Instant::now().max(step_end + step);
        thread::sleep(step_end.saturating_duration_since(Instant::now()));
        Ok(())
    }));
    let clients = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let start = Instant::now();
    let reads: usize =
        clients.block_on(try_join_all((0..CONNECTIONS).map(|_| stream(address))))?.iter().sum();
    let tokens = (CONNECTIONS * TOKENS) as f64;
    println!(
        "streaming to {CONNECTIONS} connections, {step:?} a step: {:.0} tokens a second, {:.2} tokens a read",
        tokens / start.elapsed().as_secs_f64(),
        tokens / reads as f64,
    );
    Ok(())
}

/// Returns how many reads the reply took.
async fn stream(address: SocketAddr) -> Result<usize> {
    let body = format!(r#"{{"prompt": [5], "max_tokens": {TOKENS}, "stream": true}}"#);
    let head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close";
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    let (mut buffer, mut reads, mut objects) = (vec![0; 1 << 14], 0, 0);
    while let length @ 1.. = socket.read(&mut buffer).await? {
        objects += buffer[..length].iter().filter(|&&byte| byte == b'{').count();
        reads += 1;
    }
    // Each event is an object with one choice inside it.
    ensure!(objects == 2 * TOKENS, "a stream had {objects} objects for {TOKENS} tokens");
    Ok(reads)
}
