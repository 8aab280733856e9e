//! Prometheus metrics, under vLLM's names and with its buckets, so that its dashboards and routers work.

mod drafts;
mod timeline;
mod traffic;

use std::collections::HashMap;
use std::time::Duration;

use ingot_ir::Bucket;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_runtime::engine::Observer;
use ingot_runtime::scheduler::{Batch, Load};
use ingot_runtime::speculation::Verdict;
use ingot_runtime::step::Executor;
use prometheus::core::{Collector, Metric};
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
};

use self::drafts::DraftCounters;
pub(crate) use self::timeline::{Outcome, Timeline};
use self::traffic::Traffic;

const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0,
    80.0, 160.0, 640.0, 2560.0,
];
const TOKEN_SECONDS: &[f64] = &[
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
];
const REQUEST_SECONDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0,
    960.0, 1920.0, 7680.0,
];
const ITERATION_TOKENS: &[f64] =
    &[1.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0, 16384.0];

pub struct Metrics {
    registry: Registry,
    pages: usize,
    running: IntGauge,
    waiting: IntGauge,
    cache_usage: Gauge,
    preemptions: IntCounter,
    prompt_tokens: IntCounter,
    generation_tokens: IntCounter,
    cache_queries: IntCounter,
    cache_hits: IntCounter,
    outcomes: IntCounterVec,
    first_token: Histogram,
    between_tokens: Histogram,
    per_token: Histogram,
    end_to_end: Histogram,
    queue: Histogram,
    inference: Histogram,
    prefill: Histogram,
    decode: Histogram,
    prompt_length: Histogram,
    generation_length: Histogram,
    iteration_tokens: Histogram,
    step_tokens: Histogram,
    padded_tokens: IntCounter,
    traffic: Traffic,
    drafts: Option<DraftCounters>,
}

/// How full the steps have been.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepTokens {
    /// Each compiled size, and how many steps had at most that many tokens but more than the size before.
    pub steps: Vec<(usize, u64)>,
    pub tokens: u64,
    /// Rows of the steps' buckets that held no token.
    pub padded_tokens: u64,
}

impl Metrics {
    pub(crate) fn new(
        model: &str,
        executor: &dyn Executor,
        prefix_caching: bool,
    ) -> prometheus::Result<Self> {
        let capacity = executor.capacity();
        let labels = HashMap::from([("model_name".into(), model.into()), ("engine".into(), "0".into())]);
        let registry = Registry::new_custom(None, Some(labels))?;
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let histogram = |name, help, bounds: &[f64]| {
            register(&registry, Histogram::with_opts(HistogramOpts::new(name, help).buckets(bounds.to_vec())))
        };

        let cache = Opts::new("vllm:cache_config_info", "The KV cache's settings.")
            .const_label("block_size", PAGE_TOKENS.to_string())
            .const_label("num_gpu_blocks", capacity.pages.to_string())
            .const_label("enable_prefix_caching", if prefix_caching { "True" } else { "False" });
        register(&registry, IntGauge::with_opts(cache))?.set(1);
        let outcomes = Opts::new("vllm:request_success_total", "Finished sequences.");
        let outcomes = register(&registry, IntCounterVec::new(outcomes, &["finished_reason"]))?;
        for reason in ["stop", "length", "abort", "error", "repetition"] {
            outcomes.with_label_values(&[reason]);
        }
        let lengths = one_two_five(capacity.longest_sequence());
        let mut sizes: Vec<_> = capacity.buckets.iter().map(|bucket| bucket.tokens as f64).collect();
        sizes.sort_by(f64::total_cmp);
        sizes.dedup();

        Ok(Self {
            pages: capacity.pages,
            running: gauge("vllm:num_requests_running", "Sequences in the batch.")?,
            waiting: gauge("vllm:num_requests_waiting", "Sequences in the queue.")?,
            cache_usage: register(
                &registry,
                Gauge::new("vllm:kv_cache_usage_perc", "Pages in use, from 0 to 1."),
            )?,
            preemptions: counter("vllm:num_preemptions_total", "Sequences sent back to the queue.")?,
            prompt_tokens: counter("vllm:prompt_tokens_total", "Prompt tokens, cached ones included.")?,
            generation_tokens: counter("vllm:generation_tokens_total", "Generated tokens.")?,
            cache_queries: counter(
                "vllm:prefix_cache_queries_total",
                "Prompt tokens looked up in the cache.",
            )?,
            cache_hits: counter("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.")?,
            outcomes,
            first_token: histogram(
                "vllm:time_to_first_token_seconds",
                "Arrival to first token.",
                FIRST_TOKEN_SECONDS,
            )?,
            between_tokens: histogram("vllm:inter_token_latency_seconds", "Token to token.", TOKEN_SECONDS)?,
            per_token: histogram(
                "vllm:request_time_per_output_token_seconds",
                "Mean token to token.",
                TOKEN_SECONDS,
            )?,
            end_to_end: histogram(
                "vllm:e2e_request_latency_seconds",
                "Arrival to last token.",
                REQUEST_SECONDS,
            )?,
            queue: histogram("vllm:request_queue_time_seconds", "Arrival to first step.", REQUEST_SECONDS)?,
            inference: histogram(
                "vllm:request_inference_time_seconds",
                "First step to last token.",
                REQUEST_SECONDS,
            )?,
            prefill: histogram(
                "vllm:request_prefill_time_seconds",
                "First step to first token.",
                REQUEST_SECONDS,
            )?,
            decode: histogram("vllm:request_decode_time_seconds", "First token to last.", REQUEST_SECONDS)?,
            prompt_length: histogram("vllm:request_prompt_tokens", "Tokens in a prompt.", &lengths)?,
            generation_length: histogram(
                "vllm:request_generation_tokens",
                "Tokens in a completion.",
                &lengths,
            )?,
            iteration_tokens: histogram(
                "vllm:iteration_tokens_total",
                "Tokens read or drawn in a step.",
                ITERATION_TOKENS,
            )?,
            step_tokens: histogram("ingot:step_tokens", "Tokens in a step, by compiled size.", &sizes)?,
            padded_tokens: counter(
                "ingot:padded_tokens_total",
                "Rows of the steps' buckets that held no token.",
            )?,
            traffic: Traffic::new(capacity),
            drafts: executor
                .speculation()
                .map(|it| DraftCounters::new(&registry, it.most_drafts))
                .transpose()?,
            registry,
        })
    }

    /// Every metric, in Prometheus's text format.
    pub fn to_text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }

    /// How many steps there have been of each phase and size, as the CSV that buckets are fitted to.
    pub fn traffic(&self) -> String {
        self.traffic.to_csv()
    }

    pub fn step_tokens(&self) -> StepTokens {
        let metric = self.step_tokens.metric();
        let histogram = metric.get_histogram();
        let steps = histogram.get_bucket().iter().scan(0, |below, bucket| {
            let count = bucket.cumulative_count() - std::mem::replace(below, bucket.cumulative_count());
            Some((bucket.upper_bound() as usize, count))
        });
        let tokens = histogram.get_sample_sum() as u64;
        StepTokens { steps: steps.collect(), tokens, padded_tokens: self.padded_tokens.get() }
    }

    /// Sequences that are running or waiting.
    pub fn unfinished(&self) -> i64 {
        self.running.get() + self.waiting.get()
    }

    /// Logs throughput and cache use for each period in which there was work.
    pub(crate) async fn log_every(&self, period: Duration) {
        let totals = || [self.prompt_tokens.get(), self.generation_tokens.get()];
        loop {
            let before = totals();
            tokio::time::sleep(period).await;
            let [prompt, generated] = [0, 1].map(|i| (totals()[i] - before[i]) as f64 / period.as_secs_f64());
            if prompt + generated > 0.0 || self.unfinished() > 0 {
                tracing::info!(
                    "prompts {prompt:.0} tokens/s, generation {generated:.0} tokens/s, {} running, {} waiting, \
                     KV cache {:.1}% used, prefix cache {:.1}% hits",
                    self.running.get(),
                    self.waiting.get(),
                    100.0 * self.cache_usage.get(),
                    100.0 * self.cache_hits.get() as f64 / self.cache_queries.get().max(1) as f64,
                );
            }
        }
    }
}

impl Observer for Metrics {
    fn launched(&self, batch: &Batch, bucket: Bucket) {
        let tokens = batch.step.tokens.len();
        self.iteration_tokens.observe((batch.prompt_tokens + batch.draws) as f64);
        self.step_tokens.observe(tokens as f64);
        self.traffic.count(&batch.step);
        self.padded_tokens.inc_by((bucket.tokens - tokens) as u64);
    }

    fn checked_drafts(&self, verdict: &Verdict) {
        if let Some(drafts) = &self.drafts {
            drafts.count(verdict);
        }
    }

    fn load_changed(&self, load: Load) {
        self.running.set(load.running as i64);
        self.waiting.set(load.waiting as i64);
        self.cache_usage.set(load.used_pages as f64 / self.pages.max(1) as f64);
        self.preemptions.inc_by(load.preemptions - self.preemptions.get());
    }
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

/// 1, 2, 5, 10, 20, 50 and so on, up to `limit`.
fn one_two_five(limit: usize) -> Vec<f64> {
    let series = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    series.take_while(|&bound| bound <= limit as f64).collect()
}
