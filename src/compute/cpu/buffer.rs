//! Recycled, cache-line-aligned memory. Fresh allocations would spend a fifth of a training step
//! in page faults.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};

const LINE: usize = 16;
/// Below this many floats the system allocator recycles well enough.
const SMALLEST_KEPT: usize = 8192;

static SPARE: Mutex<Vec<Vec<f32>>> = Mutex::new(Vec::new());

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

fn spare() -> MutexGuard<'static, Vec<Vec<f32>>> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns recycled memory to the system; for when the shapes in use change.
pub fn release_spare() {
    spare().clear();
}

/// Asks for huge pages, which save page faults and address translations.
fn allocate(len: usize) -> Vec<f32> {
    let storage = vec![0.0; len];
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let skipped = storage.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        if let Some(bytes @ HUGE_PAGE..) = size_of_val(&storage[..]).checked_sub(skipped) {
            let start = storage.as_ptr().wrapping_byte_add(skipped).cast_mut();
            // SAFETY: the range lies inside `storage`, and the advice changes no content.
            unsafe { libc::madvise(start.cast(), bytes - bytes % HUGE_PAGE, libc::MADV_HUGEPAGE) };
        }
    }
    storage
}

/// Floats from the start of `storage` to its first cache line.
fn misalignment(storage: &[f32]) -> usize {
    storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE
}

/// A stride of at least `len` floats that is an odd number of cache lines, so that what lies at
/// its multiples does not compete for one cache set.
pub fn staggered(len: usize) -> usize {
    len.next_multiple_of(LINE) | LINE
}

/// Lends this thread's work space, holding whatever its last user left. Calls must not nest.
pub fn with_scratch<T>(len: usize, work: impl FnOnce(&mut [f32]) -> T) -> T {
    SCRATCH.with_borrow_mut(|storage| {
        if storage.len() < len + LINE {
            *storage = allocate(len + LINE);
        }
        let start = misalignment(storage);
        work(&mut storage[start..start + len])
    })
}

pub struct Buffer {
    storage: Vec<f32>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// A buffer holding arbitrary values.
    pub fn new(len: usize) -> Self {
        let needed = len + LINE;
        let storage = Self::recycled(needed).unwrap_or_else(|| allocate(needed));
        Self { start: misalignment(&storage), storage, len }
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut buffer = Self::new(values.len());
        buffer.copy_from_slice(values);
        buffer
    }

    /// The closest fit; among equals the one released last, which is likeliest to be in cache.
    fn recycled(needed: usize) -> Option<Vec<f32>> {
        if needed < SMALLEST_KEPT {
            return None;
        }
        let mut spare = spare();
        let fitting = (0..spare.len()).rev().filter(|&index| (needed..needed * 2).contains(&spare[index].len()));
        let best = fitting.min_by_key(|&index| spare[index].len())?;
        Some(spare.remove(best))
    }

    /// Hands the memory to Burn, which gives it back by dropping it.
    pub fn into_bytes(self) -> Bytes {
        let len = size_of_val(&*self);
        // SAFETY: the controller's memory is exactly `len` initialised bytes.
        unsafe { Bytes::from_controller(Box::new(self), len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.storage.len() >= SMALLEST_KEPT {
            spare().push(std::mem::take(&mut self.storage));
        }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.storage[self.start..self.start + self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..self.start + self.len]
    }
}

impl AllocationController for Buffer {
    fn alloc_align(&self) -> usize {
        align_of::<f32>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    unsafe fn memory_mut(&mut self, _: AccessPolicy) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let len = size_of_val(&**self);
        // SAFETY: the same memory seen as bytes; the trait's callers never de-initialise it.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), len) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the same memory seen as bytes.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), size_of_val(&**self)) })
    }
}
