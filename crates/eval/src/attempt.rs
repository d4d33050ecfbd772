//! One attempt at a checkpoint: opening it and scoring it. Nothing is written here.

use std::time::Instant;

use dawnwatch_core::config::{WeightSet, format_epoch};
use dawnwatch_core::progress::{OnProgress, counted};
use dawnwatch_core::run::lineage::is_converted;
use dawnwatch_core::run::logits::{self, StoredLogits};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_metrics::{Metric, Prediction};
use dawnwatch_report::text;
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_storage::{Entry, Storage};

use super::classifier::ComputedBy;
use super::confirmation::{Confirmation, Pass};
use super::run_directory::Run;
use super::score_store::ScoreStore;
use super::scoring::{ScoreRequest, ScoreResult, Scorer};

pub enum Attempt {
    /// The file was only copied or touched. This is its earlier score, with the file's new version.
    SameWeights(Box<Score>),
    /// Weights that have a row were scored again, as for their predictions.
    RowAgain(Box<NewScore>),
    /// It is still to be confirmed.
    Scored(Box<NewScore>),
}

pub struct NewScore {
    pub score: Score,
    pub predictions: Vec<Prediction>,
    /// With `--save_predictions`.
    pub predictions_file: Option<Vec<u8>>,
    /// `None` with `--eval_command`.
    pub logits_file: Option<Vec<u8>>,
    pub began: Instant,
}

pub fn score(
    step: Step,
    file: &Entry,
    run: &mut Run,
    scorer: &mut Scorer,
    scores: &ScoreStore,
    confirmation: &mut Confirmation,
    on_progress: OnProgress,
) -> Result<Attempt, CheckpointError> {
    let began = Instant::now();
    let blank = blank_score(step, Some(file), run, scores);
    // Free the previous checkpoint's weights before reading this one.
    if scorer.device().is_cpu() {
        scorer.device().release_memory();
    }
    let (checkpoint, progress) = run.open(step, file)?;

    let earlier = scores.earlier_score(step).map_err(CheckpointError::Fatal)?;
    let has_same_bytes = |earlier: &&Score| earlier.weights.as_ref() == Some(&checkpoint.hash);
    if let Some(earlier) = earlier.as_ref().filter(has_same_bytes)
        && scores.covers_request(earlier)
        && earlier.conditions == scores.terms.conditions
    {
        return Ok(Attempt::SameWeights(Box::new(Score { file_version: Some(file.version), ..earlier.clone() })));
    }
    let request = ScoreRequest {
        path: &checkpoint.path,
        step: Some(step),
        image_size: progress.image_size,
        validation_set: checkpoint.validation_set.as_ref(),
        on_progress,
    };
    let result = scorer.score(checkpoint.model, &request)?;
    let reported = progress.reported.filter(|_| confirmation.is_comparable() && scorer.problem().is_single_label());
    // What `dawnwatch run` records beside the script's logits is only those again.
    let has_own_metrics = result.computed_by.is_none_or(|by| by.engine != ComputedBy::TRAINER);
    let trainer_metrics = if has_own_metrics { progress.trainer_metrics } else { Default::default() };
    let (tally, answers, class_names) = (&result.tally, &result.answers, scorer.class_names());
    let check = confirmation.check(&Pass { tally, answers, class_names, reported, trainer_metrics: &trainer_metrics });
    let logits_file = (answers.len() > 0).then(|| logits::to_bytes(answers, &result.images, &checkpoint.hash));
    let logits_file = logits_file.transpose().map_err(CheckpointError::Fatal)?;
    let mut score = Score {
        epoch: progress.epoch,
        image_size: progress.image_size,
        started_at: Some(progress.run_start),
        wall_hours: progress.wall_hours,
        train_hours: progress.train_hours,
        eval_seconds: began.elapsed().as_secs_f64(),
        weights: Some(checkpoint.hash),
        weight_set: checkpoint.weight_set,
        engine: result.computed_by.map(|by| by.engine.to_owned()),
        dtype: result.computed_by.filter(|by| by.engine != ComputedBy::TRAINER).map(|by| by.dtype),
        tf32: result.computed_by.is_some_and(|by| by.has_tf32),
        predictions_saved: result.predictions_file.is_some(),
        trainer_top1: reported.map(|reported| reported.top1),
        trainer_metrics,
        check,
        ends_run: progress.ends_run,
        tally: result.tally,
        ..blank
    };
    scores.lineage.detect_rollback(&mut score, earlier.as_ref(), run.directory.later_files(step).as_deref());
    // A row that is stored stays, whatever would be said of it today.
    let is_same_save = |row: &Score| row.weights == score.weights || is_converted(row, &score);
    let row = earlier.filter(|earlier| earlier.covers_all_images() && is_same_save(earlier));
    if let Some(row) = row.clone().filter(|row| row.superseded && !score.has_trainers_top1()) {
        return Ok(Attempt::SameWeights(Box::new(Score { file_version: Some(file.version), ..row })));
    }
    let ScoreResult { answers, predictions_file, .. } = result;
    let new = Box::new(NewScore { score, predictions: answers.predictions, predictions_file, logits_file, began });
    Ok(if row.is_some() { Attempt::RowAgain(new) } else { Attempt::Scored(new) })
}

/// A stored score with its predictions. It has none if its logits are not kept.
pub fn recall(score: &Score, outputs: &dyn Storage) -> NewScore {
    let predictions =
        StoredLogits::read(outputs, score).ok().flatten().map(|it| it.answers.predictions).unwrap_or_default();
    NewScore { score: score.clone(), predictions, predictions_file: None, logits_file: None, began: Instant::now() }
}

/// A score with only what is known without opening the checkpoint.
pub fn blank_score(step: Step, file: Option<&Entry>, run: &Run, scores: &ScoreStore) -> Score {
    Score {
        step,
        epoch: run.directory.epoch(step),
        status: Status::Scored,
        reason: None,
        image_size: run.directory.image_size(step),
        started_at: None,
        wall_hours: None,
        train_hours: None,
        evaluated_at: WallTime::now(),
        eval_seconds: 0.0,
        weights: None,
        weight_set: None,
        averaged: Vec::new(),
        engine: None,
        dtype: None,
        tf32: false,
        tta: scores.terms.conditions.tta(),
        file_version: file.map(|file| file.version),
        predictions_saved: false,
        logits_folder: None,
        rollback_seen_at: None,
        trainer_top1: None,
        trainer_metrics: Default::default(),
        ends_run: false,
        basis: scores.terms.stored_basis(),
        check: None,
        unconfirmed: false,
        superseded: false,
        conditions: scores.terms.conditions.clone(),
        tally: Tally::default(),
    }
}

impl NewScore {
    pub fn log(&self, metrics: &[Metric], checkpoints_behind: usize) {
        let Score { step, epoch, image_size, eval_seconds, tally, weight_set, trainer_top1, .. } = &self.score;
        // Every line begins alike, whichever metric is chosen.
        let headline = Metric::headline(tally.problem());
        let chosen = metrics.iter().copied().filter(|metric| !headline.contains(metric));
        let values = text::values(&tally.metrics, headline.into_iter().chain(chosen));
        let mut line = format!("epoch {} (step {step}, {image_size} px): {values}", format_epoch(*epoch));
        if self.score.engine.as_deref() != Some(ComputedBy::TRAINER) {
            line += &format!(", in {eval_seconds:.1} s");
        }
        if *weight_set == Some(WeightSet::Ema) {
            line += ", with the EMA weights";
        }
        if let Some(theirs) = trainer_top1 {
            line += &format!(", against the trainer's {theirs:.2}%");
        }
        if tally.bad_images > 0 {
            line += &format!(", without {}", counted(tally.bad_images as usize, "undecodable image"));
        }
        if self.score.status == Status::Abandoned {
            line += "; it is from before a rollback, and gets no row";
        }
        if self.score.status == Status::Unconfirmed {
            line += "; unconfirmed";
        }
        if checkpoints_behind > 0 {
            line += &format!("; {} behind", counted(checkpoints_behind, "checkpoint"));
        }
        log::info!("{line}");
    }
}
