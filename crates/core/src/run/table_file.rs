//! A table that is derived from the scores, and put back whenever it is found changed.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::Storage;

use super::edits;
use crate::units::Step;

/// What a table's file is like while the table has no rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenEmpty {
    HeaderOnly,
    NoFile,
}

/// The file as this process last left it.
struct LastWrite {
    /// Empty if there is no file.
    content: String,
    /// The file's version, if it is known to have held exactly `content`.
    version: Option<u64>,
}

/// The table of an evaluator that works alone.
pub struct TableFile {
    name: String,
    /// This and each row end in a line break.
    header: String,
    rows: BTreeMap<Step, String>,
    /// The table before its header last changed. An evaluator that was killed may have left that.
    narrower: String,
    when_empty: WhenEmpty,
    written: LastWrite,
    /// The lines to add to what was written. `None` if the whole file has to be checked.
    new_lines: Option<String>,
}

impl TableFile {
    pub fn new(name: String, header: &str, when_empty: WhenEmpty) -> Self {
        let written = LastWrite { content: String::new(), version: None };
        Self {
            name,
            header: header.into(),
            rows: BTreeMap::new(),
            narrower: String::new(),
            when_empty,
            written,
            new_lines: None,
        }
    }

    /// Its rows are then to be set again.
    pub fn set_header(&mut self, header: &str) {
        (self.narrower, self.header, self.new_lines) = (self.render(), header.into(), None);
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Goes on in another file, and leaves this one as it is.
    pub fn move_to(&mut self, name: String) {
        (self.name, self.written, self.new_lines) = (name, LastWrite { content: String::new(), version: None }, None);
    }

    /// Changes the table in memory. The next `sync` writes it.
    pub fn set(&mut self, step: Step, row: Option<String>) {
        let is_last = self.rows.last_key_value().is_none_or(|(&last, _)| last < step);
        let old_row = match &row {
            Some(row) => self.rows.insert(step, row.clone()),
            None => self.rows.remove(&step),
        };
        if old_row == row {
            return;
        }
        let has_header = !self.written.content.is_empty();
        match (row, &mut self.new_lines) {
            (Some(row), Some(lines)) if is_last && has_header => lines.push_str(&row),
            _ => self.new_lines = None,
        }
    }

    /// Makes the file show the table. Anything else found in it is first kept under another name.
    pub fn sync(&mut self, storage: &dyn Storage) -> Result<()> {
        let is_untouched = match storage.stat(&self.name)? {
            Some(file) => self.written.version == Some(file.version),
            None => self.written.content.is_empty(),
        };
        match self.new_lines.take() {
            Some(lines) if is_untouched => self.append(storage, &lines)?,
            _ => self.restore(storage)?,
        }
        self.new_lines = Some(String::new());
        Ok(())
    }

    /// Appending keeps `tail -f` working.
    fn append(&mut self, storage: &dyn Storage, lines: &str) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let stored_len = self.written.content.len();
        self.written.content.push_str(lines);
        if let Err(error) = storage.extend(&self.name, self.written.content.as_bytes(), stored_len) {
            self.written.content.truncate(stored_len);
            return Err(error);
        }
        // Another size means that someone else has written to it meanwhile.
        let file = storage.stat(&self.name)?.filter(|file| file.size == self.written.content.len() as u64);
        self.written.version = file.map(|file| file.version);
        Ok(())
    }

    fn render(&self) -> String {
        if self.rows.is_empty() && self.when_empty == WhenEmpty::NoFile {
            return String::new();
        }
        [&self.header].into_iter().chain(self.rows.values()).map(String::as_str).collect()
    }

    fn restore(&mut self, storage: &dyn Storage) -> Result<()> {
        let content = self.render();
        let wanted = content.as_bytes();
        let is_ours = |found: &[u8]| self.is_ours(found, wanted);
        match storage.read_range(&self.name, 0, wanted.len() as u64 + 1)? {
            _ if wanted.is_empty() => edits::remove(storage, &self.name, is_ours)?,
            Some(found) if wanted.starts_with(&found) => storage.extend(&self.name, wanted, found.len())?,
            _ => edits::replace(storage, &self.name, wanted, is_ours)?,
        }
        // The content is read back after the version is taken, because a table that someone has just sorted and
        // saved has the same size.
        let version = storage.stat(&self.name)?.map(|file| file.version);
        let found = storage.read_range(&self.name, 0, wanted.len() as u64 + 1)?.unwrap_or_default();
        let version = if found == wanted { version } else { None };
        self.written = LastWrite { content, version };
        Ok(())
    }

    /// Whether `found` is what we last wrote, or the table with an end that a power cut has zeroed.
    fn is_ours(&self, found: &[u8], wanted: &[u8]) -> bool {
        let intact_len = found.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let is_torn = found.len() <= wanted.len() && wanted.starts_with(&found[..intact_len]);
        is_torn || found == self.written.content.as_bytes() || self.narrower.as_bytes().starts_with(found)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use dawnwatch_metrics::Problem;
    use dawnwatch_storage::LocalDisk;
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::run::results::{Row, header};

    const TABLE: &str = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n1\t0.081944\t12.40\t29.85\n2.5\t\t12.40\t29.85\n";

    fn row(epoch: f64, hours: Option<f64>) -> Option<String> {
        Some(Row { epoch, hours, problem: Problem::SingleLabel, values: [12.4, 29.85].map(Some) }.to_string())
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
        let disk = LocalDisk::new(folder.path());
        let mut file = TableFile::new("results.tsv".into(), header(Problem::SingleLabel), WhenEmpty::HeaderOnly);
        for (step, row) in [(25, row(2.5, Some(9.0))), (10, row(1.0, Some(295.0 / 3600.0))), (25, row(2.5, None))] {
            file.set(Step(step), row);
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
            let mut file = TableFile::new("results.tsv".into(), header(Problem::SingleLabel), WhenEmpty::HeaderOnly);
            file.set(Step(10), row(1.0, Some(295.0 / 3600.0)));
            file.set(Step(25), row(2.5, None));
            file.sync(&LocalDisk::new(folder.path())).unwrap();
            let torn = TABLE.as_bytes().starts_with(&found);
            let expected = if torn { vec![TABLE.into()] } else { vec![found, TABLE.into()] };
            prop_assert_eq!(contents(folder.path()), expected);
        }
    }
}
