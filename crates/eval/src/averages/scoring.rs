//! Making one mean, and scoring it. Nothing is written here.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::averaging::Member;
use dawnwatch_core::run::logits::{self, StoredLogits};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_models::checkpoint::weights::hash;
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_storage::{Entry, Storage};

use crate::attempt::NewScore;
use crate::engines::mean::Mean;
use crate::open::{Checkpoint, final_error};
use crate::run_directory::Run;
use crate::scored_weights::{ensure_repeats, is_by_trainer};
use crate::scoring::{ScoreRequest, ScoreResult, Scorer};

pub struct Workbench<'a> {
    pub run: &'a mut Run,
    pub scorer: &'a mut Scorer,
    pub checkpoints: &'a BTreeMap<Step, Entry>,
    pub outputs: &'a dyn Storage,
    pub on_progress: OnProgress<'a>,
}

/// The row without what only the trainer's own checkpoint has.
fn as_mean(row: &Score, averaged: Vec<Member>) -> Score {
    Score {
        averaged,
        evaluated_at: WallTime::now(),
        file_version: None,
        predictions_saved: false,
        logits_folder: None,
        rollback_seen_at: None,
        trainer_top1: None,
        trainer_metrics: Default::default(),
        check: None,
        ..row.clone()
    }
}

impl Workbench<'_> {
    /// `None` if it is gone.
    fn open(&mut self, member: &Member) -> Result<Option<Checkpoint>> {
        match self.run.weights(member.step, self.checkpoints.get(&member.step), &member.weights) {
            Ok(checkpoint) => Ok(Some(checkpoint)),
            Err(CheckpointError::Gone | CheckpointError::Damaged(_) | CheckpointError::ConfigPending) => Ok(None),
            Err(error) => Err(final_error(&format!("step {}", member.step), error)),
        }
    }

    /// `window` has the row's own checkpoint first. `None` if too few of them are left for a mean. `is_proven` is whether
    /// a row from the trainer's logits has been repeated.
    pub fn score(&mut self, row: &Score, window: &[Member], is_proven: &mut bool) -> Result<Option<NewScore>> {
        let began = Instant::now();
        let new = |score, logits_file| NewScore {
            score,
            predictions: Vec::new(),
            predictions_file: None,
            logits_file,
            began,
        };
        if let [only] = window {
            let stored = StoredLogits::read(self.outputs, row).ok().flatten();
            let logits_file = stored.map(|it| logits::to_bytes(&it.answers, &it.images, &only.weights)).transpose()?;
            return Ok(Some(new(as_mean(row, window.to_vec()), logits_file)));
        }
        let Some(Checkpoint { path, model, validation_set, .. }) = self.open(&window[0])? else { return Ok(None) };
        ensure!(model.tensors().is_some(), "it needs weights, and {path} is a whole graph");
        let (validation_set, on_progress) = (validation_set.as_ref(), self.on_progress);
        let request =
            ScoreRequest { path: &path, step: Some(row.step), image_size: row.image_size, validation_set, on_progress };
        if is_by_trainer(row) && !*is_proven {
            let own = self.scorer.score(model.copy().context("it has no weights")?, &request);
            ensure_repeats(row, &own.map_err(|error| final_error(&path, error))?.tally)?;
            *is_proven = true;
        }
        let (mut mean, mut members) = (Mean::of(model), vec![window[0].clone()]);
        for member in &window[1..] {
            match self.open(member)? {
                Some(earlier) if mean.add(&earlier.model) => members.insert(0, member.clone()),
                _ => break,
            }
        }
        if members.len() == 1 {
            return Ok(None);
        }
        let ScoreResult { tally, computed_by, answers, images, .. } =
            self.scorer.score(mean.model, &request).map_err(|error| final_error(&path, error))?;
        let weights = hash(String::from_iter(members.iter().map(|member| &*member.weights)).as_bytes());
        let logits_file = logits::to_bytes(&answers, &images, &weights)?;
        let score = Score {
            eval_seconds: began.elapsed().as_secs_f64(),
            weights: Some(weights),
            engine: computed_by.map(|by| by.engine.to_owned()),
            dtype: computed_by.map(|by| by.dtype),
            tf32: computed_by.is_some_and(|by| by.has_tf32),
            tally,
            ..as_mean(row, members)
        };
        Ok(Some(new(score, Some(logits_file))))
    }
}
