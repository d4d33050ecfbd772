//! Keeping the first items that fit a memory budget. Passes over a data set visit every item
//! equally often, so evicting one for another would gain nothing.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

/// What an item costs beyond its own bytes.
const OVERHEAD: usize = 96;

/// The bytes that are left to some caches together.
#[derive(Clone, Default)]
pub struct Budget(Arc<AtomicUsize>);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    /// Says whether there were so many.
    pub fn take(&self, bytes: usize) -> bool {
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub fn give_back(&self, bytes: usize) {
        self.0.fetch_add(bytes, Ordering::Relaxed);
    }
}

pub struct Cache<T> {
    slots: Vec<OnceLock<Arc<T>>>,
    budget: Budget,
    bytes_taken: AtomicUsize,
}

impl<T> Drop for Cache<T> {
    fn drop(&mut self) {
        self.budget.give_back(*self.bytes_taken.get_mut());
    }
}

impl<T> Cache<T> {
    pub fn new(items: usize, budget_bytes: usize) -> Self {
        Self::within(if budget_bytes == 0 { 0 } else { items }, Budget::new(budget_bytes))
    }

    pub fn within(items: usize, budget: Budget) -> Self {
        Self { slots: (0..items).map(|_| OnceLock::new()).collect(), budget, bytes_taken: 0.into() }
    }

    pub fn has(&self, index: usize) -> bool {
        self.slots.get(index).is_some_and(|slot| slot.get().is_some())
    }

    /// `load` gives the item and its size in bytes.
    pub fn get_or_load<E>(&self, index: usize, load: impl FnOnce() -> Result<(T, usize), E>) -> Result<Arc<T>, E> {
        let slot = self.slots.get(index);
        if let Some(item) = slot.and_then(OnceLock::get) {
            return Ok(item.clone());
        }
        let (item, bytes) = load()?;
        let item = Arc::new(item);
        if let Some(slot) = slot
            && self.budget.take(bytes + OVERHEAD)
        {
            self.bytes_taken.fetch_add(bytes + OVERHEAD, Ordering::Relaxed);
            slot.get_or_init(|| item.clone());
        }
        Ok(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_exceeds_the_budget_is_loaded_each_time() {
        let cache = Cache::new(4, 2500);
        let mut loaded = Vec::new();
        for index in (0..4).chain(0..4) {
            let load = || {
                loaded.push(index);
                Ok::<_, ()>((index, 1000))
            };
            assert_eq!(*cache.get_or_load(index, load).unwrap(), index);
        }
        assert_eq!(loaded, [0, 1, 2, 3, 2, 3]);
    }
}
