//! FP8 weights in blocks, times FP8 inputs in groups.
//!
//! Every type quantises the same values here, at scales far apart, so a scale from the wrong place shows.

use ingot_codegen::{Matmul, Tiling};
use ingot_ir::{Bucket, DType, Module, Plan, Tracer, Unary, e4m3};
use ingot_passes::Pass;
use ingot_runtime::cuda::LaunchOptions;
use itertools::Itertools;

use crate::gpu::{device_code, executor, targets};
use crate::models::{VOCABULARY, rotation};
use crate::plans::{hopper, plan, plan_without, varied_target};
use crate::steps::{Reference, Script, weights};

/// A tile takes its slots from two taps or from the halves of a head, and each weight ends in a partial block.
pub fn model(dtype: DType) -> Module {
    let (model, groups, width) = (Tracer::new(dtype), 9, 320);
    let look_up =
        |dtype, name, cols| model.weight_in(dtype, name, VOCABULARY, cols).gather(model.token_ids());
    let scales = look_up(DType::F32, "steps", groups).unary(Unary::Abs) * 0.0137 + 2e-4;
    let x = look_up(dtype, "x", groups * e4m3::GROUP).through_fp8(scales);
    let [gate, up, turned] = ["gate", "up", "turned"].map(|name| {
        let scales = model.weight_in(DType::F32, &format!("{name}.blocks"), width, groups);
        let codes = model.weight_in(DType::E4M3, name, width, x.ty().cols);
        x.linear(codes.dequantise_blocks([e4m3::GROUP; 2], scales)) * 100.0
    });
    let sum = gate.silu() * up + turned.rope(rotation(&model, 32), 64);
    model.finish(sum.output_rows().logits(model.weight("head", VOCABULARY, width))).unwrap()
}

fn buckets() -> Vec<Bucket> {
    vec![Bucket::decode(24), Bucket::mixed(512, 16)]
}

fn script() -> Script {
    Script::new(vec![vec![(0, 290), (1, 3)], (0..19).map(|sequence| (sequence, 1)).collect()])
}

fn multiplies_in_fp8(plan: &Plan) -> bool {
    let mut inputs =
        plan.kernels.iter().flat_map(|kernel| Some(kernel.storage(kernel[kernel.matmul()?].operands[0])));
    inputs.any(|input| !input.factors.is_empty())
}

#[test]
fn hoppers_plan_agrees_with_the_interpreter_on_the_cpu() {
    let reference = Reference::interpreted(&script(), model, DType::BF16);
    for off in [&[][..], &[Pass::Fuse]] {
        let plan = plan_without(&model(DType::BF16), hopper(), buckets(), off);
        assert!(multiplies_in_fp8(&plan));
        reference.check(&script().run_on_cpu(plan, weights()), &format!("without {off:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_kind_of_tiling_agrees_with_the_interpreter() {
    // With two cores, a persistent block has many tiles.
    let target = varied_target(targets()[0], 1);
    let plan = plan(&model(DType::BF16), target, buckets());
    if !multiplies_in_fp8(&plan) {
        return;
    }
    let reference = Reference::interpreted(&script(), model, DType::BF16);
    let kinds = [(true, 1, 1), (true, 1, 2), (false, 1, 2), (false, 2, 1)];
    for (kind, cols) in kinds.into_iter().cartesian_product([32, 96, 128]) {
        let choose = |_: &Matmul, tilings: &[Tiling]| {
            let unlike = |it: &&Tiling| {
                (it.cols != cols, (it.is_persistent(), it.split(), it.sharers) != kind, it.rows != 128)
            };
            *tilings.iter().min_by_key(unlike).unwrap()
        };
        let code = device_code(&plan, &target, &choose);
        let logits = script().run(&mut executor(&plan, &code, &weights(), LaunchOptions::default()));
        reference.check(&logits, &format!("{kind:?}, {cols} wide"));
    }
}
