//! IDX files, gzipped or not: MNIST and its relatives.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::layout::{Parts, lower_name, peek, unpacked};
use super::packed::{Packed, Store};
use super::{DataSet, Format, Purpose, Request, SharedImages, classes};

const MAX_BYTES: u64 = 4 << 30;

/// Images and labels.
pub type Files = Parts<Option<[PathBuf; 2]>>;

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

fn magic(dimensions: usize) -> [u8; 4] {
    [0, 0, 8, dimensions as u8]
}

fn parse<const D: usize, W: Write>(mut reader: impl Read, mut values: W) -> Result<([usize; D], W), IdxError> {
    let mut word = || {
        let mut bytes = [0; 4];
        reader.read_exact(&mut bytes).map(|()| bytes)
    };
    if word()? != magic(D) {
        return Err(IdxError::Magic(D));
    }
    let mut shape = [0; D];
    for extent in &mut shape {
        *extent = u32::from_be_bytes(word()?) as usize;
    }
    let len = shape.iter().try_fold(1u64, |len, &extent| len.checked_mul(extent as u64));
    let len = len.filter(|len| (1..=MAX_BYTES).contains(len)).ok_or(IdxError::Size)?;
    if std::io::copy(&mut reader.take(len + 1), &mut values)? == len {
        Ok((shape, values))
    } else {
        Err(IdxError::Length)
    }
}

pub fn recognise(root: &Path, files: &[PathBuf]) -> Result<Option<Files>> {
    let part = |words: &[&str]| {
        let named = files.iter().filter(|file| words.iter().any(|word| lower_name(file).contains(word)));
        let starts: Vec<_> = named.take(64).map(|file| (file, peek(file, 4))).collect();
        let [images, labels] = [3, 1].map(|dimensions| {
            let mut found: Vec<_> =
                starts.iter().filter(|(_, start)| *start == magic(dimensions)).map(|(file, _)| *file).collect();
            // torchvision keeps the archive beside what it unpacked.
            found.dedup_by_key(|file| lower_name(file).trim_end_matches(".gz").to_owned());
            found
        });
        match (&images[..], &labels[..]) {
            ([], []) => Ok(None),
            (&[images], &[labels]) => Ok(Some([images.clone(), labels.clone()])),
            _ => bail!(
                "{} has {} IDX image files and {} label files named `{}`; it needs one of each",
                root.display(),
                images.len(),
                labels.len(),
                words[0]
            ),
        }
    };
    let (train, validation) = (part(&["train"])?, part(&["t10k", "test", "val"])?);
    Ok((train.is_some() || validation.is_some()).then(|| Parts { root: root.to_owned(), train, validation }))
}

fn read<const D: usize, W: Write>(path: &Path, values: W) -> Result<([usize; D], W)> {
    let parsed = unpacked(path).map_err(IdxError::from).and_then(|(reader, _)| parse(reader, values));
    parsed.with_context(|| format!("cannot use {} (download it again)", path.display()))
}

fn load([images, labels]: &[PathBuf; 2], memory_bytes: usize) -> Result<Packed> {
    let (([count, height, width], pixels), ([label_count], values)) =
        (read(images, Store::new(memory_bytes))?, read(labels, Vec::new())?);
    ensure!(
        count == label_count,
        "{} has {count} images, but {} has {label_count} labels; they do not belong together",
        images.display(),
        labels.display()
    );
    Ok(Packed { width, height, planes: 1, pixels, labels: values })
}

pub fn open(files: &Files, request: &Request) -> Result<DataSet> {
    let load = |part| load(part, request.memory_bytes);
    let train = files.train.as_ref().filter(|_| request.purpose == Purpose::Training).map(load).transpose()?;
    let validation = files.validation.as_ref().map(load).transpose()?;
    let highest = [&train, &validation].into_iter().flatten().flat_map(|part| &part.labels).max();
    let needed = highest.map_or(0, |&label| usize::from(label) + 1);
    let shared = |part: Packed| Arc::new(part) as SharedImages;
    Ok(DataSet {
        format: Format::Idx,
        description: format!("the IDX data set in {}", files.root.display()),
        classes: classes::for_numbered(request, None, needed, train.is_some())?,
        train: train.map(shared),
        validation: validation.map(shared),
        val_split: None,
    })
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const FILE: &[u8] = b"\0\0\x08\x03\0\0\0\x01\0\0\0\x02\0\0\0\x03abcdef";

    fn parsed<const D: usize>(bytes: &[u8]) -> Result<([usize; D], Vec<u8>), IdxError> {
        parse(bytes, Vec::new())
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
