//! The stage that keeps `report.html` and `results.xlsx` up to date.

use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::run::mistakes::Mistakes;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_data::SharedImages;
use dawnwatch_report::{Criteria, Curve, Details, Run, RunState, TrainerStatus, page, seal, workbook};
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Storage, StorageHandle};

use super::run_directory::TrainerState;
use super::score_store::ScoreStore;
use super::scoring::{Prediction, Validation};
use super::settings::OutputSettings;
use super::thumbnails;
use crate::backlog::Backlog;

/// The page and the workbook take at most 1/N of the time.
const REPORTING_RATIO: u32 = 50;
/// The longest time between two writes, even if the last one waited through an outage.
const LONGEST_DELAY: Duration = Duration::from_secs(300);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// How soon to try again when another evaluator is writing them.
const RETRY_WHEN_BUSY: Duration = Duration::from_secs(1);

pub struct Reporter {
    model_dir: StorageHandle,
    names: EvalNames,
    criteria: Criteria,
    /// `None` with `--eval_command`.
    images: Option<SharedImages>,
    class_names: Vec<String>,
    /// `None` unless the run has a journal to draw the training curve from.
    journal_steps_per_epoch: Option<u64>,
    training_curve: Curve,
    /// The trainer's state in the files as written. `None` if they are out of date.
    shown: Option<TrainerState>,
    not_before: Instant,
    is_failing: bool,
}

impl Reporter {
    pub fn new(
        model_dir: StorageHandle,
        settings: &OutputSettings,
        validation: Option<&Validation>,
        journal_steps_per_epoch: Option<u64>,
    ) -> Self {
        Self {
            model_dir,
            names: settings.names.clone(),
            criteria: settings.criteria.clone(),
            images: validation.map(|validation| validation.images().clone()),
            class_names: validation.map(|validation| validation.class_names().to_vec()).unwrap_or_default(),
            journal_steps_per_epoch,
            training_curve: Curve::default(),
            shown: None,
            not_before: Instant::now(),
            is_failing: false,
        }
    }

    pub fn mark_stale(&mut self) {
        self.shown = None;
    }

    /// When the report should be written next. `None` if it is up to date.
    pub fn due_at(&self, scores: &ScoreStore, trainer: TrainerState) -> Option<Instant> {
        let has_news = self.shown != Some(trainer) && !scores.points().is_empty();
        has_news.then_some(self.not_before)
    }

    /// `outcome` is `Ok(true)` if the report was written, and `Ok(false)` if another evaluator was writing it. A failure
    /// only causes a warning, since a spreadsheet may hold the workbook locked.
    pub fn schedule_next(&mut self, began: Instant, outcome: Result<bool>) {
        let delay = match outcome {
            Ok(true) => {
                self.is_failing = false;
                (REPORTING_RATIO * began.elapsed()).min(LONGEST_DELAY)
            }
            Ok(false) => RETRY_WHEN_BUSY,
            Err(error) if error.is::<LeaseLost>() => RETRY_WHEN_BUSY,
            Err(error) => {
                if !self.is_failing {
                    log::warn!("{error:#}. Scoring goes on, and the report is written when it can be");
                }
                self.is_failing = true;
                RETRY_AFTER_FAILURE
            }
        };
        self.not_before = began + delay;
    }

    /// Keeps thumbnails of a new best checkpoint's mistakes, so that the page can be made without the images.
    pub fn write_mistakes(&self, outputs: &dyn Storage, score: &Score, predictions: &[Prediction]) -> Result<()> {
        let Some(images) = &self.images else { return Ok(()) };
        let mistakes = Mistakes {
            step: score.step,
            weights: score.weights.clone(),
            classes: self.class_names.clone(),
            pictures: thumbnails::of_mistakes(&**images, predictions, &score.tally.confusions),
        };
        mistakes.write(outputs, &self.names)
    }

    pub fn write(
        &mut self,
        outputs: &dyn Storage,
        scores: &ScoreStore,
        backlog: &Backlog,
        trainer: TrainerState,
    ) -> Result<()> {
        if let Some(steps_per_epoch) = self.journal_steps_per_epoch {
            self.training_curve.update(&*self.model_dir, steps_per_epoch)?;
        }
        let details = match scores.best_step(|_| true) {
            Some(step) => Details::read(outputs, &self.names, step, Some(&self.class_names))?,
            None => None,
        };
        let runs = [Run {
            path: self.model_dir.locate(""),
            state: Some(state(scores, backlog, trainer)),
            points: scores.points().values().copied().collect(),
            unscored_epochs: scores.unscored_epochs(),
            training: self.training_curve.clone(),
            details,
            model: None,
            config: None,
        }];
        seal::publish(outputs, &self.names.page(), &page::render(&runs, &self.criteria))?;
        seal::publish(outputs, &self.names.workbook(), &workbook::render(&runs, &self.criteria)?)?;
        self.shown = Some(trainer);
        Ok(())
    }
}

fn state(scores: &ScoreStore, backlog: &Backlog, trainer: TrainerState) -> RunState {
    let whole_scores = scores.points().len();
    RunState {
        trainer: match trainer {
            TrainerState::Running => TrainerStatus::Running,
            TrainerState::Finished => TrainerStatus::Finished,
            TrainerState::Dead => TrainerStatus::Dead,
        },
        scored: whole_scores,
        pending: backlog.ready_count(),
        corrupt: backlog.count(Status::Corrupt),
        vanished: backlog.count(Status::Vanished),
        skipped: backlog.count(Status::Skipped),
        abandoned: backlog.count(Status::Abandoned),
        partial: backlog.count(Status::Scored).saturating_sub(whole_scores),
    }
}
