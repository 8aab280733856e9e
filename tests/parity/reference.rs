//! What transformers computes, as `tests/fixtures/make.py` recorded it, and the bounds around that.

use std::collections::HashMap;

use ingot::ir::DType;
use serde::Deserialize;

const F32_BOUND: f32 = 2e-3;

/// How many times PyTorch's own error at a 16-bit type Ingot's may be.
const MEAN_RATIO: f32 = 1.5;
const WORST_RATIO: f32 = 3.0;

#[derive(Deserialize)]
pub struct Reference {
    pub sequences: Vec<Sequence>,
    pub greedy: Greedy,
    pytorch_error: HashMap<DType, Error>,
}

#[derive(Deserialize)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// For each of the last tokens, the likeliest next ones and their logprobs in f32.
    top_logprobs: Vec<Vec<(usize, f32)>>,
}

#[derive(Deserialize)]
pub struct Greedy {
    pub prompt: Vec<u32>,
    pub tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Error {
    mean: f32,
    worst: f32,
}

impl Sequence {
    pub fn first_scored(&self) -> usize {
        self.tokens.len() - self.top_logprobs.len()
    }

    /// How far the logprobs of `logits` at this position are from the reference's.
    pub fn errors(&self, position: usize, logits: &[f32]) -> Vec<f32> {
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let log_total = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32;
        let expected = &self.top_logprobs[position - self.first_scored()];
        expected.iter().map(|&(token, logprob)| (logits[token] - peak - log_total - logprob).abs()).collect()
    }
}

impl Reference {
    pub fn read(name: &str) -> Self {
        ingot::models::read_json(format!("tests/fixtures/{name}.reference.json").as_ref()).unwrap()
    }

    /// `errors` must cover every scored position.
    pub fn assert_within_bounds(&self, label: &str, dtype: DType, errors: &[f32]) {
        let positions = self.sequences.iter().flat_map(|sequence| &sequence.top_logprobs);
        assert!(positions.clone().count() >= 256);
        assert_eq!(errors.len(), positions.flatten().count(), "{label}");

        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        let worst = errors.iter().copied().fold(0.0, f32::max);
        let bound = match dtype {
            DType::F32 => Error { mean: F32_BOUND, worst: F32_BOUND },
            _ => {
                let pytorch = self.pytorch_error[&dtype];
                Error { mean: MEAN_RATIO * pytorch.mean, worst: WORST_RATIO * pytorch.worst }
            }
        };
        let report = format!(
            "{label}: mean error {mean:.2e} (bound {:.2e}), worst {worst:.2e} (bound {:.2e})",
            bound.mean, bound.worst
        );
        println!("{report}");
        assert!(mean <= bound.mean && worst <= bound.worst, "{report}");
    }
}
