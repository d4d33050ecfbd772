//! Which files are for training, and which may be for validation.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::collection::{Collection, NoLabels};
use super::inventory::{Folder, Inventory, holds_parts};
use super::part::Part;
use super::table::is_list_of_images;
use super::tables::{self, Parts};
use crate::files::{Listing, VALIDATION_FOLDERS, holds_images, lower_name};
use crate::folder_rule::FolderRule;
use crate::request::Request;
use crate::roles::{Role, has_table_name, is_generic, is_usual_part_name, words};
use crate::sources::folder::holds_classes;

const ARCHIVE_WORDS: [&str; 6] = ["zip", "tar", "tgz", "rar", "z", "gz"];
/// Words in the names of parts that are neither for training nor for validation.
const OTHER_PARTS: [&str; 8] =
    ["extra", "pred", "predict", "sample", "samples", "submission", "unlabeled", "unlabelled"];
pub const NO_CLASS_FOLDERS: &str = "holds images but no class folders; move each into a folder named after its class, \
                                    or put a CSV file of their names and labels beside them";

pub struct Layout {
    pub root: PathBuf,
    pub train: Option<Part>,
    /// Whether a name calls `train` the training part. Otherwise it is the whole data set.
    pub is_train_named: bool,
    /// In the order in which they are tried.
    pub validation: Vec<Candidate>,
}

pub struct Candidate {
    pub role: Role,
    pub part: Part,
    /// Whether it is class folders under one of the usual names, which `--val_split` does not replace.
    pub is_usual: bool,
}

/// `None` if `root` has no part with labels. It may still be a bare folder of classes.
pub fn recognise(root: &Path, listing: &Listing, request: &Request) -> Result<Option<Layout>> {
    let inventory = Inventory::of(root, listing)?;
    let mut parts = class_folders(&inventory, listing);
    // In a folder called `val`, one called `train` is a class like those beside it, even if it has subfolders.
    if parts.len() == 1 && inventory.is_class_root && is_usual_part_name(&lower_name(root)) && has_plain_class(listing)
    {
        return Ok(None);
    }
    let usual = usual_validation(&inventory);
    if usual.is_none() {
        if !parts.is_empty() || !inventory.is_class_root {
            for (role, shards) in inventory.shards() {
                parts.entry(role).or_insert(shards);
            }
        }
        tables::add_parts(&inventory, request, &mut parts);
        drop_borrowed_images(&inventory, listing, request, &mut parts);
    }
    if parts.is_empty() && is_generic(root) && holds_images(root) {
        parts = tables_above(root);
    }
    let unusable = unusable_parts(&inventory, listing, &parts);
    if parts.is_empty() {
        return refuse_if_only_parts(listing, unusable).map(|()| None);
    }

    let mut layout = Layout { root: root.to_owned(), train: None, is_train_named: false, validation: Vec::new() };
    layout.validation.extend(usual);
    for (role, part) in parts.into_iter().chain(unusable) {
        match role {
            Some(role @ (Role::Validation | Role::Test)) => {
                layout.validation.push(Candidate { role, part, is_usual: false })
            }
            // In the map's order, so that a part that is named for training replaces one without a name.
            _ if layout.train.is_none() || !matches!(part, Part::Unusable(_)) => {
                layout.is_train_named = role.is_some();
                layout.train = Some(part);
            }
            _ => {}
        }
    }
    layout.validation.sort_by_key(|candidate| (!candidate.is_usual, candidate.role));
    Ok(Some(layout))
}

fn usual_validation(inventory: &Inventory) -> Option<Candidate> {
    let with_name =
        |name| inventory.folders.iter().find(|folder| folder.has_classes && lower_name(&folder.named) == name);
    let folder = VALIDATION_FOLDERS.into_iter().find_map(with_name)?;
    Some(Candidate { role: folder.role?, part: Part::ClassFolders(folder.content.clone()), is_usual: true })
}

/// A name such as `seg_train` counts only where it cannot be that of a class, as `bullet_train` is.
fn class_folders(inventory: &Inventory, listing: &Listing) -> Parts {
    let has_usual_name = |folder: &Folder| is_usual_part_name(&lower_name(&folder.named));
    let mut found: Vec<&Folder> =
        inventory.folders.iter().filter(|folder| folder.has_classes && folder.role.is_some()).collect();
    found.sort_by_key(|folder| !has_usual_name(folder));
    let is_other_data =
        |folder: &PathBuf| Role::of_path(folder).is_none() && (holds_images(folder) || holds_classes(folder));
    let has_two_roles = found.iter().any(|folder| folder.role != found[0].role);
    let mut parts = Parts::new();
    if found
        .first()
        .is_some_and(|first| has_usual_name(first) || has_two_roles || !listing.folders.iter().any(is_other_data))
    {
        for folder in found {
            parts.entry(folder.role).or_insert_with(|| Part::ClassFolders(folder.content.clone()));
        }
    }
    parts
}

/// Parts often number their images alike, so a table whose own images are missing seems to name the training images.
fn drop_borrowed_images(inventory: &Inventory, listing: &Listing, request: &Request, parts: &mut Parts) {
    let Some(train) = inventory.folders.iter().find(|folder| folder.role == Some(Role::Training)) else { return };
    for role in [Role::Validation, Role::Test].map(Some) {
        let Some(rows) = parts.get(&role).and_then(Part::rows) else { continue };
        if !rows.files().any(|(file, _)| file.starts_with(&train.named)) {
            continue;
        }
        let trained_on = parts.get(&Some(Role::Training)).and_then(Part::rows);
        let is_packed = listing.files.iter().any(|file| Role::of_path(file) == role && why_no_folder(file).is_some());
        // Another trainer may have split Kaggle's `train.csv` itself. Ours would train on all of it.
        let may_be_a_part = request.folder_rule != FolderRule::Dawnwatch && rows.labels.len() > 1;
        let is_borrowed = |trained_on: &Collection| {
            2 * rows.files_in_common(trained_on) > rows.items.len() && !(may_be_a_part && rows.is_part_of(trained_on))
        };
        if is_packed || trained_on.is_some_and(is_borrowed) {
            let cause = format!(
                "{} names images that are only among the training images; put its own in a folder called val",
                rows.place.display()
            );
            parts.insert(role, Part::Unusable(anyhow!(NoLabels(cause))));
        }
    }
}

/// For a file that stands where a part's folder should be.
fn why_no_folder(file: &Path) -> Option<&'static str> {
    let name = lower_name(file);
    let extension = name.split_once('.').map_or("", |(_, extension)| extension);
    if !file.exists() {
        return Some("is a link to nothing; mend it");
    }
    let is_archive = words(extension).last().is_some_and(|word| ARCHIVE_WORDS.contains(&word.as_str()));
    is_archive.then_some("is an archive with no labels beside its images; unpack it")
}

/// For a `--data_dir` such as `val` or `images`, whose table is beside it.
fn tables_above(folder: &Path) -> Parts {
    let read = || -> Option<Parts> {
        let folder = std::path::absolute(folder).ok()?;
        let parent = folder.parent()?;
        let (found, mut finder) = Inventory::of(parent, &Listing::of(parent).ok()?).ok()?.tables();
        let mut parts = tables::read(&found, &mut finder);
        parts.retain(|role, part| match part.rows() {
            Some(rows) => rows.files().all(|(file, _)| file.starts_with(&folder)),
            None => *role == Role::of_path(&folder),
        });
        Some(parts)
    };
    read().unwrap_or_default()
}

/// What is named for a role that `parts` lacks, each with the reason why it is no part.
fn unusable_parts(inventory: &Inventory, listing: &Listing, parts: &Parts) -> Parts {
    let mut unusable = Parts::new();
    let mut add = |role: Option<Role>, path: &Path, cause: &str| {
        if role.is_some() && !parts.contains_key(&role) {
            let error = || anyhow!(NoLabels(format!("{} {cause}", path.display())));
            unusable.entry(role).or_insert_with(|| Part::Unusable(error()));
        }
    };
    for folder in &inventory.folders {
        let table = listing.files.iter().find(|file| Role::of_path(file) == folder.role && has_table_name(file));
        let remark = table.map(|table| format!(" ({} has no row with one of them and a label)", table.display()));
        if holds_images(&folder.content) {
            add(folder.role, &folder.content, &format!("{NO_CLASS_FOLDERS}{}", remark.unwrap_or_default()));
        } else {
            add(folder.role, &folder.named, "holds no images that can be read; put them in a folder for each class");
        }
    }
    for file in listing.files.iter().filter(|file| Role::of_path(file).is_some()) {
        if let Some(cause) = why_no_folder(file) {
            add(Role::of_path(file), file, cause);
        } else if !parts.is_empty() && is_list_of_images(file) {
            add(Role::of_path(file), file, "names images that are not there, or has no labels; check its first rows");
        }
    }
    unusable
}

/// Whether images are in a folder whose name says nothing else than that it is a class.
fn has_plain_class(listing: &Listing) -> bool {
    let is_named_like_part = |folder: &Path| {
        is_generic(folder) || words(&lower_name(folder)).iter().any(|word| OTHER_PARTS.contains(&word.as_str()))
    };
    listing.folders.iter().any(|folder| !is_named_like_part(folder) && holds_images(folder))
}

/// Folders called `train` and `val` with images in them are not two classes, unless other classes are beside them.
fn refuse_if_only_parts(listing: &Listing, unusable: Parts) -> Result<()> {
    let with_images = listing.folders.iter().filter(|folder| holds_images(folder) || holds_classes(folder));
    let roles: Vec<_> = with_images.map(|folder| Role::of_path(folder).filter(|_| !holds_parts(folder))).collect();
    let are_all_parts = !roles.is_empty() && BTreeSet::from_iter(roles.iter().flatten()).len() == roles.len();
    let has_flat_train = listing.folder_named("train").is_some_and(|train| holds_images(train));
    match unusable.into_values().next() {
        Some(Part::Unusable(error)) if are_all_parts || (has_flat_train && !has_plain_class(listing)) => Err(error),
        _ => Ok(()),
    }
}
