//! Generated kernels, compiled but not run.

use std::sync::LazyLock;

use ingot_codegen::{BEST, Builder, Nvrtc, generate};
use ingot_ir::{Bucket, DType, Plan, Target};
use ingot_models::{CONFIG_FILE, Config};
use ingot_passes::default_buckets;
use itertools::Itertools;
use serde_json::json;

use crate::models::{Decoder, Style};
use crate::plans::{hopper, plan, varied_target};
use crate::random;

pub static NVRTC: LazyLock<Nvrtc> =
    LazyLock::new(|| Nvrtc::find(&ingot_runtime::artifact::cache_dir()).unwrap());

/// The largest figure that comes before `unit` in ptxas's report.
fn reported(log: &str, unit: &str) -> usize {
    let figure = |(at, _)| log[..at].split_whitespace().next_back()?.parse().ok();
    log.match_indices(unit).filter_map(figure).max().unwrap_or(0)
}

#[test]
fn every_target_compiles_within_its_shared_memory_and_without_spills() {
    for (target, style) in Target::GPUS
        .into_iter()
        .zip([Style::Gated, Style::Biased, Style::Gated, Style::HeadNorms].into_iter().cycle())
    {
        let dtype = if target.sm == Some(86) { DType::F16 } else { DType::BF16 };
        let buckets = vec![Bucket::decode(1), Bucket::mixed(2048, 64)];
        assert_compiles_cleanly(&plan(&Decoder::large(style, 1).trace(dtype), target, buckets), target);
    }
}

/// A layer of each at its published widths, on a card of each kind of main loop.
#[test]
fn so_do_quantised_models_mixtures_and_other_head_sizes() {
    let fp8 = json!({"quant_method": "fp8", "activation_scheme": "static"});
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    for (target, fp8_cache, config) in [
        ("sm_90", true, json!({"model_type": "mistral", "quantization_config": fp8})),
        ("sm_89", false, json!({"model_type": "phi3", "quantization_config": fp8})),
        ("sm_80", true, json!({"model_type": "gemma3_text", "quantization_config": {"quant_method": "awq"}})),
        ("sm_86", false, json!({"model_type": "gemma3_text"})),
        (
            "sm_90",
            false,
            json!({"model_type": "gemma3_text", "quantization_config": {"quant_method": "gptq"}}),
        ),
        ("sm_90", false, json!({"model_type": "qwen3_moe", "head_dim": 80})),
        ("sm_90", false, json!({"model_type": "mixtral", "quantization_config": blocks})),
        ("sm_90", false, json!({"model_type": "qwen3", "quantization_config": blocks})),
    ] {
        let mut config = one_layer(&config);
        config.quantisation.fp8_cache = fp8_cache;
        let (target, buckets) = (target.parse().unwrap(), vec![Bucket::decode(4), Bucket::mixed(2048, 64)]);
        assert_compiles_cleanly(&plan(&config.trace(DType::BF16).unwrap(), target, buckets), target);
    }
}

#[test]
fn fp8_matmuls_have_tiles_when_pruned_to_a_few_rows() {
    let fp8 = |key: &str, value| json!({"model_type": "llama", "quantization_config": {"quant_method": "fp8", key: value}});
    let schemes = ["static", "dynamic"].map(|scheme| fp8("activation_scheme", json!(scheme)));
    let configs = schemes.into_iter().chain([fp8("weight_block_size", json!([128, 128]))]);
    for (config, target, outputs) in itertools::iproduct!(configs, ["sm_89", "sm_90"], [1, 8]) {
        let (module, target) = (one_layer(&config).trace(DType::BF16).unwrap(), target.parse().unwrap());
        let generated = generate(&plan(&module, target, vec![Bucket::mixed(2048, outputs)]), &target, BEST);
        assert_eq!(generated.err().map(|error| error.to_string()), None, "{config} on {target}");
    }
}

fn one_layer(config: &serde_json::Value) -> Config {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(CONFIG_FILE), config.to_string()).unwrap();
    Config { num_hidden_layers: 1, ..Config::read(&folder).unwrap() }
}

pub fn assert_compiles_cleanly(plan: &Plan, target: Target) {
    let generated = generate(plan, &target, BEST).unwrap();
    let (sources, mut builder) =
        (generated.sources.clone(), Builder::new(&NVRTC, target.sm.unwrap()).with_reports());
    let code = builder.build(vec![generated]).unwrap().remove(0);
    let kernels = code.schedules.iter().flat_map(|schedule| schedule.kernels.values().flatten());
    assert!(kernels.map(|launch| launch.registers).all(|count| count.is_some()), "{target}");
    for launch in code
        .schedules
        .iter()
        .flat_map(|schedule| schedule.kernels.values().flatten().chain(&schedule.sampling))
    {
        let log = builder.report(&sources[launch.cubin]).unwrap();
        assert!(reported(log, "registers") > 0, "{log}");
        assert!(
            launch.registers.is_none_or(|count| count == reported(log, "registers")),
            "{launch:?}\n{log}"
        );
        assert!(
            launch.shared_bytes + reported(log, "bytes smem") <= target.shared_bytes,
            "{target}: {launch:?}\n{log}"
        );
        let call = sources[launch.cubin].lines().nth_back(1).unwrap();
        assert!(reported(log, "bytes spill") == 0 && !log.contains("serialized"), "{target}: {call}\n{log}");
    }
}

#[test]
fn every_default_bucket_has_a_tiling_on_every_target() {
    for (target, style) in Target::GPUS.into_iter().cartesian_product(Decoder::STYLES) {
        let plan =
            plan(&Decoder::large(style, 2).trace(DType::BF16), target, default_buckets(&target, 16384, 1024));
        let code = generate(&plan, &target, BEST).unwrap().code;
        let launches = code.schedules.iter().flat_map(|schedule| schedule.kernels.values().flatten());
        assert!(launches.map(|launch| launch.shared_bytes).max().unwrap() < target.shared_bytes, "{target}");
    }
}

#[test]
fn random_models_compile_to_the_same_bytes_twice() {
    for seed in 0..2 {
        let target = varied_target(hopper(), seed);
        let compile = || {
            let plan = plan(&random::model(seed, DType::BF16), target, vec![Bucket::decode(4)]);
            ingot_codegen::compile(&plan, &target, &NVRTC).unwrap()
        };
        assert!(compile() == compile());
    }
}

#[test]
fn what_a_gpu_cannot_run_is_refused_by_name() {
    let refusal = |decoder: Decoder, dtype| {
        let plan = plan(&decoder.trace(dtype), hopper(), vec![Bucket::decode(1)]);
        generate(&plan, &hopper(), BEST).err().unwrap().to_string()
    };
    let decoder = Decoder::small(Style::Gated);
    assert!(refusal(decoder, DType::F32).contains("float32"));
    assert!(
        refusal(Decoder { head: 48, ..decoder }, DType::BF16)
            .contains("head sizes [64, 80, 96, 128, 256], not 48")
    );
    assert!(refusal(Decoder { inner: 100, ..decoder }, DType::BF16).contains("multiple of 8"));
}
