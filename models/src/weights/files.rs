//! Finds a checkpoint's weight files, and the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use super::stored::{Shard, Stored};
use super::torch;
use crate::read_json;

/// Each holds all the weights, or is an index of the shards that do. The first that a model has counts.
pub const ENTRY_FILES: [&str; 4] = [
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The folder's entry file, and its content if it is an index.
fn entry(folder: &Path) -> Result<(&'static str, Option<Index>)> {
    let file = ENTRY_FILES.into_iter().find(|file| folder.join(file).exists()).with_context(|| {
        format!("{} has no weights: none of {}", folder.display(), ENTRY_FILES.join(", "))
    })?;
    Ok((file, file.ends_with(".json").then(|| read_json(&folder.join(file))).transpose()?))
}

/// The names of the files that hold the weights, going by the one of [`ENTRY_FILES`] that the folder has.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    Ok(match entry(folder)? {
        (_, Some(index)) => index.weight_map.into_values().collect(),
        (file, None) => [file.to_owned()].into(),
    })
}

/// Every tensor of the checkpoint in `folder`. Only headers are read.
pub fn stored_tensors(folder: &Path) -> Result<Vec<Stored>> {
    let (entry, index) = entry(folder)?;
    let Some(index) = index else { return Ok(tensors_in(&folder.join(entry))?.into_values().collect()) };
    let mut shards = BTreeMap::new();
    for file in BTreeSet::from_iter(index.weight_map.values()) {
        shards.insert(file, tensors_in(&folder.join(file))?);
    }
    let take = |(name, file): (&String, &String)| {
        let tensor = shards.get_mut(file).and_then(|tensors| tensors.remove(name));
        tensor.with_context(|| format!("{entry} puts `{name}` in {file}, which has no such tensor"))
    };
    index.weight_map.iter().map(take).collect()
}

fn tensors_in(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let shard = Shard::open(path)?;
    let tensors = if path.extension().is_some_and(|extension| extension == "bin") {
        torch::tensors(&shard).with_context(|| format!("cannot read {} as PyTorch weights", path.display()))
    } else {
        safetensors(&shard)
            .with_context(|| format!("{} is truncated or damaged; download it again", path.display()))
    };
    Ok(tensors?.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect())
}

fn safetensors(shard: &Arc<Shard>) -> Result<Vec<Stored>> {
    let (header_bytes, metadata) = SafeTensors::read_metadata(&shard.map)?;
    let data = size_of::<u64>() + header_bytes;
    let stored = |(name, info): (String, &TensorInfo)| Stored {
        name,
        dtype: info.dtype,
        shape: info.shape.clone(),
        strides: None,
        shard: shard.clone(),
        span: data + info.data_offsets.0..data + info.data_offsets.1,
    };
    Ok(metadata.tensors().into_iter().map(stored).collect())
}
