//! Which rows a rollback has abandoned: those that were saved before the checkpoint of an earlier step.
//!
//! Our checkpoints hold their own times, so those decide. Another trainer's file also gets a new time when it is
//! copied, so it counts only if its score says that it began a rollback.

use std::collections::{BTreeMap, BTreeSet};

use super::score::{Score, Status};
use crate::units::{Step, WallTime};

#[derive(Clone, Copy, PartialEq)]
struct Save {
    wall_hours: Option<f64>,
    train_hours: Option<f64>,
    evaluated_at: WallTime,
    rollback_seen_at: Option<WallTime>,
}

impl Save {
    fn of(score: &Score) -> Self {
        let Score { wall_hours, train_hours, evaluated_at, rollback_seen_at, .. } = *score;
        Self { wall_hours, train_hours, evaluated_at, rollback_seen_at }
    }
}

/// The latest saves among all the steps before one.
#[derive(Clone, Copy, Default)]
struct Horizon {
    /// Train hours and wall hours. Both must be later, since either clock can be set back.
    own: Option<(f64, f64)>,
    rollback_hours: Option<f64>,
    rollback_seen_at: Option<WallTime>,
    /// The same, of the rollbacks whose hours are not known.
    untimed_rollback_seen_at: Option<WallTime>,
}

impl Horizon {
    fn add(&mut self, save: &Save) {
        let own = save.train_hours.zip(save.wall_hours);
        if own > self.own {
            self.own = own;
        }
        self.rollback_seen_at = self.rollback_seen_at.max(save.rollback_seen_at);
        match save.wall_hours {
            None => self.untimed_rollback_seen_at = self.untimed_rollback_seen_at.max(save.rollback_seen_at),
            hours if save.rollback_seen_at.is_some() && hours > self.rollback_hours => self.rollback_hours = hours,
            _ => {}
        }
    }

    fn abandons(&self, save: &Save) -> bool {
        let own = self.own.zip(save.train_hours.zip(save.wall_hours));
        let by_own_times = own.is_some_and(|(earlier, later)| earlier.0 > later.0 && earlier.1 > later.1);
        let evaluated_at = Some(save.evaluated_at);
        by_own_times
            || match save.wall_hours {
                None => evaluated_at < self.rollback_seen_at,
                hours => hours < self.rollback_hours || evaluated_at < self.untimed_rollback_seen_at,
            }
    }
}

#[derive(Default)]
pub struct Lineage {
    saves: BTreeMap<Step, Save>,
    /// Of all the saves. It spares a pass over them for a step that follows the others.
    horizon: Horizon,
    abandoned: BTreeSet<Step>,
    /// The steps that have joined or left those, or whose stored status is wrong.
    changed: BTreeSet<Step>,
}

impl Lineage {
    pub fn insert(&mut self, score: &Score) {
        let step = score.step;
        let is_last = self.saves.last_key_value().is_none_or(|(&last, _)| last < step);
        let save = score.has_counts().then(|| Save::of(score));
        let old_save = match save {
            Some(save) => self.saves.insert(step, save),
            None => self.saves.remove(&step),
        };
        match save {
            Some(save) if is_last => self.append(step, &save),
            _ if save != old_save => self.work_out_again(),
            _ => {}
        }
        if self.is_abandoned(step) == (score.status == Status::Abandoned) {
            self.changed.remove(&step);
        } else {
            self.changed.insert(step);
        }
    }

    fn append(&mut self, step: Step, save: &Save) {
        if self.horizon.abandons(save) {
            self.abandoned.insert(step);
        }
        self.horizon.add(save);
    }

    fn work_out_again(&mut self) {
        let were_abandoned = std::mem::take(&mut self.abandoned);
        self.horizon = Horizon::default();
        for (step, save) in self.saves.clone() {
            self.append(step, &save);
        }
        self.changed = &self.changed ^ &(&were_abandoned ^ &self.abandoned);
    }

    pub fn is_abandoned(&self, step: Step) -> bool {
        self.abandoned.contains(&step)
    }

    /// The steps whose scores were inserted as scored and are abandoned, or the reverse.
    pub fn with_wrong_status(&self) -> &BTreeSet<Step> {
        &self.changed
    }

    /// Whether the next row may have been saved before this score's checkpoint.
    pub fn may_precede_older_row(&self, score: &Score) -> bool {
        let next = self.saves.range(score.step.next()..).find(|(step, _)| !self.is_abandoned(**step));
        next.is_some_and(|(_, next)| next.wall_hours.zip(score.wall_hours).is_none_or(|(next, own)| next < own))
    }
}
