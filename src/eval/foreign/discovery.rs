//! Finding checkpoints by their names.

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};
use regex::{Regex, RegexBuilder};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::checkpoint::WEIGHTS_IN_A_FOLDER;
use crate::eval::Settings;
use crate::run::names::START;

/// In order of preference, where a step is saved in several formats.
const EXTENSIONS: [&str; 8] = [".safetensors", ".index", ".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".onnx"];
/// Lightning's, within a run's folder.
const CHECKPOINTS_FOLDER: &str = "checkpoints";
const MAX_DEPTH: usize = 4;

/// `--checkpoint_pattern`, which a whole path within the model directory must match.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    /// How many folders deep it can match.
    fn depth(&self) -> usize {
        let text = self.0.as_str().replace("[^/]", "");
        let slashes = text.matches('/').count();
        if slashes > 0 && [".*", ".+", ")*", ")+", "){"].iter().any(|open| text.contains(open)) {
            MAX_DEPTH
        } else {
            slashes.min(MAX_DEPTH)
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let alone = Regex::new(text).map_err(|error| error.to_string())?;
        if !alone.capture_names().flatten().any(|name| ["step", "epoch", "epoch0"].contains(&name)) {
            return Err(r"it needs a group named step, epoch or epoch0, as in 'net_(?<step>\d+)\.pt'".into());
        }
        Regex::new(&format!("^(?:{text})$")).map(Self).map_err(|error| error.to_string())
    }
}

/// With `--eval_command` the format is the command's affair, so any extension will do, or a folder.
fn usual_patterns(any_format: bool) -> Vec<Regex> {
    let escaped = |names: &[&str]| names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|");
    let extension = if any_format { r"(?:\.[^/]+)?".to_owned() } else { format!("(?:{})", escaped(&EXTENSIONS)) };
    let in_folder = if any_format { String::new() } else { format!("/(?:{})", escaped(&WEIGHTS_IN_A_FOLDER)) };
    let patterns = [
        format!(r"model\.ckpt-(?<step>\d+){extension}"),
        format!(r"checkpoint-(?<step>\d+){in_folder}"),
        r"[^/]*?epoch=(?<epoch0>\d+)(?:-step=(?<step>\d+))?[^/]*\.ckpt".to_owned(),
        r"checkpoint-(?<epoch0>\d+)\.pth\.tar".to_owned(),
    ];
    let whole =
        |pattern| RegexBuilder::new(&format!("^(?:{CHECKPOINTS_FOLDER}/)?{pattern}$")).case_insensitive(true).build();
    patterns.map(|pattern| whole(pattern).expect("a valid pattern")).into()
}

#[derive(Clone, Debug)]
pub struct Found {
    pub step: Option<u64>,
    /// The epochs done, as the name gives them.
    pub epochs: Option<u64>,
    /// Its time and version take in the files that belong with it.
    pub file: Entry,
}

impl Found {
    /// Empty, or ending in `/`.
    pub fn folder(&self) -> &str {
        super::treatment::folder_of(&self.file.name)
    }
}

pub struct Listing {
    pub exists: bool,
    /// By step, or by epoch where names have no step.
    pub checkpoints: BTreeMap<u64, Found>,
    /// When the trainer last wrote a checkpoint, an event or `START`.
    pub last_change: f64,
}

pub struct Discovery {
    patterns: Vec<Regex>,
    /// How many folders deep `--checkpoint_pattern` reaches.
    depth: Option<usize>,
    takes_folders: bool,
    explained: HashSet<String>,
}

/// The checkpoint that a file is a part of: TensorFlow's shards, and ONNX's external data.
fn owner(name: &str) -> Option<String> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\.data-\d+-of-\d+$").expect("a valid pattern"));
    let onnx = || Some(format!("{}.onnx", name.strip_suffix(".onnx.data").or(name.strip_suffix(".onnx_data"))?));
    SHARD.find(name).map(|shard| format!("{}.index", &name[..shard.start()])).or_else(onnx)
}

fn is_unfinished(name: &str) -> bool {
    name.starts_with('.') || [".tmp", ".part", ".partial", ".meta"].iter().any(|end| name.ends_with(end))
}

/// Our own events and exports say nothing of the trainer.
fn is_an_evaluators(name: &str) -> bool {
    name.split_once('/').is_some_and(|(folder, _)| matches!(folder.split(['_', '.']).next(), Some("eval" | "export")))
}

fn preference(name: &str) -> usize {
    let lower = name.to_lowercase();
    EXTENSIONS.iter().position(|extension| lower.ends_with(extension)).unwrap_or(EXTENSIONS.len())
}

fn take_in(whole: &mut Entry, part: &Entry) {
    whole.version ^= xxh3_64_with_seed(part.name.as_bytes(), part.version);
    whole.modified = whole.modified.max(part.modified);
}

impl Discovery {
    pub fn new(settings: &Settings) -> Self {
        let (given, takes_folders) = (settings.told.pattern.as_ref(), settings.command.is_some());
        Self {
            patterns: given.map_or_else(|| usual_patterns(takes_folders), |pattern| vec![pattern.0.clone()]),
            depth: given.map(Pattern::depth),
            takes_folders,
            explained: HashSet::new(),
        }
    }

    fn recognise(&self, file: &Entry) -> Option<Found> {
        let groups = self.patterns.iter().find_map(|pattern| pattern.captures(&file.name))?;
        let number = |group| groups.name(group)?.as_str().parse::<u64>().ok().filter(|&number| number < 1 << 48);
        let (step, epochs) = (number("step"), number("epoch").or(number("epoch0").map(|index| index + 1)));
        step.or(epochs).map(|_| Found { step, epochs, file: file.clone() })
    }

    fn looks_into(&self, folder: &str) -> bool {
        match self.depth {
            Some(depth) => folder.matches('/').count() < depth,
            None => {
                folder == CHECKPOINTS_FOLDER
                    || folder
                        .strip_prefix("checkpoints/")
                        .unwrap_or(folder)
                        .strip_prefix("checkpoint-")
                        .is_some_and(|step| step.parse::<u64>().is_ok())
            }
        }
    }

    /// Everything that could be a checkpoint or a part of one, by its path; `None` without a directory.
    fn entries(&self, storage: &dyn Storage) -> Result<Option<BTreeMap<String, Entry>>> {
        let Some(mut pending) = storage.list("")? else { return Ok(None) };
        pending.retain(|entry| !entry.name.starts_with('.'));
        let mut entries = BTreeMap::new();
        while let Some(mut entry) = pending.pop() {
            let is_whole = entry.is_folder && self.takes_folders && self.recognise(&entry).is_some();
            if is_whole || (entry.is_folder && self.looks_into(&entry.name)) {
                for inner in storage
                    .list(&entry.name)?
                    .unwrap_or_default()
                    .into_iter()
                    .filter(|inner| !inner.name.starts_with('.'))
                {
                    match is_whole {
                        true => take_in(&mut entry, &inner),
                        false => pending.push(Entry { name: format!("{}/{}", entry.name, inner.name), ..inner }),
                    }
                }
            }
            if is_whole || !entry.is_folder {
                entries.insert(entry.name.clone(), entry);
            }
        }
        Ok(Some(entries))
    }

    pub fn list(&mut self, storage: &dyn Storage) -> Result<Listing> {
        let entries = self.entries(storage)?;
        let mut listing = Listing { exists: entries.is_some(), checkpoints: BTreeMap::new(), last_change: 0.0 };
        let mut entries = entries.unwrap_or_default();
        let parts: Vec<_> = entries.extract_if(.., |name, _| owner(name).is_some()).collect();
        for (name, part) in parts {
            listing.last_change = listing.last_change.max(part.modified);
            if let Some(whole) = owner(&name).and_then(|owner| entries.get_mut(&owner)) {
                take_in(whole, &part);
            }
        }
        let (mut unnamed, mut doubled) = (Vec::new(), Vec::new());
        for entry in entries.into_values().filter(|entry| !is_unfinished(&entry.name)) {
            let found = self.recognise(&entry);
            if found.is_none() && is_an_evaluators(&entry.name) {
                continue;
            } else if found.is_some() || entry.name == START || entry.name.contains("tfevents") {
                listing.last_change = listing.last_change.max(entry.modified);
            }
            let Some(mut found) = found else {
                unnamed.extend(Some(entry.name).filter(|name| preference(name) < EXTENSIONS.len()));
                continue;
            };
            let key = found.step.or(found.epochs).unwrap_or_default();
            if let Some(mut other) = listing.checkpoints.remove(&key) {
                // Of two in one format, such as Lightning's `-v1`, the newer.
                if (preference(&other.file.name), -other.file.modified)
                    < (preference(&found.file.name), -found.file.modified)
                {
                    std::mem::swap(&mut found, &mut other);
                }
                doubled.push(other.file.name);
            }
            listing.checkpoints.insert(key, found);
        }
        // What lies beside a checkpoint in a folder of its own, such as `optimizer.pt`, is no surprise.
        let folders: HashSet<_> = listing
            .checkpoints
            .values()
            .map(Found::folder)
            .filter(|f| f.contains(|c: char| c.is_ascii_digit()))
            .collect();
        unnamed.retain(|name| !folders.contains(super::treatment::folder_of(name)));
        self.explain(
            unnamed,
            "no step or epoch is recognised in the name (see --checkpoint_pattern, or --checkpoint for one file)",
        );
        self.explain(doubled, "another file holds the same step (--checkpoint_pattern chooses between them)");
        Ok(listing)
    }

    pub fn explain(&mut self, mut names: Vec<String>, cause: &str) {
        const SHOWN: usize = 3;
        names.retain(|name| self.explained.insert(name.clone()));
        let more = names.len().checked_sub(SHOWN + 1).map(|more| format!(" and {} more", more + 1)).unwrap_or_default();
        if !names.is_empty() {
            log::info!("passing over {}{more}: {cause}", names[..names.len().min(SHOWN)].join(", "));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_names_give_their_step_and_epochs() {
        let discovery =
            Discovery { patterns: usual_patterns(false), depth: None, takes_folders: false, explained: HashSet::new() };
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
            let file = Entry { name: name.into(), is_folder: false, size: 0, modified: 0.0, version: 0 };
            assert_eq!(discovery.recognise(&file).map(|found| (found.step, found.epochs)), expected, "{name}");
        }
    }
}
