//! Image files in a folder for each class.

mod ambiguity;
mod classes;
mod images;
mod tree;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::classes::ClassList;
use crate::data_set::{DataSet, Format};
use crate::files::{Listing, holds_images};
use crate::folder_rule::FolderRule;
use crate::hold_out::share_to_hold_out;
use crate::image_files::ImageFiles;
use crate::request::Request;
use crate::roles::Role;
pub use classes::class_list;
pub use images::ImageFolder;
use images::class_name;
use tree::Tree;

/// Whether it is a bare folder of classes. Folders for training and validation are found by [`super::labelled`].
pub fn is_bare(root: &Path, listing: &Listing, rule: FolderRule) -> bool {
    // Where all images lie deeper, only a known loader tells which folders are the classes.
    let is_loaders_part = rule.is_a_librarys() && Role::of_folder(root).is_some();
    listing.folders.iter().any(|class| holds_images(class))
        || (is_loaders_part && listing.folders.iter().filter(|class| is_class(class)).nth(1).is_some())
}

/// Whether a folder's subfolders hold images, directly or one level further down.
pub fn holds_classes(folder: &Path) -> bool {
    subfolders(folder).iter().any(|class| is_class(class))
}

fn is_class(folder: &Path) -> bool {
    holds_images(folder) || subfolders(folder).iter().any(|inner| holds_images(inner))
}

fn subfolders(folder: &Path) -> Vec<PathBuf> {
    Listing::of(folder).map(|listing| listing.folders).unwrap_or_default()
}

pub fn open_split(root: &Path, train: Option<&Path>, validation: &Path, request: &Request) -> Result<DataSet> {
    let request = &with_possible_rule(validation, request)?;
    let classes = match (request.folder_rule, train) {
        // timm labels each split by itself, and `datasets` all together.
        (FolderRule::Timm | FolderRule::TimmWithClassMap, _) | (_, None) => class_list(&[validation], request)?,
        (FolderRule::HuggingFace, Some(train)) => class_list(&[train, validation], request)?,
        (_, Some(train)) => class_list(&[train], request)?,
    };
    let list = |folder: &Path| ImageFolder::list(folder, &classes, request.folder_rule);
    let parts = [train.filter(|_| request.is_for_training()).map(list).transpose()?, Some(list(validation)?)];
    Ok(data_set(Format::Folders, root, classes, parts, request))
}

pub fn open_bare(root: &Path, request: &Request) -> Result<DataSet> {
    let request = &with_possible_rule(root, request)?;
    let classes = class_list(&[root], request)?;
    let mut all = ImageFolder::list(root, &classes, request.folder_rule)?;
    let val_split = share_to_hold_out(request);
    let parts = match val_split {
        None => [None, Some(all)],
        Some(0.0) => [Some(all), None],
        Some(share) => {
            let held_out = all.hold_out(share, request.seed);
            ensure!(
                held_out.len() > 0,
                "no class in {} has two images, so none can be held out for validation; add images",
                root.display()
            );
            [Some(all), Some(held_out)]
        }
    };
    Ok(DataSet {
        val_split,
        role: Role::of_folder(root),
        ..data_set(Format::BareFolder, root, classes, parts, request)
    })
}

/// A trainer whose usual loader cannot have read `folder` had another. timm's script has no other.
fn with_possible_rule<'a>(folder: &Path, request: &Request<'a>) -> Result<Request<'a>> {
    let rule = request.folder_rule;
    if !rule.is_a_librarys() || rule.is_timms() {
        return Ok(request.clone());
    }
    let tree = Tree::walk(folder, rule)?;
    let are_listed = |rule| {
        request.classes.is_some_and(|list| tree.classes(rule).iter().all(|name| list.names.contains(&class_name(name))))
    };
    let has_other_classes = rule.labels_by_own_folder() && are_listed(FolderRule::Dawnwatch) && !are_listed(rule);
    let is_possible = tree.is_readable_by(rule) && !has_other_classes;
    Ok(Request { folder_rule: if is_possible { rule } else { FolderRule::Unknown }, ..request.clone() })
}

fn data_set(
    format: Format,
    root: &Path,
    list: ClassList,
    parts: [Option<ImageFolder>; 2],
    request: &Request,
) -> DataSet {
    if request.is_for_training() {
        for part in parts.iter().flatten() {
            part.warn_of_empty_classes(&list);
        }
    }
    let [train, validation] = parts.map(|part| part.map(|part| part.decoded(request.folder_rule.decoding())));
    let description = format!("the image folder {}", root.display());
    DataSet { format, description, classes: list.names, train, validation, val_split: None, role: None }
}
