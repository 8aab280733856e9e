//! Compares a GPU's sampler with the CPU's, on the GPU's own logits.

use anyhow::Result;
use ingot_runtime::cpu::sample;
use ingot_runtime::inspect::Inspect;
use ingot_runtime::step::{Draw, Edit, Output, Sample, Step};
use itertools::{Itertools, iproduct};

use super::Deviation;

/// The most that a logprob may differ by.
const ALLOWED: f64 = 1e-3;
/// The two samplers add probabilities up in different orders, so a token at the nucleus's edge may go either way.
const NUCLEUS_SLACK: [f32; 3] = [0.0, -1e-3, 1e-3];

/// Samples the step's outputs in several ways, and returns the worst. Another token is an infinite error.
pub fn check(executor: &mut dyn Inspect, plain: &Step) -> Result<Deviation> {
    executor.launch(plain)?;
    let greedy = executor.finish()?;
    let logits = executor.logits()?;
    let mut error = difference_of_step(plain, &greedy, &logits);
    for step in variations(plain, executor.capacity().vocabulary) {
        executor.launch(&step)?;
        error = error.max(difference_of_step(&step, &executor.finish()?, &logits));
    }
    Ok(Deviation { error, allowed: ALLOWED })
}

/// Each filter, with logprobs, both on the raw logits and after edits and a mask.
fn variations(plain: &Step, vocabulary: usize) -> impl Iterator<Item = Step> {
    let random = Draw { temperature: 0.8, ..Draw::default() };
    let draws = [random, Draw { top_k: 20, min_p: 0.05, ..random }, Draw { top_p: 0.9, ..random }];
    let mut rng = fastrand::Rng::with_seed(plain.bucket as u64);
    iproduct!(draws, [false, true]).map(move |(draw, is_edited)| {
        let mut step = plain.clone();
        for output in &mut step.outputs {
            (output.draw, output.logprobs) = (Draw { key: rng.u64(..), ..draw }, Some(2));
            if is_edited {
                let (first, token) = (step.edits.len(), rng.u32(..vocabulary as u32));
                step.edits.push(Edit { token, penalty: 1.3, bias: 5.0 });
                (output.edits, output.mask) = (first..first + 1, Some(step.masks.len()));
                step.masks.extend((0..vocabulary.div_ceil(32)).map(|_| rng.u32(..) | 1));
            }
        }
        step
    })
}

fn difference_of_step(step: &Step, samples: &[Sample], logits: &[Vec<f32>]) -> f64 {
    let of_output = |((output, actual), logits): ((&Output, &Sample), &Vec<f32>)| {
        let slacks = NUCLEUS_SLACK.into_iter().take(if output.draw.top_p < 1.0 { usize::MAX } else { 1 });
        let draws = slacks.map(|slack| Draw { top_p: output.draw.top_p + slack, ..output.draw });
        let expected = draws.map(|draw| sample(logits, &Output { draw, ..output.clone() }, step));
        expected.map(|expected| difference(actual, &expected)).fold(f64::INFINITY, f64::min)
    };
    step.outputs.iter().zip(samples).zip(logits).map(of_output).fold(0.0, f64::max)
}

fn difference(actual: &Sample, expected: &Sample) -> f64 {
    let [a, b] = [actual, expected].map(|sample| {
        let logprobs = sample.logprobs.iter();
        logprobs.flat_map(|all| all.top.iter().map(|top| top.1).chain([all.chosen])).collect_vec()
    });
    if actual.token != expected.token || a.len() != b.len() || a.iter().any(|logprob| logprob.is_nan()) {
        return f64::INFINITY;
    }
    a.iter().zip(b).map(|(a, b)| f64::from((a - b).abs())).fold(0.0, f64::max)
}
