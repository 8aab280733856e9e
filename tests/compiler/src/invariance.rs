//! With batch-invariant numerics, a token's logits have the same bits however its sequence is run.

use std::cell::RefCell;
use std::collections::BTreeMap;

use ingot_codegen::BEST;
use ingot_ir::interpret::Matrix;
use ingot_ir::{Bucket, DType, Module, Numerics, Phase, Plan, Target};
use ingot_passes::{Options, compile, default_buckets, shard};
use ingot_runtime::cuda::LaunchOptions;

use crate::gpu::{device_code, executor, targets};
use crate::models::{Decoder, Style};
use crate::parallel::on_cpu;
use crate::plans::hopper;
use crate::steps::{Script, weights};
use crate::{blocks, random};

/// Sequence 0 reaches 160 tokens in each: whole, in chunks among others, and partly by decodes of every size.
fn scripts() -> [Script; 3] {
    let decodes = |count: usize| Vec::from_iter((0..count).rev().map(|sequence| (sequence, 1)));
    let growing = [1, 3, 20, 70].map(decodes);
    [
        vec![vec![(0, 160)]],
        vec![vec![(1, 9), (0, 7)], vec![(0, 1), (2, 300)], vec![(3, 1), (0, 149)], vec![(0, 3)]],
        [&[vec![(0, 4)], vec![(0, 152)]][..], &growing].concat(),
    ]
    .map(Script::new)
}

fn models() -> impl Iterator<Item = Module> {
    let decoders = [Style::HeadNorms, Style::Biased].map(|style| Decoder::small(style).trace(DType::BF16));
    let quantised = (random::QUANTISED..).take(3).map(|seed| random::model(seed, DType::BF16));
    decoders.into_iter().chain(quantised).chain([blocks::model(DType::BF16)])
}

fn plan(module: &Module, target: Target, numerics: Numerics) -> Plan {
    let buckets = [1, 4, 32, 128]
        .map(Bucket::decode)
        .into_iter()
        .chain([16, 512].map(|tokens| Bucket::mixed(tokens, 16)));
    compile(module, &Options { numerics, ..Options::new(target, buckets.collect()) }).unwrap()
}

/// How many of the logits that several scripts give for one token are not the same in all.
fn disagreements(run: impl Fn(&Script) -> Matrix) -> usize {
    let mut by_token: BTreeMap<_, Vec<Vec<f32>>> = BTreeMap::new();
    for script in scripts() {
        let outputs = script.tokens().into_iter().flatten().filter(|token| token.is_output);
        for (token, logits) in outputs.zip(run(&script)) {
            by_token.entry((token.sequence, token.position)).or_default().push(logits);
        }
    }
    assert_eq!(by_token[&(0, 159)].len(), 3);
    by_token.values().filter(|all| all.iter().any(|logits| *logits != all[0])).count()
}

#[test]
fn plans_give_the_same_bits_on_the_cpu() {
    let count = |module: &Module, target, numerics| {
        let plan = plan(module, target, numerics);
        disagreements(|script| script.run_on_cpu(plan.clone(), weights()))
    };
    for module in models() {
        assert_eq!(
            [Target::CPU, hopper()].map(|target| count(&module, target, Numerics::BatchInvariant)),
            [0, 0]
        );
    }
    assert!(models().any(|module| count(&module, hopper(), Numerics::Fast) > 0));
}

#[test]
fn ranks_give_the_same_bits_on_the_cpu() {
    let module = shard(&Decoder::small(Style::Biased).trace(DType::BF16), 2).unwrap();
    let plan = plan(&module, Target::CPU, Numerics::BatchInvariant);
    assert_eq!(disagreements(|script| on_cpu(script, &plan)), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_give_the_same_bits_in_any_tiling() {
    let rng = RefCell::new(fastrand::Rng::with_seed(0));
    for (index, module) in models().enumerate() {
        let target = targets()[usize::from(index % 3 == 1)];
        let plan = plan(&module, target, Numerics::BatchInvariant);
        let code = device_code(&plan, &target, &|matmul, tilings| {
            if index == 0 { BEST(matmul, tilings) } else { *rng.borrow_mut().choice(tilings).unwrap() }
        });
        let run =
            |script: &Script| script.run(&mut executor(&plan, &code, &weights(), LaunchOptions::default()));
        assert_eq!(disagreements(run), 0, "model {index} on {target}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_default_bucket_gives_the_bits_of_a_lone_decode() {
    let target = targets()[0];
    let buckets = default_buckets(&target, 8192, 256);
    // Its down projection is deep enough to be split.
    let module = Decoder { inner: 1024, ..Decoder::small(Style::Gated) }.trace(DType::BF16);
    let options = Options { numerics: Numerics::BatchInvariant, ..Options::new(target, buckets.clone()) };
    let plan = compile(&module, &options).unwrap();
    let code = device_code(&plan, &target, BEST);

    // After its prompt, sequence 0 brings one token to each step, and others fill the step's bucket.
    let first_logits = |fill: fn(Bucket) -> Vec<(usize, usize)>| {
        let steps = buckets.iter().map(|&bucket| [vec![(0, 1)], fill(bucket)].concat());
        let script = Script::new([vec![(0, 120)]].into_iter().chain(steps).collect());
        let logits = script.run(&mut executor(&plan, &code, &weights(), LaunchOptions::default()));
        let outputs = script.tokens().into_iter().flatten().filter(|token| token.is_output);
        Vec::from_iter(outputs.zip(logits).filter(|(token, _)| token.sequence == 0).map(|(_, logits)| logits))
    };
    let among_others = first_logits(|Bucket { phase, tokens, .. }| match phase {
        Phase::Decode => (1..tokens).map(|sequence| (sequence, 1)).collect(),
        Phase::Mixed => vec![(1000 + tokens, tokens - 1)],
    });
    assert!(among_others.len() > buckets.len() && among_others == first_logits(|_| Vec::new()));
}
