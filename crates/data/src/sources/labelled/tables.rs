//! Which of a folder's tables give its labels.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::collection::Collection;
use super::inventory::Inventory;
use super::part::Part;
use super::table::{Finder, LabelTable};
use crate::classes::{canonical, number};
use crate::files::{SEARCH_DEPTH, lower_name};
use crate::request::Request;
use crate::roles::{Role, is_usual_part_name};

pub type Parts = BTreeMap<Option<Role>, Part>;

/// Adds the parts that tables give, unless class folders or shards give them already.
pub fn add_parts(inventory: &Inventory, request: &Request, parts: &mut Parts) {
    const TRAINING: Option<Role> = Some(Role::Training);
    let (mut found, mut finder) = inventory.tables();
    // Kaggle's `test.csv` has the columns of its `train.csv`, all but the labels.
    if found.iter().any(|table| table.has_titled_labels) {
        found.retain(|table| table.has_titled_labels || !table.has_header);
    }
    // ImageNet's is long, and is seldom needed beside its class folders.
    let is_needless =
        |table: &mut LabelTable| parts.contains_key(&TRAINING) && table.role == TRAINING && !table.has_split_column;
    let of_training: Vec<_> = found.extract_if(.., is_needless).collect();
    let Some(first_table) = found.first().map(|table| table.path.display()) else { return };
    let mut listed = read(&found, &mut finder);
    let is_in_doubt = found.iter().all(|table| table.role.is_none() && !table.has_titled_labels);
    match folders_of(&listed, &inventory.folders[0].named) {
        // Such tables are only needed to say which images are for validation.
        Folders::OneForEachLabel => {
            let has_validation = listed.keys().any(|role| *role > TRAINING);
            if !has_validation || request.val_split.is_some() {
                return;
            }
            if request.is_for_training() && parts.is_empty() && listed.keys().all(|role| *role > TRAINING) {
                log::warn!("{first_table} is not read, because no table lists the training images; add a train.csv");
                return;
            }
        }
        Folders::Several if is_in_doubt && parts.is_empty() => {
            log::warn!(
                "{first_table} is not read, because the images are in class folders and it has no `label` column"
            );
            return;
        }
        _ if inventory.is_class_root && parts.is_empty() => {
            log::warn!(
                "{first_table} is not read, because the folders beside it are taken as the classes. To use it, move \
                 them into a folder called images"
            );
            return;
        }
        _ => {}
    }
    if let Some(Part::ClassFolders(train)) = parts.get(&TRAINING) {
        let validation = listed.range(Some(Role::Validation)..).filter_map(|(_, part)| part.rows());
        if validation.flat_map(Collection::files).any(|(file, _)| file.starts_with(train)) {
            listed.extend(read(&of_training, &mut finder));
            if listed.contains_key(&TRAINING) {
                parts.remove(&TRAINING);
            }
        }
    }
    if folders_of(&listed, &inventory.folders[0].named) == Folders::OneForEachLabel {
        name_numbers_after_folders(&mut listed);
    }
    for (role, part) in listed {
        parts.entry(role).or_insert(part);
    }
}

/// The part that `tables` give for each role.
pub fn read(tables: &[LabelTable], finder: &mut Finder) -> Parts {
    let mut offers: BTreeMap<Option<Role>, Vec<(&LabelTable, Result<Collection>)>> = BTreeMap::new();
    for table in tables {
        for (role, rows) in table.read(finder) {
            offers.entry(role).or_default().push((table, rows));
        }
    }
    offers.into_iter().map(|(role, offers)| (role, Part::of_rows(choose(role, offers)))).collect()
}

/// A table that is named for its part comes first, then one with a column of labels, then `train.csv` before
/// `train_folds.csv`.
fn choose(role: Option<Role>, mut offers: Vec<(&LabelTable, Result<Collection>)>) -> Result<Collection> {
    let rank = |table: &LabelTable| (table.role != role, !table.has_titled_labels);
    let stem = |table: &LabelTable| lower_name(&table.path.with_extension(""));
    offers.sort_by_key(|(table, _)| (rank(table), stem(table).len()));
    let (best, rows) = offers.remove(0);
    let is_variant =
        |other: &LabelTable| other.path.parent() == best.path.parent() && stem(other).starts_with(&stem(best));
    match offers.iter().find(|(other, _)| rank(other) == rank(best) && !is_variant(other)) {
        None => rows,
        Some((other, _)) => Err(anyhow!(
            "both {} and {} have labels for images. Put train or val in each name, or move one away",
            best.path.display(),
            other.path.display()
        )),
    }
}

/// How the listed images lie in folders that are near enough to `root` to be found as classes.
#[derive(PartialEq)]
enum Folders {
    OneForEachLabel,
    Several,
    Other,
}

fn labels_and_folders(parts: &Parts) -> impl Iterator<Item = (&str, PathBuf)> {
    let files = parts.values().filter_map(Part::rows).flat_map(Collection::files);
    files.map(|(file, label)| (label, file.parent().unwrap_or(&file).to_owned()))
}

fn folders_of(parts: &Parts, root: &Path) -> Folders {
    let mut label_of_folder = HashMap::new();
    let mut folder_of_label = HashMap::new();
    let mut agree = true;
    for (label, folder) in labels_and_folders(parts) {
        let depth = folder.strip_prefix(root).map_or(0, |below| below.iter().count());
        let name = folder.file_name().unwrap_or_default();
        if !(1..=SEARCH_DEPTH + 1).contains(&depth) || (is_usual_part_name(&lower_name(&folder)) && name != label) {
            return Folders::Other;
        }
        agree &= *label_of_folder.entry(name.to_owned()).or_insert(label) == label;
        agree &= *folder_of_label.entry(label).or_insert_with(|| name.to_owned()) == name;
    }
    match label_of_folder.len() {
        0 | 1 => Folders::Other,
        _ if agree => Folders::OneForEachLabel,
        _ => Folders::Several,
    }
}

/// Caffe's lists number the folders in an order of their own, which a network that knows the names must not follow.
fn name_numbers_after_folders(parts: &mut Parts) {
    let mut names = Vec::new();
    for (label, folder) in labels_and_folders(parts) {
        let Some(number) = number(label) else { return };
        names.extend((names.len()..=number).map(|unused| unused.to_string()));
        names[number] = canonical(&folder.file_name().unwrap_or_default().to_string_lossy());
    }
    for part in parts.values_mut() {
        if let Part::Rows(rows) = part {
            rows.declared_names = Some(names.clone());
        }
    }
}
