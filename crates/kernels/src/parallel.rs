//! Spreading a kernel's tasks over the thread pool.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

thread_local! {
    static SINGLE_THREADED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with every kernel kept on this thread, for callers that fill the cores themselves.
pub fn on_this_thread<T>(work: impl FnOnce() -> T) -> T {
    let before = SINGLE_THREADED.replace(true);
    let result = work();
    SINGLE_THREADED.set(before);
    result
}

pub fn threads() -> usize {
    if SINGLE_THREADED.get() { 1 } else { rayon::current_num_threads() }
}

/// Calls `task` exactly once with each index below `tasks`.
pub fn for_each(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks == 1 || threads() == 1 {
        for index in 0..tasks {
            task(index);
        }
    } else {
        (0..tasks).into_par_iter().for_each(task);
    }
}

/// Gives each task its index and its own `size` items. The last may get fewer.
pub fn for_each_chunk<T: Send>(items: &mut [T], size: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let chunks = Chunks::new(items, size);
    for_each(chunks.count(), &|index| {
        // SAFETY: each index is used once.
        task(index, unsafe { chunks.get(index) })
    });
}

/// The same for two slices, which must have the same number of chunks.
pub fn for_each_chunk_pair<A: Send, B: Send>(
    first: &mut [A],
    first_size: usize,
    second: &mut [B],
    second_size: usize,
    task: impl Fn(usize, &mut [A], &mut [B]) + Sync,
) {
    let first = Chunks::new(first, first_size);
    let second = Chunks::new(second, second_size);
    assert_eq!(first.count(), second.count(), "the slices have different numbers of chunks");
    for_each(first.count(), &|index| {
        // SAFETY: each index is used once.
        unsafe { task(index, first.get(index), second.get(index)) }
    });
}

/// The `index`th run of `size` items out of `len`. Different indices never share an item.
#[inline]
pub fn block(index: usize, size: usize, len: usize) -> Range<usize> {
    let start = index.saturating_mul(size).min(len);
    start..start.saturating_add(size).min(len)
}

/// `range` in runs of at most `size`.
#[inline]
pub fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..start.saturating_add(size).min(end))
}

/// A block size near `wanted`, a multiple of `multiple`, that cuts `len` into even blocks and
/// gives every thread the same number of them.
pub fn even_block(len: usize, wanted: usize, multiple: usize) -> usize {
    let count = len.div_ceil(wanted).next_multiple_of(threads());
    len.div_ceil(count).next_multiple_of(multiple)
}

/// A slice whose chunks several tasks write at once.
struct Chunks<'a, T> {
    start: *mut T,
    len: usize,
    size: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: items are only reached through `get`, whose callers promise that each goes to one thread.
unsafe impl<T: Send> Sync for Chunks<'_, T> {}

impl<'a, T> Chunks<'a, T> {
    fn new(items: &'a mut [T], size: usize) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), size, borrow: PhantomData }
    }

    fn count(&self) -> usize {
        self.len.div_ceil(self.size)
    }

    /// # Safety
    /// No other call has this index.
    unsafe fn get(&self, index: usize) -> &'a mut [T] {
        let range = block(index, self.size, self.len);
        // SAFETY: a block is inside the slice, and shares no item with that of another index.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
