//! What a network said of all the images of one pass.

use rayon::prelude::*;

use crate::label::{Label, Problem};
use crate::prediction::{Marking, Prediction};

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    One(Prediction),
    Several(Marking),
}

impl Answer {
    /// Each of the label's classes must have a logit. `threshold` is only for a set of them.
    pub fn new(index: usize, label: &Label, logits: &[f32], threshold: f64) -> Self {
        match label {
            Label::One(class) => Self::One(Prediction::new(index, *class, logits)),
            Label::Several(classes) => Self::Several(Marking::new(index, classes, logits, threshold)),
        }
    }
}

/// One of the two lists is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answers {
    pub classes: usize,
    pub predictions: Vec<Prediction>,
    pub markings: Vec<Marking>,
    /// A row for each of those. `None` where they are too many to keep, which leaves AUROC and mAP unknown.
    pub logits: Option<Vec<f32>>,
}

impl Answers {
    pub fn new(classes: usize, each: Vec<Answer>, logits: Option<Vec<f32>>) -> Self {
        let mut answers = Self { classes, logits, ..Self::default() };
        for answer in each {
            match answer {
                Answer::One(prediction) => answers.predictions.push(prediction),
                Answer::Several(marking) => answers.markings.push(marking),
            }
        }
        assert!(answers.predictions.is_empty() || answers.markings.is_empty(), "labels of two kinds");
        answers
    }

    /// `logits` has a row for each label.
    pub fn of_logits(labels: &[Label], classes: usize, logits: Vec<f32>, threshold: f64) -> Self {
        let rows = labels.par_iter().zip(logits.par_chunks(classes)).enumerate();
        let each = rows.map(|(index, (label, row))| Answer::new(index, label, row, threshold)).collect();
        Self::new(classes, each, Some(logits))
    }

    pub fn of_rows(&self, rows: &[usize]) -> Self {
        Self {
            classes: self.classes,
            predictions: rows.iter().filter_map(|&row| self.predictions.get(row).cloned()).collect(),
            markings: rows.iter().filter_map(|&row| self.markings.get(row).cloned()).collect(),
            logits: rows.iter().map(|&row| self.logits_of(row)).collect::<Option<Vec<_>>>().map(|rows| rows.concat()),
        }
    }

    pub fn problem(&self) -> Problem {
        if self.markings.is_empty() { Problem::SingleLabel } else { Problem::MultiLabel }
    }

    pub fn len(&self) -> usize {
        self.predictions.len() + self.markings.len()
    }

    /// Which validation image a row is of.
    pub fn index(&self, row: usize) -> usize {
        self.predictions.get(row).map_or_else(|| self.markings[row].index, |it| it.index)
    }

    pub fn top(&self, row: usize) -> &[(usize, f32)] {
        self.predictions.get(row).map_or_else(|| &self.markings[row].top, |it| &it.top)
    }

    pub fn loss(&self, row: usize) -> f64 {
        self.predictions.get(row).map_or_else(|| self.markings[row].loss, Prediction::loss)
    }

    pub fn labels(&self, row: usize) -> impl Iterator<Item = usize> {
        let of_set = self.markings.get(row).into_iter().flat_map(|it| &it.labels).map(|&class| class as usize);
        self.predictions.get(row).map(|it| it.label).into_iter().chain(of_set)
    }

    pub fn predicted(&self, row: usize) -> impl Iterator<Item = usize> {
        let of_set = self.markings.get(row).into_iter().flat_map(|it| &it.predicted).map(|&class| class as usize);
        self.predictions.get(row).and_then(Prediction::predicted).into_iter().chain(of_set)
    }

    pub fn logits_of(&self, row: usize) -> Option<&[f32]> {
        Some(&self.logits.as_ref()?[row * self.classes..][..self.classes])
    }
}
