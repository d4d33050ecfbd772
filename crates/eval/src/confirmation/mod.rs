//! Whether a score of another trainer's checkpoint gets a row.
//!
//! | Module | Job |
//! |---|---|
//! | `agreement`, `readings` | compare one score with the trainer's own numbers |
//! | `label_order` | looks for a better pairing of outputs and classes |
//! | `multi_label` | does both where an image may have several labels |
//! | `judge` | weighs those over the whole run, with what `resolve` has left in doubt |
//! | `search` | tries the usual kinds of preprocessing against the trainer's numbers |
//! | `advice` | says why a score is unconfirmed, and what confirms it |

mod advice;
mod agreement;
mod judge;
mod label_order;
mod multi_label;
mod readings;
mod search;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::mem::{Discriminant, discriminant};

use dawnwatch_core::config::known_epoch;
use dawnwatch_core::run::check::Check;
use dawnwatch_core::run::private::without_folders;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Answers;
use dawnwatch_runs::resolve::spec::Checks;
use dawnwatch_runs::trainers::interface::{ReportedAccuracy, TrainerMetrics};

pub use judge::Outlook;
use judge::{Cause, Judge, Subject};
pub use search::{Search, Trials};

/// One pass over the validation images, and what it is to be compared with.
pub struct Pass<'a> {
    pub tally: &'a Tally,
    /// Empty with `--eval_command`.
    pub answers: &'a Answers,
    pub class_names: &'a [String],
    pub reported: Option<ReportedAccuracy>,
    pub trainer_metrics: &'a TrainerMetrics,
}

pub struct Confirmation {
    checks: Checks,
    judge: Judge,
    /// The classes in the order that scored far better, when one last did.
    better_order: Option<Vec<String>>,
    explained: HashSet<Discriminant<Cause>>,
    has_looked_ahead: bool,
}

impl Confirmation {
    pub fn new(checks: Checks) -> Self {
        Self {
            judge: Judge::new(&checks),
            checks,
            better_order: None,
            explained: HashSet::new(),
            has_looked_ahead: false,
        }
    }

    /// For one checkpoint without a run: why its score is unconfirmed, if it is.
    pub fn of_one(checks: Checks, pass: &Pass) -> Option<String> {
        let mut confirmation = Self::new(checks);
        let subject = confirmation.subject(pass, None);
        confirmation.judge.insert(Step(0), subject, true);
        confirmation.last_cause().map(|cause| confirmation.advice(cause))
    }

    pub fn is_comparable(&self) -> bool {
        self.checks.is_comparable
    }

    /// `None` where there is nothing to check, as for our own trainer's run.
    pub fn check(&mut self, pass: &Pass) -> Option<Check> {
        let Pass { tally, answers, class_names, .. } = *pass;
        let is_single_label = tally.problem().is_single_label();
        let trainer = match pass.reported {
            _ if !self.checks.is_comparable || tally.partial => None,
            reported if is_single_label => reported.map(|it| agreement::compare(tally, &answers.predictions, it)),
            _ => multi_label::compare(&tally.metrics, pass.trainer_metrics, self.checks.has_trainers_inputs),
        };
        let mut check = Check { trainer, ..Check::default() };
        if self.checks.label_order.is_none() {
            return check.trainer.is_some().then_some(check);
        }
        let (label_order, better) = match is_single_label {
            true => label_order::examine(&answers.predictions, class_names),
            false => multi_label::examine_order(answers, class_names),
        };
        check.label_order = label_order;
        self.better_order = better.or(self.better_order.take());
        Some(check)
    }

    /// Told of each score. Only one that `is_current`, and so made in the way that new ones are, is evidence.
    pub fn insert(&mut self, score: &Score, is_current: bool) {
        if is_current && score.status.is_counted() {
            let subject = Subject::new(
                score.check.unwrap_or_default(),
                &score.tally,
                score.trainer_top1,
                known_epoch(score.epoch),
            );
            self.judge.insert(score.step, subject, score.status == Status::Unconfirmed);
        } else {
            self.judge.remove(score.step);
        }
    }

    /// Whether a look at a later checkpoint could still withhold a first row.
    pub fn wants_a_look_ahead(&self) -> bool {
        self.checks.doubts.is_empty() && self.checks.label_order.is_some() && !self.has_looked_ahead
    }

    /// Counts a pass over a checkpoint whose turn has not come, if there is one, until that has a score of its own.
    pub fn look_ahead(&mut self, step: Step, epoch: f64, pass: Option<Pass>) {
        self.has_looked_ahead = true;
        if let Some(pass) = pass {
            let subject = self.subject(&pass, known_epoch(epoch));
            self.judge.insert(step, subject, false);
        }
    }

    fn subject(&mut self, pass: &Pass, epoch: Option<f64>) -> Subject {
        Subject::new(self.check(pass).unwrap_or_default(), pass.tally, pass.reported.map(|it| it.top1), epoch)
    }

    /// Gives a new score its status. Returns the earlier steps that it confirms, whose rows are to come before its own.
    pub fn judge_new(&mut self, score: &mut Score, outlook: Outlook) -> Vec<Step> {
        self.insert(score, true);
        let cause = self.judge.cause_of(score.step, outlook);
        *score = score.clone().with_doubt(cause.map(|cause| without_folders(&self.advice(cause))));
        let mut confirmed = self.confirmed(outlook);
        confirmed.retain(|&step| step < score.step);
        // Until it is stored, its step may have an older score, which it says nothing of.
        self.judge.remove(score.step);
        confirmed
    }

    /// The unconfirmed scores that have been confirmed since.
    pub fn confirmed(&self, outlook: Outlook) -> Vec<Step> {
        self.judge.causes(outlook).filter(|(_, cause)| cause.is_none()).map(|(step, _)| step).collect()
    }

    /// Logs each kind of cause once.
    pub fn explain(&mut self, outlook: Outlook) {
        for cause in self.judge.causes(outlook).filter_map(|(_, cause)| cause) {
            if cause != Cause::Waiting && self.explained.insert(discriminant(&cause)) {
                log::warn!("no row yet. {}", self.advice(cause));
            }
        }
    }

    /// What to do about the last unconfirmed score, once no more will come.
    pub fn last_advice(&self) -> String {
        match self.last_cause() {
            Some(cause) => self.advice(cause),
            None => "They were made in another way than this evaluation's, and their checkpoints are gone.".to_owned(),
        }
    }

    fn last_cause(&self) -> Option<Cause> {
        self.judge.causes(Outlook::Ending).filter_map(|(_, cause)| cause).last()
    }

    fn advice(&self, cause: Cause) -> String {
        advice::of(cause, &self.checks, self.better_order.as_deref())
    }
}
