//! `--shared`: dividing the checkpoints between evaluators, and noticing the others' scores.
//!
//! A claim keeps two evaluators from doing the same work. One that is paused can lose its claim without knowing, so
//! a write under a lost claim fails, and the tables are replaced only by compare-and-swap.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use dawnwatch_core::run::names::{EvalNames, score_step};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_storage::{Entry, StorageHandle};

use super::claims::Claims;
use super::score_store::ScoreStore;
use crate::backlog::{Backlog, StepOutcome};

/// The subject of the claim on the exports, the report and the events. Every other subject is a step.
const OUTPUTS: &str = "outputs";
/// How many times an evaluator may lose that claim while it finishes, before it exits with an error.
const MAX_FINISH_ATTEMPTS: u32 = 10;

pub enum StepClaim {
    /// The storage to write the step's score through.
    Granted(StorageHandle),
    /// Another evaluator is working on the step.
    Busy { retry_at: Instant },
    /// Another evaluator has written this score.
    Done(Box<Score>),
}

/// This evaluator's view of the others.
pub struct Team {
    storage: StorageHandle,
    scores_folder: String,
    claims: Claims,
    /// The version of each score file in the last listing.
    score_versions: BTreeMap<Step, u64>,
    /// The steps whose score files have changed, and have not been read since.
    changed_steps: BTreeSet<Step>,
    finish_attempts: u32,
}

impl Team {
    pub fn new(storage: StorageHandle, names: &EvalNames, claim_duration: Duration) -> Self {
        Self {
            claims: Claims::new(storage.clone(), names.claims(), claim_duration),
            storage,
            scores_folder: names.scores_folder(),
            score_versions: BTreeMap::new(),
            changed_steps: BTreeSet::new(),
            finish_attempts: 0,
        }
    }

    /// Notes which score files have changed. Returns false if a known one has been removed: an evaluator that joins
    /// later would not know its row, so all have to start over.
    pub fn list_scores(&mut self, scores: &ScoreStore) -> Result<bool> {
        let files = self.storage.list(&self.scores_folder)?.unwrap_or_default();
        let versions: BTreeMap<Step, u64> =
            files.iter().filter_map(|file| Some((score_step(&file.name)?, file.version))).collect();
        for (step, version) in &versions {
            if self.score_versions.get(step) != Some(version) {
                self.changed_steps.insert(*step);
            }
        }
        self.score_versions = versions;
        Ok(scores.steps().all(|step| self.score_versions.contains_key(step)))
    }

    pub fn take_changed_steps(&mut self) -> BTreeSet<Step> {
        std::mem::take(&mut self.changed_steps)
    }

    pub fn claim_step(&mut self, step: Step, scores: &mut ScoreStore) -> Result<StepClaim> {
        if let Some(score) = scores.read_if_new(step)? {
            return Ok(StepClaim::Done(Box::new(score)));
        }
        let Some(claim) = self.claims.try_take(&step.to_string())? else {
            return Ok(StepClaim::Busy { retry_at: self.retry_time() });
        };
        // The claim may have been free because its holder has only just finished.
        Ok(match scores.read_if_new(step)? {
            Some(score) => StepClaim::Done(Box::new(score)),
            None => StepClaim::Granted(claim),
        })
    }

    /// When to come back to a step that another evaluator has claimed.
    pub fn retry_time(&self) -> Instant {
        Instant::now() + self.claims.retry_interval()
    }

    pub fn claim_outputs(&mut self) -> Result<StorageHandle> {
        self.claims.take(OUTPUTS)
    }

    pub fn try_claim_outputs(&mut self) -> Result<Option<StorageHandle>> {
        self.claims.try_take(OUTPUTS)
    }

    /// An evaluator that is killed just after it has written a score leaves its claim behind.
    pub fn remove_leftover_claims(&self, backlog: &Backlog) -> Result<()> {
        self.claims.remove(|subject| subject.parse().is_ok_and(|step| backlog.outcome(step).is_some()))
    }

    /// Counts an attempt to finish that lost its claim. Returns whether to try again.
    pub fn allow_another_finish(&mut self) -> bool {
        self.finish_attempts += 1;
        self.finish_attempts < MAX_FINISH_ATTEMPTS
    }
}

/// The outcome to keep when another evaluator has written a step's score.
///
/// Two hosts may see one file under different versions. If each took the other's version, they would go on
/// rewriting the score for ever.
pub fn merge_outcomes(own: Option<StepOutcome>, theirs: StepOutcome, file: Option<&Entry>) -> StepOutcome {
    let (Some(own), Some(file)) = (own, file) else { return theirs };
    let are_both_scored = own.status == Status::Scored && theirs.status == Status::Scored;
    if are_both_scored && own.version == Some(file.version) { own } else { theirs }
}
