//! Whole plans, run on the CPU.

use ingot_ir::plan::Place;
use ingot_ir::{Bucket, DType, Module, Numerics, Plan, Target};
use ingot_passes::{
    Fired, Options, Pass, Rule, Variant, compile, compile_noting, compile_without, default_buckets,
};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::models::{Decoder, Style};
use crate::random;
use crate::steps::{Reference, Script, weights};

pub fn hopper() -> Target {
    "sm_90".parse().unwrap()
}

pub fn plan(module: &Module, target: Target, buckets: Vec<Bucket>) -> Plan {
    plan_without(module, target, buckets, &[])
}

pub fn plan_without(module: &Module, target: Target, buckets: Vec<Bucket>, off: &[Pass]) -> Plan {
    compile_without(module, &Options::new(target, buckets), off, &|_, _| {}).unwrap()
}

/// Targets that differ enough to make different choices, even for a small model.
pub fn varied_target(target: Target, seed: u64) -> Target {
    match seed % 3 {
        0 => target,
        1 => Target { cores: 2, launch_ns: 50_000.0, ..target },
        _ => Target { launch_ns: 0.0, ..target },
    }
}

#[test]
fn random_models_agree_with_the_interpreter_and_fire_every_rule() {
    let (script, mut fired) = (Script::short(), Fired::new());
    for seed in
        (0..48).chain(random::QUANTISED..random::QUANTISED + 24).chain(random::NVFP4..random::NVFP4 + 12)
    {
        let dtype = [DType::F32, DType::BF16, DType::F32, DType::F16][seed as usize % 4];
        let target = varied_target(if seed % 5 == 0 { Target::CPU } else { hopper() }, seed);
        let module = random::model(seed, dtype);
        let text = module.to_string();
        assert_eq!(text.parse::<Module>().unwrap().to_string(), text);

        let options = Options::new(target, Script::short_buckets());
        let plan = compile_noting(&module, &options, &mut fired).unwrap();
        let reference = Reference::interpreted(&script, |dtype| random::model(seed, dtype), dtype);
        reference.check(&script.run_on_cpu(plan, weights()), &format!("seed {seed}"));
    }
    assert_eq!(Rule::iter().filter(|rule| !fired.contains(rule)).collect_vec(), []);
}

#[test]
fn every_style_of_layer_takes_five_kernels_in_a_small_decode_bucket() {
    for (style, dtype) in itertools::iproduct!(Decoder::STYLES, [DType::BF16, DType::F16]) {
        let kernels = |layers| {
            let module = Decoder::large(style, layers).trace(dtype);
            plan(&module, hopper(), vec![Bucket::decode(1)]).schedules[0].calls.len()
        };
        assert_eq!(kernels(4) - kernels(3), 5, "{style:?} in {dtype}");
    }
}

#[test]
fn without_rewriting_results_stay_right_and_the_plan_costs_more() {
    let script = Script::short();
    for style in [Style::Gated, Style::HeadNorms] {
        let decoder = Decoder::small(style);
        let reference = Reference::interpreted(&script, |dtype| decoder.trace(dtype), DType::BF16);
        let [with, without] = [&[][..], &[Pass::Rewrite]].map(|off| {
            let plan = plan_without(&decoder.trace(DType::BF16), hopper(), Script::short_buckets(), off);
            reference
                .check(&script.run_on_cpu(plan.clone(), weights()), &format!("{style:?}without {off:?}"));
            plan.schedules.iter().map(|schedule| schedule.estimated_ns).collect_vec()
        });
        assert!(
            with.iter().zip(&without).all(|(with, without)| with < without),
            "{with:?} against {without:?}"
        );
    }
}

#[test]
fn every_variant_stays_right_and_changes_some_plan() {
    let (script, mut changed) = (Script::short(), Vec::new());
    let models: [&dyn Fn(DType) -> Module; 3] = [
        &|dtype| Decoder::small(Style::HeadNorms).trace(dtype),
        &|dtype| Decoder::small(Style::Biased).trace(dtype),
        &|dtype| random::model(random::QUANTISED + 1, dtype),
    ];
    for (model, launch_ns) in models.into_iter().cartesian_product([100.0, hopper().launch_ns]) {
        let (module, reference) = (model(DType::BF16), Reference::interpreted(&script, model, DType::BF16));
        let plan = |variant, numerics| {
            let usual = Options::new(Target { launch_ns, ..hopper() }, Script::short_buckets());
            compile(&module, &Options { variants: vec![variant; usual.buckets.len()], numerics, ..usual })
                .unwrap()
        };
        let [usual, invariant] =
            [Numerics::Fast, Numerics::BatchInvariant].map(|it| plan(Variant::Usual, it));
        for variant in Variant::ALL {
            let varied = plan(variant, Numerics::Fast);
            if varied.kernels != usual.kernels {
                reference.check(&script.run_on_cpu(varied, weights()), &variant.to_string());
                assert!(plan(variant, Numerics::BatchInvariant) == invariant, "{variant}");
                changed.push(variant);
            }
        }
    }
    assert_eq!(Variant::ALL.into_iter().filter(|it| !changed.contains(it)).collect_vec(), [Variant::Usual]);
}

#[test]
fn buckets_choose_different_rewrites_but_share_each_weight() {
    let module = Decoder::large(Style::Gated, 3).trace(DType::BF16);
    let groups_in_epilogues = |bucket| {
        let kernels = plan(&module, hopper(), vec![bucket]).kernels;
        let epilogues = kernels.iter().filter_map(|kernel| Some(kernel.footprints(kernel.anchor()?)));
        epilogues.flat_map(|footprints| footprints.into_values()).map(|footprint| footprint.group).max()
    };
    assert_eq!(groups_in_epilogues(Bucket::decode(1)), Some(16));
    assert_eq!(groups_in_epilogues(Bucket::mixed(4096, 64)), Some(64));

    let all = plan(&module, hopper(), default_buckets(&hopper(), 4096, 256));
    assert_eq!(all.weights, plan(&module, hopper(), vec![Bucket::decode(1)]).weights);
}

#[test]
fn no_result_overlaps_another_operand_of_its_call() {
    let plan =
        plan(&Decoder::large(Style::HeadNorms, 3).trace(DType::BF16), hopper(), Script::short_buckets());
    for schedule in &plan.schedules {
        for call in &schedule.calls {
            let kernel = &plan.kernels[call.kernel];
            let values = kernel.params().chain(kernel.results.iter().copied());
            let ranges =
                values.zip(call.arguments.iter().chain(&call.results)).filter_map(|(value, place)| {
                    match *place {
                        Place::Arena(start) => Some((start, start + schedule.bucket.bytes(kernel[value].ty))),
                        _ => None,
                    }
                });
            let bounds = ranges.sorted().flat_map(|(start, end)| [start, end]).chain([plan.arena_bytes]);
            assert!(bounds.is_sorted(), "{call:?}");
        }
    }
}
