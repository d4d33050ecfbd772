//! The images in one folder of classes: listing, splitting and reading them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::data::classes::canonical;
use crate::data::decode::{MAX_FILE_BYTES, decode};
use crate::data::files::{Listing, is_image};
use crate::data::{ClassList, Example, FolderRule, Images, ReadError, evenly_spaced_indices};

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
        let found: Vec<ClassFiles> = folders
            .par_iter()
            .zip(labels)
            .map(|(folder, label)| ClassFiles::list(root, folder, label))
            .collect::<Result<_>>()?;
        let mut images = Vec::new();
        let mut others = Vec::new();
        for class in found {
            images.extend(class.images);
            others.extend(class.others);
        }
        if let Some(first) = others.first() {
            log::info!("ignoring {} files that are not images, such as {}", others.len(), first.display());
        }
        ensure!(!images.is_empty(), "the class folders in {} hold no images; check --data_dir", root.display());
        Ok(Self { root: root.to_owned(), images })
    }

    /// Removes and returns `share` of each class: the images whose names hash lowest. A class keeps at
    /// least one image, and gives at least one if it has two.
    pub fn hold_out(&mut self, share: f64, seed: u64) -> Self {
        // Without the extension, so that re-encoded copies split in the same way.
        let hash = |image: &ImageFile| {
            let name = canonical(&with_slashes(&image.path.with_extension("")));
            xxh3_64_with_seed(name.as_bytes(), seed)
        };
        let mut kept = Vec::new();
        let mut held_out = Vec::new();
        for class in self.images.chunk_by(|a, b| a.label == b.label) {
            let mut by_hash: Vec<usize> = (0..class.len()).collect();
            by_hash.sort_by_cached_key(|&index| hash(&class[index]));
            let count = ((share * class.len() as f64).round() as usize).max(1).min(class.len() - 1);
            let (lowest, rest) = by_hash.split_at_mut(count);
            lowest.sort_unstable();
            rest.sort_unstable();
            held_out.extend(lowest.iter().map(|&index| class[index].clone()));
            kept.extend(rest.iter().map(|&index| class[index].clone()));
        }
        self.images = kept;
        Self { root: self.root.clone(), images: held_out }
    }

    pub fn warn_of_empty_classes(&self, classes: &ClassList) {
        let mut has_images = vec![false; classes.names.len()];
        for image in &self.images {
            has_images[image.label] = true;
        }
        let empty: Vec<usize> = (0..has_images.len()).filter(|&label| !has_images[label]).collect();
        if let Some(&first) = empty.first() {
            log::warn!(
                "{} has no images of {} of the {} classes, such as `{}`",
                self.root.display(),
                empty.len(),
                classes.names.len(),
                classes.names[first]
            );
        }
    }

    fn path(&self, index: usize) -> PathBuf {
        self.root.join(&self.images[index].path)
    }

    fn bad_image(&self, index: usize, cause: impl ToString) -> ReadError {
        ReadError::BadImage { place: self.path(index).display().to_string(), cause: cause.to_string() }
    }

    fn bytes(&self, index: usize) -> Result<Vec<u8>, ReadError> {
        let path = self.path(index);
        match read_within_limit(&path) {
            Ok(Some(bytes)) => Ok(bytes),
            Ok(None) => Err(self.bad_image(index, "the file is over the limit of 256 MiB")),
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_symlink() => {
                Err(self.bad_image(index, "it is a link to nothing"))
            }
            Err(error) => Err(anyhow::Error::new(error).context(format!("cannot read {}", path.display())).into()),
        }
    }
}

impl Images for ImageFolder {
    fn len(&self) -> usize {
        self.images.len()
    }

    fn name(&self, index: usize) -> String {
        with_slashes(&self.images[index].path)
    }

    fn read(&self, index: usize, upright: bool) -> Result<Example, ReadError> {
        let image = decode(&self.bytes(index)?, upright).map_err(|cause| self.bad_image(index, cause))?;
        Ok(Example { image, label: self.images[index].label })
    }

    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()> {
        for (index, ImageFile { label, .. }) in self.images.iter().enumerate() {
            let name = canonical(&self.name(index));
            let size = if thorough { fs::metadata(self.path(index)).map_or(0, |file| file.len()) } else { 0 };
            hash.update(format!("{name}\t{label}\t{size}\n").as_bytes());
        }
        let sampled = if thorough { 64 } else { 8 };
        for index in evenly_spaced_indices(self.len(), sampled) {
            match self.bytes(index) {
                Ok(bytes) => hash.update(&bytes),
                Err(ReadError::BadImage { .. }) => continue,
                Err(ReadError::Failed(error)) => return Err(error),
            }
        }
        Ok(())
    }
}

/// What is in and below one class's folder.
#[derive(Default)]
struct ClassFiles {
    /// In torchvision's order.
    images: Vec<ImageFile>,
    others: Vec<PathBuf>,
}

impl ClassFiles {
    fn list(root: &Path, class_folder: &Path, label: usize) -> Result<Self> {
        let mut files = Vec::new();
        collect_files(class_folder, 0, &mut files)?;
        let mut class = Self::default();
        for file in files {
            if is_image(&file) {
                class.images.push(ImageFile { path: file.strip_prefix(root).unwrap_or(&file).into(), label });
            } else {
                class.others.push(file);
            }
        }
        Ok(class)
    }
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

/// `None` if the file is too large to be an image.
fn read_within_limit(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}
