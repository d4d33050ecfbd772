//! Trying candidates for a preprocessing against the numbers that the trainer reports, as its checkpoints arrive.
//!
//! One is taken only because it reproduces those numbers, never because it scores higher.

use std::collections::{BTreeMap, HashMap};

use dawnwatch_core::config::{ImageSize, InputShape};
use dawnwatch_core::run::check::{Agreement, Comparison};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Answers;
use dawnwatch_runs::evidence::Match;
use dawnwatch_runs::resolve::spec::Candidate;
use dawnwatch_runs::trainers::interface::ReportedAccuracy;

use super::agreement;
use super::judge::TELLING_ODDS;
use crate::classifier::Classifier;
use crate::engines::{Model, Planner};
use crate::scoring::Validation;

/// With more images than twice this, a candidate is first tried on this many.
const SAMPLE_IMAGES: usize = 1000;
/// A sample this many standard errors from the trainer's accuracy rules a candidate out.
const SAMPLE_ERRORS: f64 = 4.0;
/// A match is sought on this many checkpoints at first, if there are so many. More are added while it is in doubt.
const FIRST_CHECKPOINTS: usize = 3;
/// Checkpoints that have learnt little rule out few candidates, so they cost much.
const MOST_NEAR_CHANCE: usize = 3;
/// Each change makes a candidate this much less likely to be the trainer's.
const ODDS_OF_A_CHANGE: f64 = 2.0;
/// The best must be this much likelier than any other that would give other rows.
const LEAD: f64 = 3.0;

/// Scores checkpoints in other ways than the run's.
pub struct Trials<'a> {
    /// Opens a checkpoint, and says what size it is scored at, unless that is the run's.
    pub open: &'a mut dyn FnMut(Step) -> Option<(Model, Option<ImageSize>)>,
    pub validation: &'a Validation,
    pub planner: Planner,
    /// As they are made, by checkpoint and by the candidate's size.
    pub classifiers: HashMap<(Step, ImageSize), Option<SizedClassifier>>,
}

/// With the size that it takes.
type SizedClassifier = (Box<dyn Classifier>, ImageSize);

#[derive(Clone, Copy)]
enum Trial {
    /// With our top-1 and top-5.
    Agrees(Comparison, [u64; 2]),
    Differs,
}

pub struct Search {
    candidates: Vec<Candidate>,
    /// Whether the first stands until another is sure, because the run records it.
    is_first_recorded: bool,
    /// In the order in which they were taken up.
    checkpoints: Vec<(Step, ReportedAccuracy)>,
    /// For each candidate, by the checkpoint's place in that order.
    trials: Vec<BTreeMap<usize, Trial>>,
    has_announced: bool,
}

fn is_near_chance(top1: f64, classes: usize) -> bool {
    let chance = 100.0 / classes.max(1) as f64;
    top1 < chance + 0.1 * (100.0 - chance)
}

impl Trials<'_> {
    /// `None` if the checkpoint cannot be opened. A failure is left for the scoring itself to report.
    fn run(&mut self, candidate: Candidate, step: Step, reported: ReportedAccuracy) -> Option<Trial> {
        if !self.classifiers.contains_key(&(step, candidate.size)) {
            let (model, own_size) = (self.open)(step)?;
            let size = own_size.unwrap_or(candidate.size);
            let classifier = model.into_classifier(&mut self.planner, InputShape::rgb(size)).ok();
            self.classifiers.insert((step, candidate.size), classifier.map(|classifier| (classifier, size)));
        }
        let pass = |most_images| -> Option<(Tally, Answers)> {
            let (classifier, size) = self.classifiers[&(step, candidate.size)].as_ref()?;
            self.validation.trial(candidate.preprocessing, most_images).score(&**classifier, *size, &|_| {}).ok()
        };
        let top1 = reported.top1;
        let allowed =
            SAMPLE_ERRORS * (top1 * (100.0 - top1) / SAMPLE_IMAGES as f64).sqrt() + 100.0 / SAMPLE_IMAGES as f64;
        let is_near = |(sample, _): (Tally, _)| (sample.accuracies()[0] - top1).abs() <= allowed;
        let is_worth_it = self.validation.images.len() <= 2 * SAMPLE_IMAGES || pass(SAMPLE_IMAGES).is_some_and(is_near);
        let Some((tally, answers)) = is_worth_it.then(|| pass(usize::MAX)).flatten() else {
            return Some(Trial::Differs);
        };
        Some(match agreement::compare(&tally, &answers.predictions, reported) {
            Comparison { accuracy: Agreement::Different, .. } => Trial::Differs,
            comparison => Trial::Agrees(comparison, tally.correct()),
        })
    }
}

impl Search {
    /// After this many, the search ends.
    pub const MOST_CHECKPOINTS: usize = 12;

    pub fn new(candidates: Vec<Candidate>, is_first_recorded: bool) -> Self {
        let trials = vec![BTreeMap::new(); candidates.len()];
        Self { candidates, is_first_recorded, checkpoints: Vec::new(), trials, has_announced: false }
    }

    /// Whether more checkpoints can still make a match sure.
    pub fn is_open(&self) -> bool {
        self.checkpoints.len() < Self::MOST_CHECKPOINTS && self.survivors().next().is_some()
    }

    /// Takes up those of the `validated` checkpoints, which are in step order, that are new and needed.
    pub fn advance(&mut self, validated: &[(Step, ReportedAccuracy)], trials: &mut Trials) -> Option<Match> {
        let classes = trials.validation.class_names.len();
        // The latest have learnt most, and so rule out most.
        let mut new = validated.iter().rev().copied();
        loop {
            let known = self.checkpoints.len();
            while self.checkpoints.len() < FIRST_CHECKPOINTS.max(known + 1)
                && let Some(checkpoint) = new.find(|&(_, reported)| self.is_worth_trying(reported, classes))
            {
                self.checkpoints.push(checkpoint);
            }
            if self.checkpoints.len() == known {
                return self.best();
            }
            let found = self.try_candidates(trials);
            trials.classifiers.clear();
            if found.is_some_and(|found| found.is_sure) || !self.is_open() {
                return found;
            }
        }
    }

    /// The same numbers again are no new evidence.
    fn is_worth_trying(&self, reported: ReportedAccuracy, classes: usize) -> bool {
        let earlier = || self.checkpoints.iter().map(|&(_, reported)| reported);
        let near_chance = earlier().filter(|it| is_near_chance(it.top1, classes)).count();
        earlier().all(|it| it != reported)
            && (near_chance < MOST_NEAR_CHANCE || !is_near_chance(reported.top1, classes))
    }

    fn try_candidates(&mut self, trials: &mut Trials) -> Option<Match> {
        for index in 0..self.candidates.len() {
            if index == 1 && !std::mem::replace(&mut self.has_announced, true) {
                log::info!("trying the usual kinds of preprocessing, to find the one that gives the trainer's numbers");
            }
            for (place, &(step, reported)) in self.checkpoints.iter().enumerate() {
                if self.survives(index) && !self.trials[index].contains_key(&place) {
                    self.trials[index].extend(trials.run(self.candidates[index], step, reported).map(|it| (place, it)));
                }
            }
            let has_loss = |wanted| move |it: Comparison| it.loss == Some(wanted);
            // No other candidate can do better than the very same losses.
            let is_exact = self.comparisons(index).all(has_loss(Agreement::Same));
            let is_as_recorded =
                index == 0 && self.is_first_recorded && !self.comparisons(0).any(has_loss(Agreement::Different));
            if self.survives(index) && ((is_exact && self.is_telling(index)) || is_as_recorded) {
                return Some(self.found(index, self.is_telling(index)));
            }
        }
        self.best()
    }

    fn best(&self) -> Option<Match> {
        let weighed = |index: usize| self.odds(index) * ODDS_OF_A_CHANGE.powi(self.candidates[index].changes as i32);
        let tried = || self.survivors().filter(|&index| !self.trials[index].is_empty());
        let best = tried().min_by(|&a, &b| weighed(a).total_cmp(&weighed(b)))?;
        let is_beaten = |other: usize| weighed(other) >= LEAD * weighed(best) || self.hits(other).eq(self.hits(best));
        match self.is_telling(best) && tried().all(is_beaten) {
            false if self.is_first_recorded => self.survives(0).then(|| self.found(0, false)),
            is_sure => Some(self.found(best, is_sure)),
        }
    }

    /// Whether chance cannot explain its agreement, given how many were tried that are as usual.
    fn is_telling(&self, index: usize) -> bool {
        let as_usual = self.candidates.iter().filter(|it| it.changes <= self.candidates[index].changes).count();
        let losses: Vec<_> = self.comparisons(index).filter_map(|comparison| comparison.loss).collect();
        let other_losses = losses.iter().filter(|&&loss| loss == Agreement::Different).count();
        self.odds(index) * as_usual as f64 <= TELLING_ODDS && (losses.is_empty() || 2 * other_losses < losses.len())
    }

    fn found(&self, index: usize, is_sure: bool) -> Match {
        let Candidate { preprocessing, size, .. } = self.candidates[index];
        Match { preprocessing, size, is_sure }
    }

    fn survives(&self, index: usize) -> bool {
        !self.trials[index].values().any(|trial| matches!(trial, Trial::Differs))
    }

    fn survivors(&self) -> impl Iterator<Item = usize> {
        (0..self.candidates.len()).filter(|&index| self.survives(index))
    }

    fn agreeing(&self, index: usize) -> impl Iterator<Item = (Comparison, [u64; 2])> {
        self.trials[index].values().filter_map(|trial| match *trial {
            Trial::Agrees(comparison, hits) => Some((comparison, hits)),
            Trial::Differs => None,
        })
    }

    fn comparisons(&self, index: usize) -> impl Iterator<Item = Comparison> {
        self.agreeing(index).map(|(comparison, _)| comparison)
    }

    fn hits(&self, index: usize) -> impl Iterator<Item = [u64; 2]> {
        self.agreeing(index).map(|(_, hits)| hits)
    }

    fn odds(&self, index: usize) -> f64 {
        self.comparisons(index).map(|comparison| comparison.odds).product()
    }
}
