//! One checkpoint's accuracy by class and by slice.

use anyhow::Result;
use dawnwatch_core::run::mistakes::ClassNames;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::{PerClass, Score};
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;
use serde::Serialize;

/// Some of the validation images: a class, or a slice.
#[derive(Serialize)]
pub struct Group<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attribute: Option<&'a str>,
    pub name: String,
    pub images: u64,
    pub top1: Option<f64>,
    pub top5: Option<f64>,
}

impl<'a> Group<'a> {
    fn new(attribute: Option<&'a str>, name: String, images: u64, correct: [u64; 2]) -> Self {
        let [top1, top5] = correct.map(|correct| (images > 0).then(|| 100.0 * correct as f64 / images as f64));
        Self { attribute, name, images, top1, top5 }
    }
}

/// All that is known of one checkpoint.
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
    pub fn classes(&self) -> Vec<Group<'_>> {
        let PerClass { images, top1_correct, top5_correct } = &self.score.tally.per_class;
        let mut groups = Vec::new();
        for (label, ((&images, &top1), &top5)) in images.iter().zip(top1_correct).zip(top5_correct).enumerate() {
            groups.push(Group::new(None, self.class_name(label), images, [top1, top5]));
        }
        groups
    }

    pub fn slices(&self) -> Vec<Group<'_>> {
        let groups = self.score.tally.slices.iter().map(|slice| {
            let correct = [slice.top1_correct, slice.top5_correct];
            Group::new(Some(&slice.attribute), slice.value.clone(), slice.images, correct)
        });
        groups.collect()
    }
}
