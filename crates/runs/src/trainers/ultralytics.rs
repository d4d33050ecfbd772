//! Ultralytics' trainers, which we only recognise. Their checkpoints are whole pickled models.

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};
use serde_json::Value;

use super::interface::{Conventions, Facts, Places, RunRecord, Trainer};
use super::logs::read_yaml;
use super::own_loop::OwnLoop;

/// The second is YOLOv5's.
const ARGS: [&str; 2] = ["args.yaml", "opt.yaml"];

pub struct Ultralytics;

/// Whether `folder`, which holds `entries`, is one of its runs. That shows before the first checkpoint.
pub fn is_run(storage: &dyn Storage, folder: &str, entries: &[Entry]) -> bool {
    let has = |name: &str| entries.iter().any(|entry| entry.name == name);
    let is_its_file = |name: &str| {
        let args = read_yaml(storage, format!("{folder}/{name}").trim_start_matches('/'));
        args.get("imgsz").and(args.get("exist_ok")).is_some()
    };
    has("weights") && ARGS.into_iter().any(|name| has(name) && is_its_file(name))
}

impl Trainer for Ultralytics {
    fn name(&self) -> &'static str {
        "Ultralytics"
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    fn conventions(&self) -> Conventions {
        Conventions::UNSIGNED
    }

    fn recognises(&self, record: &Value) -> bool {
        ["best_fitness", "ema", "updates"].iter().all(|key| record.get(key).is_some())
    }

    /// They serve `--eval_command`.
    fn facts(&self, record: &Value, path: &str) -> Facts {
        OwnLoop.facts(record, path)
    }

    fn describe(&self, _record: &Value, _places: Places) -> Result<RunRecord> {
        let mut run = RunRecord::default();
        run.unsupported.add("a checkpoint of Ultralytics, whose networks and transforms dawnwatch does not read", &[]);
        Ok(run)
    }
}
