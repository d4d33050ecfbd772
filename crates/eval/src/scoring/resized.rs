//! A set's images at one size, each prepared once: in memory as far as `--cache_mb` goes, and the rest on disk.

use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::{ImageSize, Preprocessing};
use dawnwatch_data::{Cache, Pixels, SharedImages, Shelf};

/// An image that is resized and cropped, but not yet normalised.
pub struct ResizedImage {
    pub pixels: Pixels,
    pub label: usize,
}

impl ResizedImage {
    fn to_bytes(&self) -> Vec<u8> {
        let values: &[u8] = match &self.pixels {
            Pixels::Bytes(values) => values,
            Pixels::Floats(values) => bytemuck::cast_slice(values),
        };
        [values, &self.label.to_le_bytes()].concat()
    }

    fn of_bytes(mut bytes: Vec<u8>, size: ImageSize) -> Option<Self> {
        let (values, label) = bytes.split_last_chunk().map(|(values, label)| (values.len(), *label))?;
        bytes.truncate(values);
        let pixels = if values == size.rgb_len() {
            Pixels::Bytes(bytes)
        } else {
            Pixels::Floats(bytemuck::pod_collect_to_vec(&bytes))
        };
        Some(Self { pixels, label: usize::from_le_bytes(label) })
    }
}

pub struct Resized {
    pub(super) images: SharedImages,
    pub(super) way: (Preprocessing, ImageSize),
    /// Holds `None` for a bad image that is skipped.
    pub(super) memory: Cache<Option<ResizedImage>>,
    pub(super) disk: Option<Shelf>,
}

impl Resized {
    pub fn get(
        &self,
        index: usize,
        prepare: impl FnOnce() -> Result<Option<ResizedImage>>,
    ) -> Result<Arc<Option<ResizedImage>>> {
        let mut free_place = None;
        let image = self.memory.get_or_load(index, || {
            // An image that has changed has no stamp, and preparing it reports that.
            let place = self.disk.as_ref().and_then(|disk| Some((disk, self.images.stamp(index)?)));
            let stored = place.and_then(|(disk, stamp)| ResizedImage::of_bytes(disk.get(stamp)?, self.way.1));
            free_place = place.filter(|_| stored.is_none());
            let image = if stored.is_some() { stored } else { prepare()? };
            let bytes = image.as_ref().map_or(0, |image| image.pixels.memory());
            anyhow::Ok((image, bytes))
        })?;
        if let (Some((disk, stamp)), Some(image)) = (free_place.filter(|_| !self.memory.has(index)), &*image) {
            disk.put(stamp, &image.to_bytes());
        }
        Ok(image)
    }
}
