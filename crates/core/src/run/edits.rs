//! Replacing a file that a person may have saved, or may be saving at this moment, without losing their work.

use anyhow::{Result, bail};
use dawnwatch_storage::Storage;

use super::names::set_aside;

/// No table, page or workbook of ours is larger.
const MAX_BYTES: u64 = 256 << 20;
const MAX_TRIES: usize = 20;

fn log_kept(storage: &dyn Storage, name: &str, kept: &str) {
    log::warn!("{} held something other than this evaluation's rows; that is kept as {kept}", storage.locate(name));
}

/// Makes a file hold `content`. What it held is kept under another name, unless that `is_ours`.
pub fn replace(storage: &dyn Storage, name: &str, content: &[u8], is_ours: impl Fn(&[u8]) -> bool) -> Result<()> {
    for _ in 0..MAX_TRIES {
        let mut found = storage.read_range(name, 0, MAX_BYTES)?;
        if found.take_if(|found| !is_ours(found)).is_some() {
            log_kept(storage, name, &set_aside(storage, name)?);
        }
        if storage.replace(name, found.as_deref(), content)? {
            return Ok(());
        }
    }
    bail!("cannot write {}: another program keeps changing it", storage.locate(name))
}

/// The same for a file that is no longer wanted. It is judged once it is out of any writer's way.
pub fn remove(storage: &dyn Storage, name: &str, is_ours: impl Fn(&[u8]) -> bool) -> Result<()> {
    if storage.stat(name)?.is_none() {
        return Ok(());
    }
    let kept = match set_aside(storage, name) {
        // Another evaluator has been quicker.
        Err(_) if matches!(storage.stat(name), Ok(None)) => return Ok(()),
        kept => kept?,
    };
    if storage.read_range(&kept, 0, MAX_BYTES)?.is_none_or(|found| is_ours(&found)) {
        return storage.delete(&kept);
    }
    log_kept(storage, name, &kept);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::fs;

    use dawnwatch_storage::LocalDisk;

    use super::*;

    #[test]
    fn a_save_between_the_reading_and_the_replacing_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let table = folder.path().join("results.tsv");
        fs::write(&table, "old rows").unwrap();
        let has_saved = Cell::new(false);
        let is_ours = |found: &[u8]| {
            if !has_saved.replace(true) {
                fs::write(&table, "my notes").unwrap();
            }
            found == b"old rows"
        };
        replace(&LocalDisk::new(folder.path()), "results.tsv", b"new rows", is_ours).unwrap();
        let files = fs::read_dir(folder.path()).unwrap();
        let mut contents = Vec::from_iter(files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()));
        contents.sort();
        assert_eq!(
            (contents, fs::read(table).unwrap()),
            (vec!["my notes".into(), "new rows".into()], "new rows".into())
        );
    }
}
