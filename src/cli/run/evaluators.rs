//! One evaluator for each table of a watched command, started again if it ends.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dawnwatch_watcher::Table;

use crate::cli::child_evaluator::ChildEvaluator;
use crate::cli::given_flags::{GivenFlag, GivenFlags};

/// For each new checkpoint, so that one that always fails does not fill the log.
const MOST_STARTS: usize = 3;
const PAUSE_BETWEEN_STARTS: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(10);

pub struct Evaluators {
    flags: GivenFlags,
    scratch: PathBuf,
    slots: Vec<Slot>,
}

struct Slot {
    table: (PathBuf, String),
    child: Option<ChildEvaluator>,
    started_at: Option<Instant>,
    /// The table's count of checkpoints, and how many starts there have been since it changed.
    starts: (usize, usize),
}

impl Slot {
    fn start(&mut self, table: &Table, flags: &GivenFlags, scratch: &Path, is_once: bool) {
        let (model_dir, name) = &self.table;
        let mut flags = flags.clone();
        if let Some(python) = table.python.as_ref().filter(|_| flags.has("tracker")) {
            flags.push(GivenFlag::text("python", python));
        }
        flags.push(GivenFlag::text("model_dir", model_dir));
        if !name.is_empty() {
            // These are about the main table.
            flags = flags.except(&["target", "slices", "average"]);
            flags.push(GivenFlag::text("eval_name", name));
        }
        flags.push(GivenFlag::switch("supervised", true));
        flags.push(GivenFlag::switch("once", is_once));
        let arguments: Vec<OsString> = [vec!["eval".into()], flags.to_arguments()].concat();
        // The earlier one has the lock until it is gone.
        self.child = None;
        self.child = ChildEvaluator::start(arguments, Some(scratch)).inspect_err(|error| log::warn!("{error:#}")).ok();
        self.started_at = Some(Instant::now());
    }

    fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| child.ending().is_none())
    }

    /// Whether it has scored everything. `None` if the wait `is_interrupted`.
    fn wait(&mut self, is_interrupted: &mut impl FnMut() -> bool) -> Option<bool> {
        let Some(child) = &mut self.child else { return Some(false) };
        child.expect_end();
        while !is_interrupted() {
            if let Some(has_finished) = child.ending() {
                return Some(has_finished);
            }
            std::thread::sleep(POLL);
        }
        None
    }
}

impl Evaluators {
    pub fn new(given: &GivenFlags, scratch: &Path) -> Self {
        Self {
            flags: given.except(&["config", "model_dir", "stop_at_target", "stop_dead_runs"]),
            scratch: scratch.to_owned(),
            slots: Vec::new(),
        }
    }

    fn slot_of<'a>(slots: &'a mut Vec<Slot>, table: &Table) -> &'a mut Slot {
        let key = (table.model_dir.clone(), table.name.clone());
        let index = slots.iter().position(|slot| slot.table == key).unwrap_or(slots.len());
        if index == slots.len() {
            slots.push(Slot { table: key, child: None, started_at: None, starts: (0, 0) });
        }
        &mut slots[index]
    }

    pub fn keep_running(&mut self, tables: &[Table]) {
        for table in tables.iter().filter(|table| !table.is_scored) {
            let slot = Self::slot_of(&mut self.slots, table);
            let starts = if slot.starts.0 == table.added { slot.starts.1 } else { 0 };
            let has_paused = slot.started_at.is_none_or(|time| time.elapsed() > PAUSE_BETWEEN_STARTS);
            if !slot.is_running() && starts < MOST_STARTS && has_paused {
                slot.starts = (table.added, starts + 1);
                slot.start(table, &self.flags, &self.scratch, false);
                // It may end by itself, between two epochs that are far apart, and is then simply started again.
                slot.child.iter().for_each(ChildEvaluator::expect_end);
            }
        }
    }

    /// Forgets those that have ended by themselves, perhaps before the last checkpoint.
    pub fn forget_ended(&mut self, tables: &[Table]) {
        for table in tables.iter().filter(|table| !table.is_scored) {
            let slot = Self::slot_of(&mut self.slots, table);
            if !slot.is_running() {
                slot.child = None;
            }
        }
    }

    /// Waits for the last rows. Without `DONE`, an evaluator has to be told that no more will come.
    pub fn finish(&mut self, tables: &[Table], is_done: bool, mut is_interrupted: impl FnMut() -> bool) {
        for table in tables {
            let slot = Self::slot_of(&mut self.slots, table);
            let mut outcome = if is_done { slot.wait(&mut is_interrupted) } else { Some(false) };
            if outcome == Some(false) {
                slot.start(table, &self.flags, &self.scratch, true);
                outcome = slot.wait(&mut is_interrupted);
            }
            if outcome != Some(true) {
                let name = if table.name.is_empty() { String::new() } else { format!(" --eval_name {}", table.name) };
                log::warn!(
                    "the last rows may be missing; `dawnwatch eval {}{name}` adds them",
                    table.model_dir.display()
                );
            }
        }
    }
}
