//! A server whose model does no work.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use clap::{Args, Command, FromArgMatches};
use ingot_ir::Bucket;
use ingot_runtime::step::{Capacity, Executor, Sample, Step};
use ingot_server::{HttpOptions, ModelText, Server, Service, ServiceOptions};

/// A letter, in the tiny tokenizer.
const TOKEN: u32 = 70;

/// Always draws the same token, after a hook that stands for the step's work.
pub struct IdleModel<F> {
    capacity: Capacity,
    outputs: VecDeque<usize>,
    work: F,
}

impl<F> IdleModel<F> {
    pub fn new(sequences: usize, work: F) -> Self {
        let buckets = vec![Bucket::decode(sequences), Bucket::mixed(8192, sequences)];
        let capacity =
            Capacity { buckets, pages: 64 * sequences, context: 4096, vocabulary: 320, longest_short: None };
        Self { capacity, outputs: VecDeque::new(), work }
    }
}

impl<F: FnMut() -> Result<()> + Send> Executor for IdleModel<F> {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.outputs.push_back(step.outputs.len());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        (self.work)()?;
        let outputs = self.outputs.pop_front().context("no step is unfinished")?;
        Ok(vec![Sample { token: Some(TOKEN), logprobs: None }; outputs])
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        anyhow::bail!("this model has no logits")
    }
}

/// Returns once the server accepts connections. It runs until its engine fails.
pub fn serve(model: impl Executor + 'static) -> (SocketAddr, JoinHandle<Result<()>>) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-llama");
    let options = ServiceOptions::default();
    let text = ModelText::load(&folder, &folder, &options).unwrap();
    let service = Service::start("idle", Box::new(model), text, options).unwrap();

    let flags = HttpOptions::augment_args(Command::new("serve")).get_matches_from(["serve", "--port", "0"]);
    let options = HttpOptions { api_key: Vec::new(), ..HttpOptions::from_arg_matches(&flags).unwrap() };
    let server = Server::bind(options).unwrap();
    let address = server.address().unwrap();
    let thread = thread::spawn(|| {
        tokio::runtime::Runtime::new()?.block_on(server.run(service, std::future::pending()))
    });
    while TcpStream::connect(address).is_err() && !thread.is_finished() {
        thread::yield_now();
    }
    (address, thread)
}
