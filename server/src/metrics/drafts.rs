//! How many drafts there were, and how many were accepted.

use ingot_runtime::speculation::Verdict;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};

use super::register;

pub struct DraftCounters {
    runs: IntCounter,
    drafted: IntCounter,
    accepted: IntCounter,
    by_position: Vec<IntCounter>,
}

impl DraftCounters {
    pub fn new(registry: &Registry, most_drafts: usize) -> prometheus::Result<Self> {
        let counter = |name, help| register(registry, IntCounter::new(name, help));
        let by_position = Opts::new(
            "vllm:spec_decode_num_accepted_tokens_per_pos_total",
            "Accepted drafts, by place in their run.",
        );
        let by_position = register(registry, IntCounterVec::new(by_position, &["position"]))?;
        Ok(Self {
            runs: counter(
                "vllm:spec_decode_num_drafts_total",
                "Runs of drafts, one for a sequence and step.",
            )?,
            drafted: counter("vllm:spec_decode_num_draft_tokens_total", "Drafted tokens.")?,
            accepted: counter("vllm:spec_decode_num_accepted_tokens_total", "Accepted drafts.")?,
            by_position: (0..most_drafts)
                .map(|at| by_position.with_label_values(&[at.to_string()]))
                .collect(),
        })
    }

    pub fn count(&self, verdict: &Verdict) {
        self.runs.inc_by(u64::from(verdict.drafts() > 0));
        self.drafted.inc_by(verdict.drafts() as u64);
        self.accepted.inc_by(verdict.accepted as u64);
        self.by_position.iter().take(verdict.accepted).for_each(IntCounter::inc);
    }
}
