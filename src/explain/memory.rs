//! Where a card's memory would go, by the executor's own sums.

use anyhow::Result;
use clap::ValueEnum;
use ingot_ir::launch::DeviceCode;
use ingot_ir::plan::PAGE_TOKENS;
use ingot_ir::{Plan, Target};
use ingot_runtime::cuda::{Footprint, Gpu};
use ingot_runtime::step::PoolOptions;
use serde::Serialize;

use super::ExplainOptions;

/// What the driver takes for a process, its kernels and its graphs, as measured on an H100.
const CONTEXT_BYTES: usize = 550 << 20;

/// The first of each target is its most common.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Card {
    A100,
    #[value(name = "a100-40")]
    A100With40,
    A10g,
    L40s,
    L4,
    Rtx4090,
    H100,
    H200,
    B200,
    Rtx5090,
}

#[derive(Serialize)]
pub struct MemoryPlan {
    /// Its name and its bytes. The CPU has none.
    pub card: Option<(String, usize)>,
    pub parts: Vec<(&'static str, usize)>,
    /// In words: how much the KV cache holds, or why there is no room for one.
    pub capacity: String,
}

impl Card {
    /// The compute capability, and about how many GiB CUDA can use. That varies a little with the driver.
    fn figures(self) -> (u32, f64) {
        match self {
            Self::A100 => (80, 79.1),
            Self::A100With40 => (80, 39.3),
            Self::A10g => (86, 21.9),
            Self::L40s => (89, 44.3),
            Self::L4 => (89, 21.9),
            Self::Rtx4090 => (89, 23.5),
            Self::H100 => (90, 79.1),
            Self::H200 => (90, 139.7),
            Self::B200 => (100, 178.3),
            Self::Rtx5090 => (120, 31.3),
        }
    }

    pub fn target(self) -> Result<Target> {
        format!("sm_{}", self.figures().0).parse()
    }

    fn name_and_bytes(self) -> Option<(String, usize)> {
        Some((
            self.to_possible_value()?.get_name().to_uppercase(),
            (self.figures().1 * f64::from(1 << 30)) as usize,
        ))
    }
}

impl MemoryPlan {
    pub fn new(
        plan: &Plan,
        code: Option<&DeviceCode>,
        target: &Target,
        pool: PoolOptions,
        options: &ExplainOptions,
    ) -> Result<Self> {
        let token_bytes = plan.page_bytes() / PAGE_TOKENS;
        let (Some(code), Some((name, card_bytes))) = (code, card(target, options)?) else {
            let parts = vec![("weights", plan.weight_bytes()), ("activations", plan.arena_bytes)];
            return Ok(Self {
                card: None,
                parts,
                capacity: format!("Each cached token takes {token_bytes} bytes."),
            });
        };
        let footprint = Footprint::new(plan, code, pool.context);
        let free_bytes = card_bytes.saturating_sub(footprint.bytes() + CONTEXT_BYTES);
        let pages = footprint.pool_pages(plan, pool, card_bytes, free_bytes);
        let pool_bytes = pages.as_ref().map_or(0, |pages| pages * plan.page_bytes());
        let parts = vec![
            ("weights", footprint.weights),
            ("activations", footprint.arena),
            ("step buffers and workspace", footprint.bytes() - footprint.weights - footprint.arena),
            ("CUDA context and graphs", CONTEXT_BYTES),
            ("KV cache", pool_bytes),
            ("left for others", free_bytes - pool_bytes),
        ];
        let capacity = match pages.map(|pages| pages * PAGE_TOKENS) {
            Ok(tokens) => format!(
                "The KV cache holds {tokens} tokens of {token_bytes} bytes: {:.1} sequences of {}.",
                tokens as f64 / pool.context as f64,
                pool.context
            ),
            Err(error) => format!("The model does not fit: {error}."),
        };
        Ok(Self { card: Some((name, card_bytes)), parts, capacity })
    }
}

fn card(target: &Target, options: &ExplainOptions) -> Result<Option<(String, usize)>> {
    if let Some(bytes) = options.card_memory {
        return Ok(Some((format!("{target} card"), bytes)));
    }
    if options.card.is_none()
        && let Some(gpu) = Gpu::of_target(target)?
    {
        return Ok(Some((gpu.name()?, gpu.memory_bytes())));
    }
    let most_common =
        || Card::value_variants().iter().copied().find(|card| Some(card.figures().0) == target.sm);
    Ok(options.card.or_else(most_common).and_then(Card::name_and_bytes))
}
