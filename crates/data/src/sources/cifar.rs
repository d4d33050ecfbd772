//! The binary versions of CIFAR-10 and CIFAR-100.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::packed::{PackedImages, PixelStore};
use crate::classes::ClassList;
use crate::data_set::{DataSet, Format};
use crate::files::{Splits, lower_name};
use crate::images::{SharedImages, shared};
use crate::request::{ClassCount, Request, classes_of_numeric_labels};

const IMAGE_BYTES: usize = 3 * 32 * 32;
const MAX_FILE_BYTES: u64 = 4 << 30;

pub struct Files {
    classes: usize,
    parts: Splits<Vec<PathBuf>>,
}

pub fn recognise(root: &Path, files: &[PathBuf]) -> Result<Option<Files>> {
    let named = |is_wanted: fn(&str) -> bool| -> Vec<PathBuf> {
        files.iter().filter(|file| is_wanted(&lower_name(file))).cloned().collect()
    };
    let is_cifar10_batch = |name: &str| name.starts_with("data_batch_") && name.ends_with(".bin");
    for (classes, train, validation) in [
        (10, named(is_cifar10_batch), named(|name| name == "test_batch.bin")),
        (100, named(|name| name == "train.bin"), named(|name| name == "test.bin")),
    ] {
        if !train.is_empty() || !validation.is_empty() {
            return Ok(Some(Files { classes, parts: Splits { root: root.to_owned(), train, validation } }));
        }
    }
    let is_pickled_cifar10 = !named(|name| name == "data_batch_1").is_empty();
    let is_pickled_cifar100 = named(|name| ["train", "test", "meta"].contains(&name)).len() == 3;
    if is_pickled_cifar10 || is_pickled_cifar100 {
        bail!(
            "{} holds the Python version of CIFAR, which is pickled. Use its binary version, which \
             --dataset cifar10 or --dataset cifar100 downloads",
            root.display()
        );
    }
    Ok(None)
}

#[derive(Debug, thiserror::Error)]
enum CifarError {
    #[error("it is not a whole number of {0}-byte records")]
    Truncated(usize),
    #[error("it has the label {0}")]
    Label(u8),
    #[error("{0}")]
    Io(#[from] std::io::Error),
}

fn parse(mut reader: impl Read, len: u64, classes: usize, into: &mut PackedImages) -> Result<(), CifarError> {
    // CIFAR-100 has a coarse label before the fine one.
    let label_bytes = if classes == 100 { 2 } else { 1 };
    let mut record = vec![0; label_bytes + IMAGE_BYTES];
    if len == 0 || !len.is_multiple_of(record.len() as u64) {
        return Err(CifarError::Truncated(record.len()));
    }
    for _ in 0..len / record.len() as u64 {
        reader.read_exact(&mut record)?;
        let label = record[label_bytes - 1];
        if usize::from(label) >= classes {
            return Err(CifarError::Label(label));
        }
        into.labels.push(label);
        into.pixels.write_all(&record[label_bytes..])?;
    }
    Ok(())
}

fn empty(memory_bytes: usize) -> PackedImages {
    PackedImages { width: 32, height: 32, planes: 3, pixels: PixelStore::new(memory_bytes), labels: Vec::new() }
}

fn load(files: &[PathBuf], classes: usize, memory_bytes: usize) -> Result<Option<SharedImages>> {
    if files.is_empty() {
        return Ok(None);
    }
    let mut images = empty(memory_bytes);
    for path in files {
        let explain = || format!("cannot use {} as CIFAR-{classes} (download it again)", path.display());
        let len = path.metadata().with_context(explain)?.len();
        let file = File::open(path).with_context(explain)?;
        ensure!(len <= MAX_FILE_BYTES, "{}: it is over the limit of 4 GiB", explain());
        parse(BufReader::new(file), len, classes, &mut images).with_context(explain)?;
    }
    Ok(Some(shared(images)))
}

pub fn open(files: &Files, request: &Request) -> Result<DataSet> {
    let Files { classes, ref parts } = *files;
    let names_file = parts.root.join(if classes == 10 { "batches.meta.txt" } else { "fine_label_names.txt" });
    let own_names = ClassList::read(&names_file).ok().filter(|list| list.names.len() == classes);
    let train_files = if request.is_for_training() { &parts.train[..] } else { &[] };
    if classes == 10 && (1..5).contains(&train_files.len()) {
        log::warn!("{} has only {} of CIFAR-10's five training files", parts.root.display(), train_files.len());
    }
    Ok(DataSet {
        format: Format::Cifar,
        description: format!("CIFAR-{classes} in {}", parts.root.display()),
        classes: classes_of_numeric_labels(request, own_names, ClassCount::Exactly(classes))?,
        train: load(train_files, classes, request.memory_bytes)?,
        validation: load(&parts.validation, classes, request.memory_bytes)?,
        val_split: None,
        role: None,
    })
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::Images;

    fn record(labels: &[u8]) -> Vec<u8> {
        [labels, &[10; 1024], &[20; 1024], &[30; 1024]].concat()
    }

    #[test]
    fn planes_are_interleaved_and_the_fine_label_is_used() {
        for memory_bytes in [0, 1 << 20] {
            let mut images = empty(memory_bytes);
            parse(&[record(&[0, 1]), record(&[3, 77])].concat()[..], 2 * 3074, 100, &mut images).unwrap();
            let example = images.read(1, false).unwrap();
            assert_eq!((example.label, example.image[(31, 31)].0), (77, [10, 20, 30]));
            assert!(matches!(parse(&record(&[10])[..], 3073, 10, &mut images), Err(CifarError::Label(10))));
            assert!(matches!(parse(&record(&[])[..], 3072, 10, &mut images), Err(CifarError::Truncated(3073))));
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_damaged_file_is_refused_or_readable(bytes in damaged(record(&[7]).repeat(2))) {
            let mut images = empty(1 << 20);
            if parse(&bytes[..], bytes.len() as u64, 10, &mut images).is_ok() {
                prop_assert!((0..images.len()).all(|index| images.read(index, false).unwrap().label < 10));
            }
        }
    }
}
