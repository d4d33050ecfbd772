//! Large blocks of memory, cut up and joined again. Fresh allocations would spend a fifth of a
//! training step in page faults, and a pool of whole buffers holds on to every size at once.

use std::ops::Range;

/// Floats in a cache line.
pub const LINE: usize = 16;
/// Each slab doubles the arena, within these sizes. What is never touched costs nothing.
const SLAB: Range<usize> = 1 << 20..64 << 20;
#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;

/// Gives `advice` on the whole huge pages among `len` floats at `start`.
///
/// # Safety
/// The floats are the caller's, and nothing needs their values if the advice discards them.
#[cfg(target_os = "linux")]
unsafe fn advise(start: *mut f32, len: usize, advice: libc::c_int) {
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    if let Some(bytes @ HUGE_PAGE..) = (len * size_of::<f32>()).checked_sub(skipped) {
        // SAFETY: the caller's promise; the range lies inside those floats.
        unsafe { libc::madvise(start.wrapping_byte_add(skipped).cast(), bytes - bytes % HUGE_PAGE, advice) };
    }
}

/// Asks for huge pages, which save page faults and address translations.
pub fn allocate(len: usize) -> Vec<f32> {
    #[cfg_attr(not(target_os = "linux"), allow(unused_mut))]
    let mut storage = vec![0.0; len];
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes no content.
    unsafe {
        advise(storage.as_mut_ptr(), len, libc::MADV_HUGEPAGE);
    }
    storage
}

/// Floats from the start of `storage` to its first cache line.
pub fn misalignment(storage: &[f32]) -> usize {
    storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE
}

struct Slab {
    /// Only ever reached through `as_mut_ptr`, which leaves the parts that are lent out valid.
    storage: Vec<f32>,
    usable: Range<usize>,
    /// In order, and never touching.
    free: Vec<Range<usize>>,
}

impl Slab {
    fn new(len: usize) -> Self {
        let storage = allocate(len + LINE);
        let usable = misalignment(&storage)..misalignment(&storage) + len;
        Self { storage, free: vec![usable.clone()], usable }
    }

    fn take(&mut self, len: usize) -> Option<*mut f32> {
        let index = self.free.iter().position(|free| free.len() >= len)?;
        let start = self.free[index].start;
        self.free[index].start += len;
        if self.free[index].is_empty() {
            self.free.remove(index);
        }
        Some(self.storage.as_mut_ptr().wrapping_add(start))
    }

    fn offset_of(&mut self, start: *mut f32) -> Option<usize> {
        let offset = start.addr().checked_sub(self.storage.as_mut_ptr().addr())? / size_of::<f32>();
        self.usable.contains(&offset).then_some(offset)
    }

    fn put(&mut self, mut range: Range<usize>) {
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
    /// The first place with room for `len` floats, a whole number of cache lines. Taking the first
    /// keeps the touched memory small, and likely to be in cache.
    pub fn take(&mut self, len: usize) -> *mut f32 {
        loop {
            if let Some(start) = self.slabs.iter_mut().find_map(|slab| slab.take(len)) {
                return start;
            }
            let total: usize = self.slabs.iter().map(|slab| slab.usable.len()).sum();
            self.slabs.push(Slab::new(total.max(4 * len).clamp(SLAB.start, SLAB.end).max(len)));
        }
    }

    /// Takes back what `take` gave.
    pub fn put(&mut self, start: *mut f32, len: usize) {
        for slab in &mut self.slabs {
            if let Some(offset) = slab.offset_of(start) {
                return slab.put(offset..offset + len);
            }
        }
    }

    /// Returns what is not lent out to the system.
    pub fn shrink(&mut self) {
        self.slabs.retain(|slab| slab.free.first() != Some(&slab.usable));
        #[cfg(target_os = "linux")]
        for slab in &mut self.slabs {
            for free in &slab.free {
                // SAFETY: nobody has these floats; they come back as zeros.
                unsafe { advise(slab.storage.as_mut_ptr().add(free.start), free.len(), libc::MADV_DONTNEED) }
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
            let (mut arena, mut lent) = (Arena::default(), Vec::<(*mut f32, usize)>::new());
            for (lines, returned) in turns {
                let (start, len) = (arena.take(lines * LINE), lines * LINE);
                prop_assert_eq!(start.addr() % 64, 0);
                let is_apart = |&(other, its): &(*mut f32, usize)| {
                    other.wrapping_add(its) <= start || start.wrapping_add(len) <= other
                };
                prop_assert!(lent.iter().all(is_apart));
                lent.push((start, len));
                if let Some(index) = returned {
                    let (start, len) = lent.swap_remove(index % lent.len());
                    arena.put(start, len);
                }
            }
            lent.into_iter().for_each(|(start, len)| arena.put(start, len));
            arena.shrink();
            prop_assert!(arena.slabs.is_empty());
        }
    }
}
