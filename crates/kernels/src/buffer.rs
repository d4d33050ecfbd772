//! Cache-line-aligned memory, recycled through an arena for each thread.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::arena::{Aligned, Arena, LINE};
use crate::valgrind;

/// Below this many floats the system allocator recycles well enough.
const SMALLEST_RECYCLED: usize = 8192;
/// Keeps equal buffers from lying whole pages apart, where a load from one waits for a store to the other.
const GAP: usize = 9 * LINE;

static ALL_ARENAS: Mutex<Vec<Weak<Mutex<Arena>>>> = Mutex::new(Vec::new());

thread_local! {
    static ARENA: Arc<Mutex<Arena>> = {
        let arena = Arc::default();
        let mut all = lock(&ALL_ARENAS);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&arena));
        arena
    };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns unused memory to the system. Call it when the shapes in use change.
pub fn release_spare() {
    for arena in lock(&ALL_ARENAS).iter().filter_map(Weak::upgrade) {
        lock(&arena).shrink();
    }
    release_freed();
}

/// Makes the system allocator give up freed memory, which glibc would otherwise keep.
pub fn release_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}

enum Owner {
    Itself {
        _memory: Aligned,
    },
    /// With the floats that it has lent.
    Arena(Arc<Mutex<Arena>>, usize),
}

/// A fixed number of floats, used as a slice.
pub struct Buffer {
    /// `len` initialised floats, which `owner` keeps alive for this buffer alone.
    start: *mut f32,
    len: usize,
    owner: Owner,
}

// SAFETY: a buffer owns its floats as a `Vec` does, and the arena that takes them back is behind a mutex.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only lends a shared slice.
unsafe impl Sync for Buffer {}

/// What a buffer of `len` floats takes from its arena.
fn reserved(len: usize) -> usize {
    len.checked_add(GAP).and_then(|len| len.checked_next_multiple_of(LINE)).expect("the buffer is too large")
}

impl Buffer {
    /// A buffer that holds whatever its memory's last user left.
    pub(crate) fn new(len: usize) -> Self {
        let buffer = if len < SMALLEST_RECYCLED {
            let mut memory = Aligned::new(len);
            Self { start: memory.start(), len, owner: Owner::Itself { _memory: memory } }
        } else {
            let arena = ARENA.with(Arc::clone);
            let start = lock(&arena).take(reserved(len));
            Self { start, len, owner: Owner::Arena(arena, reserved(len)) }
        };
        valgrind::mark_unwritten(buffer.start, len);
        buffer
    }

    pub(crate) fn truncated(mut self, len: usize) -> Self {
        valgrind::mark_unused(self[len..].as_ptr(), self.len - len);
        self.len = len;
        self
    }

    pub fn copy_of(values: &[f32]) -> Self {
        let mut buffer = Self::new(values.len());
        buffer.copy_from_slice(values);
        buffer
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Arena(arena, lent) = &self.owner {
            valgrind::mark_unused(self.start, self.len);
            // SAFETY: `new` took exactly this from this arena, and no slice outlives the buffer.
            unsafe { lock(arena).put(self.start, *lent) };
        }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: the owner keeps these initialised floats for this buffer alone.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as for `deref`, and the buffer is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// The same for bytes.
pub(crate) struct ByteBuffer {
    floats: Buffer,
    len: usize,
}

impl ByteBuffer {
    pub fn new(len: usize) -> Self {
        Self { floats: Buffer::new(len.div_ceil(size_of::<f32>())), len }
    }
}

impl Deref for ByteBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.floats)[..self.len]
    }
}

impl DerefMut for ByteBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.floats)[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "`.ci/memcheck` runs it, and expects an error"]
    fn memcheck_sees_a_read_past_a_recycled_buffer() {
        let buffer = Buffer::new(SMALLEST_RECYCLED);
        // SAFETY: the float is in the gap that the buffer reserves after itself.
        let past_the_end = unsafe { buffer.start.add(buffer.len).read_volatile() };
        // Valgrind drops a load whose value is not used.
        std::hint::black_box(past_the_end);
    }
}
