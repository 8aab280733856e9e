//! The kernel that settles lanes, with the host a step ahead.

use std::path::Path;

use ingot_models::Weights;
use ingot_runtime::cuda::{CudaExecutor, CudaSpeculator, Gpu, LaunchOptions, Role};
use ingot_runtime::request::Request;
use ingot_runtime::step::{Draw, Executor, PoolOptions};
use itertools::{Itertools, izip};

use crate::support::{MODEL, MOST_DRAFTS, Outcome, flags, on_cpu, prompt, run, sibling, speculation};

fn on_gpu(model: &Path, role: Role, shares_prefixes: bool) -> CudaExecutor {
    let gpu = Gpu::open().unwrap();
    let artifact = ingot::compile(&flags(model), Some(gpu.target().unwrap())).unwrap();
    let mut code = artifact.code.unwrap();
    // A tiny model's prefixes would never be worth reading apart.
    for schedule in code.schedules.iter_mut().filter(|_| shares_prefixes) {
        schedule.attention.least_shared_tokens = schedule.attention.least_shared_tokens.and(Some(1));
    }
    let pool = PoolOptions { context: 1024, bytes: Some(4 << 20), gpu_memory_utilization: 0.9, poison: true };
    let weights = Weights::open(model).unwrap();
    let launch = LaunchOptions { settles: true, ..LaunchOptions::default() };
    CudaExecutor::in_role(role, gpu, &artifact.plan, &code, &weights, pool, launch).unwrap()
}

fn speculator(draft: Option<&Path>, shares_prefixes: bool) -> CudaSpeculator {
    let target = on_gpu(MODEL.as_ref(), Role::Target, shares_prefixes);
    let draft = draft.map(|draft| on_gpu(draft, target.draft_role(MOST_DRAFTS), shares_prefixes));
    let speculation = speculation(draft.as_ref().map(|draft| draft as &dyn Executor));
    CudaSpeculator::new(target, draft, speculation).unwrap()
}

/// They cross a page, have a context that attention splits, and end at different steps.
fn requests() -> Vec<Request> {
    let sampled = Draw { temperature: 0.7, top_k: 4, key: 3, ..Draw::default() };
    let request = |(length, max_tokens, draw)| Request {
        prompt: prompt(length),
        max_tokens,
        draw,
        logprobs: Some(0),
        ..Request::default()
    };
    let repetitive = Request { allowed_tokens: Some(vec![8, 9]), ..request((120, 24, sampled)) };
    let others = [(50, 40, Draw::default()), (2, 21, sampled), (630, 32, sampled)].map(request);
    others.into_iter().chain([repetitive]).collect()
}

/// Asks the CPU, in f32, for each token given those before it. Returns how many differ, and the worst logprob's
/// error among the rest.
fn errors(requests: &[Request], outcome: &Outcome) -> (usize, f32) {
    let singles = requests.iter().zip(&outcome.tokens).flat_map(|(request, tokens)| {
        let prompts = (0..request.max_tokens).map(|drawn| [&request.prompt, &tokens[..drawn]].concat());
        prompts.map(|prompt| Request { prompt, max_tokens: 1, ..request.clone() })
    });
    let reference = run(on_cpu(MODEL.as_ref(), 64).as_mut(), &singles.collect_vec());
    let draws = |outcome: &Outcome| outcome.tokens.concat().into_iter().zip_eq(outcome.logprobs.concat());
    let (same, different): (Vec<_>, Vec<_>) =
        izip!(draws(outcome), draws(&reference)).partition(|(a, b)| a.0 == b.0);
    (different.len(), same.iter().map(|(a, b)| (a.1.chosen - b.1.chosen).abs()).fold(0.0, f32::max))
}

#[test]
#[ignore = "needs a GPU"]
fn drafts_leave_the_tokens_as_close_to_the_cpus_as_plain_steps_do() {
    let (requests, sibling) = (requests(), sibling());
    let plain = run(&mut on_gpu(MODEL.as_ref(), Role::Target, false), &requests);
    let (_, plain_error) = errors(&requests, &plain);
    for (draft, shares_prefixes) in
        [(None, false), (Some(sibling.path()), false), (Some(sibling.path()), true)]
    {
        let outcome = run(&mut speculator(draft, shares_prefixes), &requests);
        let (different, error) = errors(&requests, &outcome);
        // Rounding can tip a near tie. A wrong key or position changes most draws.
        assert!(
            different <= 5 && error <= 3.0 * plain_error,
            "{different} differ; {error} against {plain_error}"
        );
        assert!(outcome.accepted.min(outcome.rejections) >= 5, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_model_that_drafts_for_itself_is_nearly_always_right() {
    let outcome = run(&mut speculator(Some(MODEL.as_ref()), false), &requests()[..3]);
    assert!(outcome.accepted >= 60 && outcome.rejections <= 3, "{outcome:?}");
}
