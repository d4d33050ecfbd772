//! A table under several evaluators. Each reads the table, then the scores, and swaps in a new table only if the
//! old one is still there. So a table is only ever replaced by one that rests on later knowledge.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use dawnwatch_storage::Storage;

use super::edits;
use super::names::kept_name;
use super::table_file::WhenEmpty;
use crate::units::Step;

const MAX_BYTES: u64 = 256 << 20;

pub struct SharedTable {
    pub name: String,
    /// Each that the table has had, the current one last.
    headers: Vec<String>,
    when_empty: WhenEmpty,
    /// The file as [`Self::read`] last found it.
    seen: Option<Vec<u8>>,
    /// What this evaluator last wrote.
    written: String,
    /// Maps the text of each current or superseded row to its step.
    known_lines: HashMap<String, Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Synced {
    /// The file shows the rows before this step. With `None` it shows all.
    Before(Option<Step>),
    /// Another evaluator has changed the file since it was read.
    TableChanged,
}

/// The entries before `end`, or all of them.
pub fn before<T>(by_step: &BTreeMap<Step, T>, end: Option<Step>) -> impl Iterator<Item = (&Step, &T)> {
    by_step.iter().take_while(move |(step, _)| end.is_none_or(|end| **step < end))
}

impl SharedTable {
    pub fn new(name: String, header: &str, when_empty: WhenEmpty) -> Self {
        Self {
            name,
            headers: vec![header.into()],
            when_empty,
            seen: None,
            written: String::new(),
            known_lines: HashMap::new(),
        }
    }

    pub fn set_header(&mut self, header: &str) {
        self.headers.push(header.into());
    }

    fn header(&self) -> &str {
        self.headers.last().map_or("", String::as_str)
    }

    /// Notes that an evaluator may have written this row, so that it is not taken for a person's edit.
    pub fn register_known_row(&mut self, step: Step, row: String) {
        self.known_lines.insert(row, step);
    }

    /// To be called before the scores are listed.
    pub fn read(&mut self, storage: &dyn Storage) -> Result<()> {
        self.seen = storage.read(&self.name, MAX_BYTES)?;
        Ok(())
    }

    /// The steps of the file's rows. `None` if it holds anything that no evaluator wrote.
    fn steps_seen(&self) -> Option<Vec<Step>> {
        let text = str::from_utf8(self.seen.as_deref().unwrap_or_default()).ok()?;
        let after = |header: &String| if header.starts_with(text) { Some("") } else { text.strip_prefix(header) };
        let body = self.headers.iter().find_map(after)?;
        // An evaluator without `--shared` may have been killed in the middle of a row.
        let (whole_lines, torn_line) = body.split_at(body.rfind('\n').map_or(0, |last| last + 1));
        let mut steps = Vec::new();
        for line in whole_lines.split_inclusive('\n') {
            steps.push(*self.known_lines.get(line)?);
        }
        let is_torn_line_known =
            torn_line.is_empty() || self.known_lines.keys().any(|line| line.starts_with(torn_line));
        (steps.is_sorted() && is_torn_line_known).then_some(steps)
    }

    /// Makes the file show the rows before `first_pending`. It never gets shorter than it was.
    pub fn sync(
        &mut self,
        storage: &dyn Storage,
        rows: &BTreeMap<Step, String>,
        first_pending: Option<Step>,
    ) -> Result<Synced> {
        let steps_seen = self.steps_seen();
        let after_last_seen = steps_seen.iter().flatten().last().map_or(Step(0), |last| last.next());
        let end = first_pending.map(|pending| pending.max(after_last_seen));
        let mut wanted = self.header().to_owned();
        wanted.extend(before(rows, end).map(|(_, row)| row.as_str()));

        // The same rows by another `--clock` stay, or two evaluators would overwrite each other for ever.
        let has_same_steps =
            steps_seen.as_ref().is_some_and(|seen| seen.iter().eq(before(rows, end).map(|(step, _)| step)));
        if wanted == self.written && self.seen.is_some() && has_same_steps {
            return Ok(Synced::Before(end));
        }
        if steps_seen.is_none() && !self.keep_copy(storage)? {
            return Ok(Synced::TableChanged);
        }
        if !self.swap_in(storage, &wanted)? {
            return Ok(Synced::TableChanged);
        }
        self.written = wanted;
        Ok(Synced::Before(end))
    }

    /// Keeps a person's edit under another name. False if another evaluator takes that name first.
    fn keep_copy(&self, storage: &dyn Storage) -> Result<bool> {
        let kept = kept_name(storage, &self.name)?;
        let is_kept = storage.compare_and_swap(&kept, None, self.seen.as_deref().unwrap_or_default())?;
        if is_kept {
            log::warn!(
                "{} held something other than this evaluation's rows; that is kept as {kept}",
                storage.locate(&self.name)
            );
        }
        Ok(is_kept)
    }

    /// False if the file has changed since it was read.
    fn swap_in(&self, storage: &dyn Storage, wanted: &str) -> Result<bool> {
        let seen = self.seen.as_deref();
        if wanted == self.header() && self.when_empty == WhenEmpty::NoFile {
            if seen.is_some() {
                edits::remove(storage, &self.name, |found| Some(found) == seen)?;
            }
            return Ok(true);
        }
        Ok(seen == Some(wanted.as_bytes()) || storage.compare_and_swap(&self.name, seen, wanted.as_bytes())?)
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_storage::LocalDisk;

    use super::*;

    const HEADER: &str = "epoch\ttop1\n";

    fn row(step: u64) -> String {
        format!("{step}\t1.00\n")
    }

    /// An evaluator that has read the table, and then found these scores.
    fn worker(disk: &LocalDisk, steps: &[u64]) -> (SharedTable, BTreeMap<Step, String>) {
        let mut table = SharedTable::new("results.tsv".into(), HEADER, WhenEmpty::HeaderOnly);
        table.read(disk).unwrap();
        for &step in steps {
            table.register_known_row(Step(step), row(step));
        }
        (table, steps.iter().map(|&step| (Step(step), row(step))).collect())
    }

    fn epochs(disk: &LocalDisk) -> String {
        let text = String::from_utf8(disk.read("results.tsv", 1000).unwrap().unwrap()).unwrap();
        text.lines().skip(1).map(|line| &line[..1]).collect()
    }

    #[test]
    fn rows_wait_for_earlier_ones_and_never_go_back() {
        let folder = tempfile::tempdir().unwrap();
        let disk = LocalDisk::new(folder.path());
        let sync = |(mut table, rows): (SharedTable, _), first_pending| {
            (table.sync(&disk, &rows, Some(Step(first_pending))).unwrap() != Synced::TableChanged, epochs(&disk))
        };
        assert_eq!(sync(worker(&disk, &[1, 3]), 2), (true, "1".into()));
        let paused = worker(&disk, &[1, 2]);
        assert_eq!(sync(worker(&disk, &[1, 2, 3, 5]), u64::MAX), (true, "1235".into()));
        assert_eq!(sync(paused, 3), (false, "1235".into()));
        // Step 4 arrives late.
        assert_eq!(sync(worker(&disk, &[1, 2, 3, 5, 6]), 4), (true, "1235".into()));
        assert_eq!(sync(worker(&disk, &[1, 2, 3, 4, 5, 6]), u64::MAX), (true, "123456".into()));
        let kept = || disk.list("").unwrap().unwrap().iter().filter(|entry| entry.name.contains("kept")).count();
        for (found, copies) in [(format!("{HEADER}{}2\t", row(1)), 0), (format!("{HEADER}{}{}", row(2), row(1)), 1)] {
            disk.publish("results.tsv", found.as_bytes()).unwrap();
            assert_eq!((sync(worker(&disk, &[1, 2]), 9), kept()), ((true, "12".into()), copies));
        }
    }
}
