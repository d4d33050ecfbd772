//! `--use_synthetic_data`: random pixels, for measuring speed without an input pipeline.

use std::sync::Arc;

use anyhow::Result;
use dawnwatch_core::config::Noise;
use image::RgbImage;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use xxhash_rust::xxh3::Xxh3;

use crate::data_set::{DataSet, Format};
use crate::images::{Example, Images, ReadError};
use crate::request::Request;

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

    fn hash_contents(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        hash.update(format!("noise {} {} {}", self.images, self.size, self.classes).as_bytes());
        Ok(())
    }
}

pub fn open(noise: Noise, request: &Request) -> DataSet {
    let classes = match request.classes {
        Some(list) if list.names.len() == noise.classes => list.names.clone(),
        _ => (0..noise.classes).map(|label| label.to_string()).collect(),
    };
    DataSet {
        format: Format::Synthetic,
        description: "synthetic noise".to_owned(),
        classes,
        train: Some(Arc::new(noise)),
        validation: Some(Arc::new(Noise { images: VALIDATION_IMAGES, ..noise })),
        val_split: None,
        role: None,
    }
}
