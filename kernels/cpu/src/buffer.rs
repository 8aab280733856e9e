//! Memory that threads share.

use std::ops::Range;
use std::slice;

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

/// Page-aligned memory that starts as zeros, and costs nothing until it is written.
///
/// Ranges count elements of the type asked for, and are checked as a slice's are.
pub struct Buffer(MmapRaw);

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes).with_context(|| format!("not enough memory for {bytes} bytes"))?;
        Ok(Self(map.into()))
    }

    /// Asks for large pages, which suits memory that will be filled and then streamed.
    pub(crate) fn prefer_huge_pages(&self) {
        // Only a hint, so a refusal changes nothing.
        #[cfg(target_os = "linux")]
        let _ = self.0.advise(memmap2::Advice::HugePage);
    }

    /// Fills the buffer with bits that are NaN in every float type.
    pub fn poison(&mut self) {
        self.get_mut(0..self.0.len()).fill(u8::MAX);
    }

    pub fn get<T: Pod>(&self, range: Range<usize>) -> &[T] {
        // SAFETY: `locate` checks the range, and whoever claims these bytes promises that nobody reads them.
        unsafe { slice::from_raw_parts(self.locate(&range), range.len()) }
    }

    pub fn get_mut<T: Pod>(&mut self, range: Range<usize>) -> &mut [T] {
        // SAFETY: the whole buffer is borrowed exclusively.
        unsafe { self.claim(range) }
    }

    /// Lends one thread a part to write, while others use other parts.
    ///
    /// # Safety
    ///
    /// Nothing else may refer to these bytes while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive access")]
    pub unsafe fn claim<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: `locate` checks the range, and the caller rules out aliases.
        unsafe { slice::from_raw_parts_mut(self.locate(&range), range.len()) }
    }

    fn locate<T>(&self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.0.len() / size_of::<T>(), "out of bounds");
        self.0.as_mut_ptr().cast::<T>().wrapping_add(range.start)
    }
}

/// Hints that this address, which need not be valid, will be read soon.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
