//! Picks a token from a row of logits.

use std::borrow::Cow;

use ingot_cpu_kernels::logits::{self, Weighting};

use crate::step::{Draw, Logprobs, Output, Sample, Step};

/// Samples one output of a step from its raw logits, as [`Output`] and [`Draw`] define.
///
/// # Panics
///
/// If the output's forced token, edits or mask are out of range.
pub fn sample(raw: &[f32], output: &Output, step: &Step) -> Sample {
    let chosen = logits::peak(raw).and_then(|peak| {
        let token = output.forced.or_else(|| draw(&edited(raw, output, step), output.draw))?;
        Some((token, output.logprobs.map(|count| logprobs(raw, peak, token, count))))
    });
    let (token, logprobs) = chosen.unzip();
    Sample { token, logprobs: logprobs.flatten() }
}

fn edited<'a>(raw: &'a [f32], output: &Output, step: &Step) -> Cow<'a, [f32]> {
    let mut edited = Cow::Borrowed(raw);
    for edit in &step.edits[output.edits.clone()] {
        let logit = &mut edited.to_mut()[edit.token as usize];
        *logit = if *logit > 0.0 { *logit / edit.penalty } else { *logit * edit.penalty } + edit.bias;
    }
    if let Some(start) = output.mask {
        logits::mask(edited.to_mut(), &step.masks[start..]);
    }
    edited
}

fn draw(row: &[f32], Draw { temperature, top_k, top_p, min_p, key }: Draw) -> Option<u32> {
    let peak = logits::peak(row)?;
    if temperature <= 0.0 {
        return logits::find(row, peak);
    }
    // Each filter keeps the logits from some floor up.
    let weighting = Weighting { peak, temperature };
    let (mut floor, mut survivors) = (f32::NEG_INFINITY, Cow::Borrowed(row));
    if (1..row.len()).contains(&(top_k as usize)) {
        survivors = logits::largest(row, top_k as usize).into();
        floor = survivors.iter().copied().fold(peak, f32::min);
    }
    if top_p < 1.0 {
        floor = weighting.nucleus_floor(&survivors, top_p);
    }
    Some(weighting.draw(row, floor.max(weighting.logit_of(min_p.into())), key))
}

fn logprobs(raw: &[f32], peak: f32, token: u32, count: usize) -> Logprobs {
    let log_total = f64::from(peak) + Weighting { peak, temperature: 1.0 }.total(raw).ln();
    let logprob = |logit: f32| (f64::from(logit) - log_total) as f32;
    let chosen = raw[token as usize];
    Logprobs {
        chosen: logprob(chosen),
        rank: logits::count_above(raw, chosen) + 1,
        top: logits::top(raw, count).into_iter().map(|(token, logit)| (token, logprob(logit))).collect(),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::step::Edit;

    fn token(logits: &[f32], draw: Draw) -> Option<u32> {
        sample(logits, &Output { draw, ..Output::default() }, &Step::default()).token
    }

    /// [`Draw`]'s definition, word for word.
    fn defined_token(logits: &[f32], draw: Draw) -> Option<u32> {
        let z = |logit: f32| f64::from(logit) / f64::from(draw.temperature);
        let larger = |logit: f32| logits.iter().filter(move |&&other| other > logit);
        let in_top_k = |logit: f32| draw.top_k == 0 || larger(logit).count() < draw.top_k as usize;
        let total: f64 = logits.iter().filter(|&&x| in_top_k(x)).map(|&x| z(x).exp()).sum();
        let largest = z(logits.iter().copied().fold(f32::MIN, f32::max));
        let stays = |logit: f32| {
            in_top_k(logit)
                && larger(logit).map(|&x| z(x).exp()).sum::<f64>() < f64::from(draw.top_p) * total
                && (z(logit) - largest).exp() >= f64::from(draw.min_p)
        };
        let score = |token: usize| {
            let mut x = draw.key.wrapping_add((token as u64).wrapping_mul(0x9e3779b97f4a7c15));
            x = (x ^ x >> 30).wrapping_mul(0xbf58476d1ce4e5b9);
            x = (x ^ x >> 27).wrapping_mul(0x94d049bb133111eb);
            let u = (((x ^ x >> 31) >> 32) as f64 + 0.5) / 2f64.powi(32);
            z(logits[token]) - (-(1.0 - u).ln()).ln()
        };
        let staying = (0..logits.len()).filter(|&token| stays(logits[token]));
        staying.min_by(|&a, &b| score(b).total_cmp(&score(a))).map(|token| token as u32)
    }

    #[test]
    fn draws_follow_the_definition() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..3000 {
            // Coarse logits tie often.
            let steps = rng.choice([4, 1 << 20]).unwrap();
            let logits: Vec<f32> =
                (0..rng.usize(1..150)).map(|_| rng.i32(-steps..steps) as f32 * 4.0 / steps as f32).collect();
            let draw = Draw {
                temperature: rng.choice([0.3, 1.0, 5.0]).unwrap(),
                top_k: rng.choice([0, 0, 1, 3, 20, u32::MAX]).unwrap(),
                top_p: rng.choice([1.0, 1e-6, 0.31, 0.93]).unwrap(),
                min_p: rng.choice([0.0, 0.0, 0.2, 1.0]).unwrap(),
                key: rng.u64(..),
            };
            assert_eq!(token(&logits, draw), defined_token(&logits, draw), "{draw:?} of {logits:?}");
        }
    }

    #[test]
    fn frequencies_match_the_filtered_distribution() {
        const DRAWS: usize = 50_000;
        let logits = [0.2f32, 0.03, 0.4, 0.07, 0.3].map(|probability| 2.0 * probability.ln());
        let expected = [0.2, 0.0, 0.4, 0.07, 0.3].map(|probability| probability / 0.97 * DRAWS as f64);
        let (mut rng, mut counts) = (Rng::with_seed(2), [0.0; 5]);
        for _ in 0..DRAWS {
            let draw = Draw { temperature: 2.0, top_p: 0.95, key: rng.u64(..), ..Draw::default() };
            counts[token(&logits, draw).unwrap() as usize] += 1.0;
        }
        assert_eq!(counts[1], 0.0);
        let chi_squared: f64 =
            [0, 2, 3, 4].map(|i| (counts[i] - expected[i]).powi(2) / expected[i]).iter().sum();
        // Three degrees of freedom exceed this once in a thousand seeds.
        assert!(chi_squared < 16.3, "{counts:?}");
    }

    #[test]
    fn cold_draws_are_greedy() {
        assert_eq!(token(&[1.0, 3.0, 3.0], Draw::default()), Some(1));
        assert_eq!(token(&[1.0, 3.0, 2.9], Draw { temperature: 1e-38, ..Draw::default() }), Some(1));
        assert_eq!(
            token(&[1.0, 3.0, 2.9], Draw { temperature: 9.0, top_p: 0.0, ..Draw::default() }),
            Some(1)
        );
    }

    #[test]
    fn broken_logits_give_no_token() {
        for broken in [f32::NAN, f32::INFINITY] {
            for at in [0, 17, 39] {
                let mut logits = [0.0; 40];
                logits[at] = broken;
                assert_eq!(token(&logits, Draw::default()), None);
            }
        }
        assert_eq!(token(&[f32::NEG_INFINITY; 3], Draw::default()), None);
    }

    #[test]
    fn edits_and_masks_change_the_token_but_not_the_logprobs() {
        let logits = [0.1f32, 0.4, 0.1, 0.4].map(|probability| probability.ln() + 2.0);
        let edits =
            vec![Edit { token: 1, penalty: 4.0, bias: 0.0 }, Edit { token: 2, penalty: 2.0, bias: 1.0 }];
        let step = Step { edits, masks: vec![0, 0b0111], ..Step::default() };
        let output = Output { edits: 0..2, mask: Some(1), logprobs: Some(3), ..Output::default() };
        let Sample { token, logprobs } = sample(&logits, &output, &step);
        let Logprobs { chosen, rank, top } = logprobs.unwrap();
        assert_eq!((token, rank), (Some(2), 3));
        assert_eq!(top.iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 3, 0]);
        assert!((chosen - 0.1f32.ln()).abs() < 1e-6 && (top[0].1 - 0.4f32.ln()).abs() < 1e-6);

        assert_eq!(sample(&logits, &Output { mask: Some(0), ..Output::default() }, &step).token, None);
        assert_eq!(sample(&logits, &Output { forced: Some(0), ..Output::default() }, &step).token, Some(0));
    }
}
