//! Data in a bucket, which is read from a copy in the cache: every epoch reads all of it, in a new order.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use dawnwatch_storage::bucket::mirror::mirror;
use dawnwatch_storage::{Entry, is_url};

use super::layout::{VALIDATION_FOLDERS, has_image_extension};
use crate::progress::{Progress, Report};

/// Leaves out what is plainly training data beside a validation set, but for a file of each class, which names it.
fn without_training(entries: Vec<Entry>) -> Vec<Entry> {
    let is_shard = |name: &str, starts: &[&str]| {
        starts.iter().any(|start| name.starts_with(start)) && !has_image_extension(Path::new(name))
    };
    let (mut with_classes, mut with_shards) = (HashSet::new(), HashSet::new());
    for name in entries.iter().map(|entry| entry.name.to_lowercase()) {
        match name.split('/').collect::<Vec<_>>()[..] {
            [ref root @ .., part, _, file]
                if VALIDATION_FOLDERS.contains(&part) && has_image_extension(Path::new(file)) =>
            {
                with_classes.insert(root.join("/"));
            }
            [ref root @ .., file] if is_shard(file, &["val", "test", "t10k"]) => {
                with_shards.insert(root.strip_suffix(&["validation"]).unwrap_or(root).join("/"));
            }
            _ => {}
        }
    }
    let mut named = HashSet::new();
    let is_needed = |entry: &Entry| match entry.name.to_lowercase().split('/').collect::<Vec<_>>()[..] {
        [ref root @ .., "train", _, file]
            if with_classes.contains(&root.join("/")) && has_image_extension(Path::new(file)) =>
        {
            file.starts_with('.') || named.insert(Path::new(&entry.name).parent().map(Path::to_owned))
        }
        [ref root @ .., file] if is_shard(file, &["train-", "data_batch_"]) => {
            !with_shards.contains(&root.strip_suffix(&["train"]).unwrap_or(root).join("/"))
        }
        _ => true,
    };
    entries.into_iter().filter(is_needed).collect()
}

/// `path` itself, unless it is in a bucket. One process brings a copy up to date only once.
pub fn local(path: &Path, with_training: bool, report: Report) -> Result<PathBuf> {
    static COPIES: Mutex<BTreeMap<(PathBuf, bool), PathBuf>> = Mutex::new(BTreeMap::new());
    if !is_url(path) {
        return Ok(path.to_owned());
    }
    let mut copies = COPIES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(copy) = [true, with_training].iter().find_map(|&extent| copies.get(&(path.to_owned(), extent))) {
        return Ok(copy.clone());
    }
    let choose = |entries| if with_training { entries } else { without_training(entries) };
    let on_progress = |done: u64, total: u64| {
        let note = format!("copying: {:.0} of {:.0} MB", done as f64 / 1e6, total as f64 / 1e6);
        report(Progress { done, total, note });
    };
    let copy = mirror(path, &crate::config::cache_folder()?.join("buckets"), choose, on_progress)?;
    copies.insert((path.to_owned(), with_training), copy.clone());
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(names: &str) -> String {
        let entry = |name: &str| Entry { name: name.into(), is_folder: false, size: 1, modified: 0.0, version: 0 };
        Vec::from_iter(without_training(names.split(' ').map(entry).collect()).into_iter().map(|entry| entry.name))
            .join(" ")
    }

    #[test]
    fn scoring_leaves_out_only_what_it_cannot_need() {
        assert_eq!(
            kept("d/train/a/1.png d/train/a/2.png d/train/b/1.png d/val/a/1.png"),
            "d/train/a/1.png d/train/b/1.png d/val/a/1.png"
        );
        assert_eq!(kept("train-0-of-2 train-1-of-2 validation-0-of-1"), "validation-0-of-1");
        assert_eq!(kept("train/train-0-of-1 validation/validation-0-of-1"), "validation/validation-0-of-1");
        // Classes called train and test, and a training part that is to be split.
        for names in ["test/1.png train/train-1.png train/train-2.png", "train/a/1.png train/a/2.png", "train-0-of-1"] {
            assert_eq!(kept(names), names);
        }
    }
}
