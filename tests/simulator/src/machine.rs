//! All that one warp's instructions can reach.

use anyhow::{Context, Result, bail, ensure};

use crate::block::Block;
use crate::global::Global;
use crate::registers::{LANES, Lanes, Register, Registers, Value, lanes_of, tabulate};

/// Where each state space begins among generic addresses. Global memory begins at zero.
pub const SHARED_WINDOW: u64 = 1 << 60;
pub const LOCAL_WINDOW: u64 = 2 << 60;
pub const PARAMETER_WINDOW: u64 = 3 << 60;
const WITHIN_WINDOW: u64 = SHARED_WINDOW - 1;

/// From this bit on, a shared address holds one more than its block's rank, or zero for the warp's own block.
const RANK_SHIFT: u32 = 24;
const WITHIN_BLOCK: u64 = (1 << RANK_SHIFT) - 1;

/// The same place in another block of the cluster, whether the address is shared or generic.
pub fn in_block(address: u64, rank: u64) -> u64 {
    address & (!WITHIN_WINDOW | WITHIN_BLOCK) | (rank + 1) << RANK_SHIFT
}

/// Whether a generic address means another place in each thread.
pub fn is_local(address: u64) -> bool {
    address & !WITHIN_WINDOW == LOCAL_WINDOW
}

/// What a warp keeps beside its registers.
#[derive(Default)]
pub struct WarpState {
    /// Its place in its block.
    pub index: usize,
    /// Each lane's local memory in turn.
    pub local: Vec<u8>,
    /// The generation of the barrier that it has arrived at and is waiting for.
    pub awaited: Option<u32>,
    /// Whether it has looked for another thread's write since it last looped.
    pub has_polled: bool,
    pub copies: Vec<AsyncCopy>,
    /// How many groups of copies each lane has committed.
    pub commits: Lanes<u32>,
    /// How many groups of `wgmma` it has committed.
    pub product_commits: u32,
    pub has_yielded: bool,
}

/// One lane's `cp.async` that has yet to land.
pub struct AsyncCopy {
    pub lane: usize,
    pub group: u32,
    pub to: u64,
    pub count: usize,
    pub bytes: [u8; 16],
}

pub struct Machine<'a> {
    pub registers: &'a mut Registers,
    pub warp: &'a mut WarpState,
    /// The cluster, and this warp's block in it.
    pub blocks: &'a mut [Block],
    pub rank: usize,
    pub global: &'a mut Global,
    pub parameters: &'a mut [u8],
    /// The lanes that run the current instruction.
    pub active: u32,
    /// The lane whose part of it is being done, if it is done lane by lane.
    pub lane: Option<usize>,
}

impl Machine<'_> {
    #[inline(always)]
    pub fn read<T: Value>(&self, register: Register) -> Lanes<T> {
        self.registers.read(register)
    }

    /// The value in the current lane, or else in the first active one.
    #[inline(always)]
    pub fn get<T: Value>(&self, register: Register) -> T {
        self.registers.view(register)(self.current_lane())
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, register: Register, values: &Lanes<T>) {
        self.registers.write(register, self.active, values);
    }

    #[inline(always)]
    pub fn current_lane(&self) -> usize {
        self.lane.unwrap_or(self.active.trailing_zeros() as usize) % LANES
    }

    #[inline(always)]
    pub fn each_lane(&mut self, mut work: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        for lane in lanes_of(self.active) {
            self.lane = Some(lane);
            work(self, lane)?;
        }
        self.lane = None;
        Ok(())
    }

    pub fn ensure_whole_warp(&self) -> Result<()> {
        ensure!(self.active == u32::MAX, "every lane must take part, but only {:#x} do", self.active);
        Ok(())
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.blocks[self.rank]
    }

    /// The block that a shared address is in, and the address within it.
    #[inline(always)]
    pub fn owner(&mut self, address: u64) -> Result<(&mut Block, u64)> {
        let block = match (address & WITHIN_WINDOW) >> RANK_SHIFT {
            0 => &mut self.blocks[self.rank],
            tag => match self.blocks.get_mut(tag as usize - 1) {
                Some(block) if block.live_threads > 0 => block,
                Some(_) => bail!("the cluster's block {} has ended, and its shared memory is gone", tag - 1),
                None => bail!("shared address {:#x} is out of bounds", address & WITHIN_WINDOW),
            },
        };
        Ok((block, address & WITHIN_BLOCK))
    }

    /// The memory of one access at a generic address, which must be a multiple of its size.
    #[inline(always)]
    pub fn access(&mut self, address: u64, count: usize) -> Result<&mut [u8]> {
        let offset = address & WITHIN_WINDOW;
        ensure!(offset & (count as u64 - 1) == 0, "address {offset:#x} is misaligned for {count} bytes");
        self.bytes(address, count)
    }

    #[inline(always)]
    pub fn bytes(&mut self, address: u64, count: usize) -> Result<&mut [u8]> {
        match address & !WITHIN_WINDOW {
            SHARED_WINDOW => self.owner(address).and_then(|(block, address)| block.bytes(address, count)),
            LOCAL_WINDOW | PARAMETER_WINDOW => self.private(address, count),
            _ => self.global.bytes(address, count),
        }
    }

    /// Visits each active lane's memory. Most often one check covers the span of them all.
    #[inline(always)]
    pub fn access_all(
        &mut self,
        addresses: &Lanes<u64>,
        count: usize,
        mut visit: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let (active, first) = (self.active, addresses[self.current_lane()]);
        let offsets: Lanes<i64> =
            tabulate(
                |lane| if active >> lane & 1 == 1 { addresses[lane].wrapping_sub(first) as i64 } else { 0 },
            );
        let (least, most, bits) = offsets.iter().fold((0, 0, first), |(least, most, bits), &offset| {
            (offset.min(least), offset.max(most), bits | offset as u64)
        });
        if bits.is_multiple_of(count as u64)
            && !is_local(first)
            && most.abs_diff(least) < 1 << 32
            && let Ok(span) = self.bytes(first.wrapping_add_signed(least), (most - least) as usize + count)
        {
            lanes_of(active)
                .for_each(|lane| visit(lane, &mut span[(offsets[lane] - least) as usize..][..count]));
            return Ok(());
        }
        self.each_lane(|machine, lane| machine.access(addresses[lane], count).map(|bytes| visit(lane, bytes)))
    }

    /// Local memory, or the kernel's parameters.
    fn private(&mut self, address: u64, count: usize) -> Result<&mut [u8]> {
        let (offset, lane, each) =
            ((address & WITHIN_WINDOW) as usize, self.current_lane(), self.warp.local.len() / LANES);
        let (space, memory) = match address & !WITHIN_WINDOW {
            LOCAL_WINDOW => ("local memory", &mut self.warp.local[lane * each..][..each]),
            _ => ("the parameters", &mut *self.parameters),
        };
        let bytes = memory.get_mut(offset..offset + count);
        bytes.with_context(|| format!("{count} bytes at offset {offset} are out of bounds of {space}"))
    }
}
