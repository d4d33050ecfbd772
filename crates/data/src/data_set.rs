//! An open data set, and what its format implies.

use crate::images::SharedImages;
use crate::roles::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Synthetic,
    Cifar,
    Idx,
    TfRecords,
    Snapshot,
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
            Self::Idx | Self::TfRecords | Self::Snapshot => false,
            Self::Labelled { labels, .. } => labels != LabelKind::Numbers,
        }
    }

    /// Whether classes have names, so that labels can be made to follow a model's class names.
    pub fn has_class_names(self) -> bool {
        match self {
            Self::Folders | Self::BareFolder => true,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::TfRecords | Self::Snapshot => false,
            Self::Labelled { labels, .. } => labels != LabelKind::Numbers,
        }
    }

    /// Whether the data gives each class its number. Otherwise that comes from sorting their names.
    pub fn numbers_its_classes(self) -> bool {
        match self {
            Self::Folders | Self::BareFolder => false,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::TfRecords | Self::Snapshot => true,
            Self::Labelled { labels, .. } => labels != LabelKind::Names,
        }
    }

    /// Whether the validation images may be among those that a run was trained on.
    pub fn is_unsplit(self) -> bool {
        match self {
            Self::BareFolder => true,
            Self::Synthetic | Self::Cifar | Self::Idx | Self::TfRecords | Self::Snapshot | Self::Folders => false,
            Self::Labelled { is_split, .. } => !is_split,
        }
    }

    /// Whether large images in this format get ImageNet's recipe by default.
    pub fn suggests_imagenet(self) -> bool {
        match self {
            Self::TfRecords => true,
            Self::Synthetic
            | Self::Cifar
            | Self::Idx
            | Self::Snapshot
            | Self::Folders
            | Self::BareFolder
            | Self::Labelled { .. } => false,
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
    /// What names call the images of a data set that [is not split](Format::is_unsplit).
    pub role: Option<Role>,
}
