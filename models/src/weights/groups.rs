//! The tensor of a 4-bit projection that says which group each of its columns is in.

use std::sync::OnceLock;

use anyhow::{Result, ensure};
use ingot_ir::DType;

use super::stored::Stored;

/// What GPTQ and compressed-tensors call it.
pub const NAMES: [&str; 2] = ["g_idx", "weight_g_idx"];

pub struct Groups {
    pub tensor: Stored,
    /// Kept, because a weight may be read a few rows at a time.
    order: OnceLock<Vec<usize>>,
}

impl Groups {
    pub fn new(tensor: &Stored) -> Self {
        Self { tensor: tensor.clone(), order: OnceLock::new() }
    }

    /// The projection's `cols` columns, sorted by group.
    pub fn order(&self, cols: usize) -> Result<&[usize]> {
        let groups = self.tensor.matrix(1, cols, DType::I32)?;
        Ok(self.order.get_or_init(|| {
            let mut order = Vec::from_iter(0..cols);
            order.sort_by_cached_key(|&col| groups.word(0, col));
            order
        }))
    }

    /// Kernels take a column's group from its place, so all groups but the last must be full.
    pub fn check(&self, count: Option<usize>) -> Result<()> {
        let (name, mut groups) = (&self.tensor.name, Vec::from_iter(of_each_column(&self.tensor)));
        // compressed-tensors marks an order that was never set with -1.
        if groups.iter().all(|&group| group == -1) {
            return Ok(());
        }
        groups.sort_unstable();
        let size = groups.partition_point(|&group| group == 0).max(1);
        let is_even =
            groups.chunks(size).zip(0..).all(|(columns, group)| columns.iter().all(|&it| it == group));
        ensure!(is_even, "the groups in `{name}` differ in size");
        ensure!(
            count.is_none_or(|count| count == groups.len().div_ceil(size)),
            "`{name}` has groups of {size}, which is not the config's `group_size`"
        );
        Ok(())
    }
}

pub fn of_each_column(tensor: &Stored) -> impl Iterator<Item = i32> {
    tensor.bytes().as_chunks().0.iter().copied().map(i32::from_le_bytes)
}
