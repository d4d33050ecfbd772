//! When a trainer's TensorBoard events say that it reached each step.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use dawnwatch_formats::tensorflow::event::Event;
use dawnwatch_formats::tensorflow::record::{self, RecordError};
use dawnwatch_storage::Storage;

use crate::units::{Step, WallTime};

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

struct EventFile {
    /// Where the next record begins. `None` once the rest has turned out to be damaged.
    offset: Option<u64>,
    first_time: Option<WallTime>,
    reached: HashMap<Step, WallTime>,
}

impl Events {
    pub fn refresh(&mut self, storage: &dyn Storage) -> Result<()> {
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
                    let file = self.files.entry((entry.name, path.clone())).or_insert_with(EventFile::unread);
                    file.read_new(storage, &path, entry.size)?;
                }
            }
        }
        Ok(())
    }

    pub fn first_time(&self) -> Option<WallTime> {
        self.files.values().filter_map(|file| file.first_time).min()
    }

    /// After a rollback a later file has the step again, and the checkpoint is that one's.
    pub fn time_of(&self, step: Step) -> Option<WallTime> {
        self.files.values().rev().find_map(|file| file.reached.get(&step).copied())
    }
}

impl EventFile {
    fn unread() -> Self {
        Self { offset: Some(0), first_time: None, reached: HashMap::new() }
    }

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
                // A record larger than a chunk is a graph or an image. It has no step to give, so it is skipped.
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
        let time = WallTime::from_unix_seconds(event.wall_time);
        self.first_time.get_or_insert(time);
        if let Some(step) = event.step_reached() {
            self.reached.entry(Step(step)).or_insert(time);
        }
    }
}
