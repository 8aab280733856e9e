//! All that stays in GPU memory. It is allocated before any graph is captured, and never moves.

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaStream;
use ingot_ir::Plan;
use ingot_ir::launch::DeviceCode;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_kernels::step as device;
use ingot_models::Weights;

use super::Gpu;
use super::driver::DeviceMemory;
use super::upload::upload;
use crate::step::PoolOptions;

pub const STEPS_IN_FLIGHT: usize = 2;

const ALIGNMENT: usize = 1024;

/// Left free for the driver, which takes memory as it loads kernels and graphs.
const DRIVER_BYTES: usize = 256 << 20;

/// A token's slot in the pool, and its row in a tensor map, are 32-bit integers.
const MOST_ROWS: usize = i32::MAX as usize;

pub struct Residents {
    weights: Packed,
    caches: Packed,
    pub arena: DeviceMemory,
    /// One step is uploaded while the one before it runs.
    pub step_buffers: Vec<DeviceMemory>,
    sampled: DeviceMemory,
    scratch: DeviceMemory,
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
        code: &DeviceCode,
        source: &Weights,
        options: PoolOptions,
        step_bytes: usize,
        stream: &CudaStream,
    ) -> Result<Self> {
        let free_at_start = gpu.free_bytes()?;
        let most_outputs = plan.buckets().iter().map(|bucket| bucket.outputs).max().unwrap_or(0);
        let weights = Packed::new(gpu, plan.weights.iter().map(|recipe| recipe.bytes()), "the weights")?;
        let arena = allocate(
            gpu,
            plan.arena_bytes,
            "activations (lower --max-num-batched-tokens or --max-num-seqs)",
        )?;
        let step_buffers = (0..STEPS_IN_FLIGHT)
            .map(|_| allocate(gpu, step_bytes, "a step's description"))
            .collect::<Result<_>>()?;
        let sampled = allocate(gpu, 4 * most_outputs, "sampled tokens")?;
        let scratch = allocate(gpu, code.scratch_bytes, "sampling")?;
        let mailbox = allocate(gpu, code.mailbox_bytes, "attention's partial results")?;
        let counters = allocate(gpu, 4 * code.counters, "counters")?;
        let most_launches = plan
            .schedules
            .iter()
            .zip(&code.schedules)
            .map(|(schedule, code)| code.launches(schedule).count())
            .max();
        let timeline = allocate(gpu, 8 * most_launches.unwrap_or(0), "the timeline")?;

        let pages = pool_pages(gpu, plan, options, free_at_start.saturating_sub(gpu.free_bytes()?))?;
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

/// `taken` is what the rest of the model has used so far.
fn pool_pages(gpu: &Gpu, plan: &Plan, options: PoolOptions, taken: usize) -> Result<usize> {
    let share = (gpu.memory_bytes() as f64 * options.gpu_memory_utilization) as usize;
    let available = share.saturating_sub(taken).min(gpu.free_bytes()?).saturating_sub(DRIVER_BYTES);
    let bytes = options.bytes.unwrap_or(available);
    let most_heads = plan.caches.iter().map(|cache| cache.heads).max().unwrap_or(1);
    let pages = (bytes / plan.page_bytes().max(1)).min(MOST_ROWS / (most_heads * PAGE_TOKENS));
    ensure!(
        pages > 0,
        "there is too little GPU memory for a KV cache: the model takes {}, which leaves {} for pages of {} each; \
         raise --gpu-memory-utilization or --kv-cache-memory-bytes",
        mebibytes(taken),
        mebibytes(bytes),
        mebibytes(plan.page_bytes()),
    );
    Ok(pages)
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

fn mebibytes(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
