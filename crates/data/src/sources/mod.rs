//! The kinds of data set, and finding out which one a folder holds.
//!
//! To add a source, with `idx.rs` (read whole) and `tfrecord/` (shards) as examples:
//!
//! 1. Write a module here with two functions. `recognise` looks at names and first bytes, and returns the files
//!    that it would read. `open` turns those into a [`DataSet`], whose parts implement [`crate::Images`],
//!    or [`crate::image_files::ImageFiles`] if they have to be decoded.
//! 2. Give it a variant in [`crate::Format`], and a line in [`recognise`].
//!    The compiler then points to the questions that `Format` has to answer.
//! 3. Name it in [`EXPECTED`] and in `docs/data.md`.
//!
//! Buckets, preprocessing, caching and loading then work with it. To spare the evaluator from copying its
//! training files out of a bucket, add their names to `remote.rs`.

mod cifar;
mod folder;
mod idx;
mod labelled;
mod noise;
mod packed;
mod synthetic;
mod tfrecord;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use dawnwatch_core::config::{DataSource, MAX_CLASSES};

use super::data_set::DataSet;
use super::files::{Listing, SEARCH_DEPTH, VALIDATION_FOLDERS, has_image_extension, holds_images};
use super::remote;
use super::request::Request;

const MAX_FOLDERS_SEARCHED: usize = 100;
const EXPECTED: &str = "Give a folder with train/CLASS/IMAGE and val/CLASS/IMAGE, a folder of CLASS/IMAGE, images with a \
                        CSV file of their labels, CIFAR's files, IDX files, or shards in Parquet, WebDataset's \
                        tar or TFRecord";

impl DataSet {
    pub fn open(request: &Request) -> Result<Self> {
        let data = match request.source {
            DataSource::Synthetic => synthetic::open(),
            DataSource::Noise(noise) => noise::open(*noise, request),
            DataSource::Path(path) => open_path(path, request)?,
        };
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

/// A data set that has been recognised, and is read when this is called.
type Found = Box<dyn FnOnce(&Request) -> Result<DataSet>>;

/// Asks each source in turn whether `root` itself holds its kind of data set.
fn recognise(root: &Path, listing: &Listing, request: &Request) -> Result<Option<Found>> {
    let files = data_files(listing)?;
    if let Some(files) = cifar::recognise(root, &files) {
        return Ok(Some(Box::new(move |request: &Request| cifar::open(&files, request))));
    }
    if let Some(files) = idx::recognise(root, &files)? {
        return Ok(Some(Box::new(move |request: &Request| idx::open(&files, request))));
    }
    if let Some(files) = tfrecord::recognise(root, &files) {
        return Ok(Some(Box::new(move |request: &Request| tfrecord::open(&files, request))));
    }
    if let Some(layout) = labelled::recognise(root, listing, request)? {
        return Ok(Some(Box::new(move |request: &Request| labelled::open(layout, request))));
    }
    if folder::is_bare(root, listing, request.folder_rule) {
        let root = root.to_owned();
        return Ok(Some(Box::new(move |request: &Request| folder::open_bare(&root, request))));
    }
    Ok(None)
}

/// The files that are not images, in a folder and in its subfolders for training and validation.
fn data_files(listing: &Listing) -> Result<Vec<PathBuf>> {
    let mut files = listing.files.clone();
    for name in ["train"].iter().chain(&VALIDATION_FOLDERS) {
        if let Some(folder) = listing.folder_named(name) {
            files.extend(Listing::of(folder)?.files);
        }
    }
    files.retain(|file| !has_image_extension(file));
    Ok(files)
}

fn open_path(path: &Path, request: &Request) -> Result<DataSet> {
    let needs_training_images = request.is_for_training() || request.val_split.is_some();
    let local = remote::local(path, needs_training_images, &|_progress| {})?;
    let opened = find(&local, request).and_then(|open| open(request));
    if local == path {
        return opened;
    }
    // Messages name the bucket, and not its copy in the cache.
    let as_given = |text: &str| text.replace(&*local.to_string_lossy(), path.to_string_lossy().trim_end_matches('/'));
    let data = opened.map_err(|error| anyhow!(as_given(&format!("{error:#}"))))?;
    Ok(DataSet { description: as_given(&data.description), ..data })
}

/// The data set in `path`, or the only one in the folders below it.
fn find(path: &Path, request: &Request) -> Result<Found> {
    let shown = path.display();
    ensure!(path.exists(), "the data folder {shown} does not exist; check --data_dir");
    ensure!(path.is_dir(), "{shown} is a file; give --data_dir the folder that holds the data, unpacked");
    let mut candidates = Vec::new();
    search(path, 0, request, &mut candidates)?;
    if let [(first, _), (second, _), ..] = &candidates[..] {
        bail!(
            "{shown} holds several data sets, such as {} and {}; give --data_dir one of them",
            first.display(),
            second.display()
        );
    }
    if let Some((_, found)) = candidates.pop() {
        return Ok(found);
    }
    if holds_images(path) {
        bail!("{shown} {}", labelled::NO_CLASS_FOLDERS);
    }
    if Listing::of(path).is_ok_and(|listing| listing.is_empty()) {
        bail!("the data folder {shown} is empty. {EXPECTED}");
    }
    bail!("no images or data files were found in {shown}. {EXPECTED}")
}

/// Adds each data set in or below `folder`, with the folder that it is in. Two are enough to refuse.
fn search(folder: &Path, depth: usize, request: &Request, candidates: &mut Vec<(PathBuf, Found)>) -> Result<()> {
    let listing = Listing::of(folder)?;
    if let Some(found) = recognise(folder, &listing, request)? {
        candidates.push((folder.to_owned(), found));
    } else if depth < SEARCH_DEPTH {
        for child in listing.folders.iter().take(MAX_FOLDERS_SEARCHED) {
            if candidates.len() >= 2 {
                break;
            }
            search(child, depth + 1, request, candidates)?;
        }
    }
    Ok(())
}
