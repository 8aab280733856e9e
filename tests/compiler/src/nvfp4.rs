//! NVFP4 codes that one kernel stores and another reads.
//!
//! The random models allow for all that FP4 loses. Here every type quantises the same values, so a wrong code shows.

use std::num::NonZero;

use ingot_codegen::BEST;
use ingot_ir::{Bucket, DType, Module, Plan, Reduce, Target, Tracer};
use ingot_runtime::cuda::LaunchOptions;

use crate::gpu::{device_code, executor, targets};
use crate::kernels::assert_compiles_cleanly;
use crate::models::VOCABULARY;
use crate::plans::{hopper, plan};
use crate::steps::{Reference, Script, weights};

/// Head sizes and query heads. They give the decode kernel's epilogue each of its vector widths.
const SHAPES: [(usize, usize); 3] = [(64, 1), (80, 3), (128, 8)];

/// With a window of one token, attention returns that token's value exactly.
fn model(dtype: DType, (head, heads): (usize, usize)) -> Module {
    let (model, width) = (Tracer::new(dtype), heads * head);
    let look_up = |name, cols| model.weight(name, VOCABULARY, cols).gather(model.token_ids());
    let attended =
        look_up("q", width).attend_within(NonZero::new(1), look_up("k", head), look_up("v", head), head, 0.1);
    // This scale makes no exact ties, which a GPU's approximate division may break either way.
    let scale = model.constant(0.0137);
    // An odd start has every thread store, and then read, half a byte.
    let odd = look_up("odd", width + 8).slice(3, width).through_nvfp4(scale);
    let first = attended.through_nvfp4(scale);
    let sum = (first - first.reduce(Reduce::Mean, width) + odd).slice(1, width - 8).cast(dtype);
    model.finish(sum.output_rows().logits(model.weight("head", VOCABULARY, width - 8))).unwrap()
}

fn fused(shape: (usize, usize), target: Target, buckets: Vec<Bucket>) -> Plan {
    let plan = plan(&model(DType::BF16, shape), target, buckets);
    for kernel in plan.kernels.iter().filter(|kernel| kernel.attention().is_some()) {
        let stored = Vec::from_iter(kernel.results.iter().map(|&result| kernel[result].ty.dtype));
        assert_eq!(stored, [DType::E4M3, DType::E2M1], "{kernel}");
    }
    plan
}

fn reference(shape: (usize, usize)) -> Reference {
    Reference::interpreted(&Script::short(), |dtype| model(dtype, shape), DType::BF16)
}

#[test]
fn attention_stores_the_interpreters_codes_on_the_cpu() {
    for shape in SHAPES {
        let logits = Script::short().run_on_cpu(fused(shape, hopper(), Script::short_buckets()), weights());
        reference(shape).check(&logits, &format!("{shape:?}"));
    }
}

#[test]
fn a_quantising_epilogue_does_not_spill() {
    for target in [hopper(), Target::GPUS[0]] {
        assert_compiles_cleanly(&fused((128, 8), target, vec![Bucket::mixed(2048, 16)]), target);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_attention_kernel_stores_the_interpreters_codes() {
    for (shape, target) in itertools::iproduct!(SHAPES, targets()) {
        let plan = fused(shape, target, vec![Bucket::decode(4), Bucket::mixed(128, 32)]);
        let mut executor =
            executor(&plan, &device_code(&plan, &target, BEST), &weights(), LaunchOptions::default());
        reference(shape).check(&Script::short().run(&mut executor), &format!("{shape:?} on {target}"));
    }
}
