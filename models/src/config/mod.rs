//! A checkpoint's `config.json`, checked and with its family's defaults filled in.

mod fields;
mod rope;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::{DType, Module};
use serde::Serialize;

use crate::families::{self, Family};
use crate::read_json;
use fields::Fields;
pub use rope::{Llama3Scaling, Rope};

pub const CONFIG_FILE: &str = "config.json";

/// Token ids and positions must be exact in f32.
const MAX_EXTENT: usize = 1 << 24;

/// Bounds the counts of layers and heads and a head's width, far above any published model's.
const MAX_COUNT: usize = 1 << 10;

/// What Ingot reads from a config. Two checkpoints compute the same function if these serialise alike.
#[derive(Clone, Debug, Serialize)]
pub struct Config {
    #[serde(rename = "architecture")]
    pub family: &'static Family,
    pub num_hidden_layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub vocab_size: usize,
    pub rms_norm_eps: f32,
    pub rope: Rope,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
    /// The most tokens in one sequence.
    #[serde(skip)]
    pub context: usize,
    /// The type that the authors chose to run in. Tensors may be stored in another.
    #[serde(skip)]
    pub dtype: Option<DType>,
}

impl Config {
    /// Reads the config in `folder`, and refuses by name whatever Ingot would not compute faithfully.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(CONFIG_FILE);
        Self::parse(read_json(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The model's graph, computing in `dtype`. It names weights, and reads none.
    pub fn trace(&self, dtype: DType) -> Result<Module> {
        families::trace(self, dtype)
    }

    fn parse(fields: Fields) -> Result<Self> {
        let family = family(&fields)?;
        let fields = fields.with_defaults(&(family.defaults)());
        refuse_quantisation(&fields)?;
        fields.only("hidden_act", "silu".to_owned())?;
        fields.only("is_causal", true)?;

        let hidden_size = fields.count("hidden_size", MAX_EXTENT)?;
        let heads = fields.count("num_attention_heads", MAX_COUNT)?;
        let kv_heads = fields.count_or("num_key_value_heads", MAX_COUNT, heads)?;
        let head_dim = fields.count_or("head_dim", MAX_COUNT, hidden_size / heads)?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`num_key_value_heads` is {kv_heads}, which does not divide the {heads} attention heads"
        );
        ensure!(head_dim > 0 && head_dim.is_multiple_of(2), "`head_dim` is {head_dim}, but RoPE turns pairs");

        let config = Self {
            family,
            num_hidden_layers: fields.count("num_hidden_layers", MAX_COUNT)?,
            hidden_size,
            intermediate_size: fields.count("intermediate_size", MAX_EXTENT)?,
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            vocab_size: fields.count("vocab_size", MAX_EXTENT)?,
            rms_norm_eps: fields.positive("rms_norm_eps")?,
            rope: Rope::parse(&fields)?,
            attention_bias: fields.flag("attention_bias")?,
            mlp_bias: fields.flag("mlp_bias")?,
            tie_word_embeddings: fields.flag("tie_word_embeddings")?,
            context: fields.count("max_position_embeddings", usize::MAX)?.min(MAX_EXTENT),
            dtype: dtype(&fields)?,
        };
        config.refuse_windows(&fields)?;
        Ok(config)
    }

    fn refuse_windows(&self, fields: &Fields) -> Result<()> {
        let layer_types: Option<Vec<String>> = fields.get("layer_types")?;
        let is_known = |kind: &&String| ["full_attention", "sliding_attention"].contains(&kind.as_str());
        if let Some(unknown) = layer_types.iter().flatten().find(|kind| !is_known(kind)) {
            bail!("`layer_types` has `{unknown}`, which is not supported");
        }
        let some_layer_slides = match layer_types {
            Some(types) => types.iter().any(|kind| kind == "sliding_attention"),
            None => self.num_hidden_layers > fields.get("max_window_layers")?.unwrap_or(0),
        };
        let is_on = some_layer_slides && fields.get("use_sliding_window")? != Some(false);
        match fields.get::<usize>("sliding_window")? {
            Some(window) if is_on && window < self.context => {
                bail!("`sliding_window` is {window}, but sliding-window attention is not supported")
            }
            _ => Ok(()),
        }
    }
}

fn family(fields: &Fields) -> Result<&'static Family> {
    let architectures: Vec<String> = fields.get("architectures")?.unwrap_or_default();
    match architectures.first() {
        Some(architecture) => Family::named(architecture),
        None => Family::named(&fields.require::<String>("model_type")?),
    }
}

fn dtype(fields: &Fields) -> Result<Option<DType>> {
    Ok(match fields.first::<String>(&["dtype", "torch_dtype"])?.as_deref() {
        None => None,
        Some("bfloat16") => Some(DType::BF16),
        Some("float16") => Some(DType::F16),
        Some("float32") => Some(DType::F32),
        Some(other) => bail!("dtype `{other}` is not supported; the types are bfloat16, float16 and float32"),
    })
}

fn refuse_quantisation(fields: &Fields) -> Result<()> {
    for key in ["quantization_config", "compression_config"] {
        if let Some(quantisation) = fields.get::<Fields>(key)? {
            let method = quantisation.get("quant_method")?.unwrap_or("an unnamed method".to_owned());
            bail!("`{key}` asks for {method}, but quantised checkpoints are not supported");
        }
    }
    Ok(())
}
