//! `--use_synthetic_data`: random pixels, for measuring speed without an input pipeline.

use std::sync::Arc;

use anyhow::Result;
use image::RgbImage;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use xxhash_rust::xxh3::Xxh3;

use super::{DataSet, Example, Format, Images, ReadError, Request};
use crate::config::Noise;

const VALIDATION_IMAGES: usize = 1000;

impl Images for Noise {
    fn len(&self) -> usize {
        self.images
    }

    fn is_decoded(&self) -> bool {
        true
    }

    fn read(&self, index: usize, _: bool) -> Result<Example, ReadError> {
        let mut image = RgbImage::new(self.size as u32, self.size as u32);
        Pcg64Mcg::seed_from_u64((self.images + index) as u64).fill::<u8>(&mut image);
        Ok(Example { image, label: index % self.classes })
    }

    fn identify(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        hash.update(format!("noise {} {} {}", self.images, self.size, self.classes).as_bytes());
        Ok(())
    }
}

pub fn open(noise: Noise, request: &Request) -> DataSet {
    let numbers = || (0..noise.classes).map(|label| label.to_string()).collect();
    DataSet {
        format: Format::Synthetic,
        description: "synthetic noise".to_owned(),
        classes: request
            .classes
            .map(|list| list.names.clone())
            .filter(|names| names.len() == noise.classes)
            .unwrap_or_else(numbers),
        train: Some(Arc::new(noise)),
        validation: Some(Arc::new(Noise { images: VALIDATION_IMAGES, ..noise })),
        val_split: None,
    }
}
