//! Tensors as they lie in a file, whatever its format.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::{DType, Type};
use memmap2::Mmap;
use safetensors::Dtype;

use super::View;
use super::elements::{decode, encode};

pub struct Shard {
    path: PathBuf,
    file: File,
    pub map: Mmap,
}

impl Shard {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let cannot_read = || format!("cannot read {}", path.display());
        let file = File::open(path).with_context(cannot_read)?;
        // SAFETY: the map is read-only, and a checkpoint must not be rewritten in place while it is in use.
        let map = unsafe { Mmap::map(&file) }.with_context(cannot_read)?;
        ensure!(
            !map.starts_with(b"version https://git-lfs"),
            "{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
            path.display()
        );
        Ok(Arc::new(Self { path: path.to_owned(), file, map }))
    }
}

pub struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In elements. `None` means row after row.
    pub strides: Option<Vec<usize>>,
    pub shard: Arc<Shard>,
    /// The bytes from the first element to the last.
    pub span: Range<usize>,
}

/// A stored tensor seen as the matrix that a model asks for.
pub struct StoredMatrix<'a> {
    dtype: DType,
    shard: &'a Shard,
    /// This and the strides are in bytes.
    start: usize,
    row_stride: usize,
    col_stride: usize,
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.shard.map[self.span.clone()]
    }

    /// This view of the tensor, if that is a float matrix of this shape.
    pub fn matrix(&self, view: View, rows: usize, cols: usize) -> Result<StoredMatrix<'_>> {
        let Self { name, shape, .. } = self;
        let expected = match view {
            View::Whole if rows == 1 && shape.len() != 2 => vec![cols],
            View::Whole => vec![rows, cols],
            View::Transposed => vec![cols, rows],
            View::FromRow(first) => vec![usize::from(first) + rows, cols],
        };
        ensure!(*shape == expected, "tensor `{name}` has shape {shape:?}, but the model needs {expected:?}");
        let dtype = match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            other => bail!("tensor `{name}` is stored as {other}; the supported types are BF16, F16 and F32"),
        };
        let strides = match self.strides.as_deref() {
            Some(&[row, col]) => [row, col],
            Some(&[col]) => [cols, col],
            _ => [expected[expected.len() - 1], 1],
        };
        let [mut row_stride, mut col_stride] = strides.map(|stride| stride.saturating_mul(dtype.bytes()));
        let mut start = self.span.start;
        match view {
            View::Whole => {}
            View::Transposed => (row_stride, col_stride) = (col_stride, row_stride),
            View::FromRow(first) => start += usize::from(first) * row_stride,
        }
        Ok(StoredMatrix { dtype, shard: &self.shard, start, row_stride, col_stride })
    }
}

impl StoredMatrix<'_> {
    /// Copies rows into rows of type `ty`.
    pub fn read(&self, ty: Type, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        let Shard { file, path, map } = self.shard;
        let size = self.dtype.bytes();
        if self.dtype == ty.dtype && (self.row_stride, self.col_stride) == (ty.row_bytes(), size) {
            // Unlike a copy from the map, this takes no page faults.
            let copied = file.read_exact_at(into, (self.start + rows.start * self.row_stride) as u64);
            return copied.with_context(|| format!("cannot read {}", path.display()));
        }
        for (row, into) in rows.zip(into.chunks_mut(ty.row_bytes())) {
            let from = &map[self.start + row * self.row_stride..];
            let values = if self.col_stride == size {
                decode(self.dtype, &from[..ty.cols * size])
            } else {
                let elements = (0..ty.cols).flat_map(|col| &from[col * self.col_stride..][..size]);
                decode(self.dtype, &Vec::from_iter(elements.copied()))
            };
            encode(ty.dtype, &values, into);
        }
        Ok(())
    }
}
