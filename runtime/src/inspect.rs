//! Reads an executor's memory between steps, to check what its kernels wrote.

use anyhow::Result;

use crate::step::Executor;

/// No step may be unfinished, and every range must lie within the memory that it names.
pub trait Inspect: Executor {
    fn read_arena(&self, offset: usize, into: &mut [u8]) -> Result<()>;

    /// The bytes are laid out as [`ingot_ir::plan::CacheLayout`] says.
    fn read_cache(&self, cache: usize, offset: usize, into: &mut [u8]) -> Result<()>;
}
