//! Finding checkpoints by their names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};
use regex::{Regex, RegexBuilder};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::checkpoint::WEIGHTS_IN_A_FOLDER;
use crate::eval::pattern::Pattern;
use crate::eval::settings::ScoringSettings;
use crate::run::names::START;
use crate::units::{Step, WallTime};

/// In order of preference, where a step is saved in several formats.
const EXTENSIONS: [&str; 8] = [".safetensors", ".index", ".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".onnx"];
/// Lightning's, within a run's folder.
const CHECKPOINTS_FOLDER: &str = "checkpoints";
/// A larger number in a name is no step or epoch.
const MAX_NUMBER: u64 = (1 << 48) - 1;

/// With `--eval_command` the format is left to the command, so any extension will do, or a folder.
fn usual_patterns(any_format: bool) -> Vec<Regex> {
    let escaped = |names: &[&str]| names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|");
    let extension = if any_format { r"(?:\.[^/]+)?".to_owned() } else { format!("(?:{})", escaped(&EXTENSIONS)) };
    let in_folder = if any_format { String::new() } else { format!("/(?:{})", escaped(&WEIGHTS_IN_A_FOLDER)) };
    let patterns = [
        // TensorFlow's, and ours.
        format!(r"model\.ckpt-(?<step>\d+){extension}"),
        // Hugging Face's.
        format!(r"checkpoint-(?<step>\d+){in_folder}"),
        // Lightning's.
        r"[^/]*?epoch=(?<epoch0>\d+)(?:-step=(?<step>\d+))?[^/]*\.ckpt".to_owned(),
        // timm's.
        r"checkpoint-(?<epoch0>\d+)\.pth\.tar".to_owned(),
    ];
    let anchored =
        |pattern| RegexBuilder::new(&format!("^(?:{CHECKPOINTS_FOLDER}/)?{pattern}$")).case_insensitive(true).build();
    patterns.map(|pattern| anchored(pattern).expect("a valid pattern")).into()
}

/// A file whose name gives a step, an epoch or both.
#[derive(Clone, Debug)]
pub struct FoundCheckpoint {
    pub step: Option<Step>,
    /// The epochs done.
    pub epochs: Option<u64>,
    /// Its time and version also cover the files that belong with it.
    pub file: Entry,
}

impl FoundCheckpoint {
    /// Empty, or ending in `/`.
    pub fn folder(&self) -> &str {
        folder_of(&self.file.name)
    }

    pub fn modified(&self) -> WallTime {
        self.file.modified.into()
    }

    /// Where the name has no step, the epoch stands in for it.
    fn number(&self) -> Step {
        self.step.or(self.epochs.map(Step)).unwrap_or_default()
    }

    /// Of two files for one step: the preferred format, and then the newer, such as Lightning's `-v1`.
    fn is_preferred_to(&self, other: &Self) -> bool {
        let rank = |found: &Self| (format_rank(&found.file.name), Reverse(found.file.modified));
        rank(self) < rank(other)
    }
}

/// What one look through the directory found.
pub struct Scan {
    pub directory_exists: bool,
    pub checkpoints: BTreeMap<Step, FoundCheckpoint>,
    /// When the trainer last wrote a checkpoint, an event or `START`.
    pub last_change: Option<WallTime>,
}

impl Scan {
    fn note_change(&mut self, file: &Entry) {
        self.last_change = self.last_change.max(Some(file.modified.into()));
    }

    /// Returns the name of the file that is left out, if the step had one already.
    fn add(&mut self, found: FoundCheckpoint) -> Option<String> {
        match self.checkpoints.get(&found.number()) {
            Some(earlier) if earlier.is_preferred_to(&found) => Some(found.file.name),
            _ => self.checkpoints.insert(found.number(), found).map(|replaced| replaced.file.name),
        }
    }
}

pub struct Discovery {
    patterns: Vec<Regex>,
    /// How many folders deep `--checkpoint_pattern` reaches.
    depth: Option<usize>,
    /// Whether a folder can be a checkpoint.
    takes_folders: bool,
    /// The files that the log has mentioned as passed over.
    logged: HashSet<String>,
}

fn folder_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

/// The checkpoint that a file is a part of: TensorFlow's shards, and ONNX's external data.
fn owner(name: &str) -> Option<String> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\.data-\d+-of-\d+$").expect("a valid pattern"));
    if let Some(shard) = SHARD.find(name) {
        return Some(format!("{}.index", &name[..shard.start()]));
    }
    let stem = name.strip_suffix(".onnx.data").or(name.strip_suffix(".onnx_data"))?;
    Some(format!("{stem}.onnx"))
}

fn is_unfinished(name: &str) -> bool {
    name.starts_with('.') || [".tmp", ".part", ".partial", ".meta"].iter().any(|end| name.ends_with(end))
}

/// An evaluator's events and exports say nothing of the trainer.
fn is_evaluator_output(name: &str) -> bool {
    name.split_once('/').is_some_and(|(folder, _)| matches!(folder.split(['_', '.']).next(), Some("eval" | "export")))
}

/// The extension's place in [`EXTENSIONS`], or one past the end.
fn format_rank(name: &str) -> usize {
    let lower = name.to_lowercase();
    EXTENSIONS.iter().position(|extension| lower.ends_with(extension)).unwrap_or(EXTENSIONS.len())
}

/// Makes a change in the part show as a change in the whole.
fn merge_part(whole: &mut Entry, part: &Entry) {
    whole.version ^= xxh3_64_with_seed(part.name.as_bytes(), part.version);
    whole.modified = whole.modified.max(part.modified);
}

/// `None` if the folder does not exist.
fn list_unhidden(storage: &dyn Storage, folder: &str) -> Result<Option<Vec<Entry>>> {
    let Some(mut entries) = storage.list(folder)? else { return Ok(None) };
    entries.retain(|entry| !entry.name.starts_with('.'));
    Ok(Some(entries))
}

impl Discovery {
    pub fn new(pattern: Option<&Pattern>, scoring: &ScoringSettings) -> Self {
        let takes_folders = scoring.command.is_some();
        let patterns = match pattern {
            Some(pattern) => vec![pattern.regex().clone()],
            None => usual_patterns(takes_folders),
        };
        Self { patterns, depth: pattern.map(Pattern::depth), takes_folders, logged: HashSet::new() }
    }

    fn recognise(&self, file: &Entry) -> Option<FoundCheckpoint> {
        let groups = self.patterns.iter().find_map(|pattern| pattern.captures(&file.name))?;
        let number = |group| groups.name(group)?.as_str().parse::<u64>().ok().filter(|&number| number <= MAX_NUMBER);
        let step = number("step").map(Step);
        let epochs = number("epoch").or(number("epoch0").map(|index| index + 1));
        (step.is_some() || epochs.is_some()).then(|| FoundCheckpoint { step, epochs, file: file.clone() })
    }

    fn may_hold_checkpoints(&self, folder: &str) -> bool {
        if let Some(depth) = self.depth {
            return folder.matches('/').count() < depth;
        }
        let name = folder.strip_prefix("checkpoints/").unwrap_or(folder);
        let is_of_one_step = name.strip_prefix("checkpoint-").is_some_and(|step| step.parse::<Step>().is_ok());
        folder == CHECKPOINTS_FOLDER || is_of_one_step
    }

    /// Everything that could be a checkpoint or a part of one, by its path. `None` if there is no directory.
    fn candidates(&self, storage: &dyn Storage) -> Result<Option<BTreeMap<String, Entry>>> {
        let Some(mut pending) = list_unhidden(storage, "")? else { return Ok(None) };
        let mut candidates = BTreeMap::new();
        while let Some(mut entry) = pending.pop() {
            if !entry.is_folder {
                candidates.insert(entry.name.clone(), entry);
            } else if self.takes_folders && self.recognise(&entry).is_some() {
                for part in list_unhidden(storage, &entry.name)?.unwrap_or_default() {
                    merge_part(&mut entry, &part);
                }
                candidates.insert(entry.name.clone(), entry);
            } else if self.may_hold_checkpoints(&entry.name) {
                for inner in list_unhidden(storage, &entry.name)?.unwrap_or_default() {
                    pending.push(Entry { name: format!("{}/{}", entry.name, inner.name), ..inner });
                }
            }
        }
        Ok(Some(candidates))
    }

    pub fn scan(&mut self, storage: &dyn Storage) -> Result<Scan> {
        let candidates = self.candidates(storage)?;
        let mut scan = Scan { directory_exists: candidates.is_some(), checkpoints: BTreeMap::new(), last_change: None };
        let mut files = candidates.unwrap_or_default();
        let parts: Vec<_> = files.extract_if(.., |name, _| owner(name).is_some()).collect();
        for (name, part) in parts {
            scan.note_change(&part);
            if let Some(whole) = owner(&name).and_then(|owner| files.get_mut(&owner)) {
                merge_part(whole, &part);
            }
        }
        let mut unrecognised = Vec::new();
        let mut duplicates = Vec::new();
        for file in files.into_values().filter(|file| !is_unfinished(&file.name)) {
            if let Some(found) = self.recognise(&file) {
                scan.note_change(&file);
                duplicates.extend(scan.add(found));
            } else if !is_evaluator_output(&file.name) {
                if file.name == START || file.name.contains("tfevents") {
                    scan.note_change(&file);
                }
                if format_rank(&file.name) < EXTENSIONS.len() {
                    unrecognised.push(file.name);
                }
            }
        }
        // What lies beside a checkpoint in a numbered folder, such as `optimizer.pt`, is not worth a mention.
        let folders = scan.checkpoints.values().map(FoundCheckpoint::folder);
        let numbered: HashSet<_> = folders.filter(|folder| folder.contains(|c: char| c.is_ascii_digit())).collect();
        unrecognised.retain(|name| !numbered.contains(folder_of(name)));
        self.log_passed_over(
            unrecognised,
            "no step or epoch is recognised in the name (see --checkpoint_pattern, or --checkpoint for one file)",
        );
        self.log_passed_over(
            duplicates,
            "another file holds the same step (--checkpoint_pattern chooses between them)",
        );
        Ok(scan)
    }

    /// Each file is mentioned only once.
    pub fn log_passed_over(&mut self, mut names: Vec<String>, cause: &str) {
        const SHOWN: usize = 3;
        names.retain(|name| !self.logged.contains(name));
        if names.len() > SHOWN {
            log::info!("passing over {} and {} more: {cause}", names[..SHOWN].join(", "), names.len() - SHOWN);
        } else if !names.is_empty() {
            log::info!("passing over {}: {cause}", names.join(", "));
        }
        self.logged.extend(names);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_names_give_their_step_and_epochs() {
        let discovery =
            Discovery { patterns: usual_patterns(false), depth: None, takes_folders: false, logged: HashSet::new() };
        for (name, expected) in [
            ("model.ckpt-0012.index", Some((Some(12), None))),
            ("model.ckpt-12.PTH.tar", Some((Some(12), None))),
            ("checkpoint-500/model.safetensors", Some((Some(500), None))),
            ("checkpoints/epoch=3-step=1200-v1.ckpt", Some((Some(1200), Some(4)))),
            ("best-epoch=03-val_loss=0.25.ckpt", Some((None, Some(4)))),
            ("checkpoint-3.pth.tar", Some((None, Some(4)))),
            ("checkpoint-500/optimizer.pt", None),
            ("model.ckpt-12.meta", None),
            ("model.ckpt-99999999999999999999.pt", None),
            ("last.ckpt", None),
        ] {
            let file =
                Entry { name: name.into(), is_folder: false, size: 0, modified: std::time::UNIX_EPOCH, version: 0 };
            assert_eq!(
                discovery.recognise(&file).map(|found| (found.step.map(|step| step.0), found.epochs)),
                expected,
                "{name}"
            );
        }
    }
}
