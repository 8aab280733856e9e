//! How the matmul of a mixture of experts divides into tiles. kernels/cuda/experts.cuh is the device's side.

use anyhow::{Result, ensure};
use ingot_ir::Function;
use ingot_ir::fused::{Footprint, Routing};
use ingot_ir::launch::Launch;

use crate::program::{MainLoop, Program, Source};

pub const HEADER: &str = "experts.cuh";

/// Each block keeps two numbers for each expert in shared memory.
const MOST_EXPERTS: usize = 1024;
const LISTING_THREADS: std::ops::RangeInclusive<usize> = 32..=1024;

#[derive(Clone, Copy)]
pub struct Experts {
    pub routing: Routing,
    tokens: usize,
    /// Whether all of a token's slots multiply the same input.
    shares_input: bool,
    pub lists: Lists,
}

/// Where a kernel finds each expert's slots.
#[derive(Clone, Copy, Default)]
pub struct Lists {
    /// In words of scratch memory.
    pub offset: usize,
    /// Whether the kernel always runs straight after another over the same routes, which has made them.
    pub are_made: bool,
}

impl Experts {
    pub fn new(routing: Routing, tokens: usize, shares_input: bool) -> Result<Self> {
        let experts = routing.experts;
        ensure!(experts <= MOST_EXPERTS, "a GPU can run at most {MOST_EXPERTS} experts, not {experts}");
        Ok(Self { routing, tokens, shares_input, lists: Lists::default() })
    }

    fn slots(&self) -> usize {
        self.tokens * self.routing.slots
    }

    /// Whether a full step leaves most experts unchosen.
    pub fn are_few(&self) -> bool {
        self.tokens == 1 || 2 * self.slots() < self.routing.experts
    }

    /// How many experts a full step is expected to reach.
    pub fn reached(&self) -> f64 {
        self.routing.share_reached(self.tokens) * self.routing.experts as f64
    }

    /// The rows that most experts have at most.
    pub fn typical_rows(&self) -> usize {
        let mean = self.slots() as f64 / self.routing.experts as f64;
        ((mean + 2.0 * mean.sqrt()).ceil() as usize).min(self.tokens)
    }

    /// How many tiles of this height a full step is expected to have. An expert's last one is half full.
    pub fn expected_tiles(&self, rows: usize) -> usize {
        let halves = if rows >= self.typical_rows() { 0.0 } else { self.reached() / 2.0 };
        (self.slots() as f64 / rows as f64 + halves).max(self.reached()).round() as usize
    }

    /// The same however the tokens choose.
    pub fn most_tiles(&self, rows: usize) -> usize {
        let started = self.slots().min(self.routing.experts);
        started + if rows >= self.tokens { 0 } else { (self.slots() - started) / rows }
    }

    pub fn static_shared_bytes(&self) -> usize {
        self.routing.experts * 2 * size_of::<u32>()
    }

    pub fn scratch_bytes(&self) -> usize {
        (self.lists.offset + self.routing.experts * (1 + self.tokens)) * size_of::<u32>()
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
        program.constant("TOKENS", self.tokens);
        program.constant("LISTS_AT", self.lists.offset);
        program.constant("FOLLOWS", self.lists.are_made);
        program.constant("SHARES_INPUT", self.shares_input);
        program.address("routes", self.routing.routes);
    }

    /// The kernel that lists each expert's slots, if that is needed and has not been done.
    pub fn listing(&self, kernel: &Function) -> Option<Source> {
        (self.tokens > 1 && !self.lists.are_made).then(|| {
            let mut program = Program::over_rows(kernel);
            self.declare(&mut program);
            let threads = self.slots().next_multiple_of(*LISTING_THREADS.start()).min(*LISTING_THREADS.end());
            program.finish(MainLoop {
                header: HEADER,
                call: format!("list_slots<{threads}>"),
                declarations: String::new(),
                resident_blocks: 1,
                launch: Launch { grid: [self.routing.experts, 1], threads, ..Launch::default() },
            })
        })
    }
}
