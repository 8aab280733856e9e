//! The options that choose, compile and load a model. Those that vLLM has keep its spelling.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use ingot_ir::DType;
use ingot_models::Family;
use ingot_passes::Pass;

use crate::SpeculativeConfig;

const GPU_MEMORY_UTILIZATION: f64 = 0.9;

/// Which model to compile, and the choices that are compiled into it.
#[derive(Args, Clone, Debug, Default)]
pub struct CompileOptions {
    /// A Hugging Face Hub id, a folder, or a FILE.ingot
    pub model: String,
    /// The Hub id or folder of an artifact's weights [default: the model that it was compiled from]
    #[arg(long, value_name = "MODEL")]
    pub weights: Option<String>,
    /// The branch, tag or commit of a Hub model [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// Where to keep Hub downloads [default: the Hugging Face cache]
    #[arg(long, value_name = "FOLDER")]
    pub download_dir: Option<PathBuf>,
    /// The type of weights and activations
    #[arg(long, value_enum, default_value_t)]
    pub dtype: Precision,
    /// `fp8` quantises a checkpoint as it loads. One that is already quantised needs no flag
    #[arg(long, value_name = "METHOD")]
    pub quantization: Option<String>,
    /// The type of the KV cache
    #[arg(long, value_enum, default_value_t)]
    pub kv_cache_dtype: CacheType,
    /// Give each request the same bits whatever else is in its steps, at some cost in speed
    #[arg(long)]
    pub batch_invariant: bool,
    /// How many GPUs, or groups of CPU threads, share the model [default: 1]
    #[arg(long, value_name = "N")]
    pub tensor_parallel_size: Option<usize>,
    /// The most tokens in one step [default: by target, from 512 to 8192]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    pub max_num_batched_tokens: Option<usize>,
    /// The most sequences in one step [default: by target, from 128 to 1024]
    #[arg(long, value_name = "N")]
    pub max_num_seqs: Option<usize>,
    /// The batch sizes that get decode kernels and CUDA graphs of their own
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',')]
    pub cudagraph_capture_sizes: Vec<usize>,
    /// Switch a pass off, to find a fault: canonicalise, merge, rewrite, prune, fuse or memory
    #[arg(long, value_name = "PASS", value_delimiter = ',')]
    pub without: Vec<Pass>,
    /// Architectures of the caller's own, which come before Ingot's
    #[arg(skip)]
    pub families: Vec<&'static Family>,
}

/// Which model to run, and how.
#[derive(Args, Clone, Debug)]
pub struct ModelOptions {
    #[command(flatten)]
    pub compile: CompileOptions,
    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    pub device: Device,
    /// Where weight values come from
    #[arg(long, value_enum, default_value_t)]
    pub load_format: LoadFormat,
    /// The most tokens in one sequence, such as 4096 or 32K [default: the model's limit]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    pub max_model_len: Option<usize>,
    /// The share of the GPU's memory that weights, activations and the KV cache may take
    #[arg(long, value_name = "SHARE", default_value_t = GPU_MEMORY_UTILIZATION)]
    pub gpu_memory_utilization: f64,
    /// The exact size of the KV cache, such as 8G; overrides --gpu-memory-utilization
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub kv_cache_memory_bytes: Option<usize>,
    /// Check guesses at several tokens in each step, as in {"method": "ngram", "num_speculative_tokens": 8}
    #[arg(long, value_name = "JSON")]
    pub speculative_config: Option<SpeculativeConfig>,
    /// Launch kernels one by one, without CUDA graphs
    #[arg(long)]
    pub enforce_eager: bool,
    /// Start each kernel only after the one before it has ended. Results are the same, only slower
    #[arg(long)]
    pub no_dependent_launch: bool,
    /// Fill the KV cache and activations with NaN at start, so that a read of unwritten memory shows
    #[arg(long)]
    pub poison_memory: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// The config's type, or bfloat16 in place of float32 on a GPU
    #[default]
    Auto,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// An artifact's own; otherwise that of --dtype
    #[default]
    Auto,
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// An artifact's own target; otherwise the GPU if there is one
    #[default]
    Auto,
    Cpu,
    Cuda,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoadFormat {
    /// The checkpoint's files
    #[default]
    #[value(alias = "safetensors")]
    Auto,
    /// Random values, for timing
    Dummy,
}

impl CompileOptions {
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// Another model that this one needs, which is downloaded to the same place and read with the same families.
    pub(crate) fn beside(&self, model: &str) -> Self {
        Self { download_dir: self.download_dir.clone(), families: self.families.clone(), ..Self::new(model) }
    }
}

impl ModelOptions {
    pub fn new(model: impl Into<String>) -> Self {
        Self { compile: CompileOptions::new(model), ..Self::default() }
    }
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            compile: CompileOptions::default(),
            device: Device::Auto,
            load_format: LoadFormat::Auto,
            max_model_len: None,
            gpu_memory_utilization: GPU_MEMORY_UTILIZATION,
            kv_cache_memory_bytes: None,
            speculative_config: None,
            enforce_eager: false,
            no_dependent_launch: false,
            poison_memory: false,
        }
    }
}

impl Precision {
    /// `None` leaves the choice to the model.
    pub fn dtype(self) -> Option<DType> {
        match self {
            Self::Auto => None,
            Self::Bfloat16 => Some(DType::BF16),
            Self::Float16 => Some(DType::F16),
            Self::Float32 => Some(DType::F32),
        }
    }
}

/// As in vLLM, a small suffix is a power of 1000 and a capital one a power of 1024.
pub fn parse_size(text: &str) -> Result<usize> {
    const UNITS: [(char, f64); 6] =
        [('k', 1e3), ('m', 1e6), ('g', 1e9), ('K', 1024.0), ('M', 1048576.0), ('G', 1073741824.0)];
    let suffixed = UNITS.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (number, unit) = suffixed.unwrap_or((text, 1.0));
    let size =
        number.parse::<f64>().ok().context("expected a number, which may end in k, m, g, K, M or G")? * unit;
    ensure!(size >= 1.0 && size.is_finite(), "it must be at least 1");
    Ok(size.round() as usize)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_take_decimal_and_binary_suffixes() {
        for (text, size) in
            [("4096", 4096), ("32k", 32_000), ("32K", 32_768), ("25.6k", 25_600), ("8G", 8 << 30)]
        {
            assert_eq!(parse_size(text).unwrap(), size, "{text}");
        }
        for text in ["", "0", "-1", "K", "8GB", "nan", "inf"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
