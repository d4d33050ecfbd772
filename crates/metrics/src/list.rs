//! Every metric, in the order of the columns of `metrics.tsv`.
//!
//! Flags, scores, tables, reports, slices, TensorBoard, trackers and `dawnwatch.results` all follow this list. A name is
//! a stored format.

use crate::counts::Counts;
use crate::interval::Measured;
use crate::label::Problem::{self, MultiLabel, SingleLabel};
use crate::prediction::Marking;
use crate::sample::Sample;
use crate::unit::Unit;

pub struct Definition {
    pub name: &'static str,
    /// For people.
    pub title: &'static str,
    /// What else people and trainers call it, besides its title.
    pub aliases: &'static [&'static str],
    pub unit: Unit,
    pub is_lower_better: bool,
    pub problems: &'static [Problem],
    pub measure: Measure,
}

/// `None` if it is undefined on these images.
type Measure = fn(&Sample) -> Option<Measured>;

const SINGLE: &[Problem] = &[SingleLabel];
const MULTI: &[Problem] = &[MultiLabel];
const BOTH: &[Problem] = &[SingleLabel, MultiLabel];

pub const LIST: &[Definition] = &[
    rate("loss", "loss", BOTH, |it| it.loss()).on_scale(Unit::Loss).lower_is_better(),
    rate("top1", "top-1", SINGLE, |it| it.mean_of_predictions(|image| image.hits()[0] as f64)).or(&["accuracy", "acc"]),
    rate("top5", "top-5", SINGLE, |it| it.mean_of_predictions(|image| image.hits()[1] as f64)),
    rate("balanced_accuracy", "balanced accuracy", SINGLE, |it| it.over_classes(Counts::balanced_accuracy)),
    rate("precision_macro", "macro precision", BOTH, |it| it.over_classes(Counts::precision_macro)),
    rate("f1_macro", "macro F1", BOTH, |it| it.over_classes(Counts::f1_macro)),
    rate("f1_weighted", "weighted F1", BOTH, |it| it.of_counts(Counts::f1_weighted)),
    rate("auroc", "AUROC", BOTH, |it| it.of_rankings(|all| &all.auroc)).or(&["auc", "roc_auc"]),
    rate("map", "mAP", BOTH, |it| it.of_rankings(|all| &all.average_precision)).or(&["average_precision"]),
    rate("kappa_quadratic", "quadratic kappa", SINGLE, |it| it.of_counts(Counts::kappa_quadratic))
        .on_scale(Unit::Correlation)
        .or(&["qwk"]),
    rate("mcc", "MCC", SINGLE, |it| it.of_counts(Counts::mcc)).on_scale(Unit::Correlation),
    rate("ece", "ECE", SINGLE, |it| it.calibration_error()).lower_is_better(),
    rate("f1_micro", "micro F1", MULTI, |it| it.of_counts(Counts::f1_micro)),
    rate("f1_samples", "per-sample F1", MULTI, |it| it.mean_of_markings(Marking::f1)).or(&["sample_f1", "samples_f1"]),
];

const fn rate(name: &'static str, title: &'static str, problems: &'static [Problem], measure: Measure) -> Definition {
    Definition { name, title, aliases: &[], unit: Unit::Percent, is_lower_better: false, problems, measure }
}

impl Definition {
    const fn on_scale(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    const fn lower_is_better(self) -> Self {
        Self { is_lower_better: true, ..self }
    }

    const fn or(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }
}
