//! Data sets: one file per source, then decoding, preprocessing and the training loader.

mod augment;
mod cache;
mod cifar;
mod classes;
mod decode;
pub mod download;
mod folder;
mod idx;
mod layout;
mod loader;
mod noise;
mod packed;
mod pillow_resize;
mod preprocess;
pub mod remote;
mod synthetic;
mod tf_resize;
mod tfrecord;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use image::RgbImage;
use xxhash_rust::xxh3::Xxh3;

pub use cache::Cache;
pub use classes::ClassList;
pub use loader::{Batch, Loader};
pub use preprocess::{Pixels, frame, mirror};

use crate::config::{DataSource, MAX_CLASSES, Preprocessing};
use layout::Layout;

/// The share of each class held out where the data has no validation set.
const DEFAULT_VAL_SPLIT: f64 = 0.1;

pub struct Example {
    pub image: RgbImage,
    pub label: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// This one image is bad, and always will be.
    #[error("cannot decode {place}: {cause}")]
    BadImage { place: String, cause: String },
    /// Something else is wrong, and skipping the image would hide it.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

/// Labelled images in a fixed order.
pub trait Images: Send + Sync {
    fn len(&self) -> usize;

    /// How predictions refer to the image.
    fn name(&self, index: usize) -> String {
        index.to_string()
    }

    /// Whether reading is so cheap that a cache would only double the memory.
    fn is_decoded(&self) -> bool {
        false
    }

    /// With `upright`, a photograph is turned as its EXIF orientation says.
    fn read(&self, index: usize, upright: bool) -> Result<Example, ReadError>;

    /// Adds to `hash` what tells these images from others, wherever they lie. `thorough` takes
    /// in each image's size too, so that replacing a single one shows.
    fn identify(&self, hash: &mut Xxh3, thorough: bool) -> Result<()>;
}

impl dyn Images {
    pub fn fingerprint(&self, thorough: bool) -> Result<String> {
        let mut hash = Xxh3::new();
        self.identify(&mut hash, thorough)?;
        Ok(format!("{:016x}", hash.digest()))
    }

    /// Up to `count` images from all over the set, as they would be scored.
    pub fn sample(&self, count: usize, preprocessing: &Preprocessing, size: usize) -> Result<Vec<Vec<f32>>> {
        let mut sample = Vec::new();
        for index in spread(self.len(), count) {
            match self.read(index, preprocessing.upright) {
                Ok(Example { image, .. }) => {
                    let mut values = vec![0.0; size * size * 3];
                    frame(&image, preprocessing, size).normalize_into(preprocessing.normalization, &mut values);
                    sample.push(values);
                }
                Err(ReadError::Failed(error)) => return Err(error),
                Err(ReadError::BadImage { .. }) => {}
            }
        }
        Ok(sample)
    }

    /// The median width and height of a sample, which also shows that the images can be read.
    pub fn typical_dimensions(&self) -> Result<[usize; 2]> {
        let (mut found, mut last_failure) = (Vec::new(), None);
        for index in spread(self.len(), 15) {
            match self.read(index, false) {
                Ok(Example { image, .. }) => found.push([image.width() as usize, image.height() as usize]),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(error) => last_failure = Some(error),
            }
        }
        if let (true, Some(error)) = (found.is_empty(), last_failure) {
            bail!("none of the images tried can be read; check --data_dir. For one, {error}");
        }
        found.sort_by_key(|[width, height]| width * height);
        Ok(found.get(found.len() / 2).copied().unwrap_or_default())
    }
}

/// Up to `count` indices, evenly spaced below `len`.
pub fn spread(len: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(len);
    (0..count).map(move |index| index * len / count)
}

pub type SharedImages = Arc<dyn Images>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    /// Leaves the training images unread, and takes a bare folder of classes whole unless
    /// [`Request::val_split`] is given.
    Scoring,
}

#[derive(Clone)]
pub struct Request<'a> {
    pub source: &'a DataSource,
    pub purpose: Purpose,
    pub classes: Option<&'a ClassList>,
    /// `--num_label_classes`.
    pub class_count: Option<usize>,
    pub val_split: Option<f64>,
    pub seed: u64,
    /// `--cache_mb`, for the formats that are read whole.
    pub memory_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Synthetic,
    Cifar,
    Idx,
    Records,
    Folders,
    /// Classes with no validation set beside them.
    BareFolder,
}

pub struct DataSet {
    pub format: Format,
    /// What it is and where, for the log.
    pub description: String,
    /// Names in label order; numbers where the data has no names.
    pub classes: Vec<String>,
    pub train: Option<SharedImages>,
    pub validation: Option<SharedImages>,
    /// The share held out, if the validation images were taken from a bare folder of classes.
    pub val_split: Option<f64>,
}

impl DataSet {
    pub fn open(request: &Request) -> Result<Self> {
        let data = match request.source {
            DataSource::Synthetic => synthetic::open(),
            DataSource::Noise(noise) => noise::open(*noise, request),
            DataSource::Path(path) => Self::open_path(path, request)?,
        };
        let (description, found) = (&data.description, data.classes.len());
        ensure!(found <= MAX_CLASSES, "{description} has {found} classes; the limit is {MAX_CLASSES}");
        if let Some(count) = request.class_count.filter(|&count| count != found) {
            bail!(
                "--num_label_classes is {count}, but {description} has {found} classes. Leave the flag \
                 out, or name all {count} classes with --classes FILE"
            );
        }
        Ok(data)
    }

    fn open_path(path: &Path, request: &Request) -> Result<Self> {
        let local = remote::local(path, request.purpose == Purpose::Training, &drop)?;
        let opened = layout::recognise(&local).and_then(|layout| match layout {
            Layout::Cifar(files) => cifar::open(&files, request),
            Layout::Idx(files) => idx::open(&files, request),
            Layout::Records(shards) => tfrecord::open(&shards, request),
            Layout::Folders(folders) => folder::open(&folders, request),
        });
        if local == path {
            return opened;
        }
        let as_given =
            |text: String| text.replace(&*local.to_string_lossy(), path.to_string_lossy().trim_end_matches('/'));
        let data = opened.map_err(|error| anyhow!(as_given(format!("{error:#}"))))?;
        Ok(Self { description: as_given(data.description), ..data })
    }
}
