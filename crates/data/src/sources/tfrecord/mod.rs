//! TFRecord shards of `tf.train.Example`, labelled from 1 as ImageNet's are.

mod shard;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use dawnwatch_core::config::MAX_CLASSES;
use dawnwatch_formats::tensorflow::example::{LabelledImage, labelled_image};
use dawnwatch_formats::tensorflow::record::{self, HEADER_LEN};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::data_set::{DataSet, Format};
use crate::files::{Splits, lower_name, named_like_shards, peek, warn_of_missing_shards};
use crate::image_files::{ImageFiles, LabelledFile};
use crate::images::{ReadError, evenly_spaced_indices};
use crate::request::{ClassCount, Request, classes_of_numeric_labels};
use shard::Shard;

/// How many records have their labels checked before a run. The rest are checked as they are read.
const SAMPLED_TRAIN_LABELS: usize = 2000;
const SAMPLED_VALIDATION_LABELS: usize = 64;
/// How many records go into the fingerprint.
const HASHED_RECORDS: usize = 64;

pub type Files = Splits<Vec<PathBuf>>;

pub fn recognise(root: &Path, files: &[PathBuf]) -> Option<Files> {
    let train = shards_named(files, "train");
    let mut validation = shards_named(files, "val");
    if validation.is_empty() {
        validation = shards_named(files, "test");
    }
    if train.is_empty() && validation.is_empty() {
        return None;
    }
    Some(Splits { root: root.to_owned(), train, validation })
}

/// The shards with a word in their name that begins with `prefix`.
fn shards_named(files: &[PathBuf], prefix: &str) -> Vec<PathBuf> {
    let is_named = |file: &&PathBuf| {
        let name = lower_name(file);
        !name.contains("tfevents") && name.split(|c: char| !c.is_alphabetic()).any(|word| word.starts_with(prefix))
    };
    let begins_with_record = |file: &Path| record::record_len(&peek(file, HEADER_LEN as u64)).is_ok();
    named_like_shards(files.iter().filter(is_named).collect(), begins_with_record)
}

pub fn open(files: &Files, request: &Request) -> Result<DataSet> {
    let train = if request.is_for_training() { Records::index(&files.train)? } else { None };
    let validation = Records::index(&files.validation)?;

    let mut seen = train.as_ref().map_or(Ok(0), |train| train.classes_seen(SAMPLED_TRAIN_LABELS))?;
    if let Some(validation) = &validation {
        let only_labels_tell = request.is_for_training() && request.classes.is_none() && request.class_count.is_none();
        let sampled = if only_labels_tell { validation.len() } else { SAMPLED_VALIDATION_LABELS };
        seen = seen.max(validation.classes_seen(sampled)?);
    }
    let classes = classes_of_numeric_labels(request, None, ClassCount::AtLeast(seen))?;
    // The evaluator checks labels against its network, which knows better than a sample.
    let max_label = if request.is_for_training() { classes.len() } else { MAX_CLASSES };
    let images = |part| Records { max_label, ..part }.decoded(request.folder_rule.decoding_outside_folders());
    Ok(DataSet {
        format: Format::TfRecords,
        description: format!("the TFRecords in {}", files.root.display()),
        classes,
        train: train.map(images),
        validation: validation.map(images),
        val_split: None,
        role: None,
    })
}

/// The records of several shards, as one sequence.
struct Records {
    shards: Vec<Shard>,
    /// The index of each shard's first record, and then the total.
    starts: Vec<usize>,
    /// As stored, counting from 1.
    max_label: usize,
}

impl Records {
    /// `None` if there are no shards.
    fn index(paths: &[PathBuf]) -> Result<Option<Self>> {
        if paths.is_empty() {
            return Ok(None);
        }
        warn_of_missing_shards(paths);
        let index = |path: &PathBuf| {
            Shard::index(path).with_context(|| format!("cannot use {} (copy it again)", path.display()))
        };
        let shards: Vec<Shard> = paths.par_iter().map(index).collect::<Result<_>>()?;
        let mut starts = vec![0];
        let mut total = 0;
        for shard in &shards {
            total += shard.record_count();
            starts.push(total);
        }
        Ok(Some(Self { shards, starts, max_label: MAX_CLASSES }))
    }

    /// The shard that has a record, and the record's number in it.
    fn locate(&self, index: usize) -> (&Shard, usize) {
        let shard = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.shards[shard], index - self.starts[shard])
    }

    /// One more than the highest label among `count` records.
    fn classes_seen(&self, count: usize) -> Result<usize> {
        let indices: Vec<usize> = evenly_spaced_indices(self.len(), count).collect();
        let classes_needed = |index| match self.file(index) {
            Ok(file) => Ok(file.label + 1),
            Err(ReadError::BadImage { .. }) => Ok(0),
            Err(ReadError::Failed(error)) => Err(error),
        };
        indices.into_par_iter().map(classes_needed).try_reduce(|| 0, |a, b| Ok(a.max(b)))
    }
}

impl ImageFiles for Records {
    fn len(&self) -> usize {
        self.starts[self.shards.len()]
    }

    fn name(&self, index: usize) -> String {
        let (shard, number) = self.locate(index);
        format!("{}:{number}", shard.path.file_name().unwrap_or_default().display())
    }

    fn place(&self, index: usize) -> String {
        let (shard, number) = self.locate(index);
        format!("record {number} of {}", shard.path.display())
    }

    fn file(&self, index: usize) -> Result<LabelledFile, ReadError> {
        let (shard, number) = self.locate(index);
        let path = shard.path.display();
        let bytes = shard.record(number)?;
        let payload = record::payload(&bytes)
            .map_err(|cause| ReadError::BadImage { place: self.place(index), cause: cause.to_string() })?;
        let LabelledImage { image, label } = labelled_image(payload).with_context(|| format!("cannot use {path}"))?;
        match usize::try_from(label) {
            Ok(label) if (1..=self.max_label).contains(&label) => Ok(LabelledFile { bytes: image, label: label - 1 }),
            _ => Err(ReadError::Failed(anyhow!(
                "record {number} of {path} has the label {label}, but labels must run from 1 to the number of \
                 classes; correct the records or --num_label_classes"
            ))),
        }
    }

    fn hash_contents(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        for shard in &self.shards {
            hash.update(bytemuck::cast_slice(&shard.offsets));
        }
        for index in evenly_spaced_indices(self.len(), HASHED_RECORDS) {
            let (shard, number) = self.locate(index);
            hash.update(&shard.record(number)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use dawnwatch_formats::tensorflow::example;
    use dawnwatch_testing::{damaged, seeded};
    use flate2::Compression;
    use flate2::write::{GzEncoder, ZlibEncoder};
    use proptest::prelude::*;

    use super::*;
    use crate::decode::encoded;

    fn shard() -> Vec<u8> {
        [3, 1].map(|label| record::frame(&example::encode(encoded(image::ImageFormat::Png), label))).concat()
    }

    fn labels(bytes: &[u8]) -> Result<Vec<usize>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let records = Records::index(&[file.path().to_owned()])?.context("no shards")?;
        (0..records.len()).map(|index| Ok(records.file(index)?.label)).collect()
    }

    #[test]
    fn plain_gzip_and_zlib_shards_give_labels_from_zero() {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
        gzip.write_all(&shard()).unwrap();
        zlib.write_all(&shard()).unwrap();
        for bytes in [shard(), gzip.finish().unwrap(), zlib.finish().unwrap()] {
            assert_eq!(labels(&bytes).unwrap(), [2, 0]);
        }
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn a_damaged_shard_never_gives_other_labels(bytes in damaged(shard())) {
            prop_assert!(labels(&bytes).map_or(true, |labels| [2, 0].starts_with(&labels)));
        }
    }
}
