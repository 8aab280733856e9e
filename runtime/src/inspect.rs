//! Looks into an executor between steps: at what its kernels wrote, and at how long they took.

use std::time::Duration;

use anyhow::Result;
use ingot_ir::Plan;
use ingot_ir::launch::DeviceCode;

use crate::step::Executor;

/// No step may be unfinished, and every range must lie within the memory that it names.
pub trait Inspect: Executor {
    fn read_arena(&self, offset: usize, into: &mut [u8]) -> Result<()>;

    /// The bytes are laid out as [`ingot_ir::plan::CacheLayout`] says.
    fn read_cache(&self, cache: usize, offset: usize, into: &mut [u8]) -> Result<()>;

    /// What each call of the last step added to it. Empty if the executor keeps no clock.
    fn call_times(&self, _plan: &Plan, _code: &DeviceCode) -> Result<Vec<Duration>> {
        Ok(Vec::new())
    }
}
