//! All that is in a folder of classes, and which of it each loader reads.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::classes::natural_key;
use crate::decode::looks_like_image;
use crate::files::{Listing, has_image_extension, is_hidden, is_image, peek};
use crate::folder_rule::FolderRule;

/// How deep folders may nest within a class's folder. It also ends a loop of links.
const MAX_NESTING: usize = 8;

/// What lies on the way from the root to a file or a folder.
#[derive(Clone, Copy, Default)]
struct Way {
    /// How many folders.
    depth: usize,
    is_hidden: bool,
    /// The depth of the last folder that is a link, or 0.
    last_link: usize,
}

pub struct FoundFile {
    /// Below the root.
    pub path: Box<Path>,
    way: Way,
    is_image: bool,
}

impl FoundFile {
    fn new(root: &Path, file: &Path, way: Way) -> Self {
        let way = Way { is_hidden: way.is_hidden || is_hidden(file), ..way };
        // macOS keeps a file's attributes under a hidden name with the same extension.
        let is_image = match way.is_hidden {
            true => has_image_extension(file) && looks_like_image(&peek(file, 32)),
            false => is_image(file),
        };
        Self { path: file.strip_prefix(root).unwrap_or(file).into(), way, is_image }
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Empty for a file in the root.
    pub fn top_folder(&self) -> &OsStr {
        self.folder().iter().next().unwrap_or_default()
    }

    pub fn class(&self, rule: FolderRule) -> &OsStr {
        if rule.labels_by_own_folder() { self.folder().file_name().unwrap_or_default() } else { self.top_folder() }
    }

    fn is_read_by(&self, rule: FolderRule) -> bool {
        let Way { depth, is_hidden: is_out_of_sight, last_link } = self.way;
        // A hidden file that is no image would have ended the training, so it has come since. timm would go on.
        let is_in_a_class = depth > 0 && (self.is_image || !is_out_of_sight);
        let begins_with = |name: &OsStr, start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        rule.allows_extension(&self.path)
            && match rule {
                FolderRule::Dawnwatch => is_in_a_class && self.is_image && !is_out_of_sight,
                // A list of classes may name a hidden folder.
                FolderRule::Unknown => {
                    is_in_a_class && self.is_image && (!is_out_of_sight || is_hidden(self.top_folder().as_ref()))
                }
                FolderRule::Torchvision => is_in_a_class,
                FolderRule::Timm | FolderRule::TimmWithClassMap => true,
                FolderRule::Keras => is_in_a_class && last_link <= 1 && !begins_with(self.top_folder(), "."),
                FolderRule::HuggingFace => {
                    last_link == 0
                        && !self.path.iter().any(|name| begins_with(name, "."))
                        && !self.folder().iter().any(|name| begins_with(name, "__"))
                }
            }
    }
}

pub struct Tree {
    /// The root's own that are not hidden.
    pub folders: Vec<PathBuf>,
    /// Each folder's own, and then those of each subfolder.
    files: Vec<FoundFile>,
}

impl Tree {
    /// Only our own trainer's rule spares the walk through hidden folders.
    pub fn walk(root: &Path, rule: FolderRule) -> Result<Self> {
        let list = if rule == FolderRule::Dawnwatch { Listing::of } else { Listing::with_hidden };
        let Listing { files, mut folders } = list(root)?;
        let files_in = |folder: &PathBuf| {
            let mut found = Vec::new();
            collect_files(root, folder, Way::default(), list, &mut found).map(|()| found)
        };
        let in_folders: Vec<_> = folders.par_iter().map(files_in).collect::<Result<_>>()?;
        let in_root = files.iter().map(|file| FoundFile::new(root, file, Way::default()));
        folders.retain(|folder| !is_hidden(folder));
        Ok(Self { folders, files: in_root.chain(in_folders.into_iter().flatten()).collect() })
    }

    /// Whether a loader that is given the folder above a hidden one reads an image in it.
    pub fn has_images(hidden: &Path, rule: FolderRule) -> Result<bool> {
        let mut files = Vec::new();
        collect_files(hidden.parent().unwrap_or(hidden), hidden, Way::default(), Listing::with_hidden, &mut files)?;
        Ok(files.iter().any(|file| file.is_read_by(rule)))
    }

    /// In the loader's order, which decides the images that a distributed sampler repeats.
    pub fn images(&self, rule: FolderRule) -> Vec<&FoundFile> {
        let mut images: Vec<_> = self.files.iter().filter(|file| file.is_read_by(rule)).collect();
        match rule {
            FolderRule::Dawnwatch | FolderRule::Unknown => {}
            FolderRule::Torchvision | FolderRule::Keras => {
                images.sort_by_cached_key(|&file| (file.top_folder(), file.folder().as_os_str()));
            }
            FolderRule::Timm | FolderRule::TimmWithClassMap => {
                images.sort_by_cached_key(|file| natural_key(&file.path.to_string_lossy()));
            }
            FolderRule::HuggingFace => images.sort_by_key(|&file| file.path.as_os_str()),
        }
        images
    }

    /// The files in class folders that a loader passes over, but for hidden ones.
    pub fn others(&self, rule: FolderRule) -> Vec<&FoundFile> {
        self.files.iter().filter(|file| file.way.depth > 0 && !file.way.is_hidden && !file.is_read_by(rule)).collect()
    }

    /// The names of the classes that have images.
    pub fn classes(&self, rule: FolderRule) -> BTreeSet<&OsStr> {
        self.files.iter().filter(|file| file.is_read_by(rule)).map(|file| file.class(rule)).collect()
    }

    /// False if the loader would raise an error or give no labels, so that no trainer has validated with it.
    pub fn is_readable_by(&self, rule: FolderRule) -> bool {
        let read = || self.files.iter().filter(|file| file.is_read_by(rule));
        let Some(first) = read().next() else { return false };
        let has_each_class = || {
            let top_folders: BTreeSet<_> = read().map(FoundFile::top_folder).collect();
            self.classes(FolderRule::Dawnwatch).is_subset(&top_folders)
        };
        match rule {
            FolderRule::Torchvision => has_each_class(),
            FolderRule::HuggingFace => has_each_class() && read().all(|file| file.way.depth == first.way.depth),
            _ => true,
        }
    }
}

fn collect_files(
    root: &Path,
    folder: &Path,
    above: Way,
    list: fn(&Path) -> Result<Listing>,
    files: &mut Vec<FoundFile>,
) -> Result<()> {
    let depth = above.depth + 1;
    let last_link = if folder.is_symlink() { depth } else { above.last_link };
    let way = Way { depth, is_hidden: above.is_hidden || is_hidden(folder), last_link };
    let list_within_limit = || {
        ensure!(
            above.depth <= MAX_NESTING,
            "{} is more than {MAX_NESTING} folders deep in its class; remove the link that loops, or flatten it",
            folder.display()
        );
        list(folder)
    };
    let listing = match list_within_limit() {
        // Such as `lost+found`, which Python's `os.walk` passes over too.
        Err(_) if way.is_hidden => return Ok(()),
        listing => listing?,
    };
    files.extend(listing.files.iter().map(|file| FoundFile::new(root, file, way)));
    listing.folders.iter().try_for_each(|subfolder| collect_files(root, subfolder, way, list, files))
}
