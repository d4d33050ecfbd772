//! `results.tsv`: derived from the scores, and put back whenever it is found changed.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::Xxh3;

use super::clock::Clock;
use super::names::set_aside;
use super::score::Score;
use crate::config::format_epoch;

pub const HEADER: &str = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub epoch: f64,
    pub hours: Option<f64>,
    pub accuracies: [f64; 2],
}

impl Row {
    pub fn of(score: &Score, clock: Clock) -> Self {
        let hours = if clock == Clock::Wall { score.wall_hours } else { score.train_hours };
        Self { epoch: score.epoch, hours, accuracies: score.tally.accuracies() }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let hours = self.hours.map(|hours| format!("{hours:.6}")).unwrap_or_default();
        let [top1, top5] = self.accuracies;
        writeln!(f, "{}\t{hours}\t{top1:.2}\t{top5:.2}", format_epoch(self.epoch))
    }
}

/// The file as it was last written.
struct Written {
    version: Option<u64>,
    len: u64,
    hash: Xxh3,
}

pub struct ResultsFile {
    name: String,
    rows: BTreeMap<u64, Row>,
    /// Whether the file exists, as a header, even without rows.
    always_present: bool,
    written: Option<Written>,
    /// Rows to add to the end of what was written; `None` if it has to be replaced.
    tail: Option<String>,
}

impl ResultsFile {
    pub fn new(name: String, always_present: bool) -> Self {
        Self { name, rows: BTreeMap::new(), always_present, written: None, tail: None }
    }

    /// By step.
    pub fn rows(&self) -> &BTreeMap<u64, Row> {
        &self.rows
    }

    /// Changes the table, which the next `sync` writes.
    pub fn set(&mut self, step: u64, row: Option<Row>) {
        let is_last = self.rows.last_key_value().is_none_or(|(&last, _)| last < step);
        let before = match row {
            Some(row) => self.rows.insert(step, row),
            None => self.rows.remove(&step),
        };
        match (row, &mut self.tail) {
            _ if before == row => {}
            (Some(row), Some(tail)) if is_last && (self.always_present || self.rows.len() > 1) => {
                tail.push_str(&row.to_string());
            }
            _ => self.tail = None,
        }
    }

    /// Makes the file show the table. Anything else found in it is first kept under another name.
    pub fn sync(&mut self, storage: &dyn Storage) -> Result<()> {
        let entry = storage.stat(&self.name)?;
        let version = entry.as_ref().map(|entry| entry.version);
        let untouched = self.written.as_mut().filter(|written| written.version == version);
        match (untouched, self.tail.take()) {
            (Some(_), Some(tail)) if tail.is_empty() => {}
            (Some(written), Some(tail)) if !storage.is_bucket() => {
                storage.append(&self.name, tail.as_bytes())?;
                written.hash.update(tail.as_bytes());
                written.len += tail.len() as u64;
                written.version = version_if_sized(storage, &self.name, written.len)?;
            }
            _ => self.restore(storage)?,
        }
        self.tail = Some(String::new());
        Ok(())
    }

    fn restore(&mut self, storage: &dyn Storage) -> Result<()> {
        let mut wanted = String::new();
        if self.always_present || !self.rows.is_empty() {
            wanted.push_str(HEADER);
            wanted.extend(self.rows.values().map(Row::to_string));
        }
        let wanted = wanted.as_bytes();
        let limit = self.written.as_ref().map_or(0, |written| written.len).max(wanted.len() as u64) + 1;
        let found = storage.read_range(&self.name, 0, limit)?;
        match found {
            Some(found) if wanted.starts_with(&found) && !wanted.is_empty() => {
                if found.len() < wanted.len() && storage.is_bucket() {
                    storage.publish(&self.name, wanted)?;
                } else if found.len() < wanted.len() {
                    // In place keeps `tail -f` working; a read-only file can still be replaced.
                    storage
                        .append(&self.name, &wanted[found.len()..])
                        .or_else(|_| storage.publish(&self.name, wanted))?;
                }
            }
            _ => {
                if found.is_some_and(|found| !self.is_ours(&found, wanted)) {
                    let kept = set_aside(storage, &self.name)?;
                    log::warn!(
                        "{} held something other than this evaluation's rows; that is kept as {kept}",
                        storage.locate(&self.name)
                    );
                }
                match wanted {
                    [] => storage.delete(&self.name)?,
                    _ => storage.publish(&self.name, wanted)?,
                }
            }
        }
        let (mut hash, len) = (Xxh3::new(), wanted.len() as u64);
        hash.update(wanted);
        // Read back after the version is taken: a sorted table saved just now has the same size.
        let version = storage.stat(&self.name)?.map(|entry| entry.version);
        let is_ours = storage.read_range(&self.name, 0, len + 1)?.unwrap_or_default() == wanted;
        self.written =
            Some(Written { version: if is_ours { version } else { Some(!version.unwrap_or(0)) }, len, hash });
        Ok(())
    }

    /// Whether `found` is what we last wrote, or the table with a tail that a power cut zeroed.
    fn is_ours(&self, found: &[u8], wanted: &[u8]) -> bool {
        let intact = found.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        (found.len() <= wanted.len() && wanted.starts_with(&found[..intact]))
            || self.written.as_ref().is_some_and(|w| w.hash.digest() == xxhash_rust::xxh3::xxh3_64(found))
    }
}

/// The file's version, unless its size shows that someone else has written to it meanwhile.
fn version_if_sized(storage: &dyn Storage, name: &str, len: u64) -> Result<Option<u64>> {
    Ok(storage.stat(name)?.map(|entry| if entry.size == len { entry.version } else { !entry.version }))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use dawnwatch_storage::LocalDisk;
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const TABLE: &str = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n1\t0.081944\t12.40\t29.85\n2.5\t\t12.40\t29.85\n";

    fn row(epoch: f64, hours: Option<f64>) -> Option<Row> {
        Some(Row { epoch, hours, accuracies: [12.4, 29.85] })
    }

    /// Every file in the folder, `results.tsv` last.
    fn contents(folder: &std::path::Path) -> Vec<Vec<u8>> {
        let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.iter().map(|path| fs::read(path).unwrap()).collect()
    }

    #[test]
    fn late_and_replaced_rows_leave_no_copies() {
        let folder = tempfile::tempdir().unwrap();
        let (disk, mut file) = (LocalDisk::new(folder.path()), ResultsFile::new("results.tsv".into(), true));
        for (step, row) in [(25, row(2.5, Some(9.0))), (10, row(1.0, Some(295.0 / 3600.0))), (25, row(2.5, None))] {
            file.set(step, row);
            file.sync(&disk).unwrap();
        }
        assert_eq!(contents(folder.path()), [TABLE.as_bytes()]);
    }

    proptest! {
        #![proptest_config(seeded(150))]

        #[test]
        fn the_table_comes_back_and_only_changes_are_kept(found in damaged(TABLE.into())) {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join("results.tsv"), &found).unwrap();
            let mut file = ResultsFile::new("results.tsv".into(), true);
            file.set(10, row(1.0, Some(295.0 / 3600.0)));
            file.set(25, row(2.5, None));
            file.sync(&LocalDisk::new(folder.path())).unwrap();
            let torn = TABLE.as_bytes().starts_with(&found);
            let expected = if torn { vec![TABLE.into()] } else { vec![found, TABLE.into()] };
            prop_assert_eq!(contents(folder.path()), expected);
        }
    }
}
