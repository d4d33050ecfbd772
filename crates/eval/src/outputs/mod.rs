//! All that is derived from the scores, and when it is written.
//!
//! To add an output, implement [`Output`] in a module here, add it in [`Outputs::new`], and name its file in `EvalNames`.

mod death;
mod earlier_pages;
mod events;
mod exports;
mod hidden_exports;
mod interface;
mod metrics_lines;
mod overlap;
mod page;
mod printer;
mod provenance;
mod shared_table;
mod table;
mod target;
mod thumbnails;
mod tracker;
mod tracker_process;

use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::run::conditions::ScoredBy;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Moved, Sharing, Storage};

use crate::attempt::NewScore;
use crate::run_directory::OpenedRun;
use crate::settings::Settings;
use crate::tick::WouldBlock;
use death::DeathWatcher;
use events::{AppendedEvents, SharedEvents};
use exports::Exports;
use interface::Output;
use overlap::OverlapWatcher;
use page::Page;
use printer::Printer;
use provenance::Provenance;
use shared_table::{SwappedMetrics, SwappedTable};
use table::{AppendedMetrics, AppendedTable};
use target::TargetWatcher;
use tracker::Trackers;

pub use interface::{OutputContext, TableChanged};
pub use table::announce_rollback;

/// The throttled outputs take at most 1/N of the time.
const THROTTLE_RATIO: u32 = 50;
/// The longest time between two of their writes, even if the last one waited through an outage.
const LONGEST_DELAY: Duration = Duration::from_secs(300);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// How soon to try again when another evaluator is writing the outputs.
const RETRY_WHEN_BUSY: Duration = Duration::from_secs(1);

/// When an output is written. A failure is a warning until the evaluator ends: a spreadsheet may hold a file locked,
/// and the scores are safe. With `--shared`, several evaluators may write the first three kinds at once.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    /// After each score and each listing.
    AtOnce,
    AfterListing,
    /// Once the table has its new rows, and has lost those of a rollback. Here a failure ends the evaluator.
    AfterTable,
    /// When it is out of date, but for only a small share of the time, and by one evaluator at a time.
    Throttled,
    /// When it is out of date and no checkpoint is waiting, by one evaluator at a time.
    Idle,
}

#[derive(Default)]
pub struct Outputs<'a> {
    slots: Vec<Slot<'a>>,
    /// The trainer's state and the table's last row. A change in either puts the outputs out of date, as a score does.
    shown: Option<(TrainerState, Option<Step>)>,
}

struct Slot<'a> {
    name: &'static str,
    when: When,
    output: Box<dyn Output + 'a>,
    is_stale: bool,
    is_failing: bool,
    not_before: Instant,
}

impl<'a> Outputs<'a> {
    pub fn new(settings: &Settings, run: &OpenedRun, on_row: &'a dyn Fn(Row)) -> Self {
        let overlap = OverlapWatcher::new(run, settings);
        let (sharing, settings) = (settings.sharing(), &settings.outputs);
        let (mut outputs, problem) = (Self::default(), run.scorer.problem());
        // Beside a watched script, Python would have to build the network only for this.
        let has_weights = settings.averages || run.scorer.scored_by() != ScoredBy::Trainer;
        if settings.write_exports && has_weights && run.scorer.validation().is_some() {
            outputs.add("export", When::Idle, Exports::default());
        }
        outputs.add("list of hyperparameters", When::Throttled, Provenance::new(run));
        outputs.add("count of identical images", When::Throttled, overlap);
        outputs.add("report", When::Throttled, Page::new(run.journal_steps_per_epoch));
        if sharing == Sharing::Alone {
            outputs.add("table", When::AtOnce, AppendedTable::new(settings, problem));
            outputs.add("table of metrics", When::AtOnce, AppendedMetrics::new(settings, problem));
            outputs.add("event file", When::AtOnce, AppendedEvents::new(settings));
        } else {
            // Only a listing shows what the others have written.
            outputs.add("table", When::AfterListing, SwappedTable::new(settings, problem));
            outputs.add("table of metrics", When::AfterListing, SwappedMetrics::new(settings, problem));
            outputs.add("event file", When::Throttled, SharedEvents::default());
        }
        outputs.add("request to stop", When::AfterTable, TargetWatcher::new(run.ignores_stop));
        outputs.add("request to stop", When::AfterTable, DeathWatcher::new(run.ignores_stop));
        outputs.add("row", When::AfterTable, Printer::new(on_row, settings.clock, run.scorer.is_partial(), sharing));
        if !settings.trackers.kinds.is_empty() {
            outputs.add("tracker", When::AtOnce, Trackers::new(settings));
        }
        outputs
    }

    fn add(&mut self, name: &'static str, when: When, output: impl Output + 'a) {
        let output = Box::new(output);
        self.slots.push(Slot { name, when, output, is_stale: true, is_failing: false, not_before: Instant::now() });
    }

    pub fn insert(&mut self, score: &Score) {
        for slot in &mut self.slots {
            slot.output.insert(score);
            slot.is_stale = true;
        }
    }

    pub fn mark_stale(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.is_stale = true);
    }

    pub fn before_score(&mut self, new: &NewScore, context: &mut OutputContext) -> Result<()> {
        self.slots.iter_mut().try_for_each(|slot| slot.output.before_score(new, context))
    }

    pub fn before_listing(&mut self, storage: &dyn Storage) -> Result<()> {
        self.slots.iter_mut().try_for_each(|slot| slot.output.before_listing(storage))
    }

    pub fn close(&mut self, context: &mut OutputContext) {
        self.slots.iter_mut().for_each(|slot| slot.output.close(context));
    }

    pub fn held_back_from(&self) -> Option<Step> {
        self.slots.iter().filter_map(|slot| slot.output.held_back_from()).min()
    }

    /// `None` if they are up to date.
    pub fn due_at(&self, when: When) -> Option<Instant> {
        self.slots.iter().filter(|slot| slot.when == when && slot.is_stale).map(|slot| slot.not_before).min()
    }

    /// Writes those that are due. It may fail with [`TableChanged`].
    pub fn write(&mut self, when: When, context: &mut OutputContext) -> Result<()> {
        let (began, is_ending) = (Instant::now(), context.is_ending);
        for slot in self.slots_mut(when).filter(|slot| slot.is_due(began, is_ending)) {
            match slot.output.write(context) {
                Ok(()) => (slot.is_stale, slot.is_failing) = (false, false),
                Err(error) if is_ending || when == When::AfterTable || error.is::<TableChanged>() => return Err(error),
                Err(error) => slot.postpone(&error),
            }
        }
        if when == When::Throttled {
            let until = began + (THROTTLE_RATIO * began.elapsed()).min(LONGEST_DELAY);
            self.slots_mut(when).for_each(|slot| slot.not_before = slot.not_before.max(until));
        }
        let last_row = context.scores.points().range(..self.held_back_from().unwrap_or(Step::MAX)).next_back();
        let shown = (context.lister.trainer(), last_row.map(|(&step, _)| step));
        if self.shown.replace(shown) != Some(shown) {
            self.mark_stale();
        }
        Ok(())
    }

    /// For when their storage cannot be had.
    pub fn postpone(&mut self, when: When, error: &anyhow::Error) {
        self.slots_mut(when).for_each(|slot| slot.postpone(error));
    }

    fn slots_mut(&mut self, when: When) -> impl Iterator<Item = &mut Slot<'a>> {
        self.slots.iter_mut().filter(move |slot| slot.when == when)
    }
}

impl Slot<'_> {
    fn is_deferred(&self) -> bool {
        matches!(self.when, When::Throttled | When::Idle)
    }

    fn is_due(&self, now: Instant, is_ending: bool) -> bool {
        if self.is_deferred() {
            is_ending || (self.is_stale && self.not_before <= now)
        } else {
            // An evaluator must not exit as if a stale table were complete.
            !is_ending || self.is_failing
        }
    }

    fn postpone(&mut self, error: &anyhow::Error) {
        let is_busy = self.is_deferred() && (error.is::<WouldBlock>() || error.is::<LeaseLost>());
        // The next listing says that the folder has gone.
        if !is_busy && !error.is::<Moved>() && !std::mem::replace(&mut self.is_failing, true) {
            log::warn!("{error:#}. Scoring goes on, and the {} is written when it can be", self.name);
        }
        self.not_before = Instant::now() + if is_busy { RETRY_WHEN_BUSY } else { RETRY_AFTER_FAILURE };
    }
}
