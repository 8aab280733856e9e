//! Finds the tensors in a file that `torch.save` wrote, as a zip archive or in the older format.

use std::collections::HashMap;
use std::io::Cursor;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle, TRUNCATED};
use super::stored::{Shard, Stored};

/// The older format's first pickle holds this number.
const LEGACY_MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];

/// A pickle can use one long name or shape many times over, so these bound what it makes us copy.
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_RANK: usize = 8;

/// A view of one of the file's storages. Sizes are in elements.
struct Tensor<'a> {
    name: &'a str,
    storage: &'a str,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// Where each storage's bytes lie in the file.
type Storages = HashMap<String, Range<usize>>;

pub fn tensors(shard: &Arc<Shard>) -> Result<Vec<Stored>> {
    let file = &shard.map[..];
    let (tensors, storages) = if file.starts_with(b"PK") { read_zip(file) } else { read_legacy(file) }?;
    let stored = |tensor: Tensor| {
        let span = storages.get(tensor.storage).and_then(|storage| tensor.span(storage));
        let Tensor { name, dtype, shape, strides, .. } = tensor;
        let span = span.with_context(|| format!("tensor `{name}` lies outside its storage"))?;
        Ok(Stored { name: name.to_owned(), dtype, shape, strides: Some(strides), shard: shard.clone(), span })
    };
    tensors.into_iter().map(stored).collect()
}

/// The archive has one folder, with the pickle as `data.pkl` and the storages under `data/`.
fn read_zip(file: &[u8]) -> Result<(Vec<Tensor<'_>>, Storages)> {
    let mut archive = ZipArchive::new(Cursor::new(file)).context(TRUNCATED)?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index)?;
        let path = String::from_utf8_lossy(entry.name_raw());
        let name = path.split_once('/').map_or(&*path, |(_, name)| name);
        ensure!(entry.compression() == CompressionMethod::Stored, "its entry `{path}` is compressed");
        let start = entry.data_start() as usize;
        let span = start..start.saturating_add(entry.size() as usize);
        let mut bytes = file.get(span.clone()).context(TRUNCATED)?;
        if let Some(key) = name.strip_prefix("data/") {
            storages.insert(key.to_owned(), span);
        } else if name == "data.pkl" && pickle.is_none() {
            pickle = Some(Pickle::parse(&mut bytes)?);
        } else if name == "byteorder" {
            ensure!(bytes == b"little", "it is not little-endian");
        }
    }
    Ok((state_dict(&pickle.context("it has no data.pkl")?)?, storages))
}

/// Five pickles come first. The last lists the storages, which follow, each after its count of elements.
fn read_legacy(file: &[u8]) -> Result<(Vec<Tensor<'_>>, Storages)> {
    let has_magic = file.windows(LEGACY_MAGIC.len()).take(16).any(|bytes| bytes == LEGACY_MAGIC);
    ensure!(has_magic, "`torch.save` did not write it");
    let mut rest = file;
    let [_magic, _version, _machine, state, keys] = [(); 5].map(|()| Pickle::parse(&mut rest));
    let (tensors, keys) = (state_dict(&state?)?, keys?);

    let dtypes: HashMap<_, _> = tensors.iter().map(|tensor| (tensor.storage, tensor.dtype)).collect();
    let mut storages = Storages::new();
    for &key in keys.items(keys.root)? {
        let key = name(&keys, key)?;
        let dtype = dtypes.get(key).with_context(|| format!("no tensor uses its storage `{key}`"))?;
        let count = u64::from_le_bytes(rest.split_off(..8).context(TRUNCATED)?.try_into()?) as usize;
        let start = file.len() - rest.len();
        let bytes = rest.split_off(..count.saturating_mul(dtype.bitsize() / 8)).context(TRUNCATED)?;
        storages.insert(key.to_owned(), start..start + bytes.len());
    }
    Ok((tensors, storages))
}

fn state_dict<'a>(pickle: &Pickle<'a>) -> Result<Vec<Tensor<'a>>> {
    let entries = pickle.items(pickle.root).context("it is not a dict of tensors")?.as_chunks().0;
    let tensor = |&[key, value]: &[Id; 2]| {
        let name = name(pickle, key)?;
        Tensor::parse(pickle, name, value).with_context(|| format!("`{name}` is not a plain tensor"))
    };
    entries.iter().map(tensor).collect()
}

fn name<'a>(pickle: &Pickle<'a>, id: Id) -> Result<&'a str> {
    let name = pickle.text(id)?;
    ensure!(name.len() <= MAX_NAME_BYTES, "a name is longer than {MAX_NAME_BYTES} bytes");
    Ok(name)
}

impl<'a> Tensor<'a> {
    fn parse(pickle: &Pickle<'a>, name: &'a str, value: Id) -> Result<Self> {
        let call = match torch_call(pickle, value)? {
            ("_rebuild_parameter", &[tensor, ..]) => torch_call(pickle, tensor)?,
            call => call,
        };
        let ("_rebuild_tensor_v2", &[storage, offset, shape, strides, ..]) = call else {
            bail!("it is made by `{}`", call.0)
        };
        let counts = |tuple| {
            let items = pickle.items(tuple)?;
            ensure!(items.len() <= MAX_RANK, "it has more than {MAX_RANK} dimensions");
            items.iter().map(|&item| pickle.count(item)).collect::<Result<Vec<_>>>()
        };
        let (shape, strides) = (counts(shape)?, counts(strides)?);
        ensure!(shape.len() == strides.len(), "its shape and its strides differ in length");
        let (storage, dtype) = storage_key_and_type(pickle, storage)?;
        Ok(Self { name, storage, dtype, offset: pickle.count(offset)?, shape, strides })
    }

    /// The bytes from its first element to its last, if `storage` has them all.
    fn span(&self, storage: &Range<usize>) -> Option<Range<usize>> {
        if self.shape.contains(&0) {
            return Some(storage.start..storage.start);
        }
        let mut dimensions = self.shape.iter().zip(&self.strides);
        let last = dimensions.try_fold(self.offset, |last, (extent, &stride)| {
            last.checked_add((extent - 1).checked_mul(stride)?)
        })?;
        let size = self.dtype.bitsize() / 8;
        (last < storage.len() / size)
            .then(|| storage.start + self.offset * size..storage.start + (last + 1) * size)
    }
}

/// The name and the arguments of a call to one of PyTorch's functions that make tensors.
fn torch_call<'p>(pickle: &'p Pickle, value: Id) -> Result<(&'p str, &'p [Id])> {
    let &Object::Call(function, arguments) = pickle.get(value) else { bail!("it is some other value") };
    match pickle.get(function) {
        Object::Global("torch._utils", name) => Ok((name, pickle.items(arguments)?)),
        Object::Global(module, name) => bail!("it calls `{module}.{name}`, and Ingot runs no code"),
        _ => bail!("it calls a computed function, and Ingot runs no code"),
    }
}

fn storage_key_and_type<'a>(pickle: &Pickle<'a>, storage: Id) -> Result<(&'a str, Dtype)> {
    let &Object::Persistent(fields) = pickle.get(storage) else { bail!("it has no storage") };
    let &[_tag, class, key, _device, _count, ref view @ ..] = pickle.items(fields)? else {
        bail!("its storage is not described in full")
    };
    let is_whole = view.first().is_none_or(|&view| matches!(pickle.get(view), Object::None));
    ensure!(is_whole, "its storage is a view of another");
    let &Object::Global("torch", class) = pickle.get(class) else { bail!("its storage has no type") };
    let dtype = match class {
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "DoubleStorage" => Dtype::F64,
        "LongStorage" => Dtype::I64,
        "IntStorage" => Dtype::I32,
        "CharStorage" => Dtype::I8,
        "ByteStorage" => Dtype::U8,
        "BoolStorage" => Dtype::BOOL,
        _ => bail!("`torch.{class}` is not supported"),
    };
    Ok((name(pickle, key)?, dtype))
}
