//! Generated kernels, run on a GPU. Each test covers the card's own kernels, and sm_80's built for that card.

use std::cell::RefCell;
use std::num::NonZero;

use ingot_codegen::{BEST, Builder, Chooser, generate};
use ingot_ir::interpret::Matrix;
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Bucket, DType, Module, Plan, Target, Tracer, Type};
use ingot_models::Weights;
use ingot_passes::Pass;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use rayon::prelude::*;

use crate::kernels::NVRTC;
use crate::models::{Decoder, VOCABULARY};
use crate::plans::{plan, plan_without, varied_target};
use crate::random;
use crate::steps::{Reference, Script, pool, weight, weights};

pub fn targets() -> [Target; 2] {
    [Gpu::open().unwrap().target().unwrap(), Target::GPUS[0]]
}

pub fn device_code(plan: &Plan, target: &Target, choose: Chooser) -> DeviceCode {
    Builder::new(&NVRTC, targets()[0].sm.unwrap())
        .build(vec![generate(plan, target, choose).unwrap()])
        .unwrap()
        .remove(0)
}

pub fn executor(plan: &Plan, code: &DeviceCode, weights: &Weights, launch: LaunchOptions) -> CudaExecutor {
    CudaExecutor::new(Gpu::open().unwrap(), plan, code, weights, pool(plan), launch).unwrap()
}

/// For scripts too long for the interpreter. The CPU executor is itself checked against that.
fn cpu_reference(
    script: &Script,
    trace: impl Fn(DType) -> Module,
    dtype: DType,
    weights: fn() -> Weights,
) -> Reference {
    let plan =
        |dtype| plan_without(&trace(dtype), Target::CPU, vec![Bucket::mixed(8192, 1024)], &[Pass::Rewrite]);
    let logits = |dtype| script.run_on_cpu(plan(dtype), weights());
    Reference { exact: logits(DType::F32), rounded: logits(dtype) }
}

#[test]
#[ignore = "needs a GPU"]
fn random_models_in_random_tilings_agree_with_the_interpreter() {
    check_random_models((0..12).chain(random::QUANTISED..random::QUANTISED + 12).collect());
}

#[test]
#[ignore = "needs a GPU"]
fn so_do_random_models_with_nvfp4() {
    check_random_models((random::NVFP4..random::NVFP4 + 4).collect());
}

fn check_random_models(seeds: Vec<u64>) {
    let script = Script::short();
    seeds.into_par_iter().for_each(|seed| {
        let dtype = if seed % 4 == 3 { DType::F16 } else { DType::BF16 };
        let target = varied_target(targets()[usize::from(seed % 5 == 4)], seed);
        let plan = plan(&random::model(seed, dtype), target, Script::short_buckets());
        let rng = RefCell::new(fastrand::Rng::with_seed(seed));
        let code = device_code(&plan, &target, &|_, tilings| *rng.borrow_mut().choice(tilings).unwrap());
        let logits = script.run(&mut executor(&plan, &code, &weights(), LaunchOptions::default()));
        Reference::interpreted(&script, |dtype| random::model(seed, dtype), dtype)
            .check(&logits, &format!("seed {seed}"));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn decoders_are_right_and_give_the_same_bits_however_they_are_launched() {
    let decodes = |count: usize| Vec::from_iter((0..count).map(|sequence| (sequence, 1)));
    let script = Script::new(vec![
        vec![(0, 300), (1, 7), (2, 130)],
        [decodes(3), vec![(3, 600)]].concat(),
        decodes(1),
        decodes(5),
        decodes(50),
        decodes(150),
    ]);
    let buckets = [1, 8, 64, 192].map(Bucket::decode).into_iter().chain([Bucket::mixed(1024, 32)]);
    for style in Decoder::STYLES {
        let decoder = Decoder::small(style);
        let reference = cpu_reference(&script, |dtype| decoder.trace(dtype), DType::BF16, weights);
        for target in targets() {
            let plan = plan(&decoder.trace(DType::BF16), target, buckets.clone().collect());
            let code = device_code(&plan, &target, BEST);
            let run = |graphs, overlap| {
                script.run(&mut executor(&plan, &code, &weights(), LaunchOptions { graphs, overlap }))
            };
            let logits = run(true, true);
            reference.check(&logits, &format!("{style:?} on {target}"));
            assert!(logits == run(true, false) && logits == run(false, true), "{style:?} on {target}");
        }
    }
}

/// Tokens below this have keys that every query favours.
const PLANTED: usize = 4;

/// Attention alone, over rows that each token looks up.
fn lookup_attention(
    dtype: DType,
    cached: DType,
    head: usize,
    heads: usize,
    kv_heads: usize,
    window: u32,
) -> Module {
    let model = Tracer::new(dtype);
    let look_up = |name, heads: usize| model.weight(name, VOCABULARY, heads * head).gather(model.token_ids());
    let attended = look_up("q", heads).attend_within(
        NonZero::new(window),
        look_up("k", kv_heads).cast(cached),
        look_up("v", kv_heads).cast(cached),
        head,
        1.0 / head as f32,
    );
    model.finish(attended.output_rows().logits(model.weight("head", VOCABULARY, heads * head))).unwrap()
}

fn planted_weight(name: &str, ty: Type) -> Matrix {
    let mut rows = weight(name, ty);
    for (token, row) in rows.iter_mut().enumerate() {
        let adjust = |x: f32| match name {
            "q" => 1.0 + 8.0 * x,
            "k" if token < PLANTED => 7.0,
            "k" => 128.0 * x,
            _ => x,
        };
        row.iter_mut().for_each(|x| *x = DType::BF16.round(adjust(*x)));
    }
    rows
}

#[test]
#[ignore = "needs a GPU"]
fn attention_finds_dominant_keys_in_the_first_a_middle_and_the_last_page() {
    let forks = |tokens: usize| Vec::from_iter((10..110).map(|fork| (fork, tokens)));
    let script = Script {
        steps: vec![
            vec![(0, 1500), (1, 700)],
            vec![(0, 1499), (1, 1), (2, 64)],
            vec![(0, 1)],
            vec![(2, 1), (0, 1), (1, 1)],
            // Enough sequences share enough pages for those to be read only once, in both kinds of step.
            forks(2),
            [forks(1), vec![(0, 1), (1, 1)]].concat(),
            [forks(1), vec![(0, 1), (1, 30)]].concat(),
        ],
        forks: (10..110).map(|fork| (fork, if fork % 20 == 0 { 3 } else { 45 + fork % 2 })).collect(),
        token: |sequence, position| {
            let planted = [2, 690, 1777, 2999].iter().position(|&place| place == position);
            planted.unwrap_or(PLANTED + (sequence + position * 13) % (VOCABULARY - PLANTED)) as u32
        },
    };
    let planted = || Weights::from_fn(planted_weight);
    let plain = [
        (64, 12, 4, 0),
        (128, 8, 2, 0),
        (128, 12, 1, 1300),
        (64, 2, 2, 100),
        (80, 2, 2, 0),
        (96, 3, 1, 700),
        (256, 4, 1, 0),
    ];
    let in_fp8 = [(64, 3, 1, 0), (80, 2, 2, 0), (128, 8, 2, 0), (256, 2, 1, 500)];
    let cases =
        plain.map(|case| (case, None)).into_iter().chain(in_fp8.map(|case| (case, Some(DType::E4M3))));
    Vec::from_iter(cases).into_par_iter().for_each(|((head, heads, kv_heads, window), cached)| {
        // In f32 the model is the exact reference, so its cache is not quantised.
        let cached_in = |dtype| cached.filter(|_| dtype != DType::F32).unwrap_or(dtype);
        let trace = |dtype| lookup_attention(dtype, cached_in(dtype), head, heads, kv_heads, window);
        let reference = cpu_reference(&script, trace, DType::BF16, planted);
        for target in targets() {
            let plan = plan(
                &trace(DType::BF16),
                target,
                vec![Bucket::decode(1), Bucket::decode(256), Bucket::mixed(4096, 256)],
            );
            let mut executor =
                executor(&plan, &device_code(&plan, &target, BEST), &planted(), LaunchOptions::default());
            reference.check(
                &script.run(&mut executor),
                &format!("{heads} heads of {head} over {kv_heads} in {cached:?} on {target}"),
            );
        }
    });
}
