//! Random weights, made at the speed of a copy.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use ingot_ir::interpret::random_matrix;
use ingot_ir::plan::Part;
use ingot_ir::{Rows, Type};

use super::View;
use super::elements::encode;

/// Rows are pasted together from runs of a small random pool.
const POOL_ELEMENTS: usize = 1 << 14;
const RUN_BYTES: usize = 512;

/// A row depends only on the tensor's name and type and on its own number, however the reads are divided.
pub fn read(part: &Part, ty: Type, rows: Range<usize>, into: &mut [u8]) {
    // With a single row the pool would be scaled as a norm's weight is.
    let pool_rows = part.rows.min((POOL_ELEMENTS / ty.cols).max(2));
    let values = random_matrix(&part.name, Type { rows: Rows::Fixed(pool_rows), ..ty }, 0).concat();
    let mut pool = vec![0; pool_rows * ty.row_bytes()];
    encode(ty.dtype, &values, &mut pool);

    // Kernels count on the rows of a block having the same scales.
    let height = if let (_, View::Repeated(times)) = View::parse(&part.name) { times.into() } else { 1 };
    for (row, bytes) in rows.zip(into.chunks_mut(ty.row_bytes())) {
        let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one((&part.name, row / height));
        let mut rng = fastrand::Rng::with_seed(seed);
        for run in bytes.chunks_mut(RUN_BYTES) {
            let start = rng.usize(..=(pool.len() - run.len()) / ty.dtype.bytes()) * ty.dtype.bytes();
            run.copy_from_slice(&pool[start..][..run.len()]);
        }
    }
}
