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

#[derive(Clone)]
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
    rows: usize,
    cols: usize,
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

    /// The tensor as a matrix of this shape, if it is one and its elements can be read as `wanted`.
    pub fn matrix(&self, rows: usize, cols: usize, wanted: DType) -> Result<StoredMatrix<'_>> {
        let Self { name, shape, .. } = self;
        let expected = if rows == 1 && shape.len() != 2 { vec![cols] } else { vec![rows, cols] };
        let dtype = self.readable_as(wanted)?;
        ensure!(*shape == expected, "tensor `{name}` has shape {shape:?}, but the model needs {expected:?}");
        let strides = match self.strides.as_deref() {
            Some(&[row, col]) => [row, col],
            Some(&[col]) => [cols, col],
            _ => [cols, 1],
        };
        let [row_stride, col_stride] = strides.map(|stride| stride.saturating_mul(dtype.bytes()));
        Ok(StoredMatrix {
            dtype,
            rows,
            cols,
            shard: &self.shard,
            start: self.span.start,
            row_stride,
            col_stride,
        })
    }

    /// A row, a column or a single number, as a row of floats this long.
    pub fn flattened(&self, cols: usize) -> Result<StoredMatrix<'_>> {
        let (dtype, shard, start) = (self.readable_as(DType::F32)?, &*self.shard, self.span.start);
        match self.shape[..] {
            [] | [1] | [1, 1] => {
                Ok(StoredMatrix { dtype, rows: 1, cols, shard, start, row_stride: 0, col_stride: 0 })
            }
            [_, 1] => Ok(self.matrix(cols, 1, dtype)?.transposed()),
            _ => self.matrix(1, cols, dtype),
        }
    }

    /// The tensor's own type. Floats convert to each other, but codes mean nothing without their scales.
    fn readable_as(&self, wanted: DType) -> Result<DType> {
        let needed = match (self.dtype, wanted) {
            (Dtype::F8_E4M3, DType::E4M3) | (Dtype::I32, DType::I32) => return Ok(wanted),
            (_, DType::E4M3) => "F8_E4M3",
            (_, DType::I32 | DType::U4) => "I32",
            (Dtype::F32, _) => return Ok(DType::F32),
            (Dtype::BF16, _) => return Ok(DType::BF16),
            (Dtype::F16, _) => return Ok(DType::F16),
            _ => "BF16, F16 or F32",
        };
        bail!("tensor `{}` is stored as {}, but by the config it must be {needed}", self.name, self.dtype)
    }
}

impl StoredMatrix<'_> {
    pub fn transposed(self) -> Self {
        let Self { rows, cols, row_stride, col_stride, .. } = self;
        Self { rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride, ..self }
    }

    /// Leaves out this many rows at the start.
    pub fn without_rows(self, count: usize) -> Self {
        Self { rows: self.rows - count, start: self.start + count * self.row_stride, ..self }
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let (from, size) = (&self.shard.map[self.start + row * self.row_stride..], self.dtype.bytes());
        if self.col_stride == size {
            return decode(self.dtype, &from[..self.cols * size]);
        }
        let elements = (0..self.cols).flat_map(|col| &from[col * self.col_stride..][..size]);
        decode(self.dtype, &Vec::from_iter(elements.copied()))
    }

    /// An element of a matrix of integers.
    #[inline]
    pub fn word(&self, row: usize, col: usize) -> u32 {
        let from = &self.shard.map[self.start + row * self.row_stride + col * self.col_stride..];
        from.first_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes))
    }

    /// Copies rows into rows of type `ty`.
    pub fn read(&self, ty: Type, rows: Range<usize>, into: &mut [u8]) -> Result<()> {
        let Shard { file, path, .. } = self.shard;
        if self.dtype == ty.dtype && (self.row_stride, self.col_stride) == (ty.row_bytes(), ty.dtype.bytes())
        {
            // Unlike a copy from the map, this takes no page faults.
            let copied = file.read_exact_at(into, (self.start + rows.start * self.row_stride) as u64);
            return copied.with_context(|| format!("cannot read {}", path.display()));
        }
        rows.zip(into.chunks_mut(ty.row_bytes()))
            .for_each(|(row, into)| encode(ty.dtype, &self.row(row), into));
        Ok(())
    }
}
