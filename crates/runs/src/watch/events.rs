//! When a trainer's TensorBoard events say that it reached each step, and what accuracy they give.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_formats::tensorflow::event::Event;
use dawnwatch_formats::tensorflow::record::{self, RecordError};
use dawnwatch_storage::Storage;
use xxhash_rust::xxh3::xxh3_64;

use crate::trainers::interface::ReportedAccuracy;
use crate::trainers::metric_names::is_of_validation;
use crate::trainers::metrics::accuracy_among;

const CHUNK: u64 = 4 << 20;
/// As far down as `runs/NAME/events…`.
const MAX_DEPTH: usize = 2;
/// Folders whose events, if any, were written after the fact.
const NOT_TRAINING: [&str; 5] = [".", "eval", "val", "test", "checkpoint"];

/// Reads each file once, however long it grows.
#[derive(Default)]
pub struct Events {
    /// By file name, which begins with its time, and then by path.
    files: BTreeMap<(String, String), EventFile>,
    last_change: Option<WallTime>,
    /// Whether the folders have been searched for files since [`Self::expect_new_files`].
    has_searched: bool,
}

#[derive(Default)]
struct EventFile {
    /// Where the next record begins.
    offset: u64,
    is_rest_damaged: bool,
    first_time: Option<WallTime>,
    /// The time of each step's first event, and a hash of its first tag.
    reached: HashMap<Step, (WallTime, u64)>,
    /// By the hash of a tag.
    last_steps: HashMap<u64, Step>,
    validation_metrics: HashMap<Step, Vec<(String, f64)>>,
}

impl Events {
    /// A search lists every checkpoint too, so it is not repeated for each of them.
    pub fn expect_new_files(&mut self) {
        self.has_searched = false;
    }

    pub fn refresh(&mut self, storage: &dyn Storage) -> Result<()> {
        if !std::mem::replace(&mut self.has_searched, true) {
            return self.search(storage);
        }
        // Only the newest file is still written to.
        if let Some(((_, path), file)) = self.files.iter_mut().next_back()
            && let Some(entry) = storage.stat(path)?
        {
            file.read_new(storage, path, entry.size)?;
        }
        Ok(())
    }

    fn search(&mut self, storage: &dyn Storage) -> Result<()> {
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for entry in storage.list(folder.trim_end_matches('/'))?.unwrap_or_default() {
                if NOT_TRAINING.iter().any(|start| entry.name.starts_with(start)) {
                    continue;
                }
                let path = format!("{folder}{}", entry.name);
                if entry.is_folder && folder.matches('/').count() < MAX_DEPTH {
                    folders.push(path + "/");
                } else if !entry.is_folder && entry.name.contains("tfevents") {
                    self.last_change = self.last_change.max(Some(entry.modified.into()));
                    let file = self.files.entry((entry.name, path.clone())).or_default();
                    file.read_new(storage, &path, entry.size)?;
                }
            }
        }
        Ok(())
    }

    pub fn first_time(&self) -> Option<WallTime> {
        self.files.values().filter_map(|file| file.first_time).min()
    }

    /// As of the last refresh.
    pub fn last_change(&self) -> Option<WallTime> {
        self.last_change
    }

    /// When training reached `step`, in a run that has come as far as `last_step`. The checkpoint of that step is known
    /// to be no later than `latest`. After a rollback a later file has the step again, and the checkpoint is that one's.
    pub fn time_of(&self, step: Step, last_step: Step, latest: Option<WallTime>) -> Option<WallTime> {
        let in_file = |file: &EventFile| {
            let &(time, tag) = file.reached.get(&step)?;
            // A scalar that is numbered by epoch stays far behind the steps.
            let counts_steps =
                latest.is_some() || file.last_steps.get(&tag).is_some_and(|last| last.0 >= last_step.0 / 2);
            (counts_steps && latest.is_none_or(|latest| time <= latest)).then_some(time)
        };
        // A file with only one step is from an evaluation after the training.
        let of_training = self.files.values().rev().filter(|file| file.reached.len() > 1).find_map(in_file);
        of_training.or_else(|| self.files.values().find_map(in_file))
    }

    /// The validation's numbers, those of later files first.
    pub fn numbers_at(&self, step: Step) -> Vec<(String, f64)> {
        self.files.values().rev().filter_map(|file| file.validation_metrics.get(&step)).flatten().cloned().collect()
    }

    pub fn accuracy_at(&self, step: Step) -> Option<ReportedAccuracy> {
        let mut logged = self.files.values().rev().filter_map(|file| file.validation_metrics.get(&step));
        logged.find_map(|metrics| accuracy_among(metrics))
    }
}

impl EventFile {
    fn read_new(&mut self, storage: &dyn Storage, path: &str, size: u64) -> Result<()> {
        while !self.is_rest_damaged && self.offset < size {
            let bytes = storage.read_range(path, self.offset, CHUNK)?.unwrap_or_default();
            let mut rest = &bytes[..];
            let stop = loop {
                match record::payload(rest) {
                    Ok(payload) => self.note(Event::parse(payload)),
                    Err(error) => break error,
                }
                rest = &rest[record::record_len(rest)?..];
            };
            let used = match bytes.len() - rest.len() {
                // A record larger than a chunk is a graph or an image. It has no step to give, so it is skipped.
                0 if bytes.len() as u64 == CHUNK => record::record_len(rest).unwrap_or(0),
                used => used,
            };
            self.offset += used as u64;
            self.is_rest_damaged = stop != RecordError::Truncated;
            if used == 0 {
                break;
            }
        }
        Ok(())
    }

    fn note(&mut self, event: Option<Event>) {
        let Some(event) = event else { return };
        let time = WallTime::from_unix_seconds(event.wall_time);
        self.first_time.get_or_insert(time);
        let Some(step) = event.step_reached().map(Step) else { return };
        let first_tag = xxh3_64(event.values().next().map_or(&[], |(tag, _)| tag));
        self.reached.entry(step).or_insert((time, first_tag));
        self.last_steps.insert(first_tag, step);
        for (tag, value) in event.values() {
            let tag = String::from_utf8_lossy(tag);
            if let Some(value) = value.filter(|_| is_of_validation(&tag)) {
                self.validation_metrics.entry(step).or_default().push((tag.into(), value.into()));
            }
        }
    }
}
