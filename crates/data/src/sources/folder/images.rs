//! The images in one folder of classes: listing, splitting and reading them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::Xxh3;

use super::ambiguity;
use super::tree::{FoundFile, Tree};
use crate::classes::{ClassList, canonical};
use crate::files::{is_hidden, read_image_file};
use crate::folder_rule::FolderRule;
use crate::hold_out::hold_out;
use crate::image_files::{ImageFiles, LabelledFile};
use crate::images::{ReadError, hash_sample};

#[derive(Clone)]
struct ImageFile {
    /// Below the root.
    path: Box<Path>,
    label: usize,
}

pub struct ImageFolder {
    root: PathBuf,
    /// In the loader's order. Our own trainer's has one class after another.
    images: Vec<ImageFile>,
    ambiguity: Option<String>,
}

impl ImageFolder {
    pub fn list(root: &Path, classes: &ClassList, rule: FolderRule) -> Result<Self> {
        let tree = Tree::walk(root, rule)?;
        let labels = labels(&tree, root, classes, rule)?;
        let mut files = tree.images(rule);
        files.retain(|file| labels.contains_key(file.class(rule)));
        let loader = rule.loader_name();
        if let others @ [first, ..] = &tree.others(rule)[..] {
            let (count, first) = (others.len(), root.join(&first.path));
            log::info!("ignoring {count} files that are not images to {loader}, such as {}", first.display());
        }
        ensure!(
            !files.is_empty(),
            "the class folders in {} hold no images that {loader} reads; check --data_dir",
            root.display()
        );
        let image = |file: &&FoundFile| ImageFile { path: file.path.clone(), label: labels[file.class(rule)] };
        Ok(Self {
            root: root.to_owned(),
            images: files.iter().map(image).collect(),
            ambiguity: (rule == FolderRule::Unknown).then(|| ambiguity::find(&tree, &files)).flatten(),
        })
    }

    /// Removes and returns `share` of each class.
    pub fn hold_out(&mut self, share: f64, seed: u64) -> Self {
        // Without the extension, so that re-encoded copies split in the same way.
        let name = |image: &ImageFile| with_slashes(&image.path.with_extension(""));
        let images = hold_out(&mut self.images, |image| image.label, name, share, seed);
        Self { root: self.root.clone(), images, ambiguity: self.ambiguity.clone() }
    }

    pub fn warn_of_empty_classes(&self, classes: &ClassList) {
        classes.warn_of_missing(self.images.iter().map(|image| image.label), &self.root);
    }

    fn path(&self, index: usize) -> PathBuf {
        self.root.join(&self.images[index].path)
    }
}

impl ImageFiles for ImageFolder {
    fn len(&self) -> usize {
        self.images.len()
    }

    fn name(&self, index: usize) -> String {
        with_slashes(&self.images[index].path)
    }

    fn place(&self, index: usize) -> String {
        self.path(index).display().to_string()
    }

    fn file(&self, index: usize) -> Result<LabelledFile, ReadError> {
        Ok(LabelledFile { bytes: read_image_file(&self.path(index))?, label: self.images[index].label })
    }

    fn version(&self, index: usize) -> Option<u64> {
        dawnwatch_storage::file_version(&self.path(index))
    }

    fn hash_contents(&self, hash: &mut Xxh3, thorough: bool) -> Result<()> {
        // One order for every loader, so that the same images have the same fingerprint.
        let mut order: Vec<usize> = (0..self.len()).collect();
        order.sort_by_key(|&index| (self.images[index].path.parent(), self.images[index].path.file_name()));
        for &index in &order {
            let (name, label) = (canonical(&self.name(index)), self.images[index].label);
            let size = if thorough { fs::metadata(self.path(index)).map_or(0, |file| file.len()) } else { 0 };
            hash.update(format!("{name}\t{label}\t{size}\n").as_bytes());
        }
        hash_sample(hash, self.len(), thorough, |place| read_image_file(&self.path(order[place])))
    }

    fn ambiguity(&self) -> Option<String> {
        self.ambiguity.clone()
    }
}

/// By the name of each folder that is a class. Any other folder must be hidden, unless timm has a class map.
fn labels<'a>(tree: &'a Tree, root: &Path, classes: &ClassList, rule: FolderRule) -> Result<HashMap<&'a OsStr, usize>> {
    let mut folders: BTreeSet<&OsStr> = tree.classes(rule);
    if !rule.labels_by_own_folder() {
        folders.extend(tree.folders.iter().filter_map(|folder| folder.file_name()));
    }
    let listed: HashSet<_> = classes.names.iter().collect();
    let may_be_left_out = |folder: &OsStr| rule == FolderRule::TimmWithClassMap || is_hidden(folder.as_ref());
    folders.retain(|folder| listed.contains(&class_name(folder)) || !may_be_left_out(folder));
    let names: Vec<String> = folders.iter().map(|folder| class_name(folder)).collect();
    Ok(folders.into_iter().zip(classes.labels(&names, root)?).collect())
}

pub fn class_name(folder: &OsStr) -> String {
    canonical(&folder.to_string_lossy())
}

/// The same text on every operating system.
fn with_slashes(path: &Path) -> String {
    path.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/")
}
