//! Which files are for training, and which may be for validation.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::collection::NoLabels;
use super::part::Part;
use super::roles::{Role, is_generic, words};
use super::survey::{Folder, Survey};
use super::table::is_list_of_images;
use super::tables::{self, Parts};
use crate::data::Request;
use crate::data::files::{Listing, VALIDATION_FOLDERS, holds_images, lower_name};
use crate::data::sources::folder::holds_classes;

const ARCHIVE_WORDS: [&str; 6] = ["zip", "tar", "tgz", "rar", "z", "gz"];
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
    let survey = Survey::of(root, listing)?;
    let mut parts = class_folders(&survey, listing);
    let usual = usual_validation(&survey);
    if usual.is_none() {
        if !parts.is_empty() || !survey.is_class_root {
            for (role, shards) in survey.shards() {
                parts.entry(role).or_insert(shards);
            }
        }
        add_tables(&survey, request, &mut parts);
    }
    if parts.is_empty() && is_generic(root) && holds_images(root) {
        parts = tables_above(root);
    }
    let unusable = unusable_parts(&survey, listing, &parts);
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

fn usual_validation(survey: &Survey) -> Option<Candidate> {
    let with_name = |name| survey.folders.iter().find(|folder| folder.has_classes && lower_name(&folder.named) == name);
    let folder = VALIDATION_FOLDERS.into_iter().find_map(with_name)?;
    Some(Candidate { role: folder.role?, part: Part::ClassFolders(folder.content.clone()), is_usual: true })
}

/// A name such as `seg_train` counts only where it cannot be that of a class, as `bullet_train` is.
fn class_folders(survey: &Survey, listing: &Listing) -> Parts {
    let has_usual_name = |folder: &Folder| {
        let name = lower_name(&folder.named);
        ["train", "training"].iter().chain(&VALIDATION_FOLDERS).any(|usual| *usual == name)
    };
    let mut found: Vec<&Folder> =
        survey.folders.iter().filter(|folder| folder.has_classes && folder.role.is_some()).collect();
    found.sort_by_key(|folder| !has_usual_name(folder));
    let is_other_data =
        |folder: &PathBuf| Role::of_path(folder).is_none() && (holds_images(folder) || holds_classes(folder));
    let mut parts = Parts::new();
    if found.first().is_some_and(|first| has_usual_name(first) || !listing.folders.iter().any(is_other_data)) {
        for folder in found {
            parts.entry(folder.role).or_insert_with(|| Part::ClassFolders(folder.content.clone()));
        }
    }
    parts
}

/// Adds the parts that tables give, unless class folders or shards give them already.
fn add_tables(survey: &Survey, request: &Request, parts: &mut Parts) {
    let root = &survey.folders[0].named;
    let (mut found, mut finder) = survey.tables();
    let has_train = parts.contains_key(&Some(Role::Training));
    // ImageNet's is long, and is seldom needed beside its class folders.
    let of_training: Vec<_> = found.extract_if(.., |table| has_train && table.role == Some(Role::Training)).collect();
    let Some(first_table) = found.first().map(|table| table.path.clone()) else { return };
    let mut listed = tables::read(&found, &mut finder);
    if tables::repeat_class_folders(&listed, root) {
        // Such tables are only needed to say which images are for validation.
        let has_validation = listed.keys().any(|role| *role > Some(Role::Training));
        if !has_validation || request.val_split.is_some() {
            return;
        }
    } else if survey.is_class_root && parts.is_empty() {
        log::warn!(
            "{} is not read, because the folders beside it are taken as the classes. To use it, move them into a \
             folder called images",
            first_table.display()
        );
        return;
    }
    if let Some(Part::ClassFolders(train)) = parts.get(&Some(Role::Training)) {
        let validation = listed.range(Some(Role::Validation)..).filter_map(|(_, part)| part.rows());
        if validation.flat_map(|rows| rows.files()).any(|(file, _)| file.starts_with(train)) {
            listed.extend(tables::read(&of_training, &mut finder));
            if listed.contains_key(&Some(Role::Training)) {
                parts.remove(&Some(Role::Training));
            }
        }
    }
    for (role, part) in listed {
        parts.entry(role).or_insert(part);
    }
}

/// For a `--data_dir` such as `val` or `images`, whose table is beside it.
fn tables_above(folder: &Path) -> Parts {
    let read = || -> Option<Parts> {
        let folder = std::path::absolute(folder).ok()?;
        let parent = folder.parent()?;
        let (found, mut finder) = Survey::of(parent, &Listing::of(parent).ok()?).ok()?.tables();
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
fn unusable_parts(survey: &Survey, listing: &Listing, parts: &Parts) -> Parts {
    let mut unusable = Parts::new();
    let mut add = |role: Option<Role>, path: &Path, cause: &str| {
        if role.is_some() && !parts.contains_key(&role) {
            let error = || anyhow!(NoLabels(format!("{} {cause}", path.display())));
            unusable.entry(role).or_insert_with(|| Part::Unusable(error()));
        }
    };
    for folder in &survey.folders {
        if holds_images(&folder.content) {
            add(folder.role, &folder.content, NO_CLASS_FOLDERS);
        } else {
            add(folder.role, &folder.named, "holds no images that can be read; put them in a folder for each class");
        }
    }
    for file in &listing.files {
        let name = lower_name(file);
        let extension = name.split_once('.').map_or("", |(_, extension)| extension);
        if !file.exists() {
            add(Role::of_path(file), file, "is a link to nothing; mend it");
        } else if words(extension).last().is_some_and(|word| ARCHIVE_WORDS.contains(&word.as_str())) {
            add(Role::of_path(file), file, "is an archive with no labels beside its images; unpack it");
        } else if !parts.is_empty() && is_list_of_images(file) {
            add(Role::of_path(file), file, "names images that are not there, or has no labels; check its first rows");
        }
    }
    unusable
}

/// Folders called `train` and `val` with images in them are not two classes.
fn refuse_if_only_parts(listing: &Listing, unusable: Parts) -> Result<()> {
    let mut with_images =
        listing.folders.iter().filter(|folder| holds_images(folder) || holds_classes(folder)).peekable();
    let are_all_parts = with_images.peek().is_some() && with_images.all(|folder| Role::of_path(folder).is_some());
    let has_flat_train = listing.folder_named("train").is_some_and(|train| holds_images(train));
    match unusable.into_values().next() {
        Some(Part::Unusable(error)) if are_all_parts || has_flat_train => Err(error),
        _ => Ok(()),
    }
}
