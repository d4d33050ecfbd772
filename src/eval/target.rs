//! `--target`: saying when it is reached, and asking the trainer to stop.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_storage::StorageHandle;

use super::run_directory::TrainerState;
use super::settings::OutputSettings;
use crate::config::Target;
use crate::report::{Criteria, Point, text};
use crate::run::names;
use crate::run::shared_table::before;
use crate::units::Step;

pub struct TargetWatcher {
    model_dir: StorageHandle,
    criteria: Criteria,
    stop_at_target: bool,
    has_checked: bool,
    is_reached: bool,
}

impl TargetWatcher {
    pub fn new(model_dir: StorageHandle, settings: &OutputSettings) -> Self {
        Self {
            model_dir,
            criteria: settings.criteria.clone(),
            stop_at_target: settings.stop_at_target,
            has_checked: false,
            is_reached: false,
        }
    }

    pub fn has_checked(&self) -> bool {
        self.has_checked
    }

    /// To be called at the start, and when there are new rows. Those from `end` on do not count yet, since an earlier one may come.
    pub fn check(&mut self, points: &BTreeMap<Step, Point>, end: Option<Step>, trainer: TrainerState) -> Result<()> {
        self.has_checked = true;
        let Some(target) = self.criteria.target else { return Ok(()) };
        if !self.is_reached
            && let Some((_, point)) = before(points, end).find(|(_, point)| point.meets(target))
        {
            log::info!("the target, {target}, is reached at {}", text::moment(point, &self.criteria));
            self.is_reached = true;
        }
        // It asks again with each row, because a trainer that starts removes the request.
        if self.is_reached && self.stop_at_target && trainer == TrainerState::Running {
            self.model_dir.compare_and_swap(names::STOP, None, b"the target is reached\n")?;
        }
        Ok(())
    }

    /// The target, if no row meets it.
    pub fn missed(&self, points: &BTreeMap<Step, Point>) -> Option<Target> {
        self.criteria.target.filter(|&target| !points.values().any(|point| point.meets(target)))
    }
}
