//! Every decision about rollbacks, without I/O: whether a new score shows one, and which rows it abandons.
//!
//! A row is abandoned if it was saved before the checkpoint of an earlier step. Our checkpoints hold their own times,
//! so those decide. Another trainer's file also gets a new time when it is copied, so it counts only if
//! [`Lineage::detect_rollback`] has found that it began a rollback.

use std::collections::{BTreeMap, BTreeSet};

use super::score::{Score, Status};
use super::tally::agrees_within_rounding;
use crate::units::{Step, WallTime};

/// A checkpoint of a later step than some other.
#[derive(Clone, Copy)]
pub struct LaterFile {
    /// Whether it was written no later than that other.
    pub is_older: bool,
    /// Whether the trainer still has it.
    pub is_present: bool,
    /// Whether it is older, and that other was saved as a trainer saves and not as a copy is made.
    pub is_left_behind: bool,
}

/// Whether a step's file may still be the one that got this score. One that was abandoned and deleted, and is there
/// again, has been trained again.
pub fn may_be_same_save(earlier: &Score) -> bool {
    earlier.status.is_counted() || (earlier.status == Status::Abandoned && earlier.file_version.is_some())
}

/// Whether another trainer's file has other bytes, but its loss shows the same weights.
pub fn is_converted(earlier: &Score, score: &Score) -> bool {
    const SAME_LOSS: f64 = 1e-4;
    let losses = earlier.tally.loss.zip(score.tally.loss);
    let has_same_loss = losses.is_some_and(|(was, now)| (was - now).abs() <= SAME_LOSS * was.abs());
    let [was, now] = [earlier, score].map(|score| score.tally.accuracies()[0]);
    score.train_hours.is_none() && has_same_loss && agrees_within_rounding(was, now, earlier.tally.images)
}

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
struct LatestSaves {
    /// Train hours and wall hours. Both must be later, since either clock can be set back.
    own: Option<(f64, f64)>,
    rollback_hours: Option<f64>,
    rollback_seen_at: Option<WallTime>,
    /// The same, of the rollbacks whose hours are not known.
    untimed_rollback_seen_at: Option<WallTime>,
}

impl LatestSaves {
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
    latest: LatestSaves,
    abandoned: BTreeSet<Step>,
    /// The steps that have joined or left those, or whose stored status is wrong.
    wrong_status: BTreeSet<Step>,
    /// The steps that were saved but got no row. A file that comes late for one of them has been put back.
    gaps: BTreeSet<Step>,
}

impl Lineage {
    /// Sets a new score's `rollback_seen_at`. `earlier` is its step's stored score, if that [`may_be_same_save`].
    /// `later_files` are in step order, and `None` where checkpoints hold their own times.
    pub fn detect_rollback(&self, score: &mut Score, earlier: Option<&Score>, later_files: Option<&[LaterFile]>) {
        let is_same_file = earlier.is_some_and(|earlier| earlier.weights == score.weights);
        // Only a trainer that went back leaves a file that is newer than later steps, with all of those deleted.
        let has_lost_later_steps = later_files.is_some_and(|later| {
            (self.may_precede_older_row(score) || later.first().is_some_and(|next| next.is_older))
                && !later.iter().any(|file| file.is_older && file.is_present)
        });
        match earlier {
            // Copying or converting changes a file's time, so the same weights keep their first hours.
            Some(earlier) if is_same_file || (!has_lost_later_steps && is_converted(earlier, score)) => {
                score.wall_hours = earlier.wall_hours;
                score.train_hours = earlier.train_hours;
                score.rollback_seen_at = earlier.rollback_seen_at;
            }
            Some(_) => score.rollback_seen_at = Some(score.evaluated_at),
            None => {
                let is_rollback =
                    has_lost_later_steps || self.leaves_files_behind(score, later_files.unwrap_or_default());
                score.rollback_seen_at = is_rollback.then_some(score.evaluated_at);
            }
        }
    }

    /// Whether a step without a row was trained after later ones whose files are still there. One file's time may have
    /// any cause, so either those have rows already, or the trainer has gone on from it.
    fn leaves_files_behind(&self, score: &Score, later: &[LaterFile]) -> bool {
        let has_gone_on = later.first().is_some_and(|next| !next.is_older);
        later.iter().any(|file| file.is_left_behind)
            && !self.gaps.contains(&score.step)
            && (has_gone_on || self.may_precede_older_row(score))
    }

    /// Whether a new score shows a rollback that leaves no row standing. The trainer had nothing to resume from then.
    pub fn goes_back_to_the_start(&self, score: &Score, later_files: &[LaterFile]) -> bool {
        let is_ordered = score.wall_hours.is_some() || self.saves.contains_key(&score.step);
        let has_later_row = is_ordered && self.saves.range(score.step.next()..).next().is_some();
        score.rollback_seen_at == Some(score.evaluated_at)
            && self.saves.range(..score.step).next().is_none()
            && (has_later_row || later_files.iter().any(|file| file.is_older))
    }

    /// Inserts a score, and marks it if it is from before a rollback.
    pub fn place(&mut self, score: &mut Score) {
        self.insert(score);
        if self.is_abandoned(score.step) {
            *score = score.clone().with_abandoned(true);
            self.insert(score);
        }
    }

    /// A stored score with the status that it should have. It forgets a file that is gone, for [`may_be_same_save`].
    pub fn corrected(&self, score: Score, has_file: bool) -> Option<Score> {
        let file_version = score.file_version.filter(|_| has_file);
        let is_abandoned = self.is_abandoned(score.step);
        score.has_counts().then(|| Score { file_version, ..score }.with_abandoned(is_abandoned))
    }

    pub fn insert(&mut self, score: &Score) {
        let step = score.step;
        let is_last = self.saves.last_key_value().is_none_or(|(&last, _)| last < step);
        let save = score.has_counts().then(|| Save::of(score));
        if save.is_none() {
            self.gaps.insert(step);
        }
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
            self.wrong_status.remove(&step);
        } else {
            self.wrong_status.insert(step);
        }
    }

    fn append(&mut self, step: Step, save: &Save) {
        if self.latest.abandons(save) {
            self.abandoned.insert(step);
        }
        self.latest.add(save);
    }

    fn work_out_again(&mut self) {
        let were_abandoned = std::mem::take(&mut self.abandoned);
        self.latest = LatestSaves::default();
        for (step, save) in self.saves.clone() {
            self.append(step, &save);
        }
        self.wrong_status = &self.wrong_status ^ &(&were_abandoned ^ &self.abandoned);
    }

    fn is_abandoned(&self, step: Step) -> bool {
        self.abandoned.contains(&step)
    }

    /// The steps whose scores were inserted as scored and are abandoned, or the reverse.
    pub fn with_wrong_status(&self) -> &BTreeSet<Step> {
        &self.wrong_status
    }

    /// Whether the next row may have been saved before this score's checkpoint.
    fn may_precede_older_row(&self, score: &Score) -> bool {
        let next = self.saves.range(score.step.next()..).find(|(step, _)| !self.is_abandoned(**step));
        next.is_some_and(|(_, next)| next.wall_hours.zip(score.wall_hours).is_none_or(|(next, own)| next < own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::conditions::{Conditions, DataId};
    use crate::run::tally::Tally;

    const OLDER_AND_DELETED: LaterFile = LaterFile { is_older: true, is_present: false, is_left_behind: false };
    const OLDER_AND_PRESENT: LaterFile = LaterFile { is_older: true, is_present: true, is_left_behind: false };
    const LEFT_BEHIND: LaterFile = LaterFile { is_left_behind: true, ..OLDER_AND_PRESENT };
    const NEWER: LaterFile = LaterFile { is_older: false, is_present: true, is_left_behind: false };

    /// Another trainer's checkpoint, whose weights and loss are told by `weights`.
    fn theirs(step: u64, hours: f64, weights: u32) -> Score {
        Score {
            step: Step(step),
            epoch: step as f64,
            status: Status::Scored,
            reason: None,
            image_size: crate::config::ImageSize::square(8),
            started_at: None,
            wall_hours: Some(hours),
            train_hours: None,
            evaluated_at: WallTime::from_unix_seconds(3600.0 * hours),
            eval_seconds: 0.0,
            weights: Some(weights.to_string()),
            weight_set: None,
            averaged: Vec::new(),
            engine: None,
            dtype: None,
            tf32: false,
            tta: Default::default(),
            file_version: Some(1),
            predictions_saved: false,
            rollback_seen_at: None,
            trainer_top1: None,
            trainer_metrics: Default::default(),
            logits_folder: None,
            ends_run: false,
            basis: None,
            check: None,
            unconfirmed: false,
            superseded: false,
            conditions: Conditions {
                run_id: "run".into(),
                data: DataId::Command { data_dir: "".into() },
                method: None,
            },
            tally: Tally::of_counts(100, [50, 50], Some(weights.into())),
        }
    }

    fn ours(step: u64, hours: f64, weights: u32) -> Score {
        Score { train_hours: Some(hours), ..theirs(step, hours, weights) }
    }

    fn untimed(step: u64, hours: f64, weights: u32) -> Score {
        Score { wall_hours: None, ..theirs(step, hours, weights) }
    }

    /// Steps 10, 20 and 30 were saved at hours 1, 2 and 3. Returns the steps that `new` abandons, and its hours.
    fn after(kind: fn(u64, f64, u32) -> Score, mut new: Score, later: Option<&[LaterFile]>) -> (Vec<u64>, Option<f64>) {
        let stored = [kind(10, 1.0, 1), kind(20, 2.0, 2), kind(30, 3.0, 3)];
        let mut lineage = Lineage::default();
        stored.iter().for_each(|score| lineage.insert(score));
        let earlier = stored.iter().find(|score| score.step == new.step);
        lineage.detect_rollback(&mut new, earlier, later);
        lineage.place(&mut new);
        (lineage.with_wrong_status().iter().map(|step| step.0).collect(), new.wall_hours)
    }

    #[test]
    fn another_trainers_new_file_is_a_rollback_or_a_copy() {
        let converted = Score { weights: Some("other bytes".into()), ..theirs(20, 5.0, 2) };
        for (case, new, later, abandoned, hours) in [
            ("the next step", theirs(40, 5.0, 4), &[][..], &[][..], 5.0),
            ("a step that is scored late", theirs(15, 1.5, 9), &[NEWER, NEWER], &[], 1.5),
            ("a late copy of a step without a row", theirs(15, 5.0, 9), &[OLDER_AND_PRESENT; 2], &[], 5.0),
            (
                "the same, with one later file left",
                theirs(15, 5.0, 9),
                &[OLDER_AND_DELETED, OLDER_AND_PRESENT],
                &[],
                5.0,
            ),
            ("a new step, saved as a trainer saves", theirs(15, 5.0, 9), &[LEFT_BEHIND; 2], &[20, 30], 5.0),
            ("a new step, with the later ones deleted", theirs(15, 5.0, 9), &[OLDER_AND_DELETED; 2], &[20, 30], 5.0),
            ("the same, where only their rows are known", theirs(15, 5.0, 9), &[], &[20, 30], 5.0),
            ("other weights, beside the later files", theirs(20, 5.0, 9), &[OLDER_AND_PRESENT], &[30], 5.0),
            ("the same bytes", theirs(20, 5.0, 2), &[OLDER_AND_PRESENT], &[], 2.0),
            ("the same bytes, with the later ones deleted", theirs(20, 5.0, 2), &[OLDER_AND_DELETED], &[], 2.0),
            ("the same loss", converted.clone(), &[OLDER_AND_PRESENT], &[], 2.0),
            ("the same loss, with the later ones deleted", converted, &[OLDER_AND_DELETED], &[30], 5.0),
        ] {
            assert_eq!(after(theirs, new, Some(later)), (abandoned.to_vec(), Some(hours)), "{case}");
        }
    }

    #[test]
    fn our_own_times_decide_alone() {
        for (case, new, abandoned) in [
            ("a step that is scored late", ours(15, 1.5, 9), &[][..]),
            ("a new step after later ones", ours(15, 5.0, 9), &[20, 30]),
            (
                "the same, with the calendar's clock set forward",
                Score { wall_hours: Some(5.0), ..ours(15, 1.5, 9) },
                &[],
            ),
            ("other bytes with the same loss", Score { weights: None, ..ours(20, 5.0, 2) }, &[30]),
        ] {
            assert_eq!(after(ours, new, None).0, abandoned, "{case}");
        }
    }

    #[test]
    fn without_hours_the_order_of_scoring_decides() {
        assert_eq!(after(untimed, untimed(20, 5.0, 9), Some(&[OLDER_AND_PRESENT])).0, [30]);
        assert_eq!(after(untimed, untimed(15, 5.0, 9), Some(&[OLDER_AND_PRESENT; 2])).0, [0; 0]);
    }

    #[test]
    fn a_row_is_abandoned_and_restored_with_the_save_before_it() {
        let mut lineage = Lineage::default();
        lineage.insert(&ours(10, 5.0, 9));
        let mut late = ours(20, 2.0, 2);
        lineage.place(&mut late);
        assert!(late.status == Status::Abandoned && lineage.with_wrong_status().is_empty());
        // Once its file is gone, a file of its step is a new save.
        let may_be_same = |has_file| may_be_same_save(&lineage.corrected(late.clone(), has_file).unwrap());
        assert_eq!([may_be_same(true), may_be_same(false)], [true, false]);

        lineage.insert(&ours(10, 1.0, 1));
        assert_eq!(Vec::from_iter(lineage.with_wrong_status()), [&Step(20)]);
        assert_eq!(lineage.corrected(late, true), Some(ours(20, 2.0, 2)));
    }
}
