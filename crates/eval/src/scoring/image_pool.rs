//! The validation images of all the runs in one process, opened and prepared once, within one `--cache_mb`.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use dawnwatch_core::config::{ImageSize, Normalization, Preprocessing};
use dawnwatch_data::{Budget, Cache, SharedImages, Shelves};
use dawnwatch_storage::locked;

use super::resized::Resized;
use crate::kept::Kept;

pub struct OpenImages {
    pub images: SharedImages,
    pub fingerprint: String,
    /// Where they are, and how they are read.
    origin: String,
    /// When their files were last seen to be unchanged.
    checked_at: Mutex<Instant>,
}

#[derive(Clone, Default)]
pub struct ImagePool {
    sets: Kept<OpenImages>,
    resized: Kept<Resized>,
    /// `None` if nothing is cached.
    budget: Option<Budget>,
    /// For what is over the budget. Only a run has them, since it scores the images again and again.
    shelves: Option<Shelves>,
}

impl ImagePool {
    pub fn new(cache_bytes: usize) -> Self {
        Self { budget: (cache_bytes > 0).then(|| Budget::new(cache_bytes)), ..Self::default() }
    }

    pub fn with_shelves(self, shelves: Option<Shelves>) -> Self {
        Self { shelves, ..self }
    }

    /// Another run's images in the place of `own`, if they are the same. They may have been edited between two runs, so
    /// their bytes are compared unless that has been done `since` this run was found.
    pub fn share(&self, own: SharedImages, origin: String, since: Instant) -> Result<Arc<OpenImages>> {
        let (began, fingerprint) = (Instant::now(), own.thorough_fingerprint()?);
        let has_same_order = |other: &SharedImages| (0..own.len()).all(|index| own.name(index) == other.name(index));
        let is_alike =
            |it: &OpenImages| it.origin == origin && it.fingerprint == fingerprint && has_same_order(&it.images);
        if let Some(known) = self.sets.find(is_alike) {
            let mut checked_at = locked(&known.checked_at);
            if *checked_at < since && known.images.checksum()? == own.checksum()? {
                *checked_at = began;
            }
            if *checked_at >= since {
                return Ok(known.clone());
            }
        }
        own.checksum()?;
        Ok(self.sets.add(OpenImages { images: own, fingerprint, origin, checked_at: Mutex::new(began) }))
    }

    pub fn resized(&self, images: &SharedImages, preprocessing: Preprocessing, size: ImageSize) -> Arc<Resized> {
        let way = (Preprocessing { normalization: Normalization::IMAGENET, ..preprocessing }, size);
        let resized = self.resized.find(|it| Arc::ptr_eq(&it.images, images) && it.way == way).unwrap_or_else(|| {
            let memory = self.budget.clone().map_or_else(|| Cache::new(0, 0), |it| Cache::within(images.len(), it));
            let shelf = |shelves: &Shelves| Some(shelves.shelf(&format!("{way:?} {}", images.checksum().ok()??)));
            self.resized.add(Resized {
                images: images.clone(),
                way,
                memory,
                disk: self.shelves.as_ref().and_then(shelf),
            })
        });
        resized.disk.iter().for_each(|disk| disk.mark_as_used());
        resized
    }
}
