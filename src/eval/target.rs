//! `--target`: saying when it is reached, and asking the trainer to stop.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::SharedStorage;

use super::settings::OutputSettings;
use super::source::TrainerState;
use crate::config::Target;
use crate::report::{Criteria, Point, text};
use crate::run::names;
use crate::run::shared_table::before;
use crate::units::Step;

pub struct TargetWatcher {
    model_dir: SharedStorage,
    goal: Criteria,
    stop_at_target: bool,
    is_reached: bool,
}

impl TargetWatcher {
    pub fn new(model_dir: SharedStorage, settings: &OutputSettings) -> Self {
        Self { model_dir, goal: settings.goal.clone(), stop_at_target: settings.stop_at_target, is_reached: false }
    }

    /// To be called when there are new rows. Those from `end` on do not count yet, since an earlier one may come.
    pub fn check(&mut self, points: &BTreeMap<Step, Point>, end: Option<Step>, trainer: TrainerState) -> Result<()> {
        let Some(target) = self.goal.target else { return Ok(()) };
        if !self.is_reached
            && let Some((_, point)) = before(points, end).find(|(_, point)| point.meets(target))
        {
            log::info!("the target, {target}, is reached at {}", text::moment(point, &self.goal));
            self.is_reached = true;
        }
        // It asks again with each row, because a trainer that starts removes the request.
        if self.is_reached && self.stop_at_target && trainer == TrainerState::Running {
            self.model_dir.swap(names::STOP, None, b"the target is reached\n")?;
        }
        Ok(())
    }

    /// The target, if no row meets it.
    pub fn missed(&self, points: &BTreeMap<Step, Point>) -> Option<Target> {
        self.goal.target.filter(|&target| !points.values().any(|point| point.meets(target)))
    }
}
