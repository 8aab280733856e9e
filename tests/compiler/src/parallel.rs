//! Sharded plans, against the model that they came from.

use ingot_codegen::BEST;
use ingot_ir::interpret::{Matrix, relative_error};
use ingot_ir::parallel::Collective;
use ingot_ir::{Bucket, DType, Function, Module, Op, Plan, Target, Unary};
use ingot_passes::{Options, compile, shard};
use ingot_runtime::cpu::CpuExecutor;
use ingot_runtime::cuda::{CudaExecutor, Gpu, LaunchOptions, Link};
use itertools::{Itertools, iproduct};

use crate::gpu::{device_code, targets};
use crate::kernels::assert_compiles_cleanly;
use crate::models::{Decoder, Style};
use crate::plans::{hopper, plan};
use crate::random;
use crate::steps::{Reference, Script, pool, weights};

/// Four ranks must share its two cached heads.
fn decoder(style: Style) -> Decoder {
    Decoder { heads: 4, ..Decoder::small(style) }
}

fn sharded(module: &Module, target: Target, ranks: usize) -> Plan {
    let plan = compile(module, &Options { ranks, ..Options::new(target, Script::short_buckets()) }).unwrap();
    assert_eq!(plan.ranks(), ranks);
    plan
}

pub fn on_cpu(script: &Script, plan: &Plan) -> Matrix {
    script.run(&mut CpuExecutor::ranks(plan, &weights(), pool(plan)).unwrap())
}

#[test]
fn two_and_four_ranks_give_the_logits_of_one() {
    let script = Script::short();
    for (style, dtype) in iproduct!(Decoder::STYLES, [DType::F32, DType::BF16]) {
        let reference = Reference::interpreted(&script, |dtype| decoder(style).trace(dtype), dtype);
        for ranks in [2, 4] {
            let logits = on_cpu(&script, &sharded(&decoder(style).trace(dtype), hopper(), ranks));
            reference.check(&logits, &format!("{style:?} in {dtype} on {ranks} ranks"));
        }
    }
}

#[test]
fn random_models_on_two_ranks_agree_with_the_interpreter() {
    let script = Script::short();
    let seeds = (0..24).chain(random::QUANTISED..random::QUANTISED + 24);
    let divisible = seeds.filter(|&seed| shard(&random::model(seed, DType::F32), 2).is_ok()).collect_vec();
    assert!(divisible.len() >= 24, "only {divisible:?} can be sharded");
    for seed in divisible {
        let reference = Reference::interpreted(&script, |dtype| random::model(seed, dtype), DType::F32);
        let logits = on_cpu(&script, &sharded(&random::model(seed, DType::F32), hopper(), 2));
        reference.check(&logits, &format!("seed {seed}"));
    }
}

/// The plan with one collective left out. In place of a sum, each rank keeps its own term.
fn without_collective(whole: &Plan, schedule: usize, call: usize) -> Plan {
    let mut plan = whole.clone();
    let calls = &mut plan.schedules[schedule].calls;
    let exchange = whole.kernels[calls[call].kernel].exchange().unwrap();
    if exchange.collective == Collective::AllGather {
        calls.remove(call);
        return plan;
    }
    let mut copy = Function::default();
    let term = copy.push(Op::Param, &[], exchange.operand);
    copy.results = vec![copy.push(Op::Unary(Unary::Cast), &[term], exchange.operand)];
    calls[call].kernel = plan.kernels.len();
    plan.kernels.push(copy);
    plan
}

#[test]
fn without_any_one_collective_the_logits_are_wrong() {
    let (module, script) = (decoder(Style::Biased).trace(DType::F32), Script::new(vec![vec![(0, 5)]]));
    let expected = script.run_on_cpu(plan(&module, hopper(), Script::short_buckets()), weights());
    for ranks in [2, 4] {
        let plan = sharded(&module, hopper(), ranks);
        assert!(relative_error(&on_cpu(&script, &plan), &expected) < 2e-5);

        let schedule = plan.buckets().iter().position(|&bucket| bucket == Bucket::mixed(8, 8)).unwrap();
        let calls = plan.schedules[schedule].calls.iter();
        let collectives =
            calls.positions(|call| plan.kernels[call.kernel].exchange().is_some()).collect_vec();
        assert_eq!(collectives.len(), 6, "one for the embeddings, two for each layer and one for the logits");
        for call in collectives {
            let error =
                relative_error(&on_cpu(&script, &without_collective(&plan, schedule, call)), &expected);
            assert!(error > 0.01, "without call {call}, {ranks} ranks are only {error:e} out");
        }
    }
}

#[test]
fn a_rank_holds_its_share_of_the_weights_and_the_cache() {
    let Decoder { hidden, inner, head, .. } = Decoder::large(Style::Gated, 0);
    for (ranks, cached_heads) in [(4, 2), (8, 1), (16, 1)] {
        let modules = [2, 3].map(|layers| Decoder::large(Style::Gated, layers).trace(DType::BF16));
        assert_eq!(shard(&modules[1], ranks).unwrap().functions.len(), 1, "the layers are still alike");

        let [shorter, plan] = modules.map(|module| sharded(&module, hopper(), ranks));
        let (shared_out, keys_and_values, norms) =
            ((2 * hidden + 3 * inner) / ranks, 2 * cached_heads * head, 2);
        let layer_bytes = (shared_out + keys_and_values + norms) * hidden * DType::BF16.bytes();
        assert_eq!(plan.weight_bytes() - shorter.weight_bytes(), layer_bytes, "{ranks} ranks");
        assert!(plan.caches.iter().all(|cache| cache.heads == cached_heads), "{ranks} ranks");
    }
}

#[test]
fn a_sharded_plan_compiles_for_a_gpu() {
    let module = shard(&decoder(Style::Gated).trace(DType::BF16), 2).unwrap();
    assert_compiles_cleanly(&plan(&module, hopper(), vec![Bucket::decode(1)]), hopper());
}

#[test]
fn a_size_that_does_not_divide_is_refused_with_those_that_do() {
    let module = Decoder { inner: 480, ..Decoder::small(Style::Gated) }.trace(DType::BF16);
    let message = |ranks| format!("{:#}", shard(&module, ranks).unwrap_err());
    for (ranks, cause) in
        [(3, "their cached head"), (4, "a head cannot be split"), (5, "not a multiple of 5")]
    {
        let message = message(ranks);
        assert!(message.contains("the sizes that do: 1, 2, 6)"), "{message}");
        assert!(message.contains("`0.o`") && message.contains(cause), "{message}");
    }
    assert!(message(0).contains("must be from 1 to 64"));
}

fn on_gpus(links: Vec<Link>, plan: &Plan, target: &Target, launch: LaunchOptions) -> Matrix {
    let code = device_code(plan, target, BEST);
    Script::short().run(&mut CudaExecutor::ranks(links, plan, &code, &weights(), pool(plan), launch).unwrap())
}

/// Each rank's kernels bring a term or some columns of the logits, so none can be wrong unseen.
#[test]
#[ignore = "needs a GPU"]
fn ranks_that_share_a_gpu_agree_with_those_on_the_cpu() {
    let (script, [own, ampere]) = (Script::short(), targets());
    for (style, ranks, target) in
        [(Style::Gated, 2, own), (Style::HeadNorms, 2, ampere), (Style::Biased, 4, own)]
    {
        let plan = |dtype| sharded(&decoder(style).trace(dtype), target, ranks);
        let (exact, plan) = (on_cpu(&script, &plan(DType::F32)), plan(DType::BF16));
        let links = Link::through_host(&Gpu::open().unwrap(), ranks);
        Reference { exact, rounded: on_cpu(&script, &plan) }.check(
            &on_gpus(links, &plan, &target, LaunchOptions::default()),
            &format!("{style:?} on {ranks} ranks of {target}"),
        );
    }
}

/// Takes as many ranks as there are GPUs for. A single one still has every collective, and so calls NCCL.
#[test]
#[ignore = "needs a GPU, and NCCL"]
fn nccl_gives_the_same_bits_inside_graphs_and_outside() {
    let (script, target, decoder) = (Script::short(), targets()[0], decoder(Style::Biased));
    let reference = Reference::interpreted(&script, |dtype| decoder.trace(dtype), DType::BF16);
    let ranks = [4, 2].into_iter().find(|&ranks| Gpu::require(ranks).is_ok()).unwrap_or(1);
    let plan = plan(&shard(&decoder.trace(DType::BF16), ranks).unwrap(), target, Script::short_buckets());
    assert!(plan.kernels.iter().any(|kernel| kernel.exchange().is_some()));
    let [captured, eager] = [true, false].map(|graphs| {
        let links = Link::over_nccl(Gpu::open_several(ranks).unwrap()).unwrap();
        on_gpus(links, &plan, &target, LaunchOptions { graphs, ..LaunchOptions::default() })
    });
    reference.check(&captured, &format!("{ranks} ranks"));
    assert!(captured == eager);
}
