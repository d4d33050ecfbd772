//! How a table's new scores are made, and which stored ones can stand with them.

use anyhow::{Context, Result};
use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::conditions::{Conditions, DataId, HoursFrom, ScoredBy};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_runs::resolve::spec::{Checks, RunSpec};

#[derive(Clone)]
pub struct Terms {
    pub conditions: Conditions,
    /// `None` for our own run.
    pub basis: Option<Basis>,
    /// Why new rows cannot stand with the stored ones that have no basis, whatever their conditions.
    pub misfit: Option<&'static str>,
    pub checks: Checks,
}

impl Terms {
    pub fn new(spec: &RunSpec, data: DataId, scored_by: ScoredBy) -> Result<Self> {
        let table = spec.table.as_ref().context("one checkpoint has no table")?;
        Ok(Self {
            conditions: table.conditions(data, scored_by),
            basis: table.basis.clone(),
            misfit: table.misfit,
            checks: spec.checks.clone(),
        })
    }

    pub fn stored_basis(&self) -> Option<Basis> {
        self.basis.clone().map(Basis::without_folders)
    }

    /// Whether another evaluator has found, for this row, the match that these terms lack.
    pub fn lack_match_of(&self, score: &Score) -> bool {
        let is_matched = |basis: &Option<Basis>| basis.as_ref().is_some_and(|basis| basis.is_matched);
        score.status == Status::Scored && is_matched(&score.basis) && !is_matched(&self.basis)
    }

    /// Whether its checkpoint would be scored in another way now.
    pub fn outdate(&self, score: &Score) -> bool {
        score.status.is_counted() && score.conditions != self.conditions
    }

    /// A wrong preprocessing can give the trainer's very top-1 by chance. Such a row may stay when that is put right.
    pub fn may_supersede(&self, score: &Score) -> bool {
        fn timing(conditions: &Conditions) -> Option<(Option<u64>, Option<HoursFrom>)> {
            conditions.method.as_ref().map(|method| (method.steps_per_epoch, method.hours_from))
        }
        let is_trainers_row = score.status == Status::Scored && score.has_trainers_top1() && !score.superseded;
        let has_same_timing = timing(&score.conditions) == timing(&self.conditions);
        is_trainers_row && self.checks.is_comparable && self.outdate(score) && has_same_timing
    }

    /// How a stored row was scored otherwise, if it was, as the end of a sentence.
    pub fn difference(&self, score: &Score) -> Option<String> {
        let (old, new) = (&score.conditions, &self.conditions);
        Some(match self.misfit.filter(|_| score.basis.is_none()) {
            _ if score.status != Status::Scored => return None,
            _ if old.data != new.data => {
                format!("on other validation images or labels (fingerprint {}; these have {})", old.data, new.data)
            }
            _ if old != new => {
                format!("in another way:\n  was: {}\n  now: {}", old.describe_method(), new.describe_method())
            }
            cause => format!("in another way: {}", cause?),
        })
    }
}
