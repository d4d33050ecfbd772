//! Large blocks of memory, cut up and joined again. Fresh allocations would spend a fifth of a
//! training step in page faults, and a pool of whole buffers holds on to every size at once.

use std::ops::Range;

use crate::valgrind;

/// Floats in a cache line.
pub const LINE: usize = 16;
/// Each slab doubles the arena, within these sizes. Pages that are never touched cost nothing.
const SMALLEST_SLAB: usize = 1 << 20;
const LARGEST_SLAB: usize = 64 << 20;

/// Gives `advice` on the whole huge pages among `len` floats at `start`.
///
/// # Safety
/// The floats are the caller's, and nothing needs their values if the advice discards them.
#[cfg(target_os = "linux")]
unsafe fn advise(start: *mut f32, len: usize, advice: libc::c_int) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let pages = (len * size_of::<f32>()).saturating_sub(skipped) / HUGE_PAGE;
    if pages > 0 {
        // SAFETY: the pages lie inside the caller's floats.
        unsafe { libc::madvise(start.wrapping_byte_add(skipped).cast(), pages * HUGE_PAGE, advice) };
    }
}

/// An allocation of initialised floats that starts on a cache line. It gives out only a raw pointer,
/// so that several owners can each hold a slice of it.
pub struct Aligned {
    /// Only reached through `as_mut_ptr`, which leaves those slices valid.
    storage: Vec<f32>,
    skipped: usize,
    len: usize,
}

impl Aligned {
    pub fn new(len: usize) -> Self {
        let storage = vec![0.0f32; len.saturating_add(LINE)];
        let skipped = storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
        valgrind::mark_unused(storage.as_ptr(), storage.len());
        Self { storage, skipped, len }
    }

    /// Huge pages save page faults and address translations.
    pub fn with_huge_pages(len: usize) -> Self {
        #[cfg_attr(not(target_os = "linux"), allow(unused_mut))]
        let mut aligned = Self::new(len);
        #[cfg(target_os = "linux")]
        // SAFETY: the floats were just allocated, and this advice changes no content.
        unsafe {
            advise(aligned.storage.as_mut_ptr(), aligned.storage.len(), libc::MADV_HUGEPAGE);
        }
        aligned
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Valid for `len` floats until `self` is dropped.
    pub fn start(&mut self) -> *mut f32 {
        self.storage.as_mut_ptr().wrapping_add(self.skipped)
    }
}

struct Slab {
    memory: Aligned,
    /// In order, inside `memory`, never adjacent, and used by nobody.
    free: Vec<Range<usize>>,
}

impl Slab {
    fn new(len: usize) -> Self {
        let whole = 0..len;
        Self { memory: Aligned::with_huge_pages(len), free: vec![whole] }
    }

    fn is_unused(&self) -> bool {
        self.free.first() == Some(&(0..self.memory.len()))
    }

    fn take(&mut self, len: usize) -> Option<*mut f32> {
        let index = self.free.iter().position(|free| free.len() >= len)?;
        let offset = self.free[index].start;
        self.free[index].start += len;
        if self.free[index].is_empty() {
            self.free.remove(index);
        }
        Some(self.memory.start().wrapping_add(offset))
    }

    fn offset_of(&mut self, start: *mut f32) -> Option<usize> {
        let offset = start.addr().checked_sub(self.memory.start().addr())? / size_of::<f32>();
        (offset < self.memory.len()).then_some(offset)
    }

    /// # Safety
    /// `range` is what one call of `take` gave. It has not been put back, and is never used again.
    unsafe fn put(&mut self, mut range: Range<usize>) {
        let mut index = self.free.partition_point(|free| free.start < range.start);
        if self.free.get(index).is_some_and(|next| next.start == range.end) {
            range.end = self.free.remove(index).end;
        }
        if index > 0 && self.free[index - 1].end == range.start {
            index -= 1;
            range.start = self.free.remove(index).start;
        }
        self.free.insert(index, range);
    }
}

#[derive(Default)]
pub struct Arena {
    slabs: Vec<Slab>,
}

impl Arena {
    /// The start of `len` initialised floats, a whole number of cache lines. They are the caller's
    /// until they are put back or the arena is dropped.
    ///
    /// It takes the first place with room, which keeps the touched memory small and likely to be in cache.
    pub fn take(&mut self, len: usize) -> *mut f32 {
        assert!(len > 0 && len.is_multiple_of(LINE), "an arena lends whole cache lines");
        for slab in &mut self.slabs {
            if let Some(start) = slab.take(len) {
                return start;
            }
        }
        let total: usize = self.slabs.iter().map(|slab| slab.memory.len()).sum();
        let wanted = total.max(len.saturating_mul(4));
        let mut slab = Slab::new(wanted.clamp(SMALLEST_SLAB, LARGEST_SLAB).max(len));
        let start = slab.take(len).expect("a new slab has room");
        self.slabs.push(slab);
        start
    }

    /// # Safety
    /// This arena's `take(len)` gave `start`. The floats have not been put back, and are never used again.
    pub unsafe fn put(&mut self, start: *mut f32, len: usize) {
        for slab in &mut self.slabs {
            if let Some(offset) = slab.offset_of(start) {
                // SAFETY: the caller's promise, for the slab that holds `start`.
                unsafe { slab.put(offset..offset + len) };
                return;
            }
        }
    }

    /// Returns what is not lent out to the system.
    pub fn shrink(&mut self) {
        self.slabs.retain(|slab| !slab.is_unused());
        #[cfg(target_os = "linux")]
        for slab in &mut self.slabs {
            for free in &slab.free {
                // SAFETY: a free range is inside the slab, and nobody uses it. It comes back as zeros.
                unsafe { advise(slab.memory.start().add(free.start), free.len(), libc::MADV_DONTNEED) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn parts_never_overlap_and_all_join_again(
            turns in proptest::collection::vec((1..40_000usize, any::<Option<usize>>()), 1..60),
        ) {
            let mut arena = Arena::default();
            let mut lent = Vec::<(*mut f32, usize)>::new();
            for (lines, returned) in turns {
                let len = lines * LINE;
                let start = arena.take(len);
                prop_assert_eq!(start.addr() % 64, 0);
                for &(other, other_len) in &lent {
                    prop_assert!(other.wrapping_add(other_len) <= start || start.wrapping_add(len) <= other);
                }
                lent.push((start, len));
                if let Some(index) = returned {
                    let (start, len) = lent.swap_remove(index % lent.len());
                    // SAFETY: it was lent, and has left the list.
                    unsafe { arena.put(start, len) };
                }
            }
            for (start, len) in lent {
                // SAFETY: each was lent, and is in the list once.
                unsafe { arena.put(start, len) };
            }
            arena.shrink();
            prop_assert!(arena.slabs.is_empty());
        }
    }
}
