//! What follows from the rows: the target, TensorBoard's events, the page and the workbook.

use anyhow::Result;
use dawnwatch_storage::lease::Lost;

use super::Session;
use crate::eval::Settings;
use crate::eval::source::TrainerState;
use crate::report::{Curve, Details, Point, Run, State, Trainer, page, seal, text, workbook};
use crate::run::events::{self, EventFile};
use crate::run::names;
use crate::run::score::{Score, Status};

/// At most one part in this many of the time goes on the page and the workbook.
const REPORTING_RATIO: f64 = 50.0;
const RETRY_SECS: f64 = 30.0;
/// How soon to try again when another evaluator is writing them.
const TURN_SECS: f64 = 1.0;
/// Even if writing them has sat through an outage.
const LONGEST_DELAY_SECS: f64 = 300.0;

pub struct Reporting {
    events: EventFile,
    training: Curve,
    steps_per_epoch: Option<u64>,
    has_announced: bool,
    pub is_stale: bool,
    /// The state last shown.
    shown: Option<State>,
    next_due: f64,
    is_failing: bool,
}

impl Reporting {
    pub fn new(settings: &Settings, steps_per_epoch: Option<u64>) -> Self {
        let events = EventFile::new(&format!("{}/", settings.evaluation.folder()));
        let training = Curve::default();
        Self {
            events,
            training,
            steps_per_epoch,
            has_announced: false,
            is_stale: true,
            shown: None,
            next_due: 0.0,
            is_failing: false,
        }
    }
}

impl Session<'_, '_> {
    pub(super) fn crossing(&self) -> Option<Point> {
        let target = self.job.settings.question.target?;
        self.ledger.points.values().find(|point| point.meets(target)).copied()
    }

    pub(super) fn announce_target(&mut self, point: Point) {
        let question = &self.job.settings.question;
        if let Some(target) = question.target.filter(|_| !std::mem::replace(&mut self.reporting.has_announced, true)) {
            log::info!("the target, {target}, is reached at {}", text::moment(&point, question));
        }
    }

    pub(super) fn answer_target(&mut self, step: u64) -> Result<()> {
        let is_met = |point: &&Point| self.job.settings.question.target.is_some_and(|target| point.meets(target));
        if let Some(&point) = self.ledger.points.get(&step).filter(is_met) {
            self.announce_target(point);
        }
        // Each time, since a trainer that starts removes the request.
        self.ask_to_stop()
    }

    pub(super) fn ask_to_stop(&self) -> Result<()> {
        let is_due =
            self.job.settings.stop_at_target && self.reporting.has_announced && self.trainer == TrainerState::Running;
        if is_due { self.job.model_dir.swap(names::STOP, None, b"the target is reached\n").map(drop) } else { Ok(()) }
    }

    pub(super) fn write_events(&mut self, score: &Score) -> Result<()> {
        if !score.is_whole() || self.team.is_some() {
            return Ok(());
        }
        self.reporting.events.add(&*self.outputs, &events::of_score(score))?;
        self.outputs.flush()
    }

    fn state(&self) -> State {
        let (count, scored) = (|status| self.backlog.count(status), self.ledger.points.len());
        State {
            trainer: match self.trainer {
                TrainerState::Running => Trainer::Running,
                TrainerState::Finished => Trainer::Finished,
                TrainerState::Gone => Trainer::Dead,
            },
            scored,
            pending: self.backlog.waiting(),
            corrupt: count(Status::Corrupt),
            vanished: count(Status::Vanished),
            skipped: count(Status::Skipped),
            partial: count(Status::Scored).saturating_sub(scored),
        }
    }

    pub(super) fn refresh_report(&mut self) -> Result<()> {
        if self.ledger.points.is_empty() {
            return Ok(());
        }
        let (Settings { evaluation, question, .. }, outputs, state) = (self.job.settings, &*self.outputs, self.state());
        self.ledger.write_shared_events(outputs)?;
        if let Some(steps) = self.reporting.steps_per_epoch {
            self.reporting.training.update(&**self.job.model_dir, steps)?;
        }
        let (points, training) = (self.ledger.points.values().copied().collect(), self.reporting.training.clone());
        let mut run =
            Run { path: self.job.model_dir.locate(""), state: Some(state), points, training, ..Run::default() };
        if let Some(step) = run.best(question).and_then(|point| point.step) {
            let classes = self.examiner.validation().map(|validation| &validation.class_names[..]);
            run.details = Details::read(outputs, evaluation, step, classes)?;
        }
        let runs = &[run];
        seal::publish(outputs, &evaluation.page(), &page::render(runs, question))?;
        seal::publish(outputs, &evaluation.workbook(), &workbook::render(runs, question)?)?;
        (self.reporting.is_stale, self.reporting.shown) = (false, Some(state));
        Ok(())
    }

    /// Returns when to call it again. A spreadsheet may hold the workbook locked, so failures wait.
    pub(super) fn refresh_report_when_due(&mut self) -> f64 {
        let began = self.waiter.now();
        let is_current =
            !self.reporting.is_stale && self.reporting.shown.is_some_and(|shown| shown.trainer == self.state().trainer);
        if is_current || self.ledger.points.is_empty() {
            return f64::INFINITY;
        } else if began < self.reporting.next_due {
            return self.reporting.next_due;
        }
        let outcome = match self.with_outputs(false, Self::refresh_report) {
            Ok(Some(())) => Ok(()),
            Err(error) if !error.is::<Lost>() => Err(error),
            _ => {
                self.reporting.next_due = began + TURN_SECS;
                return self.reporting.next_due;
            }
        };
        if let (Err(error), false) = (&outcome, std::mem::replace(&mut self.reporting.is_failing, outcome.is_err())) {
            log::warn!("{error:#}. Scoring goes on, and the report is written when it can be");
        }
        self.reporting.next_due = began
            + if outcome.is_ok() {
                (REPORTING_RATIO * (self.waiter.now() - began)).min(LONGEST_DELAY_SECS)
            } else {
                RETRY_SECS
            };
        if outcome.is_ok() { f64::INFINITY } else { self.reporting.next_due }
    }
}
