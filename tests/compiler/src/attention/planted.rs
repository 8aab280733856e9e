//! Every head size, windows and shared prefixes, against the CPU. Random keys average out over a long context,
//! so a few dominant ones are planted in it.

use std::num::NonZero;

use ingot_codegen::BEST;
use ingot_ir::interpret::Matrix;
use ingot_ir::{Bucket, DType, Module, Tracer, Type};
use ingot_models::Weights;
use ingot_runtime::cuda::LaunchOptions;
use rayon::prelude::*;

use crate::gpu::{cpu_reference, device_code, executor, targets};
use crate::models::VOCABULARY;
use crate::plans::plan;
use crate::steps::{Script, weight};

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
            // Short chunks after long pasts, which are cut into parts.
            vec![(0, 9)],
            vec![(11, 70), (1, 1), (0, 2), (2, 5)],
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
