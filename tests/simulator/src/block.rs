//! What a block's warps share: memory and barriers.

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use crate::POISON;

/// The hardware keeps the first kibibyte for itself.
pub const FIRST_SHARED_ADDRESS: usize = 1024;
pub const NAMED_BARRIERS: usize = 16;

#[derive(Default)]
pub struct Block {
    pub index: [u32; 3],
    shared: Vec<u8>,
    /// Threads in the warps that have not ended.
    pub live_threads: u32,
    /// The named ones, then one for each warpgroup.
    pub barriers: [Barrier; NAMED_BARRIERS + 8],
    /// How often each warp has arrived at the cluster's barrier. One that has ended is never waited for.
    pub cluster_arrivals: Vec<u32>,
    pub products: Vec<Product>,
    mbarriers: Vec<Mbarrier>,
}

/// A `wgmma` that has not been waited for, and may still be reading.
pub struct Product {
    pub warpgroup: usize,
    pub group: u32,
    /// Where its right factor starts.
    pub address: u64,
}

#[derive(Default)]
pub struct Barrier {
    pub arrived: u32,
    pub generation: u32,
    /// Threads whose predicate held, in this generation and in the last.
    pub votes: u32,
    pub last_votes: u32,
}

pub struct Mbarrier {
    address: u64,
    expected: u32,
    pending: u32,
    pending_bytes: i64,
    phase: u32,
    /// Bulk copies on their way, with their addresses.
    copies: Vec<(u64, Vec<u8>)>,
}

impl Block {
    pub fn start(&mut self, index: [u32; 3], shared_bytes: usize, warps: usize) {
        let mut shared = std::mem::take(&mut self.shared);
        shared.clear();
        shared.resize(shared_bytes, POISON);
        let (live_threads, cluster_arrivals) = (32 * warps as u32, vec![0; warps]);
        *self = Self { index, shared, live_threads, cluster_arrivals, ..Self::default() };
    }

    pub fn end_warp(&mut self, warp: usize) {
        self.live_threads -= 32;
        self.cluster_arrivals[warp] = u32::MAX;
    }

    #[inline(always)]
    pub fn bytes(&mut self, address: u64, count: usize) -> Result<&mut [u8]> {
        let (offset, size) = (address as i64 - FIRST_SHARED_ADDRESS as i64, self.shared.len());
        match self.shared.get_mut(offset as usize..(offset as usize).wrapping_add(count)) {
            Some(bytes) => Ok(bytes),
            None => Err(out_of_bounds(offset, count, size)),
        }
    }

    pub fn init_mbarrier(&mut self, address: u64, expected: u32) -> Result<()> {
        ensure!(address.is_multiple_of(8), "an mbarrier is misaligned");
        self.bytes(address, 8)?;
        self.mbarriers.retain(|barrier| barrier.address != address);
        let copies = Vec::new();
        self.mbarriers.push(Mbarrier {
            address,
            expected,
            pending: expected,
            pending_bytes: 0,
            phase: 0,
            copies,
        });
        Ok(())
    }

    pub fn mbarrier(&mut self, address: u64) -> Result<&mut Mbarrier> {
        let barrier = self.mbarriers.iter_mut().find(|barrier| barrier.address == address);
        barrier.context("no mbarrier has been initialised at this address")
    }

    /// A copy spoils its target at once and lands only when it is waited for, as the worst timing would have it.
    pub fn start_bulk_copy(&mut self, to: u64, image: Vec<u8>, barrier: u64) -> Result<()> {
        let is_overwritten = |product: &Product| (to..to + image.len() as u64).contains(&product.address);
        ensure!(
            !self.products.iter().any(is_overwritten),
            "it overwrites a factor of a wgmma that is still running"
        );
        self.bytes(to, image.len())?.fill(POISON);
        self.mbarrier(barrier)?.copies.push((to, image));
        Ok(())
    }

    pub fn has_completed(&mut self, barrier: u64, parity: u32) -> Result<bool> {
        loop {
            let state = self.mbarrier(barrier)?;
            if state.phase & 1 != parity & 1 {
                return Ok(true);
            }
            if state.copies.is_empty() {
                return Ok(false);
            }
            let (to, image) = state.copies.remove(0);
            state.update(0, -(image.len() as i64))?;
            self.bytes(to, image.len())?.copy_from_slice(&image);
        }
    }
}

#[cold]
fn out_of_bounds(offset: i64, count: usize, size: usize) -> Error {
    anyhow!("{count} bytes at offset {offset} are out of bounds of {size} shared bytes")
}

impl Mbarrier {
    /// Counts arrivals, and bytes that are announced or, if negative, that have landed.
    pub fn update(&mut self, arrivals: u32, bytes: i64) -> Result<()> {
        let Some(pending) = self.pending.checked_sub(arrivals) else {
            bail!("an mbarrier got more than its {} arrivals in one phase", self.expected);
        };
        (self.pending, self.pending_bytes) = (pending, self.pending_bytes + bytes);
        if self.pending == 0 && self.pending_bytes == 0 {
            (self.pending, self.phase) = (self.expected, self.phase + 1);
        }
        Ok(())
    }
}
