//! Sources whose images are files, or the bytes of files: decoding them, and noticing that one has changed.

use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use dawnwatch_metrics::Problem;
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_64_with_seed};

use crate::bit_depth::is_deep;
use crate::decode::{DecodeError, Decoding, decode};
use crate::images::{Example, Images, ReadError, SharedImages, evenly_spaced_indices, shared};

/// How many files are looked at for their bit depth.
const DEPTH_SAMPLE: usize = 8;

pub struct LabelledFile {
    pub bytes: Vec<u8>,
    pub label: usize,
}

impl LabelledFile {
    fn checksum(&self) -> u64 {
        xxh3_64_with_seed(&self.bytes, self.label as u64)
    }
}

/// [`Images`] that are not decoded yet. The methods of the same names mean the same.
pub trait ImageFiles: Send + Sync + Sized + 'static {
    fn len(&self) -> usize;

    fn name(&self, index: usize) -> String;

    /// Where the image is, for messages.
    fn place(&self, index: usize) -> String;

    fn file(&self, index: usize) -> Result<LabelledFile, ReadError>;

    /// Changes whenever the file does. `None` unless the image is a file of its own.
    fn version(&self, _index: usize) -> Option<u64> {
        None
    }

    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()>;

    fn ambiguity(&self) -> Option<String> {
        None
    }

    fn classes_of(&self, _index: usize) -> Option<&[usize]> {
        None
    }

    fn decoded(self, decoding: Decoding) -> SharedImages {
        shared(Decoded { files: self, decoding, seen: OnceLock::new() })
    }
}

struct Decoded<F> {
    files: F,
    decoding: Decoding,
    /// Each file as it was when [`Images::checksum`] was taken.
    seen: OnceLock<Vec<Seen>>,
}

#[derive(Clone, Copy)]
struct Seen {
    version: Option<u64>,
    checksum: u64,
}

impl<F: ImageFiles> Images for Decoded<F> {
    fn len(&self) -> usize {
        self.files.len()
    }

    fn name(&self, index: usize) -> String {
        self.files.name(index)
    }

    fn problem(&self) -> Problem {
        if self.len() > 0 && self.classes_of(0).is_some() { Problem::MultiLabel } else { Problem::SingleLabel }
    }

    fn classes_of(&self, index: usize) -> Option<&[usize]> {
        self.files.classes_of(index)
    }

    fn read(&self, index: usize, exif_transpose: bool) -> Result<Example, ReadError> {
        let file = self.files.file(index)?;
        let place = || self.files.place(index);
        if self.seen.get().is_some_and(|seen| seen[index].checksum != file.checksum()) {
            return Err(ReadError::Failed(anyhow!(
                "{} has changed since scoring began. Restore it, or start again with --rescore to score everything on \
                 the images as they are now",
                place()
            )));
        }
        match decode(&file.bytes, exif_transpose, self.decoding) {
            Ok(image) => Ok(Example { image, label: file.label }),
            // The image is sound, so skipping it would change the score.
            Err(cause @ DecodeError::TooDeep) => Err(anyhow!("cannot score {}: {cause}", place()).into()),
            Err(cause) => Err(ReadError::BadImage { place: place(), cause: cause.to_string() }),
        }
    }

    fn stamp(&self, index: usize) -> Option<u128> {
        let Seen { version, checksum } = self.seen.get()?[index];
        let is_untouched = version.is_some() && version == self.files.version(index);
        (is_untouched || self.files.file(index).ok()?.checksum() == checksum)
            .then(|| u128::from(checksum) | (self.decoding as u128) << u64::BITS)
    }

    fn digest(&self, index: usize) -> Result<u64, ReadError> {
        Ok(xxh3_64(&self.files.file(index)?.bytes))
    }

    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()> {
        // The same deep files give other pixels by each decoding, and rows of both must not stand in one table.
        let is_deep = |index| self.files.file(index).is_ok_and(|file| is_deep(&file.bytes));
        if self.decoding == Decoding::Pillow && evenly_spaced_indices(self.len(), DEPTH_SAMPLE).any(is_deep) {
            hash.update(b"Pillow");
        }
        self.files.hash_contents(hash, thorough)
    }

    fn checksum(&self) -> Result<Option<u64>> {
        let checksum_of = |index| match self.files.file(index) {
            Ok(file) => Ok(file.checksum()),
            Err(ReadError::BadImage { .. }) => Ok(0),
            Err(ReadError::Failed(error)) => Err(error),
        };
        if self.seen.get().is_none() {
            let look = |index| Ok(Seen { version: self.files.version(index), checksum: checksum_of(index)? });
            let seen = (0..self.len()).into_par_iter().map(look).collect::<Result<_>>()?;
            self.seen.get_or_init(|| seen);
        }
        // Sorted, because the order depends on the loader.
        let mut sorted: Vec<[u8; 8]> =
            self.seen.get().into_iter().flatten().map(|seen| seen.checksum.to_le_bytes()).collect();
        sorted.sort_unstable();
        Ok(Some(xxh3_64(sorted.as_flattened())))
    }

    fn ambiguity(&self) -> Option<String> {
        self.files.ambiguity()
    }
}
