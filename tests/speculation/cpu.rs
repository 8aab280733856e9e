//! Drafts change neither the tokens nor their distribution.

use std::path::Path;

use ingot_runtime::request::Request;
use ingot_runtime::speculation::HostSpeculator;
use ingot_runtime::step::Draw;
use itertools::Itertools;

use crate::support::{MODEL, on_cpu, prompt, run, sibling, speculation};

fn speculator(draft: Option<&Path>, pages: usize) -> HostSpeculator {
    let draft = draft.map(|draft| on_cpu(draft, pages));
    let speculation = speculation(draft.as_deref());
    HostSpeculator::new(on_cpu(MODEL.as_ref(), pages), draft, speculation)
}

#[test]
fn in_f32_tokens_and_logprobs_are_those_of_plain_decoding() {
    let draws = [Draw::default(), Draw { temperature: 0.7, top_p: 0.9, key: 3, ..Draw::default() }];
    let request = |(length, draw)| Request {
        prompt: prompt(length),
        max_tokens: 70,
        draw,
        logprobs: Some(0),
        logit_bias: (8..11).map(|token| (token, 5.0)).collect(),
        stop_tokens: vec![100, 200],
        ..Request::default()
    };
    let requests = [1, 3, 63, 64, 130, 200].into_iter().cartesian_product(draws).map(request).collect_vec();
    let plain = run(on_cpu(MODEL.as_ref(), 64).as_mut(), &requests);
    assert!(plain.tokens.iter().any(|tokens| tokens.len() < 70), "no request met its stop");

    let sibling = sibling();
    for (draft, pages) in [None, Some(sibling.path())].into_iter().cartesian_product([64, 6]) {
        let outcome = run(&mut speculator(draft, pages), &requests);
        assert_eq!(outcome.tokens, plain.tokens);
        for (own, plain) in outcome.logprobs.iter().flatten().zip_eq(plain.logprobs.iter().flatten()) {
            assert!((own.chosen - plain.chosen).abs() < 1e-4, "{own:?} and {plain:?}");
        }
        assert!(outcome.accepted.min(outcome.rejections) > 20, "{} {}", outcome.accepted, outcome.rejections);
        assert_eq!(outcome.preemptions > 0, pages == 6);
    }
}

const DRAW: Draw = Draw { temperature: 1.0, top_k: 3, top_p: 1.0, min_p: 0.0, key: 0 };

/// Each run of `length` tokens that can follow the prompt, with its probability by the model's own logprobs.
fn continuations(prompt: &[u32], length: usize) -> Vec<(Vec<u32>, f64)> {
    let mut model = on_cpu(MODEL.as_ref(), 64);
    let mut extend = |(start, probability): (Vec<u32>, f64)| {
        let logprobs = Some(DRAW.top_k as usize);
        let request =
            Request { prompt: [prompt, &start].concat(), max_tokens: 1, logprobs, ..Request::default() };
        let top = run(model.as_mut(), &[request]).logprobs.remove(0).remove(0).top;
        let total: f64 = top.iter().map(|&(_, logprob)| f64::from(logprob).exp()).sum();
        let longer = |(token, logprob)| {
            ([&start[..], &[token]].concat(), probability * f64::exp(f64::from(logprob)) / total)
        };
        top.into_iter().map(longer).collect_vec()
    };
    (0..length).fold(vec![(Vec::new(), 1.0)], |runs, _| runs.into_iter().flat_map(&mut extend).collect())
}

#[test]
fn sampled_tokens_keep_the_models_distribution() {
    const SAMPLES: usize = 6000;
    const LENGTH: usize = 4;
    let prompt = prompt(3);
    let expected = continuations(&prompt, LENGTH);
    let request = |key| Request {
        prompt: prompt.clone(),
        max_tokens: LENGTH,
        draw: Draw { key, ..DRAW },
        ..Request::default()
    };
    let (mut speculator, requests) =
        (speculator(Some(sibling().path()), 64), (0..SAMPLES as u64).map(request).collect_vec());
    // A full batch would leave no room for drafts.
    let outcomes = requests.chunks(8).map(|batch| run(&mut speculator, batch)).collect_vec();
    let accepted: usize = outcomes.iter().map(|outcome| outcome.accepted).sum();
    let rejections: usize = outcomes.iter().map(|outcome| outcome.rejections).sum();
    assert!(accepted.min(rejections) > SAMPLES / 10, "{accepted} accepted, and {rejections} rejections");

    let mut counts = outcomes.into_iter().flat_map(|outcome| outcome.tokens).counts();
    let cell = |(tokens, probability): (_, f64)| {
        (counts.remove(&tokens).unwrap_or(0) as f64, probability * SAMPLES as f64)
    };
    // The statistic needs five expected in each cell, so the rare ones share one.
    let (mut cells, rare): (Vec<_>, Vec<_>) =
        expected.into_iter().map(cell).partition(|&(_, expected)| expected >= 5.0);
    cells.extend(rare.into_iter().reduce(|a, b| (a.0 + b.0, a.1 + b.1)));
    assert!(counts.is_empty(), "top-k rules out {counts:?}");
    assert!(cells.len() > 40, "{} cells are too few to prove anything", cells.len());

    let chi_squared: f64 = cells.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    // Wilson and Hilferty's approximation of what chance exceeds once in a thousand seeds.
    let freedom = (cells.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    let limit = freedom * (1.0 - variance + 3.09 * variance.sqrt()).powi(3);
    assert!(chi_squared < limit, "{chi_squared} is over {limit}");
}
