//! `results.tsv` under several evaluators. Each reads the table, then the scores, and swaps in a new table only if the
//! old one is still there. So a table is only ever replaced by one that rests on later knowledge.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use dawnwatch_storage::Storage;

use super::names::kept_name;
use super::results::{HEADER, Row};

const MAX_BYTES: u64 = 256 << 20;

pub struct SharedTable {
    name: String,
    /// Whether the file exists, as a header, even without rows.
    always_present: bool,
    seen: Option<Vec<u8>>,
    /// What this evaluator last made of it.
    written: String,
    /// The step of every line that a score gives, or gave before it was replaced.
    known: HashMap<String, u64>,
}

impl SharedTable {
    pub fn new(name: String, always_present: bool) -> Self {
        Self { name, always_present, seen: None, written: String::new(), known: HashMap::new() }
    }

    pub fn recognise(&mut self, step: u64, row: Row) {
        self.known.insert(row.to_string(), step);
    }

    /// To be called before the scores are listed.
    pub fn look(&mut self, storage: &dyn Storage) -> Result<()> {
        storage.read(&self.name, MAX_BYTES).map(|seen| self.seen = seen)
    }

    /// The steps of its rows; `None` if someone else has written it.
    fn steps_seen(&self) -> Option<Vec<u64>> {
        let text = str::from_utf8(self.seen.as_deref().unwrap_or_default()).ok()?;
        let body = text.strip_prefix(HEADER).or(HEADER.starts_with(text).then_some(""))?;
        // An evaluator without `--shared` may have been killed in the middle of a row.
        let (whole, torn) = body.split_at(body.rfind('\n').map_or(0, |last| last + 1));
        let steps: Vec<_> =
            whole.split_inclusive('\n').map(|line| self.known.get(line).copied()).collect::<Option<_>>()?;
        (steps.is_sorted() && (torn.is_empty() || self.known.keys().any(|line| line.starts_with(torn))))
            .then_some(steps)
    }

    /// Makes the file show the rows before the step `open`, and all up to its present last. Returns the first step
    /// left out, or `None` if the file has changed since it was looked at.
    pub fn sync(&mut self, storage: &dyn Storage, rows: &BTreeMap<u64, Row>, open: u64) -> Result<Option<u64>> {
        let steps = self.steps_seen();
        let end = steps.as_ref().and_then(|steps| steps.last()).map_or(open, |last| open.max(last.saturating_add(1)));
        let wanted: String =
            [HEADER.to_owned()].into_iter().chain(rows.range(..end).map(|(_, row)| row.to_string())).collect();
        // The same rows by another `--clock` stay, or two evaluators would answer each other for ever.
        if wanted == self.written
            && self.seen.is_some()
            && steps.as_ref().is_some_and(|steps| steps.iter().eq(rows.range(..end).map(|(step, _)| step)))
        {
            return Ok(Some(end));
        }
        if let (None, Some(seen)) = (steps, &self.seen) {
            let kept = kept_name(storage, &self.name)?;
            if !storage.swap(&kept, None, seen)? {
                return Ok(None);
            }
            log::warn!(
                "{} held something other than this evaluation's rows; that is kept as {kept}",
                storage.locate(&self.name)
            );
        }
        let is_written = match self.seen.as_deref() {
            None if wanted == HEADER && !self.always_present => true,
            Some(_) if wanted == HEADER && !self.always_present => storage.delete(&self.name).map(|()| true)?,
            seen => seen == Some(wanted.as_bytes()) || storage.swap(&self.name, seen, wanted.as_bytes())?,
        };
        if is_written {
            self.written = wanted;
        }
        Ok(is_written.then_some(end))
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_storage::LocalDisk;

    use super::*;

    fn row(step: u64) -> Row {
        Row { epoch: step as f64, hours: None, accuracies: [1.0, 2.0] }
    }

    /// One that has looked at the table, and then found these scores.
    fn worker(disk: &LocalDisk, steps: &[u64]) -> (SharedTable, BTreeMap<u64, Row>) {
        let mut table = SharedTable::new("results.tsv".into(), true);
        table.look(disk).unwrap();
        steps.iter().for_each(|&step| table.recognise(step, row(step)));
        (table, steps.iter().map(|&step| (step, row(step))).collect())
    }

    fn epochs(disk: &LocalDisk) -> String {
        let text = String::from_utf8(disk.read("results.tsv", 1000).unwrap().unwrap()).unwrap();
        text.lines().skip(1).map(|line| &line[..1]).collect()
    }

    #[test]
    fn rows_wait_for_earlier_ones_and_never_go_back() {
        let folder = tempfile::tempdir().unwrap();
        let disk = LocalDisk::new(folder.path());
        let sync = |(mut table, rows): (SharedTable, _), open| {
            (table.sync(&disk, &rows, open).unwrap().is_some(), epochs(&disk))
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
