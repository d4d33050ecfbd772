//! When a trainer's TensorBoard events say that it reached each step.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use dawnwatch_formats::tensorflow::event::Event;
use dawnwatch_formats::tensorflow::record::{self, RecordError};
use dawnwatch_storage::Storage;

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
}

#[derive(Default)]
struct EventFile {
    /// `None` once it has turned out to be damaged from there on.
    offset: Option<u64>,
    first_time: Option<f64>,
    reached: HashMap<u64, f64>,
}

impl Events {
    pub fn refresh(&mut self, storage: &dyn Storage) -> Result<()> {
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for entry in storage.list(folder.trim_end_matches('/'))?.unwrap_or_default() {
                let path = format!("{folder}{}", entry.name);
                if NOT_TRAINING.iter().any(|start| entry.name.starts_with(start)) {
                } else if entry.is_folder && folder.matches('/').count() < MAX_DEPTH {
                    folders.push(path + "/");
                } else if !entry.is_folder && entry.name.contains("tfevents") {
                    let unread = || EventFile { offset: Some(0), ..EventFile::default() };
                    self.files
                        .entry((entry.name, path.clone()))
                        .or_insert_with(unread)
                        .read_new(storage, &path, entry.size)?;
                }
            }
        }
        Ok(())
    }

    pub fn first_time(&self) -> Option<f64> {
        self.files.values().filter_map(|file| file.first_time).min_by(f64::total_cmp)
    }

    /// After a rollback a later file has the step again, and the checkpoint is that one's.
    pub fn time_of(&self, step: u64) -> Option<f64> {
        self.files.values().rev().find_map(|file| file.reached.get(&step).copied())
    }
}

impl EventFile {
    fn read_new(&mut self, storage: &dyn Storage, path: &str, size: u64) -> Result<()> {
        while let Some(offset) = self.offset.filter(|&offset| offset < size) {
            let bytes = storage.read_range(path, offset, CHUNK)?.unwrap_or_default();
            let mut rest = &bytes[..];
            let stop = loop {
                match record::payload(rest) {
                    Ok(payload) => self.note(Event::parse(payload)),
                    Err(error) => break error,
                }
                rest = &rest[record::record_len(rest)?..];
            };
            let used = match bytes.len() - rest.len() {
                // A graph or an image, which has no step to give.
                0 if bytes.len() as u64 == CHUNK => record::record_len(rest).unwrap_or(0),
                used => used,
            };
            self.offset = (stop == RecordError::Truncated).then_some(offset + used as u64);
            if used == 0 {
                break;
            }
        }
        Ok(())
    }

    fn note(&mut self, event: Option<Event>) {
        let Some(event) = event else { return };
        self.first_time.get_or_insert(event.wall_time);
        if let Some(step) = event.step_reached() {
            self.reached.entry(step).or_insert(event.wall_time);
        }
    }
}
