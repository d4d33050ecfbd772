//! When to look at the directory again, and `--eval_timeout`.

use std::time::{Duration, Instant};

use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::{Looks, Pacing};

use crate::settings::WatchSettings;

const DEFAULT_POLL: Duration = Duration::from_secs(2);
const LONGEST_POLL: Duration = Duration::from_secs(60);
/// Without `--poll_interval`, an idle evaluator spends at most 1/N of its time on listing.
const IDLE_LISTING_RATIO: u32 = 200;
/// The same, for a search for a run. Its first checkpoint is not kept until it is found.
const SEARCH_RATIO: u32 = 50;

pub struct Waiter {
    poll_interval: Option<Duration>,
    idle_timeout: Option<Duration>,
    started_by_trainer: bool,
    idle_since: Instant,
    last_announcement: String,
    looks: Looks,
}

impl Waiter {
    pub fn new(settings: &WatchSettings, idle_since: Instant) -> Self {
        let &WatchSettings { poll_interval, idle_timeout, started_by_trainer, .. } = settings;
        let (last_announcement, looks) = Default::default();
        Self { poll_interval, idle_timeout, started_by_trainer, idle_since, last_announcement, looks }
    }

    /// Logs what is being waited for, unless that has just been said.
    pub fn announce(&mut self, message: &str) {
        if self.last_announcement != message {
            log::info!("{message}");
            self.last_announcement = message.to_owned();
        }
    }

    pub fn announce_idle(&mut self, trainer: TrainerState) {
        if trainer == TrainerState::Dead {
            self.announce(
                "the trainer is not running, and did not finish: it has died or been stopped. Waiting for it to resume",
            );
        } else if !self.started_by_trainer {
            self.announce("up to date; waiting for the next checkpoint (with --once it would exit)");
        }
    }

    /// Restarts `--eval_timeout`.
    pub fn reset_idle_timer(&mut self) {
        self.idle_since = Instant::now();
        self.last_announcement.clear();
    }

    /// Whether `--eval_timeout` has run out. If so, that is logged.
    pub fn check_timeout(&self) -> bool {
        let timeout = self.idle_timeout.filter(|&timeout| self.idle_since.elapsed() >= timeout);
        if let Some(timeout) = timeout {
            log::warn!("nothing new for {} s (--eval_timeout), so the evaluator ends", timeout.as_secs_f64());
        }
        timeout.is_some()
    }

    pub fn listing_pause(&self, listing_cost: Duration) -> Duration {
        self.poll_interval.unwrap_or((IDLE_LISTING_RATIO * listing_cost).clamp(DEFAULT_POLL, LONGEST_POLL))
    }

    /// No notification comes from a directory that does not exist yet, or from the folders below it, so a run is
    /// looked for as often as the storage and the cost of a look allow.
    pub fn search_pause(&mut self, pacing: Pacing, last_look: Duration) -> Duration {
        let cost = self.looks.cost_after(last_look).mul_f64(pacing.listing_work_share);
        self.poll_interval.unwrap_or((SEARCH_RATIO * cost).min(DEFAULT_POLL).max(pacing.poll_interval))
    }

    /// The end of a pause that begins now, or of `--eval_timeout` if that is sooner.
    pub fn after(&self, pause: Duration) -> Instant {
        let timeout_at = self.idle_timeout.map(|timeout| self.idle_since + timeout);
        timeout_at.into_iter().fold(Instant::now() + pause, Instant::min)
    }
}
