//! IDX files, gzipped or not: MNIST and its relatives.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::packed::{PackedImages, PixelStore};
use crate::data_set::{DataSet, Format};
use crate::files::{Decompressed, Splits, lower_name, peek};
use crate::images::shared;
use crate::request::{ClassCount, Request, classes_of_numeric_labels};

const MAX_BYTES: u64 = 4 << 30;
/// The most files whose first bytes are looked at, for each part.
const MAX_CANDIDATES: usize = 64;

pub struct FilePair {
    images: PathBuf,
    labels: PathBuf,
}

pub type Files = Splits<Option<FilePair>>;

pub fn recognise(root: &Path, files: &[PathBuf]) -> Result<Option<Files>> {
    let train = find_pair(root, files, &["train"])?;
    let validation = find_pair(root, files, &["t10k", "test", "val"])?;
    if train.is_none() && validation.is_none() {
        return Ok(None);
    }
    Ok(Some(Splits { root: root.to_owned(), train, validation }))
}

/// The images and labels among the files whose names have one of `words`.
fn find_pair(root: &Path, files: &[PathBuf], words: &[&str]) -> Result<Option<FilePair>> {
    let named = files.iter().filter(|file| words.iter().any(|word| lower_name(file).contains(word)));
    let mut images = Vec::new();
    let mut labels = Vec::new();
    for file in named.take(MAX_CANDIDATES) {
        let start = peek(file, 4);
        if start == magic(3) {
            images.push(file);
        } else if start == magic(1) {
            labels.push(file);
        }
    }
    // torchvision keeps the archive beside what it unpacked.
    for found in [&mut images, &mut labels] {
        found.dedup_by_key(|file| lower_name(file).trim_end_matches(".gz").to_owned());
    }
    match (&images[..], &labels[..]) {
        ([], []) => Ok(None),
        (&[images], &[labels]) => Ok(Some(FilePair { images: images.clone(), labels: labels.clone() })),
        _ => bail!(
            "{} has {} IDX image files and {} label files named `{}`; it needs one of each",
            root.display(),
            images.len(),
            labels.len(),
            words[0]
        ),
    }
}

pub fn open(files: &Files, request: &Request) -> Result<DataSet> {
    let load_part = |pair: &Option<FilePair>| pair.as_ref().map(|pair| load(pair, request.memory_bytes)).transpose();
    let train = if request.is_for_training() { load_part(&files.train)? } else { None };
    let validation = load_part(&files.validation)?;
    let highest_label = train.iter().chain(&validation).flat_map(|part| &part.labels).max();
    let seen = highest_label.map_or(0, |&label| usize::from(label) + 1);
    // The validation images alone may lack the last classes.
    let count = if train.is_some() { ClassCount::Exactly(seen) } else { ClassCount::AtLeast(seen) };
    Ok(DataSet {
        format: Format::Idx,
        description: format!("the IDX data set in {}", files.root.display()),
        classes: classes_of_numeric_labels(request, None, count)?,
        train: train.map(shared),
        validation: validation.map(shared),
        val_split: None,
        role: None,
    })
}

fn load(files: &FilePair, memory_bytes: usize) -> Result<PackedImages> {
    let mut pixels = PixelStore::new(memory_bytes);
    let [count, height, width] = read(&files.images, &mut pixels)?;
    let mut labels = Vec::new();
    let [label_count] = read(&files.labels, &mut labels)?;
    ensure!(
        count == label_count,
        "{} has {count} images, but {} has {label_count} labels; they do not belong together",
        files.images.display(),
        files.labels.display()
    );
    Ok(PackedImages { width, height, planes: 1, pixels, labels })
}

fn read<const D: usize>(path: &Path, values: &mut impl Write) -> Result<[usize; D]> {
    let explain = || format!("cannot use {} (download it again)", path.display());
    let content = Decompressed::open(path).map_err(IdxError::from).with_context(explain)?;
    parse(content.reader, values).with_context(explain)
}

#[derive(Debug, thiserror::Error)]
enum IdxError {
    #[error("it is not an IDX file of bytes in {0} dimensions")]
    Magic(usize),
    #[error("its header declares nothing, or more than the limit of 4 GiB")]
    Size,
    #[error("it is not as long as its header says")]
    Length,
    #[error("{0}")]
    Read(#[from] std::io::Error),
}

/// What a file of unsigned bytes begins with.
fn magic(dimensions: usize) -> [u8; 4] {
    [0, 0, 8, dimensions as u8]
}

/// Copies the values into `values`, and returns their shape.
fn parse<const D: usize>(mut reader: impl Read, values: &mut impl Write) -> Result<[usize; D], IdxError> {
    let mut word = [0; 4];
    reader.read_exact(&mut word)?;
    if word != magic(D) {
        return Err(IdxError::Magic(D));
    }
    let mut shape = [0; D];
    for extent in &mut shape {
        reader.read_exact(&mut word)?;
        *extent = u32::from_be_bytes(word) as usize;
    }
    let len = shape.iter().try_fold(1u64, |len, &extent| len.checked_mul(extent as u64));
    let len = len.filter(|len| (1..=MAX_BYTES).contains(len)).ok_or(IdxError::Size)?;
    // One byte more, so that a file that is too long shows.
    let copied = std::io::copy(&mut reader.take(len + 1), values)?;
    if copied != len {
        return Err(IdxError::Length);
    }
    Ok(shape)
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const FILE: &[u8] = b"\0\0\x08\x03\0\0\0\x01\0\0\0\x02\0\0\0\x03abcdef";

    fn parsed<const D: usize>(bytes: &[u8]) -> Result<([usize; D], Vec<u8>), IdxError> {
        let mut values = Vec::new();
        let shape = parse(bytes, &mut values)?;
        Ok((shape, values))
    }

    #[test]
    fn each_malformation_has_its_own_error() {
        assert_eq!(parsed(FILE).unwrap(), ([1, 2, 3], b"abcdef".to_vec()));
        assert!(matches!(parsed::<1>(FILE), Err(IdxError::Magic(1))));
        assert!(matches!(parsed::<3>(&FILE[..20]), Err(IdxError::Length)));
        assert!(matches!(parsed::<3>(&FILE[..9]), Err(IdxError::Read(_))));
        assert!(matches!(parsed::<3>(&[&FILE[..4], &[255; 12]].concat()[..]), Err(IdxError::Size)));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_file_is_refused_or_consistent(bytes in damaged(FILE.into())) {
            if let Ok((shape, values)) = parsed::<3>(&bytes[..]) {
                prop_assert_eq!(shape.iter().product::<usize>(), values.len());
            }
        }
    }
}
