//! Global memory. A device address is the host address of the same byte.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};

use crate::POISON;

static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Device,
    Host,
}

struct Allocation {
    start: u64,
    bytes: usize,
    side: Side,
}

/// Leaves a gap after each allocation, so that a small overrun cannot land in the next.
fn padded(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.checked_add(4096)?, 256).ok()
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `allocate` made it with this layout.
        unsafe { alloc::dealloc(self.start as *mut u8, padded(self.bytes).unwrap()) }
    }
}

pub fn allocate(bytes: usize, side: Side) -> Option<u64> {
    // SAFETY: the layout is never empty.
    let memory = std::ptr::NonNull::new(unsafe { alloc::alloc(padded(bytes)?) })?;
    // SAFETY: it has at least this many bytes.
    unsafe { memory.write_bytes(POISON, bytes) };
    let start = memory.as_ptr() as u64;
    ALLOCATIONS.lock().unwrap().insert(start, Arc::new(Allocation { start, bytes, side }));
    Some(start)
}

pub fn free(start: u64) -> Result<()> {
    let allocation = ALLOCATIONS.lock().unwrap().remove(&start);
    allocation.map(drop).with_context(|| format!("{start:#x} is not an allocation"))
}

pub fn device_bytes() -> usize {
    let allocations = ALLOCATIONS.lock().unwrap();
    allocations.values().filter(|held| held.side == Side::Device).map(|held| held.bytes).sum()
}

/// The allocations that existed at one moment, which it keeps alive.
pub struct Global {
    allocations: Vec<Arc<Allocation>>,
    /// The start and end of the last one used.
    recent: (u64, u64),
}

impl Global {
    pub fn now() -> Self {
        Self { allocations: ALLOCATIONS.lock().unwrap().values().cloned().collect(), recent: (0, 0) }
    }

    #[inline(always)]
    pub fn bytes(&mut self, address: u64, count: usize) -> Result<&mut [u8]> {
        if address < self.recent.0 || address.saturating_add(count as u64) > self.recent.1 {
            self.recent = self.find(address, count)?;
        }
        // SAFETY: the range lies in a live allocation. As with a real card, it is for the host's threads not
        // to use the same bytes at once.
        Ok(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, count) })
    }

    fn find(&self, address: u64, count: usize) -> Result<(u64, u64)> {
        let after = self.allocations.partition_point(|held| held.start <= address);
        let Some(Allocation { start, bytes, .. }) = self.allocations[..after].last().map(Arc::as_ref) else {
            bail!("global address {address:#x} is out of bounds: it is below every allocation");
        };
        let offset = address - start;
        if offset.saturating_add(count as u64) > *bytes as u64 {
            bail!("{count} bytes at offset {offset} are out of bounds of a global allocation of {bytes}");
        }
        Ok((*start, start + *bytes as u64))
    }
}
