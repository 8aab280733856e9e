//! Finds a checkpoint's safetensors files, and the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::{DType, Type};
use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::elements::{decode, encode};
use crate::read_json;

/// Says which shard holds each tensor.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// Holds every tensor of a checkpoint that has no index.
const UNSHARDED_FILE: &str = "model.safetensors";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(INDEX_FILE);
        path.exists().then(|| read_json(&path)).transpose()
    }
}

/// The names of the files that hold the weights, going by the folder's [`INDEX_FILE`] or its absence.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    Ok(match Index::read(folder)? {
        Some(index) => index.weight_map.into_values().collect(),
        None => [UNSHARDED_FILE.to_owned()].into(),
    })
}

/// Every tensor of the checkpoint in `folder`. Only headers are read.
pub fn stored_tensors(folder: &Path) -> Result<Vec<Stored>> {
    let Some(index) = Index::read(folder)? else {
        let path = folder.join(UNSHARDED_FILE);
        ensure!(
            path.exists(),
            "{} has neither {UNSHARDED_FILE} nor {INDEX_FILE}; Ingot reads weights only as safetensors",
            folder.display()
        );
        return Ok(Shard::tensors(&path)?.into_values().collect());
    };
    let mut shards = BTreeMap::new();
    for file in BTreeSet::from_iter(index.weight_map.values()) {
        shards.insert(file, Shard::tensors(&folder.join(file))?);
    }
    let take = |(name, file): (&String, &String)| {
        let tensor = shards.get_mut(file).and_then(|tensors| tensors.remove(name));
        tensor.with_context(|| format!("{INDEX_FILE} puts `{name}` in {file}, which has no such tensor"))
    };
    index.weight_map.iter().map(take).collect()
}

struct Shard {
    path: PathBuf,
    file: File,
    map: Mmap,
}

impl Shard {
    fn tensors(path: &Path) -> Result<BTreeMap<String, Stored>> {
        let cannot_read = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(cannot_read)?;
        // SAFETY: the map is read-only, and a checkpoint must not be rewritten in place while it is in use.
        let map = unsafe { Mmap::map(&file) }.with_context(cannot_read)?;
        ensure!(
            !map.starts_with(b"version https://git-lfs"),
            "{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
            path.display()
        );
        let (header_bytes, metadata) = SafeTensors::read_metadata(&map)
            .with_context(|| format!("{} is truncated or damaged; download it again", path.display()))?;
        let data = size_of::<u64>() + header_bytes;
        let shard = Arc::new(Self { path: path.to_owned(), file, map });
        let stored = |(name, info): (String, &TensorInfo)| {
            let span = data + info.data_offsets.0..data + info.data_offsets.1;
            let (shape, dtype) = (info.shape.clone(), info.dtype);
            (name.clone(), Stored { name, shape, dtype, shard: shard.clone(), span })
        };
        Ok(metadata.tensors().into_iter().map(stored).collect())
    }
}

/// A tensor in a file.
pub struct Stored {
    pub name: String,
    shape: Vec<usize>,
    dtype: Dtype,
    shard: Arc<Shard>,
    span: Range<usize>,
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.shard.map[self.span.clone()]
    }

    /// The element type of this tensor, if it is a float matrix of this shape.
    pub fn checked_dtype(&self, rows: usize, cols: usize) -> Result<DType> {
        let Self { name, shape, .. } = self;
        let expected = if rows == 1 { vec![cols] } else { vec![rows, cols] };
        ensure!(
            *shape == expected || *shape == [rows, cols],
            "tensor `{name}` has shape {shape:?}, but the model needs {expected:?}"
        );
        Ok(match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            other => bail!("tensor `{name}` is stored as {other}; the supported types are BF16, F16 and F32"),
        })
    }

    /// Copies rows, whose elements are stored as `stored`, into rows of type `ty`.
    pub fn read(&self, stored: DType, ty: Type, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        let row_bytes = ty.cols * stored.bytes();
        let start = rows.start * row_bytes;
        if stored == ty.dtype {
            // Unlike a copy from the map, this takes no page faults.
            let Shard { file, path, .. } = &*self.shard;
            let copied = file.read_exact_at(into, (self.span.start + start) as u64);
            return copied.with_context(|| format!("cannot read {}", path.display()));
        }
        for (from, into) in self.bytes()[start..].chunks(row_bytes).zip(into.chunks_mut(ty.row_bytes())) {
            encode(ty.dtype, &decode(stored, from), into);
        }
        Ok(())
    }
}
