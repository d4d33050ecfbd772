//! Locking a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in another thread leaves none of our shared state half changed, so poisoning is ignored.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
