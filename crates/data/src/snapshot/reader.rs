//! Reading a snapshot, one image at a time.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::InputShape;
use dawnwatch_core::run::parse_versioned;
use dawnwatch_metrics::Label;
use dawnwatch_storage::locked;

use super::codes::{MOST_LISTED, decode};
use super::index::{INDEX, Index, Location, MAX_INDEX_BYTES, checksum, pixels_name, values_name};
use super::store::SNAPSHOTS;
use crate::files::read_range;

pub struct Snapshot {
    folder: PathBuf,
    index: Index,
    parts: Vec<OpenPart>,
}

struct OpenPart {
    pixels: Mutex<File>,
    len: u64,
    lists: Vec<Vec<f32>>,
}

/// Whether the folder is a snapshot, or a cache's folder of them.
pub fn is_place(folder: &Path) -> bool {
    let holds_one = || fs::read_dir(folder).into_iter().flatten().flatten().any(|it| it.path().join(INDEX).is_file());
    folder.join(INDEX).is_file() || (folder.ends_with(SNAPSHOTS) && holds_one())
}

fn read_up_to(path: &Path, limit: u64) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.len() <= limit, "{} has more than {limit} bytes", path.display());
    Ok(fs::read(path)?)
}

impl OpenPart {
    fn open(folder: &Path, number: usize, lengths: &[usize]) -> Result<Self> {
        let values = read_up_to(&folder.join(values_name(number)), (MOST_LISTED * size_of::<f32>()) as u64)?;
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(&values);
        let mut rest = &values[..];
        let lists = lengths.iter().map(|&len| rest.split_off(..len).map(<[f32]>::to_vec));
        let lists = lists.collect::<Option<_>>().context("its values are cut short")?;
        let pixels = File::open(folder.join(pixels_name(number)))?;
        Ok(Self { len: pixels.metadata()?.len(), pixels: Mutex::new(pixels), lists })
    }
}

impl Snapshot {
    pub fn open(folder: &Path) -> Result<Self> {
        let open = || {
            let index: Index = parse_versioned(&read_up_to(&folder.join(INDEX), MAX_INDEX_BYTES)?)?;
            ensure!(index.is_sound(), "its {INDEX} is damaged");
            let parts = index.parts.iter().enumerate().map(|(number, lengths)| OpenPart::open(folder, number, lengths));
            let parts: Vec<_> = parts.collect::<Result<_>>()?;
            let end = |it: &Location| it.offset.saturating_add((it.value_bytes * index.shape().len()) as u64);
            ensure!(index.images.iter().all(|it| end(it) <= parts[it.part].len), "its pixels are cut short");
            Ok(Self { folder: folder.to_owned(), index, parts })
        };
        open().with_context(|| format!("cannot use the snapshot {}", folder.display()))
    }

    pub fn shape(&self) -> InputShape {
        self.index.shape()
    }

    pub fn labels(&self) -> &[Label] {
        &self.index.labels
    }

    pub fn names(&self) -> Option<&[String]> {
        self.index.names.as_deref()
    }

    /// As `[height, width, channels]`.
    pub fn read(&self, image: usize) -> Result<Vec<f32>> {
        let Location { part, offset, value_bytes, checksum: expected } = self.index.images[image];
        let (part, shape) = (&self.parts[part], self.shape());
        let bytes = read_range(&mut *locked(&part.pixels), offset, shape.len() * value_bytes);
        let bytes = bytes.with_context(|| format!("cannot read the snapshot {}", self.folder.display()))?;
        let planes = decode(&bytes, value_bytes, &part.lists);
        ensure!(
            checksum(&planes) == expected,
            "the snapshot {} is damaged; delete it, and the next training on these images makes it again",
            self.folder.display()
        );
        let mut pixels = vec![0.0; planes.len()];
        for (channel, plane) in planes.chunks(planes.len() / shape.channels).enumerate() {
            for (pixel, &value) in pixels.chunks_exact_mut(shape.channels).zip(plane) {
                pixel[channel] = value;
            }
        }
        Ok(pixels)
    }
}
