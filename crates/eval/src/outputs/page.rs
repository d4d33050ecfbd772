//! `report.html`, `results.xlsx`, and the private page with the pictures.

use anyhow::Result;
use dawnwatch_core::run::mistakes::{ClassNames, Mistakes};
use dawnwatch_core::run::overlap::Overlap;
use dawnwatch_core::run::private;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_report::{
    Curve, Details, Health, Report, Run, RunState, TrainerStatus, page, private_page, seal, workbook,
};
use dawnwatch_runs::directory::TrainerState;

use super::interface::{Output, OutputContext};
use super::{earlier_pages, thumbnails};
use crate::attempt::NewScore;
use crate::backlog::Backlog;
use crate::score_store::ScoreStore;

pub struct Page {
    /// `None` unless the run has a journal to draw the training curve from.
    journal_steps_per_epoch: Option<u64>,
    training_curve: Curve,
    health: Health,
    has_moved_earlier_pages: bool,
}

impl Page {
    pub fn new(journal_steps_per_epoch: Option<u64>) -> Self {
        Self {
            journal_steps_per_epoch,
            training_curve: Curve::default(),
            health: Health::default(),
            has_moved_earlier_pages: false,
        }
    }
}

impl Output for Page {
    fn insert(&mut self, score: &Score) {
        self.health.insert(score);
    }

    /// Keeps thumbnails of a new best checkpoint's mistakes, so that the page can be made without the images.
    fn before_score(&mut self, new: &NewScore, context: &mut OutputContext) -> Result<()> {
        let NewScore { score, predictions, .. } = new;
        let is_best = context.scores.would_be_best(score);
        let Some(validation) = context.scorer.validation().filter(|_| is_best) else { return Ok(()) };
        let mistakes = Mistakes {
            step: score.step,
            weights: score.weights.clone(),
            pictures: thumbnails::of_mistakes(&*validation.images, predictions, &score.tally.confusions),
        };
        let names = ClassNames { classes: validation.class_names.clone() };
        if ClassNames::read(context.storage, &context.settings.names)?.as_ref() != Some(&names) {
            names.write(context.storage, &context.settings.names.classes())?;
        }
        mistakes.write(context.storage, &context.settings.names)
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let &mut OutputContext {
            storage,
            model_dir,
            settings,
            criteria,
            scorer,
            scores,
            averages,
            backlog,
            lister,
            ..
        } = context;
        if !self.has_moved_earlier_pages {
            earlier_pages::move_to_private_folder(storage)?;
            self.has_moved_earlier_pages = true;
        }
        if scores.points().is_empty() {
            return Ok(());
        }
        if let Some(steps_per_epoch) = self.journal_steps_per_epoch {
            self.training_curve.update(model_dir, steps_per_epoch)?;
        }
        let class_names = scorer.validation().map_or(&[][..], |validation| &validation.class_names[..]);
        let details = match scores.best_step(|_| true) {
            Some(step) => Details::read(storage, &settings.names, step, Some(class_names))?,
            None => None,
        };
        let mut link = None;
        if let Some((best, mistakes)) = details.as_ref().zip(Mistakes::read(storage, &settings.names)?) {
            let page = private_page::render(&model_dir.locate(""), best, scores.terms.basis.as_ref(), &mistakes);
            private::make_folder(storage)?;
            seal::publish(storage, link.insert(settings.names.private_page()), &page)?;
        }
        let run = Run {
            path: model_dir.locate(""),
            state: Some(state(scores, backlog, lister.trainer())),
            points: scores.points().values().cloned().collect(),
            means: averages.points(),
            overlap: Overlap::read(storage, &settings.names)?,
            unscored_epochs: scores.unscored_epochs(),
            training: self.training_curve.clone(),
            details,
            death: self.health.death(),
            ..Run::default()
        };
        let (report, options) =
            (Report::new(vec![run], criteria), page::Options { private_page: link, ..Default::default() });
        seal::publish(storage, &settings.names.page(), &page::render(&report, options))?;
        seal::publish(storage, &settings.names.workbook(), &workbook::render(&report)?)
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
        unconfirmed: backlog.count(Status::Unconfirmed),
        corrupt: backlog.count(Status::Corrupt),
        vanished: backlog.count(Status::Vanished),
        skipped: backlog.count(Status::Skipped),
        abandoned: backlog.count(Status::Abandoned),
        partial: backlog.count(Status::Scored).saturating_sub(whole_scores),
    }
}
