//! Settles the options that are compiled in: from flags and defaults, or against an existing artifact.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::{Bucket, DType, Numerics, Phase, Target};
use ingot_models::Config;
use ingot_passes::Pass;
use ingot_runtime::artifact::Settings;
use itertools::Itertools;

use crate::{CacheType, CompileOptions};

pub const MAX_STEP_TOKENS: usize = 1 << 16;

/// What `config` compiles with when no flag says otherwise.
pub fn defaults(config: &Config, target: &Target) -> Settings {
    let (max_num_batched_tokens, max_num_seqs) = match target.sm {
        None => (512, 128),
        Some(90 | 100) => (8192, 1024),
        Some(_) => (2048, 256),
    };
    let dtype = match config.dtype.unwrap_or(DType::F32) {
        DType::F32 if target.sm.is_some() => DType::BF16,
        dtype => dtype,
    };
    Settings {
        target: target.to_string(),
        dtype,
        max_num_batched_tokens,
        max_num_seqs,
        cudagraph_capture_sizes: Vec::new(),
        mixed_sizes: Vec::new(),
        without: BTreeSet::new(),
        tuned: BTreeMap::new(),
        fp8_on_load: false,
        fp8_cache: false,
        numerics: Numerics::Fast,
        tensor_parallel_size: 1,
    }
}

/// `base` for a target. Its tuning suits only the one that it was measured on.
pub fn with_target(base: Settings, target: &Target) -> Settings {
    let target = target.to_string();
    if base.target == target { base } else { Settings { target, tuned: BTreeMap::new(), ..base } }
}

/// `base` with the flags that were given. A limit that was not given makes room for one that was.
pub fn with_flags(base: &Settings, flags: &CompileOptions) -> Settings {
    let tokens = flags.max_num_batched_tokens;
    let tokens = tokens.unwrap_or(base.max_num_batched_tokens.max(flags.max_num_seqs.unwrap_or(0)));
    let sequences = flags.max_num_seqs.unwrap_or(base.max_num_seqs.min(tokens));
    let capped =
        |sizes: &[usize], cap: usize| sizes.iter().map(|&size| size.min(cap)).sorted().dedup().collect();
    let cudagraph_capture_sizes = match &flags.cudagraph_capture_sizes[..] {
        [] => capped(&base.cudagraph_capture_sizes, sequences),
        given => capped(given, usize::MAX),
    };
    let without = match &flags.without[..] {
        [] => base.without.clone(),
        given => given.iter().map(Pass::to_string).collect(),
    };
    Settings {
        target: base.target.clone(),
        dtype: flags.dtype.dtype().unwrap_or(base.dtype),
        max_num_batched_tokens: tokens,
        max_num_seqs: sequences,
        cudagraph_capture_sizes,
        mixed_sizes: capped(&base.mixed_sizes, tokens),
        without,
        tuned: base.tuned.clone(),
        fp8_on_load: base.fp8_on_load,
        fp8_cache: base.fp8_cache,
        numerics: if flags.batch_invariant { Numerics::BatchInvariant } else { base.numerics },
        tensor_parallel_size: flags.tensor_parallel_size.unwrap_or(base.tensor_parallel_size),
    }
}

/// Applies `--quantization` and `--kv-cache-dtype` to a config, as the flags or an artifact's settings have them.
pub fn quantise(config: &mut Config, flags: &CompileOptions, compiled: Option<&Settings>) -> Result<()> {
    // vLLM also names methods by their kernels.
    let asked = flags
        .quantization
        .as_deref()
        .filter(|&method| method != "None")
        .map(|method| method.trim_end_matches("_marlin"));
    let quantisation = &mut config.quantisation;
    match (asked, quantisation.method.as_deref()) {
        (Some("moe_wna16"), Some("awq" | "gptq")) => {}
        (Some(asked), Some(own)) => {
            ensure!(asked == own, "--quantization is {asked}, but the checkpoint's is {own}")
        }
        (Some("fp8"), None) => quantisation.fp8_on_load(),
        (Some(asked), None) => {
            bail!("--quantization {asked} needs a checkpoint that has it; only fp8 is applied on load")
        }
        (None, None) if compiled.is_some_and(|settings| settings.fp8_on_load) => quantisation.fp8_on_load(),
        (None, _) => {}
    }
    quantisation.fp8_cache =
        flags.kv_cache_dtype == CacheType::Fp8 || compiled.is_some_and(|settings| settings.fp8_cache);
    Ok(())
}

/// `settings` with a record of what [`quantise`] did to this config.
pub fn with_quantisation(settings: Settings, Config { quantisation, .. }: &Config) -> Settings {
    let fp8_on_load = quantisation.has_weights() && quantisation.method.is_none();
    Settings { fp8_on_load, fp8_cache: quantisation.fp8_cache, ..settings }
}

/// Refuses, by name, a flag that asks for something other than what an artifact was compiled with.
pub fn refuse_conflicts(compiled: &Settings, flags: &CompileOptions, config: &Config) -> Result<()> {
    fn agree<T: PartialEq + Debug>(flag: &str, given: Option<T>, compiled: T) -> Result<()> {
        match given {
            Some(given) if given != compiled => {
                bail!(
                    "--{flag} is {given:?}, but the artifact has {compiled:?} compiled in; drop the flag or compile again"
                )
            }
            _ => Ok(()),
        }
    }
    let Settings { cudagraph_capture_sizes: sizes, without, .. } = with_flags(compiled, flags);
    agree("dtype", flags.dtype.dtype(), compiled.dtype)?;
    agree("max-num-batched-tokens", flags.max_num_batched_tokens, compiled.max_num_batched_tokens)?;
    agree("max-num-seqs", flags.max_num_seqs, compiled.max_num_seqs)?;
    agree("tensor-parallel-size", flags.tensor_parallel_size, compiled.tensor_parallel_size)?;
    let asked = with_quantisation(compiled.clone(), config);
    let (name, cache) =
        (|is_fp8| if is_fp8 { "fp8" } else { "None" }, |is_fp8| if is_fp8 { "fp8" } else { "auto" });
    agree("quantization", Some(name(asked.fp8_on_load)), name(compiled.fp8_on_load))?;
    agree("kv-cache-dtype", Some(cache(asked.fp8_cache)), cache(compiled.fp8_cache))?;
    agree(
        "batch-invariant",
        flags.batch_invariant.then_some(true),
        compiled.numerics == Numerics::BatchInvariant,
    )?;
    agree("without", Some(&without), &compiled.without)?;
    agree("cudagraph-capture-sizes", Some(&sizes), &compiled.cudagraph_capture_sizes)
}

/// What the passes make of these settings.
pub fn pass_options(settings: &Settings) -> Result<ingot_passes::Options> {
    let &Settings { max_num_batched_tokens: tokens, max_num_seqs: sequences, .. } = settings;
    let target: Target = settings.target.parse()?;
    ensure!(
        target.sm.is_none() || settings.dtype != DType::F32,
        "--dtype float32 runs only on the CPU; on {target} the types are bfloat16 and float16"
    );
    ensure!(
        (1..=tokens.min(MAX_STEP_TOKENS)).contains(&sequences),
        "--max-num-seqs is {sequences}, but must be from 1 to --max-num-batched-tokens ({})",
        tokens.min(MAX_STEP_TOKENS)
    );
    ensure!(
        tokens <= MAX_STEP_TOKENS,
        "--max-num-batched-tokens is {tokens}, but can be at most {MAX_STEP_TOKENS}"
    );

    let mut buckets = ingot_passes::default_buckets(&target, tokens, sequences);
    let sizes = &settings.cudagraph_capture_sizes;
    if let Some(size) = sizes.iter().find(|size| !(1..=sequences).contains(size)) {
        bail!(
            "--cudagraph-capture-sizes has {size}, but each must be from 1 to --max-num-seqs ({sequences})"
        );
    }
    if !sizes.is_empty() {
        buckets.retain(|bucket| bucket.phase == Phase::Mixed);
        buckets.splice(..0, sizes.iter().copied().map(Bucket::decode));
    }
    if !settings.mixed_sizes.is_empty() {
        let smaller = settings.mixed_sizes.iter().copied().filter(|&size| size < tokens);
        buckets.retain(|bucket| bucket.phase == Phase::Decode);
        buckets.extend(smaller.chain([tokens]).map(|size| Bucket::mixed(size, sequences)));
    }
    Ok(ingot_passes::Options {
        target,
        variants: Vec::new(),
        buckets,
        numerics: settings.numerics,
        ranks: settings.tensor_parallel_size,
    })
}

pub fn passes_off(settings: &Settings) -> Result<Vec<Pass>> {
    let pass = |name: &String| name.parse().ok().with_context(|| format!("there is no pass `{name}`"));
    settings.without.iter().map(pass).collect()
}
