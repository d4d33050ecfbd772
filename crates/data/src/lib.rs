//! Data sets, from files to the pixels that a network takes.
//!
//! | Module | Job |
//! |---|---|
//! | [`sources`] | one file for each kind of data set. **A new source goes there**; its overview lists the steps. |
//! | [`images`] | the [`Images`] trait, through which the trainer and the evaluator read a source |
//! | [`files`], [`classes`], [`hold_out`] | what sources share: listing and sniffing files, class names, and splitting |
//! | [`download`], [`remote`] | local copies of public data sets, and of data in buckets |
//! | [`decode`] | image files to RGB |
//! | [`preprocess`], [`pillow_resize`], [`tf_resize`] | cropping, resizing and normalising |
//! | [`augment`], [`loader`] | training batches |
//! | [`cache`] | decoded images, within a memory budget |

mod augment;
mod cache;
mod classes;
mod decode;
pub mod download;
mod files;
mod hold_out;
mod images;
mod loader;
mod pillow_resize;
mod preprocess;
pub mod remote;
mod sources;
mod tf_resize;

use anyhow::{Result, bail, ensure};

pub use augment::shift_with_reflection;
pub use cache::Cache;
pub use classes::{ClassList, FolderRule};
pub use hold_out::DEFAULT_VAL_SPLIT;
pub use images::{Example, Images, ReadError, SharedImages, evenly_spaced_indices};
pub use loader::{Batch, Loader, LoaderInput};
pub use preprocess::{Pixels, crop_and_resize, mirror};

use dawnwatch_core::config::{DataSource, MAX_CLASSES};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    /// Leaves the training images unread. Every image of an unsplit folder is for validation, unless
    /// [`Request::val_split`] is given.
    Scoring,
}

/// Which data set to open, and how.
#[derive(Clone)]
pub struct Request<'a> {
    pub source: &'a DataSource,
    pub purpose: Purpose,
    pub classes: Option<&'a ClassList>,
    pub folder_rule: FolderRule,
    /// `--num_label_classes`.
    pub class_count: Option<usize>,
    pub val_split: Option<f64>,
    /// Decides which images are held out for validation.
    pub seed: u64,
    /// `--cache_mb`, for the formats that are read whole.
    pub memory_bytes: usize,
}

impl Request<'_> {
    pub fn is_for_training(&self) -> bool {
        self.purpose == Purpose::Training
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Synthetic,
    Cifar,
    Idx,
    TfRecords,
    /// A folder of classes for validation, and usually one for training.
    Folders,
    /// Classes with no validation set beside them.
    BareFolder,
    /// A table or shards give the labels.
    Labelled {
        labels: LabelKind,
        is_split: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LabelKind {
    Names,
    Numbers,
    /// Numbers, with a list of the classes that they stand for.
    NamedNumbers,
}

/// What the trainer and the evaluator need to know of a format. A new one has to answer each of these.
impl Format {
    /// Whether the data shows every class. Labels that are numbers need not reach the last one.
    pub fn shows_every_class(self) -> bool {
        match self {
            Self::Synthetic | Self::Cifar | Self::Folders | Self::BareFolder => true,
            Self::Idx | Self::TfRecords => false,
            Self::Labelled { labels, .. } => labels != LabelKind::Numbers,
        }
    }

    /// Whether classes have names, so that labels can be made to follow a model's class names.
    pub fn has_class_names(self) -> bool {
        match self {
            Self::Folders | Self::BareFolder => true,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::TfRecords => false,
            Self::Labelled { labels, .. } => labels != LabelKind::Numbers,
        }
    }

    /// Whether the data gives each class its number. Otherwise that comes from sorting their names.
    pub fn numbers_its_classes(self) -> bool {
        match self {
            Self::Folders | Self::BareFolder => false,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::TfRecords => true,
            Self::Labelled { labels, .. } => labels != LabelKind::Names,
        }
    }

    /// Whether the validation images may be among those that a run was trained on.
    pub fn is_unsplit(self) -> bool {
        match self {
            Self::BareFolder => true,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::TfRecords | Self::Folders => false,
            Self::Labelled { is_split, .. } => !is_split,
        }
    }

    /// Whether large images in this format get ImageNet's recipe by default.
    pub fn suggests_imagenet(self) -> bool {
        match self {
            Self::TfRecords => true,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::Folders | Self::BareFolder | Self::Labelled { .. } => {
                false
            }
        }
    }
}

pub struct DataSet {
    pub format: Format,
    /// What it is and where, for the log.
    pub description: String,
    /// Names in label order; numbers where the data has no names.
    pub classes: Vec<String>,
    pub train: Option<SharedImages>,
    pub validation: Option<SharedImages>,
    /// The share held out, if the validation images were taken from the training images.
    pub val_split: Option<f64>,
}

impl DataSet {
    pub fn open(request: &Request) -> Result<Self> {
        let data = sources::open(request)?;
        let description = &data.description;
        let found = data.classes.len();
        ensure!(found <= MAX_CLASSES, "{description} has {found} classes; the limit is {MAX_CLASSES}");
        if let Some(count) = request.class_count
            && count != found
        {
            bail!(
                "--num_label_classes is {count}, but {description} has {found} classes. Leave the flag \
                 out, or name all {count} classes with --classes FILE"
            );
        }
        Ok(data)
    }
}
