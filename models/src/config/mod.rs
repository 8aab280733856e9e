//! A checkpoint's `config.json`, checked and with its family's defaults filled in.

mod activation;
mod fields;
mod modules;
mod quantisation;
#[cfg(test)]
mod quantisation_tests;
mod rope;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use ingot_ir::{DType, Module, Node, Op, Tracer};
use serde::Serialize;
use serde_json::Value;

use crate::{Family, Scope, read_json};
pub use activation::Activation;
pub use fields::Fields;
pub use quantisation::Quantisation;
pub(crate) use quantisation::{Activations, Int4Format, Scheme, Storage};
pub use rope::Rope;

pub const CONFIG_FILE: &str = "config.json";

/// Token ids and positions must be exact in f32.
pub(crate) const MAX_EXTENT: usize = 1 << 24;

/// Bounds the counts of layers, heads and experts and a head's width, far above any published model's.
pub(crate) const MAX_COUNT: usize = 1 << 10;

/// What families have in common, under Llama's names for it.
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
    pub hidden_act: Activation,
    pub norm_eps: f32,
    pub rope: Rope,
    /// Replaces `rope` in the sliding layers.
    pub sliding_rope: Option<Rope>,
    /// How many keys a token sees in the sliding layers, its own included.
    pub sliding_window: Option<NonZero<u32>>,
    pub sliding_layers: BTreeSet<usize>,
    /// Of the projections to queries, keys and values.
    pub qkv_bias: bool,
    /// Of attention's output projection.
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
    pub quantisation: Quantisation,
    /// The most tokens in one sequence.
    #[serde(skip)]
    pub context: usize,
    /// The type that the authors chose to run in. Tensors may be stored in another.
    #[serde(skip)]
    pub dtype: Option<DType>,
    /// Every key, for those that only one family reads.
    #[serde(skip)]
    pub fields: Fields,
}

impl Config {
    /// Reads the config in `folder`, and refuses by name whatever Ingot would not compute faithfully.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        Self::read_with(folder, &[])
    }

    /// [`Self::read`], with families of the caller's own, which come before Ingot's.
    pub fn read_with(folder: impl AsRef<Path>, families: &[&'static Family]) -> Result<Self> {
        let path = folder.as_ref().join(CONFIG_FILE);
        Self::parse(read_json(&path)?, families).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The model's graph, computing in `dtype`. It names weights, and reads none.
    pub fn trace(&self, dtype: DType) -> Result<Module> {
        let module = self.trace_as_it_is(dtype)?;
        let is_quantised = |node: &Node| matches!(node.op, Op::Weight(..)) && !node.ty.dtype.is_plain_float();
        ensure!(
            !self.quantisation.has_weights() || module.main.nodes().any(|(_, node)| is_quantised(node)),
            "the quantisation applies to none of the projections of {}",
            self.family.architecture
        );
        Ok(module)
    }

    fn trace_as_it_is(&self, dtype: DType) -> Result<Module> {
        let tracer = Tracer::new(dtype);
        let logits = (self.family.model)(&Scope::root(&tracer, self))?;
        tracer.finish(logits).map_err(|error| self.unpackable_width().unwrap_or(error))
    }

    /// The verifier refuses rows of 4-bit codes that do not fill their words, but knows nothing of the config.
    fn unpackable_width(&self) -> Option<Error> {
        let widths = [
            ("`hidden_size`", self.hidden_size),
            ("`num_attention_heads` times `head_dim`", self.num_attention_heads * self.head_dim),
            ("`moe_intermediate_size`", self.fields.get("moe_intermediate_size").ok()?.unwrap_or(0)),
            ("`intermediate_size`", self.intermediate_size),
        ];
        let (key, width) = widths.into_iter().find(|(_, width)| !width.is_multiple_of(8))?;
        (self.quantisation.has_four_bits())
            .then(|| anyhow!("{key} is {width}, but 4-bit weights need a multiple of 8"))
    }

    fn parse(fields: Fields, families: &[&'static Family]) -> Result<Self> {
        let architectures: Vec<String> = fields.get("architectures")?.unwrap_or_default();
        let name = architectures.into_iter().next().map_or_else(|| fields.require("model_type"), Ok)?;
        let family = Family::named(&name, families)?;

        let defaults = (family.defaults)();
        let text_model: Fields = fields.get("text_config")?.unwrap_or_default();
        let mut fields = text_model.with_defaults(&fields.into()).with_defaults(&defaults);

        fields.only("is_causal", true)?;
        (family.adapt)(&mut fields)?;

        let config = Self::from_common_keys(family, fields)?;
        config.refuse_foreign_features(&defaults)?;
        // A family reads its own keys as it traces. One layer shows a bad one before any weights are fetched.
        Self { num_hidden_layers: 1, ..config.clone() }.trace_as_it_is(DType::F32)?;
        Ok(config)
    }

    fn from_common_keys(family: &'static Family, fields: Fields) -> Result<Self> {
        let layers = fields.count("num_hidden_layers", MAX_COUNT)?;
        let hidden_size = fields.count("hidden_size", MAX_EXTENT)?;
        let heads = fields.count("num_attention_heads", MAX_COUNT)?;
        let kv_heads = fields.count_or("num_key_value_heads", MAX_COUNT, heads)?;
        let head_dim = fields.count_or("head_dim", MAX_COUNT, hidden_size / heads)?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`num_key_value_heads` is {kv_heads}, which does not divide the {heads} attention heads"
        );
        ensure!(
            (2..=MAX_COUNT).contains(&head_dim) && head_dim.is_multiple_of(2),
            "`head_dim` is {head_dim}, but must be even and from 2 to {MAX_COUNT}"
        );

        let parse_rope = |parameters| Rope::parse(parameters, &fields, head_dim);
        let rope = parse_rope(fields.first(&["rope_scaling", "rope_parameters"])?.unwrap_or_default())?;
        let sliding_window = match fields.get("use_sliding_window")? {
            Some(false) => None,
            _ => fields.get("sliding_window")?,
        };
        let attention_bias = fields.flag("attention_bias")?;
        Ok(Self {
            family,
            num_hidden_layers: layers,
            hidden_size,
            intermediate_size: fields.count_or("intermediate_size", MAX_EXTENT, 4 * hidden_size)?,
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            vocab_size: fields.count("vocab_size", MAX_EXTENT)?,
            hidden_act: fields.get("hidden_act")?.unwrap_or(Activation::Silu),
            norm_eps: fields.positive("rms_norm_eps")?,
            context: rope.context(fields.count("max_position_embeddings", usize::MAX)?).min(MAX_EXTENT),
            rope,
            sliding_rope: fields.get("sliding_rope_parameters")?.map(parse_rope).transpose()?,
            sliding_window,
            sliding_layers: sliding_layers(&fields, layers)?,
            qkv_bias: fields.get("qkv_bias")?.unwrap_or(attention_bias),
            attention_bias,
            mlp_bias: fields.flag("mlp_bias")?,
            tie_word_embeddings: fields.flag("tie_word_embeddings")?,
            quantisation: Quantisation::parse(&fields)?,
            dtype: dtype(&fields)?,
            fields,
        })
    }

    /// Implementations disagree on what these keys mean in a family that does not define them.
    fn refuse_foreign_features(&self, defaults: &Value) -> Result<()> {
        let slides = self.sliding_window.is_some_and(|window| (window.get() as usize) < self.context)
            && !self.sliding_layers.is_empty();
        let is_partial = 2 * self.rope.frequencies.len() < self.head_dim;
        for (key, is_used) in [("sliding_window", slides), ("partial_rotary_factor", is_partial)] {
            let architecture = self.family.architecture;
            ensure!(!is_used || defaults.get(key).is_some(), "`{key}` is not supported in {architecture}");
        }
        Ok(())
    }
}

/// The layers that have a window, if the model has one.
fn sliding_layers(fields: &Fields, layers: usize) -> Result<BTreeSet<usize>> {
    if let Some(types) = fields.get::<Vec<String>>("layer_types")? {
        let is_known = |kind: &&String| ["full_attention", "sliding_attention"].contains(&kind.as_str());
        if let Some(unknown) = types.iter().find(|kind| !is_known(kind)) {
            bail!("`layer_types` has `{unknown}`, which is not supported");
        }
        ensure!(types.len() >= layers, "`layer_types` covers only {} of the {layers} layers", types.len());
        return Ok((0..layers).filter(|&layer| types[layer] == "sliding_attention").collect());
    }
    let first = fields.get("max_window_layers")?.unwrap_or(0);
    let period = fields.count_or("sliding_window_pattern", usize::MAX, usize::MAX)?;
    Ok((first..layers).filter(|layer| !(layer + 1).is_multiple_of(period)).collect())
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
