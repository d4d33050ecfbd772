//! What a data folder has in it, by the role that each name gives.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::part::Part;
use super::table::{Base, Finder, LabelTable};
use super::{parquet, webdataset};
use crate::files::{Listing, VALIDATION_FOLDERS, holds_images, lower_name, named_like_shards};
use crate::roles::{Role, has_table_name, is_generic, is_wrapper};
use crate::sources::folder::holds_classes;

/// Folders that hold only tables.
const TABLE_FOLDERS: [&str; 6] = ["annotations", "labels", "meta", "metadata", "splits", "lists"];
/// A folder with more has one for each image, as captions are kept.
const MAX_TABLES_IN_FOLDER: usize = 32;
/// Its tables are at the top, and its parts are down here.
const IMAGENET_ON_KAGGLE: &str = "ILSVRC/Data/CLS-LOC";
const MAX_FOLDERS: usize = 32;

/// The root, or a folder in it that is not a class.
pub struct Folder {
    /// What the root calls it.
    pub named: PathBuf,
    /// Where its images are: itself, or a folder such as `val/images` or `train/train`.
    pub content: PathBuf,
    pub role: Option<Role>,
    pub has_classes: bool,
    /// Those that may be tables or shards.
    files: Vec<PathBuf>,
}

impl Folder {
    fn of(named: &Path, listing: &Listing, role: Option<Role>) -> Self {
        let is_shard = |file: &Path| webdataset::has_tar_extension(file) || lower_name(file).ends_with(".parquet");
        let mut files: Vec<PathBuf> = listing.files.iter().filter(|file| has_table_name(file)).cloned().collect();
        if files.len() > MAX_TABLES_IN_FOLDER {
            files.retain(|file| !lower_name(file).ends_with(".txt"));
            files.truncate(MAX_TABLES_IN_FOLDER);
        }
        files.extend(listing.files.iter().filter(|file| is_shard(file)).cloned());
        Self { named: named.to_owned(), content: named.to_owned(), role, has_classes: false, files }
    }

    fn below_root(named: &Path) -> Result<Self> {
        let listing = Listing::of(named)?;
        let mut folder = Self::of(named, &listing, Role::of_path(named));
        let inner: Vec<_> = listing.folders.iter().filter(|inner| !is_table_folder(inner)).collect();
        if let [only] = inner[..]
            && (is_wrapper(only) || lower_name(only) == lower_name(named))
        {
            folder.content = only.clone();
        }
        folder.has_classes = holds_classes(&folder.content);
        Ok(folder)
    }

    /// Each file with the role that its name gives, or else its folder.
    fn files(&self) -> impl Iterator<Item = (&PathBuf, Option<Role>)> {
        self.files.iter().map(|file| (file, Role::of_path(file).or(self.role)))
    }
}

/// Whether a folder is a whole data set, whatever it is called.
pub fn holds_parts(folder: &Path) -> bool {
    let has = |name: &str| lower_name(folder) != name && holds_classes(&folder.join(name));
    has("train") && VALIDATION_FOLDERS.into_iter().any(has)
}

fn is_table_folder(folder: &Path) -> bool {
    TABLE_FOLDERS.contains(&lower_name(folder).as_str())
}

pub struct Inventory {
    /// The root is the first.
    pub folders: Vec<Folder>,
    /// Whether the root's own folders look like classes.
    pub is_class_root: bool,
}

impl Inventory {
    pub fn of(root: &Path, listing: &Listing) -> Result<Self> {
        let is_no_class = |folder: &&PathBuf| is_generic(folder) || is_table_folder(folder);
        let (mut named, others): (Vec<&PathBuf>, Vec<&PathBuf>) = listing.folders.iter().partition(is_no_class);
        let mut with_images = others.into_iter().filter(|folder| holds_images(folder));
        let first_other = with_images.next();
        let has_second = with_images.next().is_some() || named.iter().any(|folder| holds_images(folder));
        let is_class_root = first_other.is_some() && has_second;
        // One folder of images is not a set of classes, whatever it is called.
        named.extend(first_other.filter(|_| !is_class_root));
        named.retain(|folder| !holds_parts(folder));
        let on_kaggle = Listing::of(&root.join(IMAGENET_ON_KAGGLE)).map(|inner| inner.folders).unwrap_or_default();
        named.extend(&on_kaggle);
        named.sort_by_key(|folder| Role::of_path(folder).is_none());
        let mut folders = vec![Folder::of(root, listing, None)];
        for folder in named.into_iter().take(MAX_FOLDERS) {
            match Folder::below_root(folder) {
                Ok(folder) => folders.push(folder),
                Err(error) if Role::of_path(folder).is_some() => return Err(error),
                Err(_not_a_part) => {}
            }
        }
        Ok(Self { folders, is_class_root })
    }

    /// The tables that name images, and what finds those.
    pub fn tables(&self) -> (Vec<LabelTable>, Finder) {
        let mut bases = Vec::new();
        for Folder { named, content, role, .. } in self.folders.iter().filter(|folder| !is_table_folder(&folder.named))
        {
            bases.push(Base { folder: named.clone(), role: *role });
            if content != named {
                bases.push(Base { folder: content.clone(), role: *role });
            }
        }
        let mut finder = Finder::new(bases);
        let files = self.folders.iter().flat_map(Folder::files).filter(|(file, _)| has_table_name(file));
        let tables = files.filter_map(|(file, role)| LabelTable::probe(file, role, &mut finder)).collect();
        (tables, finder)
    }

    /// The shards of each role. Those in a folder without a role, such as `data/`, are a data set of their own.
    pub fn shards(&self) -> BTreeMap<Option<Role>, Part> {
        let mut by_role: BTreeMap<Option<Role>, Vec<&PathBuf>> = BTreeMap::new();
        let parts = self.folders[1..].iter().filter(|folder| folder.role.is_some());
        for (file, role) in self.folders[..1].iter().chain(parts).flat_map(Folder::files) {
            by_role.entry(role).or_default().push(file);
        }
        by_role.into_iter().filter_map(|(role, files)| Some((role, shards_among(&files)?))).collect()
    }
}

fn shards_among(files: &[&PathBuf]) -> Option<Part> {
    let parquet: Vec<PathBuf> = files.iter().copied().filter(|file| parquet::is_shard(file)).cloned().collect();
    if !parquet.is_empty() {
        return Some(Part::Parquet(parquet));
    }
    let archives = files.iter().copied().filter(|file| webdataset::has_tar_extension(file));
    let tars = named_like_shards(archives.collect(), webdataset::is_shard);
    (!tars.is_empty()).then_some(Part::Tars(tars))
}
