//! How a checkpoint's projections are quantised, from any of the ways that configs say so.

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::e4m3;
use serde::Serialize;
use serde_json::{Map, Value};

use super::modules::Modules;
use super::{Fields, MAX_EXTENT};

const HEAD: &str = "lm_head";

#[derive(Clone, Debug, Default, Serialize)]
pub struct Quantisation {
    /// The config's `quant_method`, if it has one.
    pub method: Option<String>,
    /// The first that matches a module counts.
    schemes: Vec<(Modules, Scheme)>,
    ignored: Modules,
    /// Whether the KV cache holds FP8.
    pub fp8_cache: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Scheme {
    pub weights: Storage,
    pub activations: Activations,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Storage {
    /// With one scale, or one for each row.
    Fp8 { by_row: bool },
    /// With a scale for each block of this many rows and columns, under this name.
    Fp8Blocks { rows: u16, cols: usize, scales: &'static str },
    /// Stored in a wider type, and given a scale for each row as it loads.
    Fp8OnLoad,
    /// Without a `group`, a row is one. If `scattered`, a tensor says which group each column is in.
    Int4 { format: Int4Format, group: Option<usize>, symmetric: bool, scattered: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Int4Format {
    Awq,
    /// Stores each zero less one.
    GptqV1,
    GptqV2,
    CompressedTensors,
}

/// Whether a projection's input goes through FP8, and at which scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Activations {
    Exact,
    Static,
    /// By token.
    Dynamic,
    /// By token and by [`e4m3::GROUP`] columns.
    Grouped,
}

impl Quantisation {
    pub(super) fn parse(config: &Fields) -> Result<Self> {
        let Some(fields) = config.first::<Fields>(&["quantization_config", "compression_config"])? else {
            return Ok(Self::default());
        };
        let method = match fields.get::<String>("quant_method")? {
            None if fields.get::<Value>("config_groups")?.is_some() => "compressed-tensors".to_owned(),
            method => method.context("the quantisation config names no `quant_method`")?,
        };
        let context = format!("cannot use this {method} checkpoint");
        Self::of_method(method, &fields).context(context)
    }

    /// Has every projection but the head turned into FP8 as it loads.
    pub fn fp8_on_load(&mut self) {
        let scheme = Scheme { weights: Storage::Fp8OnLoad, activations: Activations::Dynamic };
        (self.schemes, self.ignored) = (vec![(Modules::all(), scheme)], Modules::named(HEAD));
    }

    /// `None` if the projection of this name is not quantised.
    pub fn scheme(&self, module: &str) -> Option<Scheme> {
        let matched = self.schemes.iter().find(|(targets, _)| targets.contains(module));
        matched.filter(|_| !self.ignored.contains(module)).map(|&(_, scheme)| scheme)
    }

    pub fn scatters(&self) -> bool {
        self.schemes.iter().any(|(_, scheme)| matches!(scheme.weights, Storage::Int4 { scattered: true, .. }))
    }

    pub(super) fn has_four_bits(&self) -> bool {
        self.schemes.iter().any(|(_, scheme)| matches!(scheme.weights, Storage::Int4 { .. }))
    }

    pub fn has_weights(&self) -> bool {
        !self.schemes.is_empty()
    }

    fn of_method(method: String, fields: &Fields) -> Result<Self> {
        let list = |key| fields.get::<Vec<String>>(key).map(Option::unwrap_or_default);
        let mut ignored =
            [list("ignore")?, list("ignored_layers")?, list("modules_to_not_convert")?].concat();
        let everywhere = |scheme| vec![(Modules::all(), scheme)];
        let schemes = match method.to_lowercase().as_str() {
            "compressed-tensors" | "compressed_tensors" => compressed_tensors(fields)?,
            "fp8" => everywhere(fp8(fields)?),
            "awq" => everywhere(awq(fields)?),
            "gptq" => everywhere(gptq(fields)?),
            _ => bail!("the quantisation methods are compressed-tensors, fp8, awq and gptq"),
        };
        // Only compressed-tensors counts the head among the projections.
        if !method.starts_with("compressed") && !fields.flag(HEAD)? {
            ignored.push(HEAD.to_owned());
        }
        Ok(Self { method: Some(method), schemes, ignored: Modules::parse(ignored)?, fp8_cache: false })
    }
}

fn fp8(fields: &Fields) -> Result<Scheme> {
    fields.only("fmt", "e4m3".to_owned())?;
    let activations = match fields.get::<String>("activation_scheme")?.as_deref() {
        Some("static") => Activations::Static,
        Some("dynamic") | None => Activations::Dynamic,
        Some(other) => bail!("`activation_scheme` is `{other}`, but must be static or dynamic"),
    };
    match fields.get("weight_block_size")? {
        Some((rows, cols)) => fp8_blocks(rows, cols, "weight_scale_inv", activations),
        None => Ok(Scheme { weights: Storage::Fp8 { by_row: false }, activations }),
    }
}

/// Dynamic scales follow the blocks. Main loops widen any other kind, so quantising its inputs would gain nothing.
fn fp8_blocks(rows: u16, cols: usize, scales: &'static str, inputs: Activations) -> Result<Scheme> {
    ensure!(rows > 0 && cols > 0, "a block of scales cannot be empty");
    let is_grouped = inputs == Activations::Dynamic && cols == e4m3::GROUP;
    let activations = if is_grouped { Activations::Grouped } else { Activations::Exact };
    Ok(Scheme { weights: Storage::Fp8Blocks { rows, cols, scales }, activations })
}

fn awq(fields: &Fields) -> Result<Scheme> {
    let version = fields.get::<String>("version")?.unwrap_or("gemm".to_owned());
    ensure!(version.eq_ignore_ascii_case("gemm"), "`version` is `{version}`, but only gemm is supported");
    fields.only("zero_point", true)?;
    fields.only("w_bit", 4)?;
    fields.only("bits", 4)?;
    int4(Int4Format::Awq, fields.first(&["group_size", "q_group_size"])?.unwrap_or(128), false, false)
}

fn gptq(fields: &Fields) -> Result<Scheme> {
    fields.only("bits", 4)?;
    fields.only("is_marlin_format", false)?;
    fields.only("pack_dtype", "int32".to_owned())?;
    fields.only("dynamic", Map::new())?;
    let format = match fields.first::<String>(&["checkpoint_format", "format"])?.as_deref() {
        Some("gptq") | None => Int4Format::GptqV1,
        Some("gptq_v2") => Int4Format::GptqV2,
        Some(other) => bail!("`checkpoint_format` is `{other}`, but must be gptq or gptq_v2"),
    };
    let group = fields.get("group_size")?.unwrap_or(128);
    let scattered = group != -1 && fields.flag("desc_act")? && !fields.flag("static_groups")?;
    int4(format, group, fields.get("sym")?.unwrap_or(true), scattered)
}

/// A group of -1 is a whole row.
fn int4(format: Int4Format, group: i64, symmetric: bool, scattered: bool) -> Result<Scheme> {
    ensure!(group == -1 || (1..=MAX_EXTENT as i64).contains(&group), "`group_size` cannot be {group}");
    let weights = Storage::Int4 { format, group: group.try_into().ok(), symmetric, scattered };
    Ok(Scheme { weights, activations: Activations::Exact })
}

fn compressed_tensors(fields: &Fields) -> Result<Vec<(Modules, Scheme)>> {
    fields.only("transform_config", Map::new())?;
    fields.get::<Fields>("sparsity_config")?.unwrap_or_default().only("format", "dense".to_owned())?;
    let groups: Map<String, Value> = fields.get("config_groups")?.unwrap_or_default();
    let parse = |name: &String| {
        let group: Fields = fields.require::<Fields>("config_groups")?.require(name)?;
        let scheme = compressed_group(&group).with_context(|| format!("in `{name}`"))?;
        Ok((Modules::parse(group.require("targets")?)?, scheme))
    };
    let mut schemes: Vec<(Modules, Scheme)> = groups.keys().map(parse).collect::<Result<_>>()?;
    // A module's name outranks its class.
    schemes.sort_by_key(|(targets, _)| targets.is_all());
    Ok(schemes)
}

fn compressed_group(group: &Fields) -> Result<Scheme> {
    let kind = |fields: &Fields| -> Result<(String, usize)> {
        Ok((fields.get("type")?.unwrap_or("int".to_owned()), fields.get("num_bits")?.unwrap_or(8)))
    };
    let activations = match group.get::<Fields>("input_activations")? {
        None => Activations::Exact,
        Some(inputs) => {
            let (name, bits) = kind(&inputs)?;
            ensure!((name.as_str(), bits) == ("float", 8), "{bits}-bit {name} activations are not supported");
            if inputs.flag("dynamic")? { Activations::Dynamic } else { Activations::Static }
        }
    };

    let weights: Fields = group.require("weights")?;
    let ((name, bits), symmetric) = (kind(&weights)?, weights.get("symmetric")?.unwrap_or(true));
    let strategy = weights.get::<String>("strategy")?.unwrap_or("tensor".to_owned());
    let format = Int4Format::CompressedTensors;
    match (name.as_str(), bits, strategy.as_str()) {
        ("float", 8, "tensor" | "channel") if symmetric => {
            Ok(Scheme { weights: Storage::Fp8 { by_row: strategy == "channel" }, activations })
        }
        ("float", 8, "block") if symmetric => {
            let (rows, cols) = weights.require("block_structure")?;
            fp8_blocks(rows, cols, "weight_scale", activations)
        }
        ("int", 4, "channel") => int4(format, -1, symmetric, false),
        ("int", 4, "group") => {
            let order = weights.get::<Value>("actorder")?.unwrap_or_default();
            let scattered = [Value::from(true), "group".into(), "dynamic".into()].contains(&order);
            int4(format, weights.require("group_size")?, symmetric, scattered)
        }
        _ => bail!("{bits}-bit {name} weights scaled by {strategy} are not supported"),
    }
}
