//! Memory that threads share.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Memory that starts on a cache line, lies on huge pages if the system allows, and costs nothing until it is
/// written.
///
/// Ranges count elements of the type asked for, and are checked as a slice's are.
pub struct Buffer {
    map: Arc<MmapRaw>,
    /// No other buffer has any of these bytes of the map.
    bytes: Range<usize>,
}

impl Buffer {
    /// With `poison`, it starts as bits that are NaN in every float type.
    pub fn new(bytes: usize, poison: bool) -> Result<Self> {
        // Room to start and end on a huge page's edge.
        let map = MmapMut::map_anon(bytes.saturating_add(2 * HUGE_PAGE));
        let map = MmapRaw::from(map.with_context(|| format!("not enough memory for {bytes} bytes"))?);
        // Only a hint, so a refusal changes nothing.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        let mut buffer = Self { map: Arc::new(map), bytes: start..start + bytes };
        if poison {
            buffer.get_mut(0..bytes).fill(u8::MAX);
        }
        Ok(buffer)
    }

    /// Buffers that lie end to end, so that small ones share huge pages.
    pub fn several(sizes: &[usize]) -> Result<Vec<Self>> {
        let padded = |size: &usize| size.next_multiple_of(CACHE_LINE);
        let Self { map, bytes: Range { mut start, .. } } = Self::new(sizes.iter().map(padded).sum(), false)?;
        let next = |size: &usize| {
            let bytes = start..start + size;
            start += padded(size);
            Self { map: map.clone(), bytes }
        };
        Ok(sizes.iter().map(next).collect())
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

    /// Writes single elements, and leaves those between them to other threads.
    ///
    /// # Safety
    ///
    /// Nothing else may refer to the elements that are written.
    pub(crate) unsafe fn scatter<T: Pod>(&self, places: impl Iterator<Item = usize>, values: &[T]) {
        for (&value, at) in values.iter().zip(places) {
            // SAFETY: the caller rules out aliases.
            unsafe { self.claim(at..at + 1)[0] = value };
        }
    }

    fn locate<T>(&self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.bytes.len() / size_of::<T>(), "out of bounds");
        self.map.as_mut_ptr().wrapping_add(self.bytes.start).cast::<T>().wrapping_add(range.start)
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
