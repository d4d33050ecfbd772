//! Things that the runs of a sweep have in common. Each is kept while a run has it, and the last for the next run.

use std::sync::{Arc, Mutex, Weak};

use dawnwatch_storage::locked;

pub struct Kept<T>(Arc<Mutex<Items<T>>>);

struct Items<T> {
    all: Vec<Weak<T>>,
    last: Option<Arc<T>>,
}

impl<T> Default for Kept<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Items { all: Vec::new(), last: None })))
    }
}

impl<T> Clone for Kept<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Kept<T> {
    /// The latest that fits.
    pub fn find(&self, fits: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        let mut items = locked(&self.0);
        let found = items.all.iter().rev().filter_map(Weak::upgrade).find(|item| fits(item))?;
        Some(items.last.insert(found).clone())
    }

    /// Keeps nothing for the next run.
    pub fn release_last(&self) {
        locked(&self.0).last = None;
    }

    pub fn add(&self, item: T) -> Arc<T> {
        let (mut items, item) = (locked(&self.0), Arc::new(item));
        items.all.retain(|other| other.strong_count() > 0);
        items.all.push(Arc::downgrade(&item));
        items.last.insert(item).clone()
    }
}
