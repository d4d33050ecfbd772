//! `--target`: saying when it is reached, and asking the trainer to stop.

use anyhow::Result;
use dawnwatch_core::run::names;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::shared_table::before;
use dawnwatch_report::{Criteria, text};
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::StorageHandle;

use super::interface::{Output, OutputContext};
use crate::settings::OutputSettings;

const REQUEST: &[u8] = b"the target is reached\n";

pub struct TargetWatcher {
    model_dir: StorageHandle,
    criteria: Criteria,
    stop_at_target: bool,
    is_reached: bool,
    /// It asks again after each row, because a trainer that starts removes the request.
    has_asked_since_last_row: bool,
}

impl TargetWatcher {
    pub fn new(model_dir: StorageHandle, settings: &OutputSettings) -> Self {
        Self {
            model_dir,
            criteria: settings.criteria.clone(),
            stop_at_target: settings.stop_at_target,
            is_reached: false,
            has_asked_since_last_row: false,
        }
    }
}

impl Output for TargetWatcher {
    fn insert(&mut self, _score: &Score) {
        self.has_asked_since_last_row = false;
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let Some(target) = self.criteria.target else { return Ok(()) };
        let points = context.scores.points();
        if self.is_reached && !points.values().any(|point| point.meets(target)) {
            log::warn!("the target, {target}, is no longer reached: the rows that met it are set aside or replaced");
            self.is_reached = false;
            if self.stop_at_target && self.model_dir.read_range(names::STOP, 0, 64)?.as_deref() == Some(REQUEST) {
                self.model_dir.delete(names::STOP)?;
            }
        }
        // A row that is held back does not count yet, since an earlier one may come.
        let mut rows = before(points, context.held_back_from);
        let Some((&step, point)) = rows.find(|(_, point)| point.meets(target)) else { return Ok(()) };
        if !std::mem::replace(&mut self.is_reached, true) {
            log::info!("the target, {target}, is reached at {}", text::moment(point, &self.criteria));
        }
        let is_running = context.lister.trainer() == TrainerState::Running;
        let should_ask = self.stop_at_target && is_running && !self.has_asked_since_last_row;
        if should_ask && context.backlog.has_come_to(step) {
            self.model_dir.compare_and_swap(names::STOP, None, REQUEST)?;
            self.has_asked_since_last_row = true;
        }
        Ok(())
    }
}
