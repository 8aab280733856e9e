//! The passes over a row of logits that sampling is made of. None of them sorts the row.

use std::f64::consts::LN_2;

use crate::{math, vectorised};

/// The largest logit, unless one is NaN or +∞ or all are −∞.
pub fn peak(logits: &[f32]) -> Option<f32> {
    let nan_as_infinity = |x: f32| if x < f32::INFINITY { x } else { f32::INFINITY };
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    Some(vectorised!(math::reduce(logits, f32::NEG_INFINITY, nan_as_infinity, larger)))
        .filter(|x| x.is_finite())
}

/// The lowest token with this logit.
pub fn find(logits: &[f32], logit: f32) -> Option<u32> {
    // A search for the run first, since one that can stop at any logit is not vectorised.
    const RUN: usize = 256;
    let has_it = |run: &[f32]| vectorised!(run.iter().fold(false, |found, &x| found | (x == logit)));
    let start = RUN * logits.chunks(RUN).position(has_it)?;
    logits[start..].iter().position(|&x| x == logit).map(|token| (start + token) as u32)
}

pub fn count_above(logits: &[f32], logit: f32) -> u32 {
    vectorised!(math::reduce(logits, 0, |x| u32::from(x > logit), |a, b| a + b))
}

/// Sets to −∞ each logit whose bit is clear.
pub fn mask(logits: &mut [f32], allowed: &[u32]) {
    for (logits, word) in logits.chunks_mut(32).zip(allowed) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// The `count` largest logits with their tokens, largest first. Ties go to the lowest token.
pub fn top(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (token, &logit) in (0..).zip(logits) {
        if top.len() < count || top.last().is_some_and(|&(_, least)| logit > least) {
            top.insert(top.partition_point(|&(_, other)| other >= logit), (token, logit));
            top.truncate(count);
        }
    }
    top
}

/// The `k` largest logits in any order, and any that tie with the last of them.
pub fn largest(logits: &[f32], k: usize) -> Vec<f32> {
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    let prune = |kept: &mut Vec<f32>| {
        let floor = *kept.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1;
        kept.retain(|&logit| logit >= floor);
        floor
    };
    let mut limit = 4 * k;
    for &logit in logits {
        if logit >= floor {
            kept.push(logit);
            if kept.len() == limit {
                floor = prune(&mut kept);
                limit = 4 * kept.len();
            }
        }
    }
    if kept.len() > k {
        prune(&mut kept);
    }
    kept
}

/// Turns logits into weights, of which the largest is one.
#[derive(Clone, Copy)]
pub struct Weighting {
    pub peak: f32,
    pub temperature: f32,
}

impl Weighting {
    pub fn total(self, logits: &[f32]) -> f64 {
        let mut weights = [0.0; 256];
        vectorised!(|fma| {
            let mut total = 0.0;
            for logits in logits.chunks(weights.len()) {
                for (weight, logit) in weights.iter_mut().zip(logits) {
                    *weight = math::exp(fma, (logit - self.peak) / self.temperature);
                }
                total += math::reduce(&weights[..logits.len()], 0.0, f64::from, |a, b| a + b);
            }
            total
        })
    }

    /// The logit that has this weight.
    pub fn logit_of(self, weight: f64) -> f32 {
        (f64::from(self.peak) + f64::from(self.temperature) * weight.ln()) as f32
    }

    /// The least logit for which the larger ones hold less than `share` of the total weight.
    pub fn nucleus_floor(self, logits: &[f32], share: f32) -> f32 {
        let total = self.total(logits);
        let mut budget = total * f64::from(share);
        // Even all together, logits below this weigh less than what the nucleus leaves out.
        let negligible = self.logit_of((total - budget) / logits.len() as f64).min(self.peak);
        let mut candidates: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= negligible).collect();
        let (mut undecided, mut floor) = (&mut candidates[..], self.peak);
        while !undecided.is_empty() {
            let (larger, &mut middle, smaller) =
                undecided.select_nth_unstable_by(undecided.len() / 2, |a, b| b.total_cmp(a));
            let above = self.total(larger);
            if above < budget {
                budget -= above + self.total(&[middle]);
                (undecided, floor) = (smaller, middle);
            } else {
                undecided = larger;
            }
        }
        floor
    }

    /// Draws among the logits from `floor` up, by adding Gumbel noise that depends only on `key` and the
    /// token, and taking the largest.
    pub fn draw(self, logits: &[f32], floor: f32, key: u64) -> u32 {
        let (mut winner, mut best) = (0, f64::NEG_INFINITY);
        let coldness = f64::from(self.temperature).recip();
        for (token, &logit) in (0..).zip(logits).filter(|&(_, &logit)| logit >= floor) {
            let z = (f64::from(logit) - f64::from(self.peak)) * coldness;
            let bits = random_bits(key, token);
            // The noise is below −ln u, which rules out nearly every token without a logarithm.
            if z + f64::from(bits.leading_zeros() + 1) * LN_2 > best {
                let u = (f64::from(bits) + 0.5) / (1u64 << 32) as f64;
                let score = z - (-(-u).ln_1p()).ln();
                if score > best {
                    (winner, best) = (token, score);
                }
            }
        }
        winner
    }
}

/// The high half of splitmix64's output.
fn random_bits(key: u64, token: u32) -> u32 {
    let mut x = key.wrapping_add(u64::from(token).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((x ^ x >> 31) >> 32) as u32
}
