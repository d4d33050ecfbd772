//! `--tracker`: the rows in MLflow and W&B. A Python process for each does the sending, so no row ever waits for one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::config::known_epoch;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names::TRAINERS_TRACKERS;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::shared_table::before;
use dawnwatch_core::run::{MAX_JSON_BYTES, parse_versioned};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::{Lock, LockAttempt, Sharing};
use serde_json::{Map, Value, json};

use super::interface::{Output, OutputContext};
use super::tracker_process::TrackerProcess;
use crate::settings::{OutputSettings, Tracker};

const PAUSE_BETWEEN_STARTS: Duration = Duration::from_secs(60);
/// How long an evaluator that has finished waits for its last rows to be sent.
const PATIENCE_AT_END: Duration = Duration::from_secs(120);

pub struct Trackers {
    clock: Clock,
    rows: BTreeMap<Step, Value>,
    started_at: Option<WallTime>,
    /// The steps whose rows the processes have not been told of.
    changed: BTreeSet<Step>,
    /// With when each was started.
    processes: BTreeMap<Tracker, (TrackerProcess, Instant)>,
    /// Of several evaluators, only the one that has it sends.
    lock: Option<Lock>,
}

impl Trackers {
    pub fn new(settings: &OutputSettings) -> Self {
        let (rows, changed, processes) = Default::default();
        Self { clock: settings.clock, rows, started_at: None, changed, processes, lock: None }
    }

    /// What tells this table from any other, and what is known of the trainer's own runs.
    fn opening(&self, context: &OutputContext) -> Result<Value> {
        let recorded = context.model_dir.read(TRAINERS_TRACKERS, MAX_JSON_BYTES)?;
        let recorded = recorded.or(context.storage.read(TRAINERS_TRACKERS, MAX_JSON_BYTES)?);
        Ok(json!({
            "run_id": context.scores.terms.conditions.run_id,
            "started_at": self.started_at,
            "folder": context.model_dir.locate(""),
            "evaluation": context.settings.names.name(),
            "trainer": recorded.and_then(|bytes| parse_versioned::<Value>(&bytes).ok()),
        }))
    }

    /// A step without a row is null.
    fn message(&self, steps: impl Iterator<Item = Step>) -> Value {
        json!({"rows": Map::from_iter(steps.map(|step| (step.to_string(), json!(self.rows.get(&step)))))})
    }
}

impl Output for Trackers {
    fn insert(&mut self, score: &Score) {
        let metrics = score.tally.metrics.iter().map(|(metric, it)| (metric.name(), Some(it.value)));
        let values = metrics.chain([("epoch", known_epoch(score.epoch)), ("hours", Row::of(score, self.clock).hours)]);
        let values = BTreeMap::from_iter(values.filter_map(|(name, value)| Some((name, value?))));
        let row = score.covers_all_images().then(|| json!({"time": score.saved_at(), "values": values}));
        if self.rows.remove(&score.step) != row {
            self.changed.insert(score.step);
        }
        self.started_at = self.started_at.or(row.as_ref().and(score.started_at));
        self.rows.extend(row.map(|row| (score.step, row)));
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let end = context.held_back_from;
        if self.lock.is_none()
            && before(&self.rows, end).next().is_some()
            && let LockAttempt::Granted(lock) =
                context.storage.lock(&context.settings.names.tracker_lock(), Sharing::Alone)?
        {
            self.lock = Some(lock);
        }
        if self.lock.is_none() {
            return Ok(());
        }
        let held_back = end.map(|step| self.changed.split_off(&step)).unwrap_or_default();
        let changed = std::mem::replace(&mut self.changed, held_back);
        let news = (!changed.is_empty()).then(|| self.message(changed.into_iter()));
        for &kind in &context.settings.trackers.kinds {
            if let Some((process, started)) = self.processes.get_mut(&kind)
                && !(process.has_crashed() && (context.is_ending || started.elapsed() > PAUSE_BETWEEN_STARTS))
            {
                news.iter().for_each(|news| process.tell(news));
                continue;
            }
            let opening = self.opening(context)?;
            let process = TrackerProcess::start(kind, &context.settings.trackers);
            process.tell(&opening);
            process.tell(&self.message(before(&self.rows, end).map(|(&step, _)| step)));
            self.processes.insert(kind, (process, Instant::now()));
        }
        Ok(())
    }

    fn close(&mut self, context: &mut OutputContext) {
        context.is_ending = true;
        if let Err(error) = self.write(context) {
            log::warn!("the trackers may lack rows: {error:#}");
        }
        self.processes.values().for_each(|(process, _)| process.tell(&json!({"end": true})));
        let deadline = Instant::now() + PATIENCE_AT_END;
        std::mem::take(&mut self.processes).into_values().for_each(|(process, _)| process.wait_until(deadline));
    }
}
