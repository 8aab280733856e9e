//! Lets the interpreter follow an executor's choice of experts.
//!
//! Rounding can swap two experts that nearly tie, which changes the logits by far more than rounding does.

use anyhow::Result;
use ingot_ir::interpret::Matrix;
use ingot_ir::op::route;
use ingot_ir::plan::{Call, Place};
use ingot_ir::{Op, Plan, Type};
use ingot_models::decode;
use ingot_runtime::inspect::Inspect;

/// Where in the arena a call leaves routes, if it makes any.
pub fn made_by(plan: &Plan, call: &Call) -> Option<(usize, Type)> {
    let kernel = &plan.kernels[call.kernel];
    kernel.results.iter().zip(&call.results).find_map(|(&result, place)| match (&kernel[result].op, place) {
        (Op::Route { .. }, &Place::Arena(offset)) => Some((offset, kernel[result].ty)),
        _ => None,
    })
}

/// The experts that a step's first `tokens` went to, just after the call that chose them.
pub fn read(executor: &dyn Inspect, (offset, ty): (usize, Type), tokens: usize) -> Result<Matrix> {
    let mut bytes = vec![0; tokens * ty.row_bytes()];
    executor.read_arena(offset, &mut bytes)?;
    Ok(decode(ty.dtype, &bytes).chunks(ty.cols).map(|routes| routes[..ty.cols / 2].to_vec()).collect())
}

/// The best experts by `scores`, among which those `taken` win any contest that is closer than `margin`.
pub fn choose(scores: &[f32], taken: &[f32], margin: f32) -> Vec<f32> {
    let favoured = |(expert, score): (usize, &f32)| {
        if taken.contains(&(expert as f32)) { score + margin } else { *score }
    };
    let scores = Vec::from_iter(scores.iter().enumerate().map(favoured));
    route(&scores, taken.len(), false)[..taken.len()].to_vec()
}

/// The routes to these experts, whether or not they have the best scores.
pub fn to(experts: &[f32], scores: &[f32], normalise: bool) -> Vec<f32> {
    let all = route(scores, scores.len(), false);
    let (ranked, shares) = all.split_at(scores.len());
    let share = |expert| ranked.iter().position(|it| it == expert).map_or(0.0, |rank| shares[rank]);
    let total = if normalise { experts.iter().map(share).sum() } else { 1.0 };
    experts.iter().copied().chain(experts.iter().map(|expert| share(expert) / total)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_tie_goes_the_executors_way() {
        assert_eq!(choose(&[3.0, 1.0, 1.01], &[0.0, 1.0], 0.05), [0.0, 1.0]);
        assert_eq!(choose(&[3.0, 1.0, 1.5], &[0.0, 1.0], 0.05), [0.0, 2.0]);
    }

    #[test]
    fn shares_come_from_the_interpreters_own_scores() {
        assert_eq!(to(&[3.0, 1.0], &[0.0; 4], false), [3.0, 1.0, 0.25, 0.25]);
        assert_eq!(to(&[3.0, 1.0], &[0.0; 4], true), [3.0, 1.0, 0.5, 0.5]);
    }
}
