//! Small decoded images of one size, for sources that are read whole.

use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use image::RgbImage;
use tempfile::SpooledTempFile;
use xxhash_rust::xxh3::Xxh3;

use crate::files::read_range;
use crate::images::{Example, Images, ReadError};

const HASH_CHUNK: usize = 1 << 20;

/// Bytes in memory or, past the budget, in a temporary file.
pub struct PixelStore(Mutex<SpooledTempFile>);

impl PixelStore {
    pub fn new(memory_bytes: usize) -> Self {
        Self(Mutex::new(SpooledTempFile::new(memory_bytes)))
    }

    fn read_at(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut file = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        read_range(&mut *file, offset as u64, len).context("cannot read the temporary copy of the images")
    }
}

impl Write for PixelStore {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        file.write(bytes).map_err(|error| {
            io::Error::other(format!(
                "it is over --cache_mb, and its temporary copy failed ({error}); raise that, or set TMPDIR"
            ))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct PackedImages {
    pub width: usize,
    pub height: usize,
    /// One plane of grey, or three of red, green and blue.
    pub planes: usize,
    pub pixels: PixelStore,
    pub labels: Vec<u8>,
}

impl Images for PackedImages {
    fn len(&self) -> usize {
        self.labels.len()
    }

    fn is_decoded(&self) -> bool {
        true
    }

    fn read(&self, index: usize, _: bool) -> Result<Example, ReadError> {
        let area = self.width * self.height;
        let bytes = self.pixels.read_at(index * self.planes * area, self.planes * area)?;
        let [red, green, blue] = [0, 1, 2].map(|plane| &bytes[plane % self.planes * area..][..area]);
        let interleaved: Vec<_> = (0..area).map(|at| [red[at], green[at], blue[at]]).collect();
        let image = RgbImage::from_raw(self.width as u32, self.height as u32, interleaved.into_flattened());
        Ok(Example { image: image.context("an image has the wrong size")?, label: self.labels[index].into() })
    }

    fn hash_contents(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        hash.update(&self.labels);
        let len = self.len() * self.planes * self.width * self.height;
        for offset in (0..len).step_by(HASH_CHUNK) {
            hash.update(&self.pixels.read_at(offset, HASH_CHUNK.min(len - offset))?);
        }
        Ok(())
    }
}
