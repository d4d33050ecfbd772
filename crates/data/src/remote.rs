//! Data in a bucket, which is read from a copy in the cache: every epoch reads all of it, in a new order.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use dawnwatch_core::progress::{OnProgress, Progress};
use dawnwatch_storage::{Entry, is_url, locked, mirror};

use super::files::{VALIDATION_FOLDERS, has_image_extension};
use super::roles::{Role, has_table_name};

/// `path` itself, unless it is in a bucket. One process brings a copy up to date only once.
pub fn local(path: &Path, with_training: bool, on_progress: OnProgress) -> Result<PathBuf> {
    /// By their URL, and whether they have the training images.
    static COPIES: Mutex<BTreeMap<(PathBuf, bool), PathBuf>> = Mutex::new(BTreeMap::new());
    if !is_url(path) {
        return Ok(path.to_owned());
    }
    let mut copies = locked(&COPIES);
    let complete = (path.to_owned(), true);
    let wanted = (path.to_owned(), with_training);
    if let Some(copy) = copies.get(&complete).or(copies.get(&wanted)) {
        return Ok(copy.clone());
    }
    let choose = |entries| if with_training { entries } else { without_training(entries) };
    let on_copied = |done: u64, total: u64| {
        let note = format!("copying: {:.0} of {:.0} MB", done as f64 / 1e6, total as f64 / 1e6);
        on_progress(Progress { done, total, note });
    };
    let copy = mirror(path, &dawnwatch_core::config::cache_folder()?.join("buckets"), choose, on_copied)?;
    copies.insert(wanted, copy.clone());
    Ok(copy)
}

/// Leaves out what is plainly training data beside a validation set. One image of each class stays, because
/// the training folders name the classes.
fn without_training(entries: Vec<Entry>) -> Vec<Entry> {
    let validation = ValidationSets::among(&entries);
    let mut classes_kept = HashSet::new();
    let mut kept = Vec::new();
    for entry in entries {
        let name = entry.name.to_lowercase();
        let parts: Vec<&str> = name.split('/').collect();
        let is_needed = match parts[..] {
            [ref root @ .., "train", _class, file]
                if validation.of_images.contains(&root.join("/")) && is_image(file) =>
            {
                // A hidden file is not listed, so it cannot stand for its class.
                file.starts_with('.') || classes_kept.insert(Path::new(&entry.name).parent().map(Path::to_owned))
            }
            [ref folder @ .., file] if is_packed(file) => {
                let (root, role) = root_and_role(folder, file);
                role != Some(Role::Training) || !validation.of_packed_shards.contains(&root)
            }
            [ref folder @ .., file] if is_shard(file, &["train-", "data_batch_"]) => {
                !validation.of_shards.contains(&root_of(folder, "train"))
            }
            _ => true,
        };
        if is_needed {
            kept.push(entry);
        }
    }
    kept
}

/// The roots of the data sets that have a validation part, in lower case.
#[derive(Default)]
struct ValidationSets {
    of_images: HashSet<String>,
    of_shards: HashSet<String>,
    of_packed_shards: HashSet<String>,
}

impl ValidationSets {
    fn among(entries: &[Entry]) -> Self {
        let mut sets = Self::default();
        for entry in entries {
            let name = entry.name.to_lowercase();
            let parts: Vec<&str> = name.split('/').collect();
            match parts[..] {
                [ref root @ .., part, _class, file] if VALIDATION_FOLDERS.contains(&part) && is_image(file) => {
                    sets.of_images.insert(root.join("/"));
                }
                [ref folder @ .., file] if is_packed(file) => {
                    if let (root, Some(Role::Validation | Role::Test)) = root_and_role(folder, file) {
                        sets.of_packed_shards.insert(root);
                    }
                }
                [ref folder @ .., file] if is_shard(file, &["val", "test", "t10k"]) => {
                    sets.of_shards.insert(root_of(folder, "validation"));
                }
                _ => {}
            }
        }
        sets
    }
}

/// Shards are in their data set's root, or in a subfolder named after their `part`.
fn root_of(folder: &[&str], part: &str) -> String {
    folder.strip_suffix(&[part]).unwrap_or(folder).join("/")
}

/// Whether a file may be a WebDataset or Parquet shard.
fn is_packed(file: &str) -> bool {
    [".tar", ".tar.gz", ".tgz", ".parquet"].iter().any(|extension| file.ends_with(extension))
}

fn root_and_role(folder: &[&str], file: &str) -> (String, Option<Role>) {
    let of_folder = folder.last().and_then(|name| Role::of(name));
    let root = &folder[..folder.len() - usize::from(of_folder.is_some())];
    (root.join("/"), Role::of(file).or(of_folder))
}

fn is_image(file: &str) -> bool {
    has_image_extension(Path::new(file))
}

fn is_shard(file: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| file.starts_with(prefix)) && !is_image(file) && !has_table_name(Path::new(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(names: &str) -> String {
        let entry = |name: &str| Entry {
            name: name.into(),
            is_folder: false,
            size: 1,
            modified: std::time::UNIX_EPOCH,
            version: 0,
        };
        let kept = without_training(names.split(' ').map(entry).collect());
        kept.into_iter().map(|entry| entry.name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn scoring_leaves_out_only_what_it_cannot_need() {
        assert_eq!(
            kept("d/train/a/1.png d/train/a/2.png d/train/b/1.png d/val/a/1.png"),
            "d/train/a/1.png d/train/b/1.png d/val/a/1.png"
        );
        assert_eq!(kept("train-0-of-2 train-1-of-2 validation-0-of-1"), "validation-0-of-1");
        assert_eq!(kept("train/train-0-of-1 validation/validation-0-of-1"), "validation/validation-0-of-1");
        assert_eq!(
            kept("d/train/0.parquet d/test/0.parquet in-train-1.tar in-val-1.tar"),
            "d/test/0.parquet in-val-1.tar"
        );
        assert_eq!(kept("train-labels.csv val-labels.csv"), "train-labels.csv val-labels.csv");
        // Classes called train and test, and a training part that is to be split.
        for names in ["test/1.png train/train-1.png train/train-2.png", "train/a/1.png train/a/2.png", "train-0-of-1"] {
            assert_eq!(kept(names), names);
        }
    }
}
