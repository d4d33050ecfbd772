//! Which folders are classes, and in which order.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, bail};

use super::images::class_name;
use super::tree::Tree;
use crate::classes::{ClassList, natural_key};
use crate::files::{Listing, holds_images, is_hidden};
use crate::folder_rule::FolderRule;
use crate::request::Request;

/// The classes as `request` lists them, or else the folders of `parts` as its rule finds and orders them.
pub fn class_list(parts: &[&Path], request: &Request) -> Result<ClassList> {
    let (root, rule) = (parts[0], request.folder_rule);
    match request.classes {
        Some(given) if rule.labels_by_own_folder() => {
            Ok(given.without_title(&folder_names(&parts[parts.len() - 1..], rule)?))
        }
        Some(given) => checked(given, root, request),
        None => {
            let names = folder_names(parts, rule)?;
            if !rule.is_timms() {
                warn_of_numbers_in_text_order(&names);
            }
            Ok(ClassList { names, origin: root.display().to_string() })
        }
    }
}

fn folder_names(parts: &[&Path], rule: FolderRule) -> Result<Vec<String>> {
    let mut folders = BTreeSet::new();
    for part in parts {
        folders.extend(class_folders(part, rule)?);
    }
    // Python sorts names as they are stored, whichever way their accents are composed.
    let mut folders = Vec::from_iter(folders);
    if rule.is_timms() {
        folders.sort_by_cached_key(|name| natural_key(&name.to_string_lossy()));
    }
    let mut names: Vec<String> = folders.iter().map(|folder| class_name(folder)).collect();
    if rule == FolderRule::Dawnwatch {
        names.sort_unstable();
    }
    Ok(names)
}

fn class_folders(root: &Path, rule: FolderRule) -> Result<Vec<OsString>> {
    if rule.labels_by_own_folder() {
        return Ok(Tree::walk(root, rule)?.classes(rule).into_iter().map(OsStr::to_owned).collect());
    }
    let mut names = Vec::new();
    for folder in Listing::with_hidden(root)?.folders {
        let name = folder.file_name().unwrap_or_default();
        let is_class = match rule {
            FolderRule::Keras => !name.as_encoded_bytes().starts_with(b"."),
            _ if !is_hidden(&folder) => true,
            // It refuses a class without images, so an empty one has come since the training.
            FolderRule::Torchvision if Tree::has_images(&folder, rule)? => {
                log::warn!("{} is hidden, but it is a class to torchvision, and so to the trainer", folder.display());
                true
            }
            FolderRule::Unknown if holds_images(&folder) => {
                log::warn!(
                    "{} is hidden, so it is no class. To torchvision it is one: if the network has an output for it, \
                     list the classes with --classes FILE",
                    folder.display()
                );
                false
            }
            _ => false,
        };
        names.extend(is_class.then(|| name.to_owned()));
    }
    Ok(names)
}

fn checked(given: &ClassList, root: &Path, request: &Request) -> Result<ClassList> {
    let folders = folder_names(&[root], FolderRule::Dawnwatch)?;
    let list = given.without_title(&folders);
    let mut labels = list.labels(&folders, root)?;
    labels.sort_unstable();
    let only_first_is_missing = labels.into_iter().eq(1..list.names.len());
    if request.is_for_training() && only_first_is_missing {
        bail!(
            "the first line of {}, `{}`, is the only one without a folder in {}. If it is a title, remove \
             it or begin it with #; if it is a class, make its folder",
            list.origin,
            list.names[0],
            root.display()
        );
    }
    Ok(list)
}

fn warn_of_numbers_in_text_order(folders: &[String]) {
    let Ok(numbers) = folders.iter().map(|name| name.parse()).collect::<Result<Vec<u64>, _>>() else { return };
    if let Some([larger, smaller]) = numbers.windows(2).find(|pair| pair[0] > pair[1]) {
        log::warn!(
            "the class folders are numbers but are ordered as text, as torchvision orders them, so {larger} gets its \
             label before {smaller}. For another order, list them with --classes FILE"
        );
    }
}
