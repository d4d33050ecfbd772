//! TFRecord shards of `tf.train.Example`, labelled from 1 as ImageNet's are.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dawnwatch_formats::tensorflow::example::labelled_image;
use dawnwatch_formats::tensorflow::record::{self, HEADER_LEN, RecordError};
use rayon::prelude::*;
use tempfile::TempPath;
use xxhash_rust::xxh3::Xxh3;

use super::decode::decode;
use super::layout::{Parts, lower_name, peek, unpacked};
use super::{DataSet, Example, Format, Images, Purpose, ReadError, Request, SharedImages, classes, spread};
use crate::config::MAX_CLASSES;

/// Records whose labels are checked before a run; the rest are checked as they are read.
const SAMPLED_LABELS: usize = 2000;

pub fn recognise(root: &Path, files: &[PathBuf]) -> Option<Parts<Vec<PathBuf>>> {
    let is_shard = |file: &Path| record::record_len(&peek(file, HEADER_LEN as u64)).is_ok();
    let part = |word: &str| {
        let named =
            |file: &&PathBuf| lower_name(file).split(|c: char| !c.is_alphabetic()).any(|part| part.starts_with(word));
        let named: Vec<_> = files.iter().filter(named).filter(|file| !lower_name(file).contains("tfevents")).collect();
        // A damaged shard is known by its name, so that it is reported rather than left out.
        let pattern = |file: &Path| lower_name(file).replace(|c: char| c.is_ascii_digit(), "");
        let patterns: std::collections::HashSet<_> = named.iter().filter(|f| is_shard(f)).map(|f| pattern(f)).collect();
        named.into_iter().filter(|file| patterns.contains(&pattern(file))).cloned().collect::<Vec<_>>()
    };
    let validation = Some(part("val")).filter(|shards| !shards.is_empty()).unwrap_or_else(|| part("test"));
    let train = part("train");
    (!train.is_empty() || !validation.is_empty()).then(|| Parts { root: root.to_owned(), train, validation })
}

struct Shard {
    path: PathBuf,
    /// Shuffling needs random access, which a compressed shard lacks.
    unpacked_copy: Option<TempPath>,
    /// Where each record begins, and then where the last one ends.
    offsets: Vec<u64>,
}

/// The length of the record at the reader's position, having read its header into `header`.
fn next_record(reader: &mut impl Read, header: &mut Vec<u8>) -> Result<Option<u64>> {
    header.clear();
    reader.take(HEADER_LEN as u64).read_to_end(header)?;
    Ok(if header.is_empty() { None } else { Some(record::record_len(header)? as u64) })
}

impl Shard {
    fn index(path: &Path) -> Result<Self> {
        let (mut offsets, mut end, mut header) = (vec![0], 0, Vec::new());
        let (mut reader, compressed) = unpacked(path)?;
        if compressed {
            let mut copy = tempfile::NamedTempFile::new().context("cannot unpack it; set TMPDIR")?;
            while let Some(len) = next_record(&mut reader, &mut header)? {
                copy.write_all(&header)?;
                let rest = len - HEADER_LEN as u64;
                ensure!(std::io::copy(&mut (&mut reader).take(rest), &mut copy)? == rest, RecordError::Truncated);
                end += len;
                offsets.push(end);
            }
            return Ok(Self { path: path.to_owned(), unpacked_copy: Some(copy.into_temp_path()), offsets });
        }
        let mut file = File::open(path)?;
        while let Some(len) = next_record(&mut file, &mut header)? {
            end = file.seek(SeekFrom::Start(end + len))?;
            offsets.push(end);
        }
        ensure!(end == file.metadata()?.len(), RecordError::Truncated);
        Ok(Self { path: path.to_owned(), unpacked_copy: None, offsets })
    }

    fn record(&self, number: usize) -> std::io::Result<Vec<u8>> {
        let mut file = File::open(self.unpacked_copy.as_deref().unwrap_or(&self.path))?;
        let mut bytes = vec![0; (self.offsets[number + 1] - self.offsets[number]) as usize];
        file.seek(SeekFrom::Start(self.offsets[number]))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    }
}

struct Records {
    shards: Vec<Shard>,
    /// The index of each shard's first record, and then the total.
    starts: Vec<usize>,
    classes: usize,
}

impl Records {
    fn index(paths: &[PathBuf]) -> Result<Option<Self>> {
        let declared = paths.first().and_then(|path| {
            let name = lower_name(path);
            name.split_once("-of-")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()
        });
        if let Some(declared) = declared.filter(|&declared| declared != paths.len()) {
            log::warn!("{} is one of {declared} shards, but {} are there", paths[0].display(), paths.len());
        }
        let index = |path: &PathBuf| {
            Shard::index(path).with_context(|| format!("cannot use {} (copy it again)", path.display()))
        };
        let shards: Vec<_> = paths.par_iter().map(index).collect::<Result<_>>()?;
        let mut starts = vec![0];
        for shard in &shards {
            starts.push(starts[starts.len() - 1] + shard.offsets.len() - 1);
        }
        Ok((!shards.is_empty()).then_some(Self { shards, starts, classes: MAX_CLASSES }))
    }

    fn locate(&self, index: usize) -> (&Shard, usize) {
        let shard = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.shards[shard], index - self.starts[shard])
    }

    fn bad(&self, index: usize, cause: impl ToString) -> ReadError {
        let (shard, number) = self.locate(index);
        ReadError::BadImage { place: format!("record {number} of {}", shard.path.display()), cause: cause.to_string() }
    }

    fn encoded(&self, index: usize) -> Result<(Vec<u8>, usize), ReadError> {
        let (shard, number) = self.locate(index);
        let shown = shard.path.display();
        let bytes = shard.record(number).with_context(|| format!("cannot read {shown}"))?;
        let payload = record::payload(&bytes).map_err(|cause| self.bad(index, cause))?;
        let (image, label) = labelled_image(payload).with_context(|| format!("cannot use {shown}"))?;
        let fits = usize::try_from(label).ok().filter(|label| (1..=self.classes).contains(label));
        let fits = fits.with_context(|| {
            format!(
                "record {number} of {shown} has the label {label}, but labels must run from 1 to the number of \
                 classes; correct the records or --num_label_classes"
            )
        })?;
        Ok((image, fits - 1))
    }

    /// One more than the highest label among `count` records.
    fn classes_seen(&self, count: usize) -> Result<usize> {
        let labels =
            spread(self.len(), count).collect::<Vec<_>>().into_par_iter().map(|index| match self.encoded(index) {
                Err(ReadError::Failed(error)) => Err(error),
                found => Ok(found.map_or(0, |(_, label)| label + 1)),
            });
        labels.try_reduce(|| 0, |a, b| Ok(a.max(b)))
    }
}

impl Images for Records {
    fn len(&self) -> usize {
        self.starts[self.shards.len()]
    }

    fn name(&self, index: usize) -> String {
        let (shard, number) = self.locate(index);
        format!("{}:{number}", shard.path.file_name().unwrap_or_default().display())
    }

    fn read(&self, index: usize, upright: bool) -> Result<Example, ReadError> {
        let (bytes, label) = self.encoded(index)?;
        Ok(Example { image: decode(&bytes, upright).map_err(|cause| self.bad(index, cause))?, label })
    }

    fn identify(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        self.shards.iter().for_each(|shard| hash.update(bytemuck::cast_slice(&shard.offsets)));
        for (shard, number) in spread(self.len(), 64).map(|index| self.locate(index)) {
            hash.update(&shard.record(number).with_context(|| format!("cannot read {}", shard.path.display()))?);
        }
        Ok(())
    }
}

pub fn open(parts: &Parts<Vec<PathBuf>>, request: &Request) -> Result<DataSet> {
    let train = if request.purpose == Purpose::Training { Records::index(&parts.train)? } else { None };
    let validation = Records::index(&parts.validation)?;
    let told = request.classes.is_some() || request.class_count.is_some() || request.purpose == Purpose::Scoring;
    let mut needed = 0;
    for (part, count) in [(&train, SAMPLED_LABELS), (&validation, if told { 64 } else { usize::MAX })] {
        needed = needed.max(part.as_ref().map_or(Ok(0), |part| part.classes_seen(count))?);
    }
    let classes = classes::for_numbered(request, None, needed, false)?;
    // A scorer checks labels against its network, which knows better than a sample.
    let limit = if request.purpose == Purpose::Training { classes.len() } else { MAX_CLASSES };
    let shared = |part: Records| Arc::new(Records { classes: limit, ..part }) as SharedImages;
    Ok(DataSet {
        format: Format::Records,
        description: format!("the TFRecords in {}", parts.root.display()),
        train: train.map(shared),
        validation: validation.map(shared),
        classes,
        val_split: None,
    })
}

#[cfg(test)]
mod tests {
    use dawnwatch_formats::tensorflow::example;
    use dawnwatch_testing::{damaged, seeded};
    use flate2::Compression;
    use flate2::write::{GzEncoder, ZlibEncoder};
    use proptest::prelude::*;

    use super::*;
    use crate::data::decode::encoded;

    fn shard() -> Vec<u8> {
        [3, 1].map(|label| record::frame(&example::encode(encoded(image::ImageFormat::Png), label))).concat()
    }

    fn labels(bytes: &[u8]) -> Result<Vec<usize>> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let records = Records::index(&[file.path().to_owned()])?.context("no shards")?;
        (0..records.len()).map(|index| Ok(records.read(index, false)?.label)).collect()
    }

    #[test]
    fn plain_gzip_and_zlib_shards_give_labels_from_zero() {
        let (mut gzip, mut zlib) =
            (GzEncoder::new(Vec::new(), Compression::fast()), ZlibEncoder::new(Vec::new(), Compression::default()));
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

        #[test]
        fn a_damaged_example_is_refused_or_no_larger(bytes in damaged(example::encode(vec![7; 20], 3))) {
            prop_assert!(labelled_image(&bytes).map_or(true, |(image, _)| image.len() < bytes.len()));
        }
    }
}
