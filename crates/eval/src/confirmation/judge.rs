//! Which scores are confirmed, given all the scores of the run so far. It does no I/O.
//!
//! One row may agree with the trainer by chance, so the run's other rows count too. A row that has been confirmed stays so.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::run::check::{Agreement, Check, LabelOrder};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::units::Step;
use dawnwatch_runs::resolve::spec::Checks;

use super::agreement::NEGLIGIBLE;

/// At odds like these, the trainer's numbers have shown that the run is scored in its way.
pub const TELLING_ODDS: f64 = 1e-3;
/// Worse odds than these speak against a row that is not exactly the trainer's.
const ADVERSE_ODDS: f64 = 3.0;
/// In points. A larger difference is not put down to near ties on the user's word alone.
const MINOR: f64 = 0.5;
/// Contradictions are taken for single accidents only while so many rows agree for each.
const AGREEING_PER_CONTRADICTION: usize = 4;
/// A row that later ones may put in doubt waits until the run has this many scores.
const SCORES_WAITED_FOR: usize = 3;

/// Whether more scores are to come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outlook {
    /// Other checkpoints are waiting.
    Busy,
    /// The trainer may save more.
    Idle,
    Ending,
}

/// Why a score is unconfirmed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// `resolve` has doubts.
    Doubts {
        has_other_loss: bool,
    },
    /// The trainer's own number differs, for this score or for another that was made in the same way.
    Contradiction(Subject),
    /// The trainer's number differs by what 16 bits may explain, but so may a slightly wrong preprocessing.
    Inexact(Subject),
    LabelOrder,
    /// Later scores are to say more.
    Waiting,
}

/// What is known of one score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subject {
    pub check: Check,
    /// `None` in a multi-label run, as is the trainer's.
    pub top1: Option<f64>,
    pub trainer_top1: Option<f64>,
    pub epoch: Option<f64>,
    pub images: u64,
}

impl Subject {
    pub fn new(check: Check, tally: &Tally, trainer_top1: Option<f64>, epoch: Option<f64>) -> Self {
        let top1 = tally.top1_correct.map(|_| tally.accuracies()[0]);
        Self { check, top1, trainer_top1: top1.and(trainer_top1), epoch, images: tally.images }
    }

    pub fn has_other_loss(&self) -> bool {
        self.check.trainer.is_some_and(|comparison| comparison.loss == Some(Agreement::Different))
    }

    /// The difference that only near ties or padding explain, in points.
    fn points_off(&self) -> f64 {
        let theirs = self.trainer_top1.filter(|_| self.check.accuracy() == Some(Agreement::Close));
        theirs.zip(self.top1).map_or(0.0, |(theirs, ours)| (theirs - ours).abs())
    }
}

/// What the scores say together.
struct Summary {
    /// Of the rows that agree.
    odds: f64,
    /// The first contradiction, unless enough other rows agree.
    contradiction: Option<Subject>,
    /// The first row that differs by more than is put down to near ties, while the numbers are not telling.
    implausible: Option<Subject>,
    /// What the last score that shows either says.
    label_order: LabelOrder,
}

pub struct Judge {
    has_doubts: bool,
    is_recorded: bool,
    subjects: BTreeMap<Step, Subject>,
    unconfirmed: BTreeSet<Step>,
}

impl Judge {
    pub fn new(checks: &Checks) -> Self {
        Self {
            has_doubts: !checks.doubts.is_empty(),
            is_recorded: checks.is_recorded,
            subjects: BTreeMap::new(),
            unconfirmed: BTreeSet::new(),
        }
    }

    pub fn insert(&mut self, step: Step, subject: Subject, is_unconfirmed: bool) {
        self.remove(step);
        self.subjects.insert(step, subject);
        self.unconfirmed.extend(is_unconfirmed.then_some(step));
    }

    pub fn remove(&mut self, step: Step) {
        self.subjects.remove(&step);
        self.unconfirmed.remove(&step);
    }

    /// For each score that has not been confirmed yet. `None` confirms it.
    pub fn causes(&self, outlook: Outlook) -> impl Iterator<Item = (Step, Option<Cause>)> {
        let summary = (!self.unconfirmed.is_empty()).then(|| self.summary());
        self.unconfirmed
            .iter()
            .filter_map(move |step| Some((*step, self.cause(&self.subjects[step], summary.as_ref()?, outlook))))
    }

    pub fn cause_of(&self, step: Step, outlook: Outlook) -> Option<Cause> {
        self.cause(self.subjects.get(&step)?, &self.summary(), outlook)
    }

    fn summary(&self) -> Summary {
        let compared = self.subjects.values().filter_map(|subject| Some((subject, subject.check.trainer?)));
        let (differing, agreeing): (Vec<_>, Vec<_>) = compared.partition(|(_, it)| it.accuracy == Agreement::Different);
        let odds = agreeing.iter().map(|(_, comparison)| comparison.odds.ln()).sum::<f64>().exp();
        let is_outweighed = odds <= TELLING_ODDS && agreeing.len() >= AGREEING_PER_CONTRADICTION * differing.len();
        let mut orders = self.subjects.values().map(|subject| subject.check.label_order);
        let is_plausible = |it: &Subject| (self.is_recorded && !it.has_other_loss()) || it.points_off() <= MINOR;
        Summary {
            odds,
            implausible: self.subjects.values().copied().find(|subject| !is_plausible(subject)),
            contradiction: differing.first().map(|&(subject, _)| *subject).filter(|_| !is_outweighed),
            label_order: orders.rfind(|&order| order != LabelOrder::Unclear).unwrap_or_default(),
        }
    }

    fn cause(&self, subject: &Subject, summary: &Summary, outlook: Outlook) -> Option<Cause> {
        let accuracy = subject.check.accuracy();
        let is_telling = summary.odds <= TELLING_ODDS && summary.contradiction.is_none();
        // An untrained network may get the classes backwards, and the trainer's own number then shows it too.
        let is_as_the_trainer_found =
            is_telling || (accuracy == Some(Agreement::Same) && summary.contradiction.is_none());
        if summary.label_order == LabelOrder::Other && !is_as_the_trainer_found {
            return Some(Cause::LabelOrder);
        }
        let own = (accuracy == Some(Agreement::Different)).then_some(*subject);
        if let Some(contradiction) = own.or(summary.contradiction) {
            return Some(Cause::Contradiction(contradiction));
        }
        if self.has_doubts {
            return Some(Cause::Doubts { has_other_loss: subject.has_other_loss() });
        }
        if is_telling {
            return None;
        }
        let is_early = self.subjects.len() < SCORES_WAITED_FOR;
        let is_inexact = subject.points_off() > NEGLIGIBLE;
        match outlook {
            Outlook::Busy if is_early && accuracy.is_some() => Some(Cause::Waiting),
            Outlook::Idle if is_early && (is_inexact || subject.has_other_loss()) => Some(Cause::Waiting),
            _ if is_inexact && (summary.implausible.is_some() || summary.odds > ADVERSE_ODDS) => {
                Some(Cause::Inexact(*subject))
            }
            _ if accuracy.is_none() => summary.implausible.map(Cause::Inexact),
            _ => None,
        }
    }
}
