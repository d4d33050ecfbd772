//! Which of a folder's tables give its labels.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Result, anyhow};

use super::collection::Collection;
use super::part::Part;
use super::roles::Role;
use super::table::{Finder, LabelTable};
use crate::data::files::lower_name;
use crate::data::sources::SEARCH_DEPTH;

pub type Parts = BTreeMap<Option<Role>, Part>;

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

/// Whether the tables only say again what class folders in or near `root` say: one folder for each label.
pub fn repeat_class_folders(parts: &Parts, root: &Path) -> bool {
    let mut label_of_folder = HashMap::new();
    let mut folder_of_label = HashMap::new();
    for (file, label) in parts.values().filter_map(Part::rows).flat_map(Collection::files) {
        let depth = file.strip_prefix(root).map_or(0, |below| below.iter().count());
        let folder = file.parent().and_then(Path::file_name).unwrap_or_default();
        let agrees = *label_of_folder.entry(folder.to_owned()).or_insert(label) == label
            && *folder_of_label.entry(label).or_insert_with(|| folder.to_owned()) == folder;
        if !agrees || !(2..=SEARCH_DEPTH + 2).contains(&depth) {
            return false;
        }
    }
    label_of_folder.len() >= 2
}
