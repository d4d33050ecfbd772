//! Cache-line-aligned memory, recycled through an arena for each thread.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cubecl_environment::bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};

use super::arena::{Arena, LINE, allocate, misalignment};

/// Below this many floats the system allocator recycles well enough.
const SMALLEST_KEPT: usize = 8192;
/// Keeps equal buffers from lying whole pages apart, where a load from one waits for a store to the other.
const GAP: usize = 9 * LINE;

static ARENAS: Mutex<Vec<Weak<Mutex<Arena>>>> = Mutex::new(Vec::new());

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
    static ARENA: Arc<Mutex<Arena>> = {
        let (arena, mut all) = (Arc::default(), locked(&ARENAS));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&arena));
        arena
    };
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns unused memory to the system; for when the shapes in use change.
pub fn release_spare() {
    locked(&ARENAS).iter().filter_map(Weak::upgrade).for_each(|arena| locked(&arena).shrink());
    release_freed();
}

/// Makes the system allocator give up what has been freed, which glibc would keep for good.
pub fn release_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that nobody has.
    unsafe {
        libc::malloc_trim(0);
    }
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

enum Owner {
    Itself { _storage: Vec<f32> },
    Arena(Arc<Mutex<Arena>>),
}

pub struct Buffer {
    start: *mut f32,
    len: usize,
    owner: Owner,
}

// SAFETY: a buffer alone has its floats, as a `Vec` does.
unsafe impl Send for Buffer {}
// SAFETY: likewise.
unsafe impl Sync for Buffer {}

fn reserved(len: usize) -> usize {
    len.next_multiple_of(LINE) + GAP
}

impl Buffer {
    /// A buffer holding arbitrary values.
    pub fn new(len: usize) -> Self {
        if len < SMALLEST_KEPT {
            let mut storage = vec![0.0; len + LINE];
            let skipped = misalignment(&storage);
            let start = storage.as_mut_ptr().wrapping_add(skipped);
            return Self { start, len, owner: Owner::Itself { _storage: storage } };
        }
        let arena = ARENA.with(Arc::clone);
        let start = locked(&arena).take(reserved(len));
        Self { start, len, owner: Owner::Arena(arena) }
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut buffer = Self::new(values.len());
        buffer.copy_from_slice(values);
        buffer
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
        if let Owner::Arena(arena) = &self.owner {
            locked(arena).put(self.start, reserved(self.len));
        }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the owner keeps these initialised floats for this buffer alone.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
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
