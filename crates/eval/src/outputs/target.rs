//! `--target`: saying when it is reached, and asking the trainer to stop.

use anyhow::Result;
use dawnwatch_core::run::names;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::shared_table::before;
use dawnwatch_report::text;
use dawnwatch_runs::directory::TrainerState;

use super::interface::{Output, OutputContext};

const REQUEST: &[u8] = b"the target is reached\n";

#[derive(Default)]
pub struct TargetWatcher {
    ignores_stop: bool,
    is_reached: bool,
    /// It asks again after each row, because a trainer that starts removes the request.
    has_asked_since_last_row: bool,
}

impl TargetWatcher {
    pub fn new(ignores_stop: bool) -> Self {
        Self { ignores_stop, ..Self::default() }
    }
}

impl Output for TargetWatcher {
    fn insert(&mut self, _score: &Score) {
        self.has_asked_since_last_row = false;
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let &mut OutputContext { model_dir, settings, .. } = context;
        let Some(target) = settings.criteria.target else { return Ok(()) };
        let points = context.scores.points();
        if self.is_reached && !points.values().any(|point| point.meets(target)) {
            log::warn!("the target, {target}, is no longer reached: the rows that met it are set aside or replaced");
            self.is_reached = false;
            if settings.stop_at_target && model_dir.read_range(names::STOP, 0, 64)?.as_deref() == Some(REQUEST) {
                model_dir.delete(names::STOP)?;
            }
        }
        // A row that is held back does not count yet, since an earlier one may come.
        let mut rows = before(points, context.held_back_from);
        let Some((&step, point)) = rows.find(|(_, point)| point.meets(target)) else { return Ok(()) };
        if !std::mem::replace(&mut self.is_reached, true) {
            log::info!("the target, {target}, is reached at {}", text::moment(point, &settings.criteria));
        }
        let is_running = context.lister.trainer() == TrainerState::Running;
        let should_ask = settings.stop_at_target && !self.ignores_stop && is_running && !self.has_asked_since_last_row;
        if should_ask && context.backlog.has_come_to(step) {
            model_dir.compare_and_swap(names::STOP, None, REQUEST)?;
            self.has_asked_since_last_row = true;
        }
        Ok(())
    }
}
