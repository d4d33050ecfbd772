//! Data sets, from files to the pixels that a network takes.
//!
//! | Module | Job |
//! |---|---|
//! | [`sources`] | one file for each kind of data set. **A new source goes there**; its overview lists the steps. |
//! | [`request`], [`data_set`] | what is asked of a source, and what it gives |
//! | [`images`] | the [`Images`] trait, through which the trainer and the evaluator read a source |
//! | [`files`], [`roles`], [`classes`], [`hold_out`] | what sources share: files, their names, class names, and splitting |
//! | [`folder_rule`], [`leftovers`] | whose loader a folder is read like, and which folders are an evaluator's |
//! | [`download`], [`remote`] | local copies of public data sets, and of data in buckets |
//! | [`image_files`], [`decode`], [`bit_depth`] | image files to RGB |
//! | [`preprocess`], [`pillow_resize`], [`tf_resize`], [`opencv_resize`] | cropping, resizing and normalising |
//! | [`augment`], [`loader`] | training batches |
//! | [`snapshot`] | the tensors that entered a trainer's own model, which need no preprocessing |
//! | [`cache`], [`shelf`] | results that save time, within a memory budget and on disk |

mod among_images;
mod augment;
mod bit_depth;
mod cache;
mod classes;
mod data_set;
mod decode;
pub mod download;
mod files;
mod folder_rule;
mod hold_out;
mod image_files;
mod images;
mod leftovers;
mod loader;
mod opencv_resize;
mod pillow_resize;
mod preprocess;
mod region;
pub mod remote;
mod request;
mod roles;
mod shelf;
pub mod snapshot;
mod sources;
mod tf_resize;
mod thumbnail;
mod unpacked;

pub use among_images::classes_around;
pub use augment::shift_with_reflection;
pub use cache::{Budget, Cache};
pub use classes::ClassList;
pub use data_set::{DataSet, Format, LabelKind};
pub use folder_rule::FolderRule;
pub use hold_out::DEFAULT_VAL_SPLIT;
pub use images::{Example, Images, ReadError, SharedImages, evenly_spaced_indices, pixel_digest};
pub use loader::{Batch, Loader, LoaderInput};
pub use preprocess::{Pixels, crop_and_resize, mirror};
pub use request::{Purpose, Request};
pub use roles::Role;
pub use shelf::{Shelf, Shelves};
pub use thumbnail::{as_picture, thumbnail, thumbnail_of};
