//! The same checkpoints, shared among ranks.

use ingot::ir::DType;
use ingot::runtime::cpu::CpuExecutor;
use ingot::runtime::cuda::{CudaExecutor, LaunchOptions, Link};

use crate::{Case, GPU};

const PLAIN: [&str; 13] = [
    "tiny-llama",
    "tiny-llama-biased",
    "tiny-qwen2",
    "tiny-qwen3",
    "tiny-mistral",
    "tiny-phi3",
    "tiny-gemma3",
    "tiny-gpt2",
    "tiny-opt",
    "tiny-opt-post-norm",
    "tiny-olmo2",
    "tiny-mixtral",
    "tiny-qwen3-moe",
];
/// The groups of tiny-awq and tiny-fp8-blocks do not divide.
const QUANTISED: [&str; 8] = [
    "tiny-mixtral-fp8",
    "tiny-qwen3-moe-fp8",
    "tiny-fp8-static",
    "tiny-fp8-static+cache",
    "tiny-fp8-dynamic",
    "tiny-llama+fp8",
    "tiny-gptq",
    "tiny-w4a16",
];

fn check_on_cpu(model: &str, ranks: usize) {
    for (target, dtype) in [("cpu", DType::F32), ("sm_90", DType::BF16)] {
        let case = Case::sharded(model, target, dtype, ranks);
        case.check(CpuExecutor::ranks(&case.plan, &case.weights, case.pool()).unwrap());
    }
}

#[test]
fn every_family_on_two_ranks() {
    PLAIN.into_iter().for_each(|model| check_on_cpu(model, 2));
}

#[test]
fn quantised_checkpoints_on_two_ranks() {
    QUANTISED.into_iter().for_each(|model| check_on_cpu(model, 2));
}

#[test]
fn more_ranks_than_cached_heads() {
    check_on_cpu("tiny-llama", 4);
}

#[test]
#[ignore = "needs a GPU"]
fn two_ranks_on_one_gpu() {
    let _turn = GPU.lock();
    for model in ["tiny-gpt2", "tiny-qwen3-moe", "tiny-fp8-dynamic", "tiny-gptq", "tiny-w4a16"] {
        let case = Case::sharded(model, "sm_90", DType::BF16, 2);
        let (gpu, code) = case.kernels();
        let (links, launch) = (Link::through_host(&gpu, 2), LaunchOptions::default());
        case.check(
            CudaExecutor::ranks(links, &case.plan, &code, &case.weights, case.pool(), launch).unwrap(),
        );
    }
}
