//! Some of the images of a pass, and the ways in which a metric can be measured on them.

use std::cell::OnceCell;
use std::collections::HashMap;

use rayon::prelude::*;

use crate::answers::Answers;
use crate::calibration::expected_error;
use crate::counts::Counts;
use crate::interval::Measured;
use crate::prediction::{Marking, Prediction};
use crate::ranking::Rankings;

pub struct Sample<'a> {
    pub(crate) answers: &'a Answers,
    pub(crate) rows: Vec<usize>,
    counts: Counts,
    rankings: OnceCell<Option<Rankings>>,
}

impl<'a> Sample<'a> {
    pub fn whole(answers: &'a Answers) -> Self {
        Self::of_rows(answers, (0..answers.len()).collect())
    }

    pub fn of_rows(answers: &'a Answers, rows: Vec<usize>) -> Self {
        Self { answers, counts: Counts::of(answers, &rows), rows, rankings: OnceCell::new() }
    }

    pub(crate) fn loss(&self) -> Option<Measured> {
        Measured::mean(self.rows.iter().map(|&row| self.answers.loss(row)))
    }

    pub(crate) fn mean_of_predictions(&self, of_image: fn(&Prediction) -> f64) -> Option<Measured> {
        Measured::mean(self.rows.iter().map(|&row| of_image(&self.answers.predictions[row])))
    }

    pub(crate) fn mean_of_markings(&self, of_image: fn(&Marking) -> f64) -> Option<Measured> {
        Measured::mean(self.rows.iter().map(|&row| of_image(&self.answers.markings[row])))
    }

    /// Any function of the confusion matrix's totals.
    pub(crate) fn of_counts(&self, metric: fn(&Counts) -> Option<f64>) -> Option<Measured> {
        let (answers, all) = (self.answers, &self.counts);
        let value = metric(all)?;
        // Images with the same label and prediction change it alike.
        let (mut kinds, mut examples) = (HashMap::new(), Vec::new());
        let mut kind_of = |&row: &usize| {
            let key = answers.predictions.get(row).map_or((row, None), |it| (it.label, it.predicted()));
            *kinds.entry(key).or_insert_with(|| {
                examples.push(row);
                examples.len() - 1
            })
        };
        let kinds: Vec<usize> = self.rows.iter().map(&mut kind_of).collect();
        let without = |counts: &mut Counts, &row: &usize| {
            counts.add(answers, row, -1.0);
            let found = metric(counts).unwrap_or(value);
            counts.add(answers, row, 1.0);
            found
        };
        let without: Vec<f64> = examples.par_iter().with_min_len(256).map_init(|| all.clone(), without).collect();
        Some(Measured::new(value, kinds.into_iter().map(|kind| without[kind]).collect()))
    }

    /// The same, if it is a mean over classes.
    pub(crate) fn over_classes(&self, metric: fn(&Counts) -> Option<f64>) -> Option<Measured> {
        self.of_counts(metric).map(|measured| self.with_class_sizes(measured))
    }

    pub(crate) fn of_rankings(&self, metric: fn(&Rankings) -> &Option<Measured>) -> Option<Measured> {
        let rankings = self.rankings.get_or_init(|| Rankings::of(self.answers, &self.rows));
        metric(rankings.as_ref()?).clone().map(|measured| self.with_class_sizes(measured))
    }

    pub(crate) fn calibration_error(&self) -> Option<Measured> {
        expected_error(self.rows.iter().map(|&row| &self.answers.predictions[row]))
    }

    fn with_class_sizes(&self, measured: Measured) -> Measured {
        measured.over_classes(self.counts.classes.iter().map(|class| class.images))
    }
}
