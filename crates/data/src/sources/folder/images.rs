//! The images in one folder of classes: listing, splitting and reading them.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::classes::{ClassList, FolderRule, canonical};
use crate::decode::decode;
use crate::files::{Listing, is_image, read_image_file};
use crate::hold_out::hold_out;
use crate::images::{Example, Images, ReadError, hash_sample};

/// How deep folders may nest within a class's folder. It also ends a loop of links.
const MAX_NESTING: usize = 8;

#[derive(Clone)]
struct ImageFile {
    /// Below the root.
    path: Box<Path>,
    label: usize,
}

pub struct ImageFolder {
    root: PathBuf,
    /// One class after another.
    images: Vec<ImageFile>,
}

impl ImageFolder {
    pub fn list(root: &Path, classes: &ClassList, rule: FolderRule) -> Result<Self> {
        let mut folders = Listing::of(root)?.folders;
        if rule == FolderRule::Timm {
            let listed: HashSet<_> = classes.names.iter().collect();
            folders.retain(|folder| listed.contains(&class_name(folder)));
        }
        let labels = classes.labels(&class_names(&folders), root)?;
        let list = |(folder, label): (&PathBuf, usize)| list_class(root, folder, label);
        let found: Vec<_> = folders.par_iter().zip(labels).map(list).collect::<Result<_>>()?;
        let mut images = Vec::new();
        let mut others = Vec::new();
        for (class_images, class_others) in found {
            images.extend(class_images);
            others.extend(class_others);
        }
        if let Some(first) = others.first() {
            log::info!("ignoring {} files that are not images, such as {}", others.len(), first.display());
        }
        ensure!(!images.is_empty(), "the class folders in {} hold no images; check --data_dir", root.display());
        Ok(Self { root: root.to_owned(), images })
    }

    /// Removes and returns `share` of each class.
    pub fn hold_out(&mut self, share: f64, seed: u64) -> Self {
        // Without the extension, so that re-encoded copies split in the same way.
        let name = |image: &ImageFile| with_slashes(&image.path.with_extension(""));
        Self { root: self.root.clone(), images: hold_out(&mut self.images, |image| image.label, name, share, seed) }
    }

    pub fn warn_of_empty_classes(&self, classes: &ClassList) {
        classes.warn_of_missing(self.images.iter().map(|image| image.label), &self.root);
    }

    fn path(&self, index: usize) -> PathBuf {
        self.root.join(&self.images[index].path)
    }
}

impl Images for ImageFolder {
    fn len(&self) -> usize {
        self.images.len()
    }

    fn name(&self, index: usize) -> String {
        with_slashes(&self.images[index].path)
    }

    fn read(&self, index: usize, exif_transpose: bool) -> Result<Example, ReadError> {
        let path = self.path(index);
        let image = decode(&read_image_file(&path)?, exif_transpose)
            .map_err(|cause| ReadError::BadImage { place: path.display().to_string(), cause: cause.to_string() })?;
        Ok(Example { image, label: self.images[index].label })
    }

    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()> {
        for (index, ImageFile { label, .. }) in self.images.iter().enumerate() {
            let name = canonical(&self.name(index));
            let size = if thorough { fs::metadata(self.path(index)).map_or(0, |file| file.len()) } else { 0 };
            hash.update(format!("{name}\t{label}\t{size}\n").as_bytes());
        }
        hash_sample(hash, self.len(), thorough, |index| read_image_file(&self.path(index)))
    }
}

/// The images in and below one class's folder, in torchvision's order, and its other files.
fn list_class(root: &Path, class_folder: &Path, label: usize) -> Result<(Vec<ImageFile>, Vec<PathBuf>)> {
    let mut files = Vec::new();
    collect_files(class_folder, 0, &mut files)?;
    let (images, others): (Vec<PathBuf>, Vec<PathBuf>) = files.into_iter().partition(|file| is_image(file));
    let image = |file: &PathBuf| ImageFile { path: file.strip_prefix(root).unwrap_or(file).into(), label };
    Ok((images.iter().map(image).collect(), others))
}

/// Adds a folder's own files, and then those of each subfolder.
fn collect_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(
        depth <= MAX_NESTING,
        "{} is more than {MAX_NESTING} folders deep in its class; remove the link that loops, or flatten it",
        folder.display()
    );
    let listing = Listing::of(folder)?;
    files.extend(listing.files);
    for subfolder in &listing.folders {
        collect_files(subfolder, depth + 1, files)?;
    }
    Ok(())
}

pub fn class_names(folders: &[PathBuf]) -> Vec<String> {
    folders.iter().map(|folder| class_name(folder)).collect()
}

fn class_name(folder: &Path) -> String {
    canonical(&folder.file_name().unwrap_or_default().to_string_lossy())
}

/// The same text on every operating system.
fn with_slashes(path: &Path) -> String {
    path.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/")
}
