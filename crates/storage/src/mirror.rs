//! Local copies of what is in a bucket, for readers that need files.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_64;

use crate::bucket::Bucket;
use crate::interface::{Entry, Storage};

/// Small files cost a round trip each.
const FILES_AT_ONCE: usize = 32;
const PIECE: u64 = 8 << 20;

/// In whole seconds, which every file system can store.
fn modified(entry: &Entry) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(entry.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
}

fn download(storage: &dyn Storage, entry: &Entry, folder: &Path) -> Result<()> {
    download_as(storage, entry, &folder.join(&entry.name))
}

/// The copy gets its name only once it is whole. It has the object's modification time.
pub fn download_as(storage: &dyn Storage, entry: &Entry, path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    let unwritable = || format!("cannot write {}; free some space, or set DAWNWATCH_CACHE and TMPDIR", path.display());
    let mut file = fs::create_dir_all(parent).and_then(|()| NamedTempFile::new_in(parent)).with_context(unwritable)?;
    let mut len = 0;
    for offset in (0..entry.size).step_by(PIECE as usize) {
        let piece = storage.read_range(&entry.name, offset, PIECE)?.unwrap_or_default();
        file.write_all(&piece).with_context(unwritable)?;
        len += piece.len() as u64;
    }
    ensure!(len == entry.size, "{} changed while it was copied; try again", storage.locate(&entry.name));
    file.as_file().set_modified(modified(entry)).with_context(unwritable)?;
    file.persist(path).with_context(unwritable)?;
    Ok(())
}

/// A file, or a folder with all that is in it.
pub fn download_all(storage: &dyn Storage, entry: &Entry, folder: &Path) -> Result<()> {
    if !entry.is_folder {
        return download(storage, entry, folder);
    }
    for inner in storage.list(&entry.name)?.unwrap_or_default() {
        download_all(storage, &Entry { name: format!("{}/{}", entry.name, inner.name), ..inner }, folder)?;
    }
    Ok(())
}

/// Some tools store an empty object for each folder.
fn drop_folder_markers(entries: &mut Vec<Entry>) {
    let folders: HashSet<&Path> = entries.iter().flat_map(|entry| Path::new(&entry.name).ancestors().skip(1)).collect();
    let folders: HashSet<PathBuf> = folders.into_iter().map(Path::to_owned).collect();
    let is_marker = |name: &Path| name.extension().is_none() || folders.contains(name);
    entries.retain(|entry| entry.size > 0 || !is_marker(Path::new(&entry.name)));
}

/// Removes the files that are not among `kept`, and the folders that this leaves empty.
fn prune(folder: &Path, kept: &HashSet<PathBuf>) -> std::io::Result<()> {
    for item in fs::read_dir(folder)? {
        let item = item?;
        if item.file_type()?.is_dir() {
            prune(&item.path(), kept)?;
            let _not_empty = fs::remove_dir(item.path());
        } else if !kept.contains(&item.path()) {
            fs::remove_file(item.path())?;
        }
    }
    Ok(())
}

/// Brings a folder in `cache` up to date with the files at `url` that `choose` returns. A file counts as unchanged
/// while its size and time are. `on_progress` is told the bytes copied, and the bytes to copy in all.
pub fn mirror(
    url: &Path,
    cache: &Path,
    choose: impl Fn(Vec<Entry>) -> Vec<Entry>,
    on_progress: impl Fn(u64, u64) + Sync,
) -> Result<PathBuf> {
    let bucket = Bucket::open(url)?;
    let place = bucket.locate("");
    let folder = cache.join(format!("{:016x}", xxh3_64(place.as_bytes())));
    let unwritable = || format!("cannot write to {}; set DAWNWATCH_CACHE to another folder", cache.display());
    // The ranks and the evaluator of one host take turns.
    let turn = fs::create_dir_all(&folder)
        .and_then(|()| File::create(folder.with_extension("lock")))
        .with_context(unwritable)?;
    let _unless_locks_are_unsupported = turn.lock();

    let mut entries = bucket.list_all("")?;
    drop_folder_markers(&mut entries);
    ensure!(!entries.is_empty(), "{place} holds nothing; check --data_dir");
    prune(&folder, &entries.iter().map(|entry| folder.join(&entry.name)).collect()).with_context(unwritable)?;
    let is_current = |entry: &Entry| {
        fs::metadata(folder.join(&entry.name))
            .is_ok_and(|found| found.len() == entry.size && found.modified().ok() == Some(modified(entry)))
    };
    let missing: Vec<_> = choose(entries).into_iter().filter(|entry| !is_current(entry)).collect();
    if missing.is_empty() {
        return Ok(folder);
    }
    let total: u64 = missing.iter().map(|entry| entry.size).sum();
    let done = AtomicU64::new(0);
    let files = if missing.len() == 1 { "file" } else { "files" };
    log::info!("copying {} {files} ({:.1} MB) from {place} to {}", missing.len(), total as f64 / 1e6, folder.display());
    let fetch = |entry: &Entry| {
        download(&bucket, entry, &folder)?;
        let done = done.fetch_add(entry.size, Ordering::Relaxed) + entry.size;
        on_progress(done, total);
        anyhow::Ok(())
    };
    rayon::ThreadPoolBuilder::new()
        .num_threads(FILES_AT_ONCE)
        .build()?
        .install(|| missing.par_iter().try_for_each(fetch))?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_go_and_an_empty_image_stays_to_be_reported() {
        let entry = |(name, size): (&str, u64)| Entry {
            name: name.into(),
            is_folder: false,
            size,
            modified: UNIX_EPOCH,
            version: 0,
        };
        let mut entries =
            Vec::from([("train", 0), ("train/001.Tern", 0), ("train/001.Tern/a.jpg", 0), ("labels", 9)].map(entry));
        drop_folder_markers(&mut entries);
        assert_eq!(entries, [("train/001.Tern/a.jpg", 0), ("labels", 9)].map(entry));
    }
}
