//! Generated kernels, run on a GPU. Each test covers the card's own kernels, and sm_80's built for that card.

use std::cell::RefCell;

use ingot_codegen::{BEST, Builder, Chooser, generate};
use ingot_ir::launch::DeviceCode;
use ingot_ir::{Bucket, DType, Module, Plan, Target};
use ingot_models::Weights;
use ingot_passes::Pass;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use rayon::prelude::*;

use crate::kernels::NVRTC;
use crate::models::Decoder;
use crate::plans::{plan, plan_without, varied_target};
use crate::random;
use crate::steps::{Reference, Script, pool, weights};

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
pub fn cpu_reference(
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
                script.run(&mut executor(
                    &plan,
                    &code,
                    &weights(),
                    LaunchOptions { graphs, overlap, settles: false },
                ))
            };
            let logits = run(true, true);
            reference.check(&logits, &format!("{style:?} on {target}"));
            assert!(logits == run(true, false) && logits == run(false, true), "{style:?} on {target}");
        }
    }
}
