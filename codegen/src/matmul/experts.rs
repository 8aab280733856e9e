//! How the matmul of a mixture of experts divides into blocks. kernels/cuda/matmul_experts.cuh is the device's side.

use anyhow::{Result, ensure};
use ingot_ir::fused::{Footprint, Routing};

use crate::program::Program;

/// Each block lists its slots in shared memory, as 16-bit numbers.
const MOST_SEGMENT_TOKENS: usize = 4096;
const MOST_SEGMENT_SLOTS: usize = 1 << 16;
const MOST_GRID_ROWS: usize = u16::MAX as usize;

#[derive(Clone, Copy)]
pub struct Experts {
    pub routing: Routing,
    tokens: usize,
    /// Whether all of a token's slots multiply the same input.
    shares_input: bool,
}

impl Experts {
    pub fn new(routing: Routing, tokens: usize, shares_input: bool) -> Result<Self> {
        let experts = Self { routing, tokens, shares_input };
        ensure!(
            experts.grid_rows() <= MOST_GRID_ROWS,
            "a step of {tokens} tokens is too large for {} experts",
            routing.experts
        );
        Ok(experts)
    }

    /// The tokens that one block looks through.
    fn segment(&self) -> usize {
        self.tokens.min(MOST_SEGMENT_TOKENS).min(MOST_SEGMENT_SLOTS / self.routing.slots)
    }

    fn is_by_slot(&self) -> bool {
        self.tokens * self.routing.slots < self.routing.experts
    }

    pub fn grid_rows(&self) -> usize {
        let Routing { experts, slots, .. } = self.routing;
        if self.is_by_slot() { self.tokens * slots } else { experts * self.tokens.div_ceil(self.segment()) }
    }

    /// The rows that most blocks have at most. A block with more takes them in turns.
    pub fn typical_rows(&self) -> usize {
        let mean = (self.segment() * self.routing.slots) as f64 / self.routing.experts as f64;
        ((mean + 2.0 * mean.sqrt()).ceil() as usize).min(self.segment())
    }

    /// How many rows of the grid are expected to have work.
    pub fn busy_rows(&self) -> usize {
        let reached = self.routing.share_reached(self.segment()) * self.routing.experts as f64;
        reached.round() as usize * self.tokens.div_ceil(self.segment())
    }

    pub fn static_shared_bytes(&self) -> usize {
        self.segment() * size_of::<u16>()
    }

    /// The rows of the weight that a footprint needs from the first expert.
    pub fn weight_footprint(&self, product: &Footprint) -> Result<Footprint> {
        let Routing { experts, slots, width, .. } = self.routing;
        ensure!(
            product.width == slots * width,
            "on a GPU each result of `experts` must come from whole stacks, so a mixture needs the `fuse` pass"
        );
        let taps = product.taps.iter().map(|tap| tap / slots * experts).collect();
        Ok(Footprint { taps, width, ..product.clone() })
    }

    pub fn declare(&self, program: &mut Program) {
        program.constant("EXPERTS", self.routing.experts);
        program.constant("SLOTS", self.routing.slots);
        program.constant("EXPERT_ROWS", self.routing.width);
        program.constant("SEGMENT", self.segment());
        program.constant("BY_SLOT", self.is_by_slot());
        program.constant("SHARES_INPUT", self.shares_input);
        program.address("routes", self.routing.routes);
    }
}
