//! AUROC and average precision, with each class against the rest.
//!
//! Only a class's own images are sorted. Each other image is then placed among those, which also tells what leaving it
//! out would change.

use std::ops::Range;

use rayon::prelude::*;

use crate::answers::Answers;
use crate::interval::Measured;

/// A cache line of logits.
const CLASSES_AT_ONCE: usize = 16;
/// The classes are divided in the same way on any number of cores, so that the sums are too.
const SHARES: usize = 8;

pub struct Rankings {
    pub auroc: Option<Measured>,
    pub average_precision: Option<Measured>,
}

/// One class's value, and its value without each image. An image's place is the number of the class's different scores
/// that are above its own.
struct OfClass {
    value: f64,
    /// By place. `None` if the class would be left without a value.
    without_positive: Option<Vec<f64>>,
    /// By twice the place, plus one if it ties with the score there.
    without_negative: Option<Vec<f64>>,
}

/// How a class's images and the others fall.
struct Standings {
    /// By place.
    positives: Vec<f64>,
    /// As in [`OfClass::without_negative`].
    negatives: Vec<f64>,
}

impl Standings {
    fn auroc(&self) -> Option<OfClass> {
        let [positives, negatives] = [&self.positives, &self.negatives].map(|counts| counts.iter().sum::<f64>());
        // For each standing, the pairs that an image there is on the right side of.
        let (mut of_positive, mut of_negative) = (Vec::new(), Vec::new());
        let (mut positives_above, mut negatives_below) = (0.0, negatives);
        for (&count, &[between, tied]) in self.positives.iter().zip(self.negatives.as_chunks().0) {
            negatives_below -= between + tied;
            of_positive.push(negatives_below + tied / 2.0);
            of_negative.extend([positives_above, positives_above + count / 2.0]);
            positives_above += count;
        }
        of_negative.push(positives);
        let right: f64 = of_positive.iter().zip(&self.positives).map(|(pairs, count)| pairs * count).sum();
        let without =
            |own: Vec<f64>, pairs: f64| (pairs > 0.0).then(|| own.iter().map(|it| (right - it) / pairs).collect());
        (positives * negatives > 0.0).then(|| OfClass {
            value: right / (positives * negatives),
            without_positive: without(of_positive, (positives - 1.0) * negatives),
            without_negative: without(of_negative, positives * (negatives - 1.0)),
        })
    }

    fn average_precision(&self) -> Option<OfClass> {
        // For each place: its positives, and the positives and all the images down to there.
        let mut steps = Vec::with_capacity(self.positives.len());
        let (mut found, mut seen) = (0.0, 0.0);
        for (&count, &[between, tied]) in self.positives.iter().zip(self.negatives.as_chunks().0) {
            (found, seen) = (found + count, seen + count + between + tied);
            steps.push((count, found, seen));
        }
        let positives = found;
        let total: f64 = steps.iter().map(|(count, found, seen)| count * found / seen).sum();
        let (mut without_positive, mut without_negative) = (Vec::new(), vec![total / positives]);
        // What the places from here down gain if a positive or a negative above them goes.
        let (mut by_positive, mut by_negative) = (0.0, 0.0);
        for &(count, found, seen) in steps.iter().rev() {
            let others = f64::max(seen - 1.0, 1.0);
            by_positive += count * ((found - 1.0) / others - found / seen);
            by_negative += count * (found / others - found / seen);
            without_positive.push((total + by_positive - (found - 1.0) / others) / (positives - 1.0));
            without_negative.extend([(total + by_negative) / positives; 2]);
        }
        without_positive.reverse();
        without_negative.reverse();
        (positives > 0.0).then(|| OfClass {
            value: total / positives,
            without_positive: (positives > 1.0).then_some(without_positive),
            without_negative: Some(without_negative),
        })
    }
}

/// The sum of a value over classes, and what leaving each image out does to it.
#[derive(Clone)]
struct Total {
    sum: f64,
    classes: f64,
    changes: Vec<f64>,
    classes_lost: Vec<f64>,
}

impl Total {
    fn new(images: usize) -> Self {
        Self { sum: 0.0, classes: 0.0, changes: vec![0.0; images], classes_lost: vec![0.0; images] }
    }

    /// `standings` are each image's, as for a negative.
    fn add(&mut self, class: Option<OfClass>, standings: &[u32], is_positive: &[bool]) {
        let Some(OfClass { value, without_positive, without_negative }) = class else { return };
        (self.sum, self.classes) = (self.sum + value, self.classes + 1.0);
        for (image, (&standing, &is_positive)) in standings.iter().zip(is_positive).enumerate() {
            let without = if is_positive { &without_positive } else { &without_negative };
            match without {
                Some(values) => self.changes[image] += values[standing as usize >> usize::from(is_positive)] - value,
                None => {
                    self.changes[image] -= value;
                    self.classes_lost[image] += 1.0;
                }
            }
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.changes.iter_mut().zip(other.changes).for_each(|(own, other)| *own += other);
        self.classes_lost.iter_mut().zip(other.classes_lost).for_each(|(own, other)| *own += other);
        Self { sum: self.sum + other.sum, classes: self.classes + other.classes, ..self }
    }

    /// With `all_classes`, one that has no value counts as zero. Otherwise it is left out.
    fn mean(self, all_classes: Option<f64>) -> Option<Measured> {
        let value = self.sum / all_classes.unwrap_or(self.classes);
        let without = |(change, lost): (&f64, &f64)| match all_classes.unwrap_or(self.classes - lost) {
            0.0 => value,
            classes => (self.sum + change) / classes,
        };
        let without_each = self.changes.iter().zip(&self.classes_lost).map(without).collect();
        (self.classes > 0.0).then(|| Measured::new(value, without_each))
    }
}

fn add_class(totals: &mut [Total; 2], scores: &[f32], is_positive: &[bool], standings: &mut Vec<u32>) {
    let mut own: Vec<f32> = scores.iter().zip(is_positive).filter(|(_, is)| **is).map(|(&score, _)| score).collect();
    own.sort_unstable_by(|a, b| b.total_cmp(a));
    own.dedup();
    let Some(&lowest) = own.last() else { return };
    let mut counts = Standings { positives: vec![0.0; own.len()], negatives: vec![0.0; 2 * own.len() + 1] };
    standings.clear();
    for (&score, &is_positive) in scores.iter().zip(is_positive) {
        let place = if score < lowest { own.len() } else { own.partition_point(|&above| above > score) };
        let standing = 2 * place + usize::from(own.get(place) == Some(&score));
        *(if is_positive { &mut counts.positives[place] } else { &mut counts.negatives[standing] }) += 1.0;
        standings.push(standing as u32);
    }
    totals[0].add(counts.auroc(), standings, is_positive);
    totals[1].add(counts.average_precision(), standings, is_positive);
}

fn of_classes(answers: &Answers, logits: &[f32], rows: &[usize], classes: Range<usize>) -> [Total; 2] {
    let images = rows.len();
    let mut totals = [Total::new(images), Total::new(images)];
    let room = CLASSES_AT_ONCE.min(classes.len()) * images;
    let (mut scores, mut are_positive, mut standings) = (vec![0.0; room], vec![false; room], Vec::new());
    for first in classes.clone().step_by(CLASSES_AT_ONCE) {
        let block = first..classes.end.min(first + CLASSES_AT_ONCE);
        are_positive.fill(false);
        for (image, &row) in rows.iter().enumerate() {
            let prediction = answers.predictions.get(row);
            for (column, &logit) in logits[row * answers.classes..][block.clone()].iter().enumerate() {
                // The logarithm of the probability, in which those near one do not all tie.
                scores[column * images + image] = prediction.map_or(logit, |it| -it.loss_at(logit.into()) as f32);
            }
            for class in answers.labels(row).filter(|class| block.contains(class)) {
                are_positive[(class - first) * images + image] = true;
            }
        }
        for (scores, is_positive) in scores.chunks(images).zip(are_positive.chunks(images)).take(block.len()) {
            add_class(&mut totals, scores, is_positive, &mut standings);
        }
    }
    totals
}

impl Rankings {
    /// `None` unless all the logits are there and finite.
    pub fn of(answers: &Answers, rows: &[usize]) -> Option<Self> {
        let logits = answers.logits.as_ref().filter(|_| rows.iter().all(|&row| !answers.top(row).is_empty()))?;
        let is_single_label = answers.problem().is_single_label();
        let classes = if is_single_label && answers.classes == 2 { 1..2 } else { 0..answers.classes };
        let share_len = classes.len().div_ceil(SHARES);
        let shares: Vec<_> = classes.clone().step_by(share_len).map(|at| at..classes.end.min(at + share_len)).collect();
        let totals: Vec<_> = shares.into_par_iter().map(|share| of_classes(answers, logits, rows, share)).collect();
        let [auroc, precision] = totals.into_iter().reduce(|[a, b], [c, d]| [a.merge(c), b.merge(d)])?;
        // scikit-learn and timm both count a label that no image has.
        let all_classes = (!is_single_label).then_some(answers.classes as f64);
        Some(Self { auroc: auroc.mean(None), average_precision: precision.mean(all_classes) })
    }
}
