//! When things happened to one sequence.

use std::mem;
use std::time::Instant;

use prometheus::Histogram;

use super::Metrics;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Stop,
    Length,
    Abort,
    Error,
}

pub struct Timeline {
    arrived: Instant,
    started: Instant,
    first_token: Instant,
    last_token: Instant,
    prompt_tokens: usize,
    generated: usize,
    finished: bool,
}

impl Timeline {
    pub fn new(arrived: Instant, prompt_tokens: usize) -> Self {
        let [started, first_token, last_token] = [arrived; 3];
        Self { arrived, started, first_token, last_token, prompt_tokens, generated: 0, finished: false }
    }

    pub fn generated(&self) -> usize {
        self.generated
    }

    pub fn start(&mut self, at: Instant, cached_tokens: usize, metrics: &Metrics) {
        self.started = at;
        metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
        metrics.cache_queries.inc_by(self.prompt_tokens as u64);
        metrics.cache_hits.inc_by(cached_tokens as u64);
    }

    pub fn add_token(&mut self, at: Instant, metrics: &Metrics) {
        if self.generated == 0 {
            self.first_token = at;
            observe(&metrics.first_token, self.arrived, at);
        } else {
            observe(&metrics.between_tokens, self.last_token, at);
        }
        self.last_token = at;
        self.generated += 1;
        metrics.generation_tokens.inc();
    }

    /// Only the first outcome counts.
    pub fn finish(&mut self, outcome: Outcome, metrics: &Metrics) {
        if mem::replace(&mut self.finished, true) {
            return;
        }
        let reason = match outcome {
            Outcome::Stop => "stop",
            Outcome::Length => "length",
            Outcome::Abort => "abort",
            Outcome::Error => "error",
        };
        metrics.outcomes.with_label_values(&[reason]).inc();
        metrics.prompt_length.observe(self.prompt_tokens as f64);
        metrics.generation_length.observe(self.generated as f64);
        observe(&metrics.end_to_end, self.arrived, Instant::now());
        if self.generated > 0 {
            observe(&metrics.queue, self.arrived, self.started);
            observe(&metrics.inference, self.started, self.last_token);
            observe(&metrics.prefill, self.started, self.first_token);
            observe(&metrics.decode, self.first_token, self.last_token);
        }
        if self.generated > 1 {
            let decoding = self.last_token - self.first_token;
            metrics.per_token.observe(decoding.as_secs_f64() / (self.generated - 1) as f64);
        }
    }
}

fn observe(histogram: &Histogram, from: Instant, to: Instant) {
    histogram.observe((to - from).as_secs_f64());
}
