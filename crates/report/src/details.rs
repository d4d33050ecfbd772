//! One checkpoint's scores by class and by slice.

use anyhow::Result;
use dawnwatch_core::run::mistakes::ClassNames;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::tally::{PerClass, Slice};
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;
use serde::Serialize;

/// The images of one class. Rates are in percent.
#[derive(Serialize)]
pub struct Class {
    pub name: String,
    pub images: u64,
    pub top1: Option<f64>,
    pub top5: Option<f64>,
    pub precision: Option<f64>,
    pub recall: Option<f64>,
    pub f1: Option<f64>,
}

/// All that is known of one checkpoint.
#[derive(Clone)]
pub struct Details {
    pub score: Score,
    classes: Vec<String>,
}

impl Details {
    /// `classes` are the run's, if it is ours.
    pub fn read(
        storage: &dyn Storage,
        evaluation: &EvalNames,
        step: Step,
        classes: Option<&[String]>,
    ) -> Result<Option<Self>> {
        let Some(score) = Score::read(storage, evaluation, step)? else { return Ok(None) };
        // The evaluator's names come first, since `--classes` may have given better ones.
        let stored =
            ClassNames::read(storage, evaluation)?.map(|names| names.classes).filter(|names| !names.is_empty());
        Ok(Some(Self { score, classes: stored.unwrap_or_else(|| classes.unwrap_or_default().to_vec()) }))
    }

    pub fn class_name(&self, label: usize) -> String {
        self.classes.get(label).cloned().unwrap_or_else(|| label.to_string())
    }

    /// In label order.
    pub fn classes(&self) -> Vec<Class> {
        let PerClass { images, top1_correct, top5_correct, predicted, found } = &self.score.tally.per_class;
        let percent =
            |part: Option<u64>, whole: Option<u64>| Some(100.0 * part? as f64 / whole.filter(|&it| it > 0)? as f64);
        let class = |(label, &images): (usize, &u64)| {
            let [top1, top5, predicted, found] =
                [top1_correct, top5_correct, predicted, found].map(|it| it.get(label).copied());
            let correct = found.or(top1);
            Class {
                name: self.class_name(label),
                images,
                top1: percent(top1, Some(images)),
                top5: percent(top5, Some(images)),
                precision: percent(correct, predicted),
                recall: percent(correct, Some(images)),
                f1: percent(correct.map(|correct| 2 * correct), predicted.map(|predicted| predicted + images)),
            }
        };
        images.iter().enumerate().map(class).collect()
    }

    pub fn slices(&self) -> &[Slice] {
        &self.score.tally.slices
    }
}
