//! Small images of one size, held decoded.

use anyhow::{Context, Result};
use image::RgbImage;
use xxhash_rust::xxh3::Xxh3;

use super::{Example, Images, ReadError};

pub struct InMemory {
    pub width: usize,
    pub height: usize,
    /// One plane of grey, or three of red, green and blue.
    pub planes: usize,
    pub pixels: Vec<u8>,
    pub labels: Vec<u8>,
}

impl Images for InMemory {
    fn len(&self) -> usize {
        self.labels.len()
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn read(&self, index: usize, _: bool) -> Result<Example, ReadError> {
        let area = self.width * self.height;
        let [red, green, blue] =
            [0, 1, 2].map(|plane| &self.pixels[(index * self.planes + plane % self.planes) * area..][..area]);
        let interleaved = (0..area).flat_map(|at| [red[at], green[at], blue[at]]).collect();
        let image = RgbImage::from_raw(self.width as u32, self.height as u32, interleaved);
        Ok(Example { image: image.context("an image has the wrong size")?, label: self.labels[index].into() })
    }

    fn identify(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        hash.update(&self.labels);
        hash.update(&self.pixels);
        Ok(())
    }
}
