//! Trying candidates for a preprocessing against the accuracy that the trainer reports.
//!
//! One is taken only because it reproduces the trainer's numbers, never because it scores higher.

use std::collections::HashMap;

use dawnwatch_core::config::ImageSize;
use dawnwatch_core::run::score::Tally;
use dawnwatch_runs::resolve::Candidate;
use dawnwatch_runs::trainers::interface::ReportedAccuracy;

use crate::classifier::Classifier;
use crate::engines::{Model, Planner};
use crate::scoring::Validation;

/// With more images than twice this, a candidate is first tried on this many.
const SAMPLE_IMAGES: usize = 1000;
/// A sample this many standard errors from the trainer's accuracy rules a candidate out.
const SAMPLE_ERRORS: f64 = 4.0;
/// As shares of the trainer's loss. JPEG decoders differ by about the first, and filters by more than the second.
const SAME_LOSS: f64 = 0.001;
const SIMILAR_LOSS: f64 = 0.005;
/// Without a loss, an accuracy under this many times chance confirms nothing: a network that has learnt little
/// gives it however the images are prepared.
const TELLING_ACCURACY: f64 = 1.5;

pub struct Matcher<'a> {
    /// For each checkpoint that is tried.
    pub reported: Vec<&'a ReportedAccuracy>,
    /// Opens one of those, if it can be opened.
    pub open: &'a dyn Fn(usize) -> Option<Model>,
    pub validation: &'a Validation,
    pub planner: Planner,
    /// By checkpoint and size, as they are made.
    pub classifiers: HashMap<(usize, ImageSize), Option<Box<dyn Classifier>>>,
}

/// How near a candidate comes to the trainer's numbers.
#[derive(Clone, Copy)]
struct Fit {
    images_off: f64,
    /// As a share of the trainer's loss.
    loss_off: Option<f64>,
    is_telling: bool,
}

impl Fit {
    /// Lower is better. A loss that agrees says far more than a count, which many candidates hit by chance.
    fn rank(&self, changes: usize) -> (bool, f64) {
        match self.loss_off.filter(|&off| off < SIMILAR_LOSS) {
            Some(off) => (false, off),
            None => (true, self.images_off.round() + changes as f64),
        }
    }
}

impl Matcher<'_> {
    /// The best of those that reproduce every checkpoint's accuracy.
    pub fn find(mut self, candidates: &[Candidate]) -> Option<Candidate> {
        let has_loss = self.reported.first()?.loss.is_some();
        let mut best: Option<((bool, f64), Fit, Candidate)> = None;
        for (index, &candidate @ Candidate { changes, .. }) in candidates.iter().enumerate() {
            let is_settled = best.as_ref().is_some_and(|&((is_by_count, off), ..)| match is_by_count {
                true => !has_loss && off <= changes as f64,
                false => off < SAME_LOSS,
            });
            if is_settled {
                break;
            }
            if index == 1 {
                log::info!(
                    "trying the usual kinds of preprocessing, to find the one that gives the trainer's accuracy"
                );
            }
            let Some(fit) = self.fit(candidate) else { continue };
            let rank = fit.rank(changes);
            if best.as_ref().is_none_or(|(best_rank, ..)| rank < *best_rank) {
                best = Some((rank, fit, candidate));
            }
        }
        let ((is_by_count, _), fit, chosen) = best?;
        (fit.is_telling || !is_by_count).then_some(chosen)
    }

    /// `None` if it misses any checkpoint's accuracy.
    fn fit(&mut self, candidate: Candidate) -> Option<Fit> {
        let mut fit = Fit { images_off: 0.0, loss_off: Some(0.0), is_telling: false };
        for index in 0..self.reported.len() {
            let ReportedAccuracy { top1, loss, .. } = *self.reported[index];
            if self.validation.images.len() > 2 * SAMPLE_IMAGES {
                let [sampled, _] = self.count(index, candidate, SAMPLE_IMAGES)?.accuracies();
                let standard_error = (top1 * (100.0 - top1) / SAMPLE_IMAGES as f64).sqrt();
                if (sampled - top1).abs() > SAMPLE_ERRORS * standard_error + 100.0 / SAMPLE_IMAGES as f64 {
                    return None;
                }
            }
            let tally = self.count(index, candidate, usize::MAX).filter(|tally| tally.agrees_with(top1))?;
            let loss_off = loss.zip(tally.loss).map(|(theirs, ours)| (ours / theirs - 1.0).abs());
            let chance = 100.0 / self.validation.class_names.len().max(1) as f64;
            fit.images_off += tally.images_from(top1);
            fit.loss_off = fit.loss_off.zip(loss_off).map(|(worst, off)| worst.max(off));
            fit.is_telling |= top1 > TELLING_ACCURACY * chance;
        }
        Some(fit)
    }

    /// A failure is left for the scoring itself to report.
    fn count(&mut self, checkpoint: usize, candidate: Candidate, most_images: usize) -> Option<Tally> {
        let size = candidate.size;
        let classifier = self
            .classifiers
            .entry((checkpoint, size))
            .or_insert_with(|| (self.open)(checkpoint)?.into_classifier(&mut self.planner, size).ok());
        let scored =
            self.validation.trial(candidate.preprocessing, most_images).score(classifier.as_deref()?, size, &|_| {});
        scored.ok().map(|(tally, _predictions)| tally)
    }
}
