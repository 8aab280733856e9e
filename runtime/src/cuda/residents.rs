//! All that stays in GPU memory. It is allocated before any graph is captured, and never moves.

use anyhow::{Context, Result};
use cudarc::driver::CudaStream;
use ingot_ir::Plan;
use ingot_kernels::step as device;
use ingot_models::Weights;

use super::Gpu;
use super::driver::DeviceMemory;
use super::footprint::{ALIGNMENT, Footprint, STEPS_IN_FLIGHT, mebibytes};
use super::upload::upload;
use crate::step::PoolOptions;

pub struct Residents {
    weights: Packed,
    caches: Packed,
    pub arena: DeviceMemory,
    /// One step is uploaded while the one before it runs.
    pub step_buffers: Vec<DeviceMemory>,
    sampled: DeviceMemory,
    pub scratch: DeviceMemory,
    mailbox: DeviceMemory,
    counters: DeviceMemory,
    /// For each launch of the last step, the GPU's clock when its turn came.
    pub timeline: DeviceMemory,
    pub pages: usize,
}

/// Many arrays in one allocation.
struct Packed {
    memory: DeviceMemory,
    offsets: Vec<usize>,
}

impl Packed {
    fn new(gpu: &Gpu, sizes: impl Iterator<Item = usize>, what: &str) -> Result<Self> {
        let mut end = 0;
        let place = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(ALIGNMENT);
            start
        };
        let offsets = sizes.map(place).collect();
        Ok(Self { memory: allocate(gpu, end, what)?, offsets })
    }

    fn address(&self, index: usize) -> u64 {
        self.memory.address() + self.offsets[index] as u64
    }
}

impl Residents {
    pub fn new(
        gpu: &Gpu,
        plan: &Plan,
        sizes: &Footprint,
        source: &Weights,
        options: PoolOptions,
        stream: &CudaStream,
    ) -> Result<Self> {
        let weights = Packed::new(gpu, plan.weights.iter().map(|recipe| recipe.bytes()), "the weights")?;
        let arena =
            allocate(gpu, sizes.arena, "activations (lower --max-num-batched-tokens or --max-num-seqs)")?;
        let step_buffers = (0..STEPS_IN_FLIGHT)
            .map(|_| allocate(gpu, sizes.step_buffer, "a step's description"))
            .collect::<Result<_>>()?;
        let sampled = allocate(gpu, sizes.sampled, "sampled tokens")?;
        let scratch = allocate(gpu, sizes.scratch, "sampling")?;
        let mailbox = allocate(gpu, sizes.mailbox, "attention's partial results")?;
        let counters = allocate(gpu, sizes.counters, "counters")?;
        let timeline = allocate(gpu, sizes.timeline, "the timeline")?;

        let pages = sizes.pool_pages(plan, options, gpu.memory_bytes(), gpu.free_bytes()?)?;
        let caches =
            Packed::new(gpu, plan.caches.iter().map(|cache| pages * cache.page_bytes()), "the KV cache")?;
        for zeroed in [&sampled, &counters] {
            zeroed.fill(0, stream)?;
        }
        mailbox.fill(0xff, stream)?;
        // All ones is a NaN in every float type.
        for poisoned in [&arena, &scratch, &caches.memory].into_iter().filter(|_| options.poison) {
            poisoned.fill(0xff, stream)?;
        }
        upload(gpu, source, &plan.weights, &weights.offsets, &weights.memory)?;
        Ok(Self {
            weights,
            caches,
            arena,
            step_buffers,
            sampled,
            scratch,
            mailbox,
            counters,
            timeline,
            pages,
        })
    }

    pub fn weight(&self, index: usize) -> u64 {
        self.weights.address(index)
    }

    pub fn cache(&self, index: usize) -> u64 {
        self.caches.address(index)
    }

    pub fn read_cache(&self, index: usize, offset: usize, into: &mut [u8]) -> Result<()> {
        self.caches.memory.download(self.caches.offsets[index] + offset, into)
    }

    /// The addresses that are the same for every bucket.
    pub fn common_addresses(&self, buffer: usize) -> device::Step {
        device::Step {
            header: self.step_buffers[buffer].address(),
            sampled: self.sampled.address(),
            scratch: self.scratch.address(),
            mailbox: self.mailbox.address(),
            counters: self.counters.address(),
            began: self.timeline.address(),
            ..bytemuck::Zeroable::zeroed()
        }
    }
}

fn allocate(gpu: &Gpu, bytes: usize, what: &str) -> Result<DeviceMemory> {
    DeviceMemory::new(&gpu.context, bytes).with_context(|| {
        let free = mebibytes(gpu.free_bytes().unwrap_or(0));
        format!(
            "there is too little GPU memory for {what}: it takes {}, and {free} is free",
            mebibytes(bytes)
        )
    })
}
