//! Runs a grid: a few clusters at a time, whose warps take turns.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, bail, ensure};

use crate::POISON;
use crate::block::Block;
use crate::card::{Card, card};
use crate::global::Global;
use crate::kernel::Kernel;
use crate::machine::{Machine, WarpState};
use crate::registers::{LANES, Registers, tabulate};
use crate::warp::Strands;

/// Enough for blocks that claim work to interleave. More start only when these all wait.
const USUAL_CLUSTERS: usize = 2;
/// After this many rounds of nothing but waiting and polling, it is a deadlock.
const MOST_IDLE_ROUNDS: usize = 1000;

#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Blocks in a cluster, along x.
    pub cluster: u32,
    pub shared_bytes: u32,
    pub parameters: Vec<u8>,
}

/// Gives the value for a launch, a block's index, and a thread's number in it.
pub type SpecialRegister = fn(&Launch, [u32; 3], u32) -> u32;

pub fn special_register(name: &str) -> Option<SpecialRegister> {
    Some(match name {
        "%tid.x" => |launch, _, thread| unflatten(thread, launch.block)[0],
        "%tid.y" => |launch, _, thread| unflatten(thread, launch.block)[1],
        "%tid.z" => |launch, _, thread| unflatten(thread, launch.block)[2],
        "%ntid.x" => |launch, _, _| launch.block[0],
        "%ntid.y" => |launch, _, _| launch.block[1],
        "%ntid.z" => |launch, _, _| launch.block[2],
        "%ctaid.x" => |_, block, _| block[0],
        "%ctaid.y" => |_, block, _| block[1],
        "%ctaid.z" => |_, block, _| block[2],
        "%nctaid.x" => |launch, _, _| launch.grid[0],
        "%nctaid.y" => |launch, _, _| launch.grid[1],
        "%nctaid.z" => |launch, _, _| launch.grid[2],
        "%cluster_ctarank" => |launch, block, _| block[0] % launch.cluster,
        "%cluster_nctarank" => |launch, _, _| launch.cluster,
        "%laneid" => |_, _, thread| thread % 32,
        "%lanemask_lt" => |_, _, thread| (1 << (thread % 32)) - 1,
        "WARP_SZ" => |_, _, _| 32,
        _ => return None,
    })
}

fn unflatten(index: u32, [width, height, _]: [u32; 3]) -> [u32; 3] {
    if index < width {
        [index, 0, 0]
    } else {
        [index % width, index / width % height, index / width / height]
    }
}

impl Launch {
    pub fn check(&self, card: &Card) -> Result<()> {
        let Self { kernel, grid, block, cluster, shared_bytes, .. } = self;
        ensure!(
            grid.iter().all(|&extent| extent > 0) && grid[1].max(grid[2]) < 1 << 16,
            "its grid is {grid:?}"
        );
        let most = kernel.most_threads.min(1024);
        ensure!((1..=most).contains(&self.threads().into()), "it allows {most} threads, not {block:?}");
        ensure!(*cluster == 1 || card.sm >= 90, "sm_{} has no clusters", card.sm);
        ensure!(
            (1..=8).contains(cluster) && grid[0].is_multiple_of(*cluster),
            "a grid of {grid:?} cannot have clusters of {cluster}"
        );
        let most = kernel.most_dynamic_shared_bytes.load(Ordering::Relaxed);
        ensure!(*shared_bytes as usize <= most, "it allows {most} dynamic shared bytes, not {shared_bytes}");
        Ok(())
    }

    fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    pub fn run(&self) -> Result<()> {
        let (mut global, mut parameters) = (Global::now(), self.parameters.clone());
        let mut unstarted = (0..self.grid.iter().product()).step_by(self.cluster as usize);
        let most_clusters = card()?.cores / self.cluster as usize;
        let (mut running, mut spare, mut idle_rounds) = (Vec::<Cluster>::new(), Vec::new(), 0);
        loop {
            let wanted = if idle_rounds > 0 { most_clusters.min(running.len() + 1) } else { USUAL_CLUSTERS };
            for first_block in unstarted.by_ref().take(wanted.saturating_sub(running.len())) {
                let mut cluster = spare.pop().unwrap_or_else(|| Cluster::new(self));
                cluster.start(self, first_block);
                running.push(cluster);
            }
            let Some(oldest) = running.first() else { return Ok(()) };
            if idle_rounds > MOST_IDLE_ROUNDS {
                bail!("{} is in deadlock:{}", self.kernel.name, oldest.describe_waits(&self.kernel));
            }
            idle_rounds += 1;
            for cluster in &mut running {
                if cluster.take_turns(&self.kernel, &mut global, &mut parameters)? {
                    idle_rounds = 0;
                }
            }
            spare.extend(running.extract_if(.., |cluster| cluster.has_ended()));
        }
    }
}

struct Warp {
    /// Of its block.
    rank: usize,
    strands: Strands,
    registers: Registers,
    state: WarpState,
}

struct Cluster {
    blocks: Vec<Block>,
    warps: Vec<Warp>,
}

impl Cluster {
    fn new(launch: &Launch) -> Self {
        let (blocks, each) = (launch.cluster as usize, (launch.threads() as usize).div_ceil(LANES));
        let warp = |number| Warp {
            rank: number / each,
            strands: Strands::default(),
            registers: launch.kernel.initial_registers.clone(),
            state: WarpState { index: number % each, ..WarpState::default() },
        };
        Self {
            blocks: (0..blocks).map(|_| Block::default()).collect(),
            warps: (0..blocks * each).map(warp).collect(),
        }
    }

    fn start(&mut self, launch: &Launch, first_block: u32) {
        let (kernel, warps) = (&launch.kernel, self.warps.len() / self.blocks.len());
        let shared_bytes = kernel.static_shared_bytes + launch.shared_bytes as usize;
        for (block, number) in self.blocks.iter_mut().zip(first_block..) {
            block.start(unflatten(number, launch.grid), shared_bytes, warps);
        }
        for Warp { rank, strands, registers, state } in &mut self.warps {
            let (block, first_thread) = (self.blocks[*rank].index, (state.index * LANES) as u32);
            strands.start(u32::MAX >> (first_thread + 32).saturating_sub(launch.threads()));
            let local = vec![POISON; kernel.local_bytes * LANES];
            *state = WarpState { index: state.index, local, ..WarpState::default() };
            for &(register, value) in &kernel.specials {
                let values = tabulate(|lane| value(launch, block, first_thread + lane as u32));
                registers.write(register, u32::MAX, &values);
            }
        }
    }

    /// Says whether any warp got further.
    fn take_turns(&mut self, kernel: &Kernel, global: &mut Global, parameters: &mut [u8]) -> Result<bool> {
        let mut has_advanced = false;
        for warp in self.warps.iter_mut().filter(|warp| !warp.strands.have_ended()) {
            let Warp { rank, strands, registers, state } = warp;
            let (blocks, rank) = (&mut self.blocks[..], *rank);
            let mut machine =
                Machine { registers, warp: state, blocks, rank, global, parameters, active: 0, lane: None };
            has_advanced |= strands.take_turn(kernel, &mut machine)?;
            if strands.have_ended() {
                self.blocks[rank].end_warp(state.index);
            }
        }
        Ok(has_advanced)
    }

    fn has_ended(&self) -> bool {
        self.blocks.iter().all(|block| block.live_threads == 0)
    }

    /// Names the first thread at each instruction, in each block.
    fn describe_waits(&self, kernel: &Kernel) -> String {
        let (mut text, mut seen) = (String::new(), Vec::new());
        for warp in &self.warps {
            for (lane, next) in warp.strands.places() {
                if !seen.contains(&(warp.rank, next)) {
                    seen.push((warp.rank, next));
                    let (block, thread) = (self.blocks[warp.rank].index, warp.state.index * LANES + lane);
                    let line = kernel.listing.describe(kernel.code[next].line);
                    _ = write!(text, "\n  block {block:?}, thread {thread} waits at {line}");
                }
            }
        }
        text
    }
}
