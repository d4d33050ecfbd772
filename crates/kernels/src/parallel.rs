//! Spreading a kernel's tasks over the thread pool.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

thread_local! {
    static ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with every kernel kept on this thread, for callers that fill the cores themselves.
pub fn on_this_thread<T>(work: impl FnOnce() -> T) -> T {
    let before = ALONE.replace(true);
    let result = work();
    ALONE.set(before);
    result
}

pub fn threads() -> usize {
    if ALONE.get() { 1 } else { rayon::current_num_threads() }
}

pub fn for_each(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    if tasks == 1 || threads() == 1 {
        (0..tasks).for_each(task);
    } else {
        (0..tasks).into_par_iter().for_each(task);
    }
}

/// Gives each task its index and its own `chunk` items of `items`.
pub fn for_each_chunk<T: Send>(items: &mut [T], chunk: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let len = items.len();
    let items = Disjoint::new(items);
    for_each(len.div_ceil(chunk), &|index| {
        // SAFETY: chunks with different indices do not overlap.
        task(index, unsafe { items.slice(block(index, chunk, len)) })
    });
}

/// The `index`th run of `size` items out of `len`.
pub fn block(index: usize, size: usize, len: usize) -> Range<usize> {
    (index * size).min(len)..((index + 1) * size).min(len)
}

/// `range` in runs of at most `size`.
pub fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..(start + size).min(end))
}

/// A block size near `wanted`, a multiple of `multiple`, that cuts `len` into even blocks and
/// gives every thread the same number of them.
pub fn even_block(len: usize, wanted: usize, multiple: usize) -> usize {
    let count = len.div_ceil(wanted).next_multiple_of(threads());
    len.div_ceil(count).next_multiple_of(multiple)
}

/// A slice that several tasks write at once, each its own part.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are only reached through `unsafe` code that promises not to overlap.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    pub fn start(&self) -> *mut T {
        self.start
    }

    /// # Safety
    /// Nothing else may use `range` while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds by the assertion, exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
