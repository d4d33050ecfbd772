//! The binary and the Python versions of CIFAR-10 and CIFAR-100.

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dawnwatch_formats::cifar::{IMAGE_BYTES, read_batch, read_class_names};

use super::packed::{PackedImages, PixelStore};
use crate::classes::ClassList;
use crate::data_set::{DataSet, Format};
use crate::files::{Splits, lower_name};
use crate::images::{SharedImages, shared};
use crate::request::{ClassCount, Request, classes_of_numeric_labels};

const MAX_FILE_BYTES: u64 = 4 << 30;
/// A pickle is read whole. The largest of CIFAR's has 155 MB.
const MAX_PICKLE_BYTES: u64 = 1 << 30;

pub struct Files {
    classes: usize,
    is_pickled: bool,
    parts: Splits<Vec<PathBuf>>,
}

pub fn recognise(root: &Path, files: &[PathBuf]) -> Option<Files> {
    let named = |is_wanted: fn(&str) -> bool| -> Vec<PathBuf> {
        files.iter().filter(|file| is_wanted(&lower_name(file))).cloned().collect()
    };
    let is_cifar10_batch = |name: &str| name.starts_with("data_batch_") && name.ends_with(".bin");
    let is_pickled_batch = |name: &str| name.strip_prefix("data_batch_").is_some_and(|rest| rest.parse::<u8>().is_ok());
    let has_meta = !named(|name| name == "meta").is_empty();
    let beside_meta = |is_wanted| if has_meta { named(is_wanted) } else { Vec::new() };
    let kinds = [
        (10, false, named(is_cifar10_batch), named(|name| name == "test_batch.bin")),
        (100, false, named(|name| name == "train.bin"), named(|name| name == "test.bin")),
        (10, true, named(is_pickled_batch), named(|name| name == "test_batch")),
        (100, true, beside_meta(|name| name == "train"), beside_meta(|name| name == "test")),
    ];
    let (classes, is_pickled, train, validation) =
        kinds.into_iter().find(|(_, _, train, validation)| !train.is_empty() || !validation.is_empty())?;
    Some(Files { classes, is_pickled, parts: Splits { root: root.to_owned(), train, validation } })
}

#[derive(Debug, thiserror::Error)]
enum CifarError {
    #[error("it is not a whole number of {0}-byte records")]
    Truncated(usize),
    #[error("it has the label {0}")]
    Label(usize),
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
            return Err(CifarError::Label(label.into()));
        }
        into.labels.push(label);
        into.pixels.write_all(&record[label_bytes..])?;
    }
    Ok(())
}

fn read_pickle(path: &Path) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.len() <= MAX_PICKLE_BYTES, "it is over the limit of 1 GiB");
    Ok(fs::read(path)?)
}

fn add_pickled(path: &Path, classes: usize, into: &mut PackedImages) -> Result<()> {
    let bytes = read_pickle(path)?;
    let batch = read_batch(&bytes)?;
    for label in batch.labels {
        ensure!(label < classes, CifarError::Label(label));
        into.labels.push(label as u8);
    }
    Ok(into.pixels.write_all(&batch.pixels)?)
}

fn empty(memory_bytes: usize) -> PackedImages {
    PackedImages { width: 32, height: 32, planes: 3, pixels: PixelStore::new(memory_bytes), labels: Vec::new() }
}

fn load(files: &[PathBuf], kind: &Files, memory_bytes: usize) -> Result<Option<SharedImages>> {
    let classes = kind.classes;
    if files.is_empty() {
        return Ok(None);
    }
    let mut images = empty(memory_bytes);
    for path in files {
        let explain = || format!("cannot use {} as CIFAR-{classes} (download it again)", path.display());
        if kind.is_pickled {
            add_pickled(path, classes, &mut images).with_context(explain)?;
            continue;
        }
        let len = path.metadata().with_context(explain)?.len();
        let file = File::open(path).with_context(explain)?;
        ensure!(len <= MAX_FILE_BYTES, "{}: it is over the limit of 4 GiB", explain());
        parse(BufReader::new(file), len, classes, &mut images).with_context(explain)?;
    }
    Ok(Some(shared(images)))
}

fn class_names(&Files { classes, is_pickled, ref parts }: &Files) -> Option<ClassList> {
    if !is_pickled {
        let name = if classes == 10 { "batches.meta.txt" } else { "fine_label_names.txt" };
        return ClassList::read(&parts.root.join(name)).ok();
    }
    let path = parts.root.join(if classes == 10 { "batches.meta" } else { "meta" });
    let names = read_class_names(&read_pickle(&path).ok()?)?;
    ClassList::of_names(names.iter().map(String::as_str), path.display().to_string()).ok()
}

pub fn open(files: &Files, request: &Request) -> Result<DataSet> {
    let Files { classes, ref parts, .. } = *files;
    let own_names = class_names(files).filter(|list| list.names.len() == classes);
    let train_files = if request.is_for_training() { &parts.train[..] } else { &[] };
    if classes == 10 && (1..5).contains(&train_files.len()) {
        log::warn!("{} has only {} of CIFAR-10's five training files", parts.root.display(), train_files.len());
    }
    Ok(DataSet {
        format: Format::Cifar,
        description: format!("CIFAR-{classes} in {}", parts.root.display()),
        classes: classes_of_numeric_labels(request, own_names, ClassCount::Exactly(classes))?,
        train: load(train_files, files, request.memory_bytes)?,
        validation: load(&parts.validation, files, request.memory_bytes)?,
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
