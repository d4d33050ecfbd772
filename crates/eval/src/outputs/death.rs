//! Saying that the run is dead, and with `--stop_dead_runs` asking its trainer to stop.

use anyhow::Result;
use dawnwatch_core::run::names;
use dawnwatch_core::run::score::Score;
use dawnwatch_report::Health;
use dawnwatch_runs::directory::TrainerState;

use super::interface::{Output, OutputContext};

const REQUEST: &[u8] = b"the run is dead\n";

#[derive(Default)]
pub struct DeathWatcher {
    health: Health,
    ignores_stop: bool,
    is_named: bool,
    has_asked: bool,
}

impl DeathWatcher {
    pub fn new(ignores_stop: bool) -> Self {
        Self { ignores_stop, ..Self::default() }
    }
}

impl Output for DeathWatcher {
    fn insert(&mut self, score: &Score) {
        self.health.insert(score);
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let death = self.health.death();
        match (death, std::mem::replace(&mut self.is_named, death.is_some())) {
            (Some(death), false) => log::warn!("the run is dead: {death}"),
            (None, true) => log::info!("the run has recovered"),
            _ => {}
        }
        let (is_running, is_behind) =
            (context.lister.trainer() == TrainerState::Running, context.backlog.ready_count() > 0);
        let should_stop = context.settings.stop_dead_runs && death.is_some_and(|death| death.is_lasting(is_behind));
        if should_stop && is_running && !std::mem::replace(&mut self.has_asked, true) {
            if self.ignores_stop {
                log::warn!(
                    "its trainer does not look for STOP, so stop it yourself. `dawnwatch run` can stop any script"
                );
            } else {
                context.model_dir.compare_and_swap(names::STOP, None, REQUEST)?;
                log::info!("asking its trainer to stop (--stop_dead_runs)");
            }
        }
        self.has_asked &= death.is_some();
        Ok(())
    }
}
