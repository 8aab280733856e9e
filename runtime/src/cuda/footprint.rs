//! How much of a GPU's memory a model takes, worked out with no GPU. The executor allocates exactly this.

use anyhow::{Result, ensure};
use ingot_ir::Plan;
use ingot_ir::launch::DeviceCode;
use ingot_ir::plan::PAGE_TOKENS;

use super::staging::Layout;
use crate::step::PoolOptions;

pub const STEPS_IN_FLIGHT: usize = 2;

/// Of each weight and each cache, within the allocation that they share.
pub const ALIGNMENT: usize = 1024;

/// The driver hands out memory in blocks of this size.
const BLOCK_BYTES: usize = 2 << 20;

/// A token's slot in the pool, and its row in a tensor map, are 32-bit integers.
const MOST_ROWS: usize = i32::MAX as usize;

/// The bytes of each allocation but the KV pool's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    pub weights: usize,
    pub arena: usize,
    pub(super) step_buffer: usize,
    pub(super) sampled: usize,
    pub(super) scratch: usize,
    pub(super) mailbox: usize,
    pub(super) counters: usize,
    pub(super) timeline: usize,
}

impl Footprint {
    /// Left free for the driver, which takes memory as it loads kernels and graphs.
    pub const DRIVER_BYTES: usize = 256 << 20;

    /// `context` is the most tokens in a sequence. `code` need not have its cubins.
    pub fn new(plan: &Plan, code: &DeviceCode, context: usize) -> Self {
        let schedules = || plan.schedules.iter().zip(&code.schedules);
        let layouts = schedules().map(|(schedule, code)| Layout::new(schedule.bucket, code.attention));
        let launches = schedules().map(|(schedule, code)| code.launches(schedule).count());
        Self {
            weights: plan.weights.iter().map(|recipe| recipe.bytes().next_multiple_of(ALIGNMENT)).sum(),
            arena: plan.arena_bytes,
            step_buffer: layouts.map(|layout| layout.most_bytes(context, plan.vocabulary)).max().unwrap_or(0),
            sampled: size_of::<u32>() * plan.buckets().iter().map(|bucket| bucket.outputs).max().unwrap_or(0),
            scratch: code.scratch_bytes,
            mailbox: code.mailbox_bytes,
            counters: size_of::<u32>() * code.counters,
            timeline: size_of::<u64>() * launches.max().unwrap_or(0),
        }
    }

    /// Enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            weights: self.weights.max(other.weights),
            arena: self.arena.max(other.arena),
            step_buffer: self.step_buffer.max(other.step_buffer),
            sampled: self.sampled.max(other.sampled),
            scratch: self.scratch.max(other.scratch),
            mailbox: self.mailbox.max(other.mailbox),
            counters: self.counters.max(other.counters),
            timeline: self.timeline.max(other.timeline),
        }
    }

    pub(super) fn most_outputs(&self) -> usize {
        self.sampled / size_of::<u32>()
    }

    /// All of it, in the driver's blocks. The small allocations share one.
    pub fn bytes(&self) -> usize {
        let small = self.sampled + self.scratch + self.counters + self.timeline;
        let allocations = [self.weights, self.arena, self.mailbox, small];
        let all = allocations.into_iter().chain([self.step_buffer; STEPS_IN_FLIGHT]);
        all.map(|bytes| bytes.next_multiple_of(BLOCK_BYTES)).sum()
    }

    /// What KV pools may take of a card on which models take `model_bytes`, and leave `free_bytes`.
    pub(super) fn pool_bytes(
        model_bytes: usize,
        options: PoolOptions,
        card_bytes: usize,
        free_bytes: usize,
    ) -> usize {
        let share = (card_bytes as f64 * options.gpu_memory_utilization) as usize;
        let available = share.saturating_sub(model_bytes).min(free_bytes).saturating_sub(Self::DRIVER_BYTES);
        options.bytes.unwrap_or(available)
    }

    /// The pages of the KV pool on a card of `card_bytes`, of which `free_bytes` are left after all this.
    pub fn pool_pages(
        &self,
        plan: &Plan,
        options: PoolOptions,
        card_bytes: usize,
        free_bytes: usize,
    ) -> Result<usize> {
        let bytes = Self::pool_bytes(self.bytes(), options, card_bytes, free_bytes);
        let most_heads = plan.caches.iter().map(|cache| cache.heads).max().unwrap_or(1);
        let pages = (bytes / plan.page_bytes().max(1)).min(MOST_ROWS / (most_heads * PAGE_TOKENS));
        ensure!(
            pages > 0,
            "there is too little GPU memory for a KV cache: the model takes {}, which leaves {} for pages of {} each; \
             raise --gpu-memory-utilization or --kv-cache-memory-bytes",
            mebibytes(self.bytes()),
            mebibytes(bytes),
            mebibytes(plan.page_bytes()),
        );
        let pool_bytes = pages * plan.page_bytes();
        ensure!(
            pool_bytes <= free_bytes,
            "there is too little GPU memory for the KV cache: it takes {}, and {} is free",
            mebibytes(pool_bytes),
            mebibytes(free_bytes)
        );
        Ok(pages)
    }
}

pub fn mebibytes(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
