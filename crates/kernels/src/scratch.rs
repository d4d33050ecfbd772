//! Each thread's work space, which stays in its cache from one task to the next.

use std::cell::RefCell;

use crate::arena::{Aligned, LINE};
use crate::valgrind;

thread_local! {
    static SCRATCH: RefCell<Aligned> = RefCell::new(Aligned::new(0));
}

/// Lends `len` floats that hold whatever their last user left. A nested call panics.
pub fn with_scratch(len: usize, work: impl FnOnce(&mut [f32])) {
    SCRATCH.with_borrow_mut(|memory| {
        if memory.len() < len {
            *memory = Aligned::with_huge_pages(len);
        }
        let start = memory.start();
        valgrind::mark_unwritten(start, len);
        // SAFETY: the memory has at least `len` initialised floats, and stays borrowed until `work` returns.
        work(unsafe { std::slice::from_raw_parts_mut(start, len) });
        valgrind::mark_unused(start, len);
    })
}

/// A stride of at least `len` floats that is an odd number of cache lines, so that what lies at
/// its multiples does not compete for one cache set.
#[inline]
pub fn staggered(len: usize) -> usize {
    len.checked_next_multiple_of(LINE).expect("the stride is too large") | LINE
}
