//! `--target`: saying when it is reached, and asking the trainer to stop.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::config::Target;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::names;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::shared_table::before;
use dawnwatch_core::units::Step;
use dawnwatch_report::{Criteria, Point, text};
use dawnwatch_storage::StorageHandle;

use super::run_directory::TrainerState;
use super::settings::OutputSettings;
use crate::backlog::Backlog;

const REQUEST: &[u8] = b"the target is reached\n";

pub struct TargetWatcher {
    model_dir: StorageHandle,
    criteria: Criteria,
    clock: Clock,
    stop_at_target: bool,
    /// The rows that meet the target.
    meeting: BTreeMap<Step, Point>,
    is_reached: bool,
    /// It asks again after each row, because a trainer that starts removes the request.
    has_asked_since_last_row: bool,
}

impl TargetWatcher {
    pub fn new(model_dir: StorageHandle, settings: &OutputSettings) -> Self {
        Self {
            model_dir,
            criteria: settings.criteria.clone(),
            clock: settings.clock,
            stop_at_target: settings.stop_at_target,
            meeting: BTreeMap::new(),
            is_reached: false,
            has_asked_since_last_row: false,
        }
    }

    pub fn insert(&mut self, score: &Score) {
        let point = Point::of(score, self.clock);
        if score.covers_all_images() && self.criteria.target.is_some_and(|target| point.meets(target)) {
            self.meeting.insert(score.step, point);
        } else {
            self.meeting.remove(&score.step);
        }
        self.has_asked_since_last_row = false;
    }

    /// Rows from `end` on do not count yet, since an earlier one may come.
    pub fn check(&mut self, end: Option<Step>, backlog: &Backlog, trainer: TrainerState) -> Result<()> {
        let Some(target) = self.criteria.target else { return Ok(()) };
        if self.is_reached && self.meeting.is_empty() {
            log::warn!("the target, {target}, is no longer reached: the rows that met it are set aside or replaced");
            self.is_reached = false;
            if self.stop_at_target && self.model_dir.read_range(names::STOP, 0, 64)?.as_deref() == Some(REQUEST) {
                self.model_dir.delete(names::STOP)?;
            }
        }
        let Some((&step, point)) = before(&self.meeting, end).next() else { return Ok(()) };
        if !std::mem::replace(&mut self.is_reached, true) {
            log::info!("the target, {target}, is reached at {}", text::moment(point, &self.criteria));
        }
        let should_ask = self.stop_at_target && trainer == TrainerState::Running && !self.has_asked_since_last_row;
        if should_ask && backlog.has_come_to(step) {
            self.model_dir.compare_and_swap(names::STOP, None, REQUEST)?;
            self.has_asked_since_last_row = true;
        }
        Ok(())
    }

    /// The target, if no row meets it.
    pub fn missed(&self) -> Option<Target> {
        self.criteria.target.filter(|_| self.meeting.is_empty())
    }
}
