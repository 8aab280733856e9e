//! The part of an artifact that every release can read. Fields may be added, with defaults, but never changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use anyhow::Result;
use ingot_ir::{DType, Numerics};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The layout of the rest of the file.
    pub format: u32,
    /// Identifies the compiler that wrote the file.
    pub build: String,
    /// A cache entry has none, since it serves every model with the same inputs.
    pub model: Option<ModelName>,
    pub settings: Settings,
    pub inputs: Inputs,
    /// The version that built the cubins.
    pub nvrtc: Option<String>,
}

/// Where a model's files are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelName {
    /// A Hub id or a folder.
    pub name: String,
    pub revision: Option<String>,
}

/// The flags that are compiled in. With the model, they are enough to compile it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub target: String,
    pub dtype: DType,
    pub max_num_batched_tokens: usize,
    pub max_num_seqs: usize,
    /// Empty for the target's own sizes.
    pub cudagraph_capture_sizes: Vec<usize>,
    /// The tokens of each mixed bucket. Empty for the target's own sizes.
    #[serde(default)]
    pub mixed_sizes: Vec<usize>,
    /// The names of the passes that are switched off.
    #[serde(default)]
    pub without: BTreeSet<String>,
    /// What tuning chose: a tiling for a matmul, and fusions or an attention kernel for a bucket.
    #[serde(default, rename = "tilings")]
    pub tuned: BTreeMap<String, String>,
    /// Whether wide weights become FP8 as they load.
    #[serde(default)]
    pub fp8_on_load: bool,
    #[serde(default)]
    pub fp8_cache: bool,
    #[serde(default)]
    pub numerics: Numerics,
    #[serde(default = "one")]
    pub tensor_parallel_size: usize,
}

fn one() -> usize {
    1
}

/// Named values that the compiler's output depends on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs(BTreeMap<String, Value>);

impl Inputs {
    /// One input for each field of a struct or map.
    pub fn of(fields: &impl Serialize) -> Result<Self> {
        // Going through text gives floats the value that they will have when a header is read back.
        Ok(serde_json::from_str(&serde_json::to_string(fields)?)?)
    }

    /// The fields of one input.
    pub fn within(&self, name: &str) -> Result<Self> {
        Self::of(&self.0.get(name))
    }

    /// The names of the inputs that differ, or that only one side has.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let names: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        names.into_iter().filter(|&name| self.0.get(name) != other.0.get(name)).cloned().collect()
    }
}

/// An input that is absent is null.
impl Index<&str> for Inputs {
    type Output = Value;

    fn index(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }
}

/// A digest that stands in for an input too large to record.
pub fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..32].to_owned()
}
