//! Finds the GPU.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, result, sys};
use ingot_ir::Target;
use itertools::Itertools;

use super::Footprint;
use crate::step::PoolOptions;

/// The first CUDA to have every instruction and call that Ingot uses.
const OLDEST_DRIVER: i32 = 12_080;

/// A visible GPU. `CUDA_VISIBLE_DEVICES` chooses among several.
#[derive(Clone)]
pub struct Gpu {
    pub(super) context: Arc<CudaContext>,
    memory_bytes: usize,
}

impl Gpu {
    pub fn is_present() -> bool {
        visible() > 0
    }

    /// The first.
    pub fn open() -> Result<Self> {
        Self::open_at(0)
    }

    /// The first `count`, which must be of one kind.
    pub fn open_several(count: usize) -> Result<Vec<Self>> {
        Self::require(count)?;
        let gpus: Vec<Self> = (0..count).map(Self::open_at).try_collect()?;
        let targets: Vec<Target> = gpus.iter().map(Self::target).try_collect()?;
        ensure!(
            targets.iter().all_equal(),
            "the GPUs must have one target, not {}",
            targets.iter().join(", ")
        );
        Ok(gpus)
    }

    pub fn require(count: usize) -> Result<()> {
        let visible = visible();
        ensure!(
            count <= visible,
            "--tensor-parallel-size is {count}, but the number of visible GPUs is {visible}"
        );
        Ok(())
    }

    fn open_at(ordinal: usize) -> Result<Self> {
        ensure!(has_driver(), "there is no NVIDIA driver: libcuda.so was not found");
        let mut version = 0;
        // SAFETY: the library is present, and the pointer is valid for a write.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        ensure!(
            version >= OLDEST_DRIVER,
            "this NVIDIA driver supports CUDA {major}.{minor}, but Ingot needs CUDA 12.8 (driver 570) or later"
        );
        let context = CudaContext::new(ordinal).context("cannot open the GPU")?;
        // SAFETY: no cudarc buffer is ever made, so there is nothing to track. With tracking on, a new stream
        // waits for the whole device, which would break a capture on another thread.
        unsafe { context.disable_event_tracking() };
        let (_, memory_bytes) = result::mem_get_info()?;
        Ok(Self { context, memory_bytes })
    }

    /// This machine's GPU, if it has one of this kind.
    pub fn of_target(target: &Target) -> Result<Option<Self>> {
        let gpu = (target.sm.is_some() && Self::is_present()).then(Self::open).transpose()?;
        Ok(gpu.filter(|gpu| gpu.target().is_ok_and(|own| own.sm == target.sm)))
    }

    pub fn target(&self) -> Result<Target> {
        let (major, minor) = self.context.compute_capability()?;
        let name = self.name()?;
        format!("sm_{major}{minor}").parse().with_context(|| format!("Ingot cannot compile for this {name}"))
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.context.name()?)
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// What the KV pools of these models may take together, before any is loaded.
    pub fn pool_bytes(&self, models: &[Footprint], options: PoolOptions) -> Result<usize> {
        let taken = models.iter().map(Footprint::bytes).sum();
        Ok(Footprint::pool_bytes(taken, options, self.memory_bytes, self.free_bytes()?.saturating_sub(taken)))
    }

    pub(super) fn free_bytes(&self) -> Result<usize> {
        self.context.bind_to_thread()?;
        Ok(result::mem_get_info()?.0)
    }
}

fn visible() -> usize {
    if has_driver() { CudaContext::device_count().map_or(0, |count| count as usize) } else { 0 }
}

fn has_driver() -> bool {
    // SAFETY: this loads NVIDIA's driver library, whose initialisers are sound.
    unsafe { sys::is_culib_present() }
}
