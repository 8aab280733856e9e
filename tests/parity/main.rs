//! Logprobs against transformers, for every plan and executor.
//!
//! This binary can be copied to a machine with a GPU and run there from the repository's root. If that
//! machine cannot reach the Hub, `INGOT_TEST_SMOLLM2` and `INGOT_TEST_GPT2` name folders with those models.

mod driver;
mod fusion;
#[path = "../../examples/olmo2/family.rs"]
mod own_family;
mod parallel;
mod reference;

use std::env;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use ingot::codegen::Nvrtc;
use ingot::ir::launch::DeviceCode;
use ingot::ir::plan::PAGE_TOKENS;
use ingot::ir::{Bucket, DType, Plan, Target};
use ingot::models::{Config, Weights};
use ingot::passes::Options;
use ingot::runtime::cpu::CpuExecutor;
use ingot::runtime::cuda::{CudaExecutor, Gpu, LaunchOptions};
use ingot::runtime::step::{Executor, PoolOptions};

use driver::Driver;
use reference::Reference;

static SMOLLM2: LazyLock<PathBuf> =
    LazyLock::new(|| trained("INGOT_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct"));
static GPT2: LazyLock<PathBuf> = LazyLock::new(|| trained("INGOT_TEST_GPT2", "openai-community/gpt2"));

fn trained(variable: &str, id: &str) -> PathBuf {
    ingot::download(&env::var(variable).unwrap_or(id.to_owned())).unwrap()
}

/// Gemma 3 refuses f16, and GPT-2's real weights are slow enough to try in one type.
fn half_types(model: &str) -> impl Iterator<Item = DType> {
    let count = if ["tiny-gemma3", "gpt2"].contains(&model) { 1 } else { 2 };
    [DType::BF16, DType::F16].into_iter().take(count)
}

struct Case {
    label: String,
    dtype: DType,
    target: Target,
    plan: Plan,
    weights: Arc<Weights>,
    reference: Reference,
}

impl Case {
    fn new(model: &str, target: &str, dtype: DType) -> Self {
        Self::sharded(model, target, dtype, 1)
    }

    fn sharded(model: &str, target: &str, dtype: DType, ranks: usize) -> Self {
        // What follows a plus is quantised by option.
        let (checkpoint, option) = model.split_once('+').unwrap_or((model, ""));
        let folder = match checkpoint {
            "smollm2" => SMOLLM2.clone(),
            "gpt2" => GPT2.clone(),
            _ => ["tests/fixtures", checkpoint].iter().collect(),
        };
        let target: Target = target.parse().unwrap();
        let decode = [1, 2, 4, 8, 16, 32, 64].map(Bucket::decode).into_iter();
        let mixed = [16, 64, 128, 256, 1024].map(|tokens| Bucket::mixed(tokens, 128));
        let options = Options { ranks, ..Options::new(target, decode.chain(mixed).collect()) };
        let mut config = Config::read_with(&folder, &[&own_family::OLMO2]).unwrap();
        // Only the 16-bit types have a peer with an FP8 cache.
        config.quantisation.fp8_cache = option == "cache" && dtype != DType::F32;
        if option == "fp8" {
            config.quantisation.fp8_on_load();
        }
        let module = config.trace(dtype).unwrap();
        let plan = ingot::passes::compile(&module, &options).unwrap();
        assert_eq!(plan.ranks(), ranks);
        let weights = Arc::new(Weights::open(&folder).unwrap());
        weights.check(&plan.weights).unwrap();
        let label = format!("{model} in {dtype} for {target}");
        Self { label, dtype, target, plan, weights, reference: Reference::read(model) }
    }

    fn pool(&self) -> PoolOptions {
        let lengths = self.reference.sequences.iter().map(|sequence| sequence.tokens.len());
        // Every sequence runs twice, and the greedy one is shorter than two pages.
        let pages = 2 * lengths.clone().map(|tokens| tokens.div_ceil(PAGE_TOKENS)).sum::<usize>() + 2;
        let bytes = Some(pages * self.plan.page_bytes());
        PoolOptions { context: lengths.max().unwrap(), bytes, gpu_memory_utilization: 0.9, poison: true }
    }

    fn check_on_cpu(&self) {
        self.check(CpuExecutor::new(self.plan.clone(), self.weights.clone(), self.pool()).unwrap());
    }

    /// The target's kernels, built for whichever GPU there is.
    fn kernels(&self) -> (Gpu, DeviceCode) {
        let (gpu, nvrtc) = (Gpu::open().unwrap(), Nvrtc::find(&ingot::cache_dir()).unwrap());
        let sm = gpu.target().unwrap().sm.unwrap();
        (gpu, ingot::codegen::compile_as(&self.plan, &self.target, sm, &nvrtc).unwrap())
    }

    fn check_on_gpu(&self) {
        let ((gpu, code), launch) = (self.kernels(), LaunchOptions::default());
        self.check(CudaExecutor::new(gpu, &self.plan, &code, &self.weights, self.pool(), launch).unwrap());
    }

    fn check(&self, executor: impl Executor + 'static) {
        let Self { label, dtype, reference, .. } = self;
        let mut driver = Driver::new(Box::new(executor));
        reference.assert_within_bounds(
            &format!("{label}, prefill"),
            *dtype,
            &driver.prefill_errors(&reference.sequences),
        );
        reference.assert_within_bounds(
            &format!("{label}, decode"),
            *dtype,
            &driver.decode_errors(&reference.sequences),
        );
        if *dtype == DType::F32 {
            assert_eq!(driver.greedy(&reference.greedy), reference.greedy.tokens, "{label}, greedy");
        }
    }
}

/// The tests take turns, so that a fault on the GPU is reported by the one that caused it.
static GPU: Mutex<()> = Mutex::new(());

fn check_on_gpu(model: &str, target: &str) {
    let _turn = GPU.lock();
    half_types(model).for_each(|dtype| Case::new(model, target, dtype).check_on_gpu());
}

/// Its kernels differ from sm_80's in multiplying FP8, and in having less shared memory.
#[test]
#[ignore = "needs a GPU"]
fn sm_89_kernels() {
    for model in ["tiny-fp8-static+cache", "tiny-fp8-dynamic"] {
        check_on_gpu(model, "sm_89");
    }
}

macro_rules! parity {
    ($($module:ident $model:literal),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn cpu_plan_in_f32() {
                Case::new($model, "cpu", DType::F32).check_on_cpu();
            }

            #[test]
            fn cpu_plan_in_16_bits() {
                half_types($model).for_each(|dtype| Case::new($model, "cpu", dtype).check_on_cpu());
            }

            #[test]
            fn sm_90_plan_on_the_cpu() {
                half_types($model).for_each(|dtype| Case::new($model, "sm_90", dtype).check_on_cpu());
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn sm_90_kernels() {
                check_on_gpu($model, "sm_90");
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn sm_80_kernels() {
                check_on_gpu($model, "sm_80");
            }
        }
    )*};
}

parity!(
    tiny_llama "tiny-llama",
    tiny_llama_biased "tiny-llama-biased",
    tiny_qwen2 "tiny-qwen2",
    tiny_qwen3 "tiny-qwen3",
    tiny_mistral "tiny-mistral",
    tiny_phi3 "tiny-phi3",
    tiny_gemma3 "tiny-gemma3",
    tiny_gpt2 "tiny-gpt2",
    tiny_opt "tiny-opt",
    tiny_opt_post_norm "tiny-opt-post-norm",
    tiny_olmo2 "tiny-olmo2",
    tiny_mixtral "tiny-mixtral",
    tiny_mixtral_fp8 "tiny-mixtral-fp8",
    tiny_qwen3_moe "tiny-qwen3-moe",
    tiny_qwen3_moe_fp8 "tiny-qwen3-moe-fp8",
    tiny_fp8_static "tiny-fp8-static",
    tiny_fp8_cache "tiny-fp8-static+cache",
    tiny_fp8_dynamic "tiny-fp8-dynamic",
    tiny_fp8_blocks "tiny-fp8-blocks",
    tiny_fp8_on_load "tiny-llama+fp8",
    tiny_awq "tiny-awq",
    tiny_gptq "tiny-gptq",
    tiny_w4a16 "tiny-w4a16",
    smollm2 "smollm2",
    gpt2 "gpt2"
);
