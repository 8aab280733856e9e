//! Loads the models, and drives an executor as the engine does.

use std::fs;
use std::path::Path;

use ingot::{CompileOptions, Device, ModelOptions, Precision};
use ingot_runtime::request::{Event, Request};
use ingot_runtime::scheduler::{Scheduler, Sequence};
use ingot_runtime::speculation::{Costs, Method, Speculation};
use ingot_runtime::step::{Executor, Logprobs};
use serde_json::Value;
use tempfile::TempDir;

pub const MODEL: &str = "tests/fixtures/tiny-llama";
pub const MOST_DRAFTS: usize = 4;

/// The model with another epsilon in its norms, which agrees with it only some of the time.
pub fn sibling() -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(MODEL).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["rms_norm_eps"] = 0.001.into();
    fs::write(path, config.to_string()).unwrap();
    folder
}

pub fn flags(model: &Path) -> CompileOptions {
    CompileOptions {
        max_num_batched_tokens: Some(128),
        max_num_seqs: Some(32),
        cudagraph_capture_sizes: vec![8],
        ..CompileOptions::new(model.to_str().unwrap())
    }
}

/// In f32, with unwritten memory poisoned.
pub fn on_cpu(model: &Path, pages: usize) -> Box<dyn Executor> {
    const PAGE_BYTES: usize = 128 << 10;
    let options = ModelOptions {
        compile: CompileOptions { dtype: Precision::Float32, ..flags(model) },
        device: Device::Cpu,
        kv_cache_memory_bytes: Some(pages * PAGE_BYTES),
        poison_memory: true,
        ..ModelOptions::default()
    };
    ingot::load(&options).unwrap().executor
}

/// By lookup, if there is no draft model.
pub fn speculation(draft: Option<&dyn Executor>) -> Speculation {
    let method = draft.map_or(Method::Lookup(1..=3), |draft| Method::Model(draft.capacity().clone()));
    Speculation { method, most_drafts: MOST_DRAFTS, costs: Costs::default() }
}

/// Phrases from a small stock, so that lookups find something.
pub fn prompt(length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(length as u64);
    let phrases = std::iter::repeat_with(|| rng.u32(1..40) * 8).flat_map(|start| start..start + 8);
    phrases.take(length).collect()
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// By request.
    pub tokens: Vec<Vec<u32>>,
    pub logprobs: Vec<Vec<Logprobs>>,
    pub accepted: usize,
    /// Runs of drafts that were cut short.
    pub rejections: usize,
    pub preemptions: u64,
}

pub fn run(executor: &mut dyn Executor, requests: &[Request]) -> Outcome {
    let mut scheduler = Scheduler::new(executor.capacity(), executor.speculation(), true).unwrap();
    let mut ids = Vec::new();
    for (request, arrival) in requests.iter().zip(0..) {
        let sequence = Sequence::new(request.clone(), arrival, executor.capacity()).unwrap();
        ids.push(sequence.id());
        scheduler.submit(sequence);
    }
    let (tokens, logprobs) = (vec![Vec::new(); ids.len()], vec![Vec::new(); ids.len()]);
    let mut outcome = Outcome { tokens, logprobs, ..Outcome::default() };
    loop {
        while let Some(batch) = scheduler.schedule() {
            executor.launch(&batch.step).unwrap();
        }
        if scheduler.steps_in_flight() == 0 {
            break;
        }
        scheduler.commit(executor.finish().unwrap(), executor.verdicts());
        for verdict in executor.verdicts() {
            outcome.accepted += verdict.accepted;
            outcome.rejections += usize::from(verdict.accepted < verdict.drafts());
        }
    }
    for (owner, event) in scheduler.events() {
        let index = ids.binary_search(&owner).unwrap();
        match event {
            Event::Token { id, logprobs, .. } => {
                outcome.tokens[index].push(id);
                outcome.logprobs[index].extend(logprobs);
            }
            Event::Failed(reason) | Event::Unsatisfiable(reason) => panic!("{reason}"),
            Event::Started { .. } | Event::PromptScored(_) => {}
        }
    }
    Outcome { preemptions: scheduler.load().preemptions, ..outcome }
}
