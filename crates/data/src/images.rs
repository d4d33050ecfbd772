//! What every source gives: labelled images that can be read by index.

use std::sync::Arc;

use anyhow::{Result, bail};
use dawnwatch_core::config::{ImageSize, Preprocessing};
use dawnwatch_metrics::Problem;
use image::RgbImage;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::preprocess::crop_and_resize;

/// How many images are read to find their typical size.
const SIZE_SAMPLE: usize = 15;

pub struct Example {
    pub image: RgbImage,
    /// It means nothing where images have [several classes](Images::classes_of).
    pub label: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// This one image is bad, and always will be.
    #[error("cannot decode {place}: {cause}")]
    BadImage { place: String, cause: String },
    /// Something else is wrong, and skipping the image would hide it.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

/// Labelled images in a fixed order.
pub trait Images: Send + Sync {
    fn len(&self) -> usize;

    /// How predictions refer to the image.
    fn name(&self, index: usize) -> String {
        index.to_string()
    }

    fn problem(&self) -> Problem {
        Problem::SingleLabel
    }

    /// In rising order. `None` unless the data is multi-label.
    fn classes_of(&self, _index: usize) -> Option<&[usize]> {
        None
    }

    /// Whether reading is so cheap that a cache would only double the memory.
    fn is_decoded(&self) -> bool {
        false
    }

    /// With `exif_transpose`, a photograph is turned as its EXIF orientation says.
    fn read(&self, index: usize, exif_transpose: bool) -> Result<Example, ReadError>;

    /// The same for two copies of an image. It is of the file where there is one, which saves decoding it.
    fn digest(&self, index: usize) -> Result<u64, ReadError> {
        Ok(pixel_digest(&self.read(index, false)?.image))
    }

    /// Of all that [`Self::read`] depends on, without decoding. `None` where reading is cheap, or fails.
    fn stamp(&self, _index: usize) -> Option<u128> {
        None
    }

    /// Adds to `hash` what tells these images from others, but not where they are stored. With `thorough`, it
    /// has each image's size. Runs save the hash, so it must stay the same in every release.
    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()>;

    /// Of every byte and label, unless `hash_contents` has them all. From then on, reading an image that has changed
    /// fails. Scores save it, so it must stay the same in every release.
    fn checksum(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Why the trainer may have read other images than these, and the remedy.
    fn ambiguity(&self) -> Option<String> {
        None
    }
}

pub fn pixel_digest(image: &RgbImage) -> u64 {
    xxh3_64_with_seed(image.as_raw(), image.width().into())
}

pub type SharedImages = Arc<dyn Images>;

pub fn shared(images: impl Images + 'static) -> SharedImages {
    Arc::new(images)
}

impl dyn Images {
    /// Tells one data set from another, but may miss a single replaced image.
    pub fn quick_fingerprint(&self) -> Result<String> {
        self.fingerprint(false)
    }

    pub fn thorough_fingerprint(&self) -> Result<String> {
        self.fingerprint(true)
    }

    fn fingerprint(&self, thorough: bool) -> Result<String> {
        let mut hash = Xxh3::new();
        self.hash_contents(&mut hash, thorough)?;
        Ok(format!("{:016x}", hash.digest()))
    }

    /// Up to `count` images from all over the set, as they would be scored.
    pub fn sample(&self, count: usize, preprocessing: &Preprocessing, size: ImageSize) -> Result<Vec<Vec<f32>>> {
        let mut sample = Vec::new();
        for index in evenly_spaced_indices(self.len(), count) {
            let image = match self.read(index, preprocessing.exif_transpose) {
                Ok(example) => example.image,
                Err(ReadError::BadImage { .. }) => continue,
                Err(ReadError::Failed(error)) => return Err(error),
            };
            let mut values = Vec::new();
            crop_and_resize(&image, preprocessing, size).append_normalized(preprocessing.normalization, &mut values);
            sample.push(values);
        }
        Ok(sample)
    }

    /// The median width and height of a sample, which also shows that the images can be read.
    pub fn typical_dimensions(&self) -> Result<[usize; 2]> {
        let mut dimensions = Vec::new();
        let mut last_failure = None;
        for index in evenly_spaced_indices(self.len(), SIZE_SAMPLE) {
            match self.read(index, false) {
                Ok(Example { image, .. }) => dimensions.push([image.width() as usize, image.height() as usize]),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(bad_image) => last_failure = Some(bad_image),
            }
        }
        if dimensions.is_empty()
            && let Some(error) = last_failure
        {
            bail!("none of the images tried can be read; check --data_dir. For one, {error}");
        }
        dimensions.sort_by_key(|[width, height]| width * height);
        Ok(dimensions.get(dimensions.len() / 2).copied().unwrap_or_default())
    }
}

/// Adds the files of some of `len` images to `hash`.
pub fn hash_sample(
    hash: &mut Xxh3,
    len: usize,
    thorough: bool,
    read: impl Fn(usize) -> Result<Vec<u8>, ReadError>,
) -> Result<()> {
    for index in evenly_spaced_indices(len, if thorough { 64 } else { 8 }) {
        match read(index) {
            Ok(bytes) => hash.update(&bytes),
            Err(ReadError::BadImage { .. }) => continue,
            Err(ReadError::Failed(error)) => return Err(error),
        }
    }
    Ok(())
}

/// Up to `count` indices, evenly spaced below `len`.
pub fn evenly_spaced_indices(len: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(len);
    (0..count).map(move |index| index * len / count)
}
