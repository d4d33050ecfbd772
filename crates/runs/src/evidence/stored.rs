//! The scores that a run has already. What was assumed or matched for them must not be decided again, since the files
//! that decided it may be gone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use dawnwatch_core::config::{ImageSize, Origin};
use dawnwatch_core::run::basis::{Basis, Topic};
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_metrics::Problem;
use dawnwatch_storage::Storage;

#[derive(Clone, Default)]
pub struct StoredScores {
    /// This evaluation's.
    pub own: Option<StoredRows>,
    /// If it has none: those of the evaluation without `--eval_name`.
    pub of_default_name: Option<StoredRows>,
    /// Whether the evaluator's outputs show that the directory has held another run.
    pub has_held_another_run: bool,
}

/// One evaluation's rows. Where nothing else is said, a field is the last row's.
#[derive(Clone)]
pub struct StoredRows {
    /// The steps that have a score's file.
    pub steps: BTreeSet<Step>,
    /// The epoch of each row that has no basis, and so does not say how its checkpoint was numbered.
    pub epochs_without_basis: BTreeMap<Step, f64>,
    /// Whether the first row has no time before it.
    pub begins_at_zero_hours: bool,
    pub conditions: Conditions,
    pub basis: Option<Basis>,
    pub step: Step,
    pub epoch: f64,
    pub image_size: ImageSize,
    pub started_at: Option<WallTime>,
    /// The version of its file, if it got hours.
    pub timed_version: Option<u64>,
    /// The width of the network's last layer.
    pub outputs: usize,
    pub problem: Problem,
}

impl StoredScores {
    pub fn read(outputs: &dyn Storage, names: &EvalNames, run_id: &str) -> Result<Self> {
        let steps = Score::steps(outputs, names)?;
        let first = steps.first().map(|&step| Score::read(outputs, names, step)).transpose()?.flatten();
        let set_aside = format!("{}.kept-", names.folder());
        let has_held_another_run = first.is_some_and(|score| score.conditions.run_id != run_id)
            || outputs.list("")?.unwrap_or_default().iter().any(|entry| entry.name.starts_with(&set_aside));
        let own = StoredRows::read(outputs, names, steps, run_id)?;
        let default_name = EvalNames::default();
        let mut of_default_name = None;
        if own.is_none() && names.folder() != default_name.folder() {
            of_default_name = StoredRows::read(outputs, &default_name, Score::steps(outputs, &default_name)?, run_id)?;
        }
        Ok(Self { own, of_default_name, has_held_another_run })
    }
}

impl StoredRows {
    /// `None` if the run has no row.
    fn read(outputs: &dyn Storage, names: &EvalNames, steps: BTreeSet<Step>, run_id: &str) -> Result<Option<Self>> {
        let row = |&step: &Step| {
            let is_row = |score: &Score| {
                score.conditions.run_id == run_id && score.status == Status::Scored && !score.superseded
            };
            Score::read(outputs, names, step).map(|score| score.filter(is_row)).transpose()
        };
        let Some(first) = steps.iter().find_map(row).transpose()? else { return Ok(None) };
        let last = steps.iter().rev().find_map(row).transpose()?.unwrap_or_else(|| first.clone());
        let mut epochs_without_basis = BTreeMap::new();
        if first.basis.is_none() {
            for score in steps.iter().filter_map(row) {
                let Score { step, epoch, basis, .. } = score?;
                epochs_without_basis.extend(basis.is_none().then_some((step, epoch)));
            }
        }
        Ok(Some(Self {
            steps,
            epochs_without_basis,
            begins_at_zero_hours: first.wall_hours == Some(0.0),
            step: last.step,
            epoch: last.epoch,
            image_size: last.image_size,
            started_at: last.started_at,
            timed_version: last.wall_hours.and(last.file_version),
            outputs: last.tally.per_class.images.len(),
            problem: last.tally.problem(),
            conditions: last.conditions,
            basis: last.basis,
        }))
    }

    /// Whether the trainer's own numbers have confirmed how they were scored.
    pub fn are_matched(&self) -> bool {
        self.basis.as_ref().is_some_and(|basis| basis.is_matched)
    }

    pub fn origin(&self, topic: Topic) -> Option<&Origin> {
        Some(&self.basis.as_ref()?.statement(topic)?.origin)
    }
}
