//! `report.html` and `results.xlsx`.

use anyhow::Result;
use dawnwatch_core::run::mistakes::Mistakes;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::Status;
use dawnwatch_data::SharedImages;
use dawnwatch_report::{Criteria, Curve, Details, Run, RunState, TrainerStatus, page, seal, workbook};
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::StorageHandle;

use super::interface::{Output, OutputContext};
use super::thumbnails;
use crate::attempt::NewScore;
use crate::backlog::Backlog;
use crate::run_directory::OpenedRun;
use crate::score_store::ScoreStore;
use crate::settings::OutputSettings;

pub struct Page {
    model_dir: StorageHandle,
    names: EvalNames,
    criteria: Criteria,
    /// `None` with `--eval_command`.
    images: Option<SharedImages>,
    class_names: Vec<String>,
    /// `None` unless the run has a journal to draw the training curve from.
    journal_steps_per_epoch: Option<u64>,
    training_curve: Curve,
}

impl Page {
    pub fn new(model_dir: StorageHandle, settings: &OutputSettings, run: &OpenedRun) -> Self {
        let validation = run.scorer.validation();
        Self {
            model_dir,
            names: settings.names.clone(),
            criteria: settings.criteria.clone(),
            images: validation.map(|validation| validation.images().clone()),
            class_names: validation.map(|validation| validation.class_names().to_vec()).unwrap_or_default(),
            journal_steps_per_epoch: run.journal_steps_per_epoch,
            training_curve: Curve::default(),
        }
    }
}

impl Output for Page {
    /// Keeps thumbnails of a new best checkpoint's mistakes, so that the page can be made without the images.
    fn before_score(&mut self, new: &NewScore, context: &mut OutputContext) -> Result<()> {
        let NewScore { score, predictions, .. } = new;
        let Some(images) = self.images.as_ref().filter(|_| context.scores.would_be_best(score)) else { return Ok(()) };
        let mistakes = Mistakes {
            step: score.step,
            weights: score.weights.clone(),
            classes: self.class_names.clone(),
            pictures: thumbnails::of_mistakes(&**images, predictions, &score.tally.confusions),
        };
        mistakes.write(context.storage, &self.names)
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let &mut OutputContext { storage, scores, backlog, lister, .. } = context;
        if scores.points().is_empty() {
            return Ok(());
        }
        if let Some(steps_per_epoch) = self.journal_steps_per_epoch {
            self.training_curve.update(&*self.model_dir, steps_per_epoch)?;
        }
        let details = match scores.best_step(|_| true) {
            Some(step) => Details::read(storage, &self.names, step, Some(&self.class_names))?,
            None => None,
        };
        let runs = [Run {
            path: self.model_dir.locate(""),
            state: Some(state(scores, backlog, lister.trainer())),
            points: scores.points().values().copied().collect(),
            unscored_epochs: scores.unscored_epochs(),
            training: self.training_curve.clone(),
            details,
            config: None,
        }];
        seal::publish(storage, &self.names.page(), &page::render(&runs, &self.criteria))?;
        seal::publish(storage, &self.names.workbook(), &workbook::render(&runs, &self.criteria)?)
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
