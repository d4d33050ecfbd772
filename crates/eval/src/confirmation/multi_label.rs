//! The checks of a multi-label score: against the trainer's own numbers, and of the order of its labels.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::run::check::{Agreement, Comparison, LabelOrder};
use dawnwatch_metrics::{Answers, Estimates, Metric, Unit};
use dawnwatch_runs::trainers::interface::TrainerMetrics;
use dawnwatch_runs::trainers::metric_names::metric_called;

use super::agreement::{NEGLIGIBLE, rounding};
use super::judge::TELLING_ODDS;
use super::label_order::in_order;

/// As shares of a value: what summing in f32 may change, and what 16 bits may change in the loss.
const SAME: f64 = 2e-5;
const CLOSE_LOSS: f64 = 3e-3;
/// Labels that move must then be told from the rest by this many deviations of the logits, on average,
const LEAST_SEPARATION: f64 = 1.0;
/// and by this many times as much as before.
const LEAST_FACTOR: f64 = 3.0;
/// With fewer images that have a label, or that lack it, chance would decide.
const LEAST_IMAGES: f64 = 10.0;
const MOST_CLASSES_PAIRED: usize = 1000;

/// A rate may be logged as a fraction or in percent.
fn agreement(metric: Metric, ours: f64, theirs: f64) -> Agreement {
    let is_within = |share: f64, points: f64| {
        let fits = |factor: f64| {
            (factor * theirs - ours).abs() <= share * ours.abs() + points + factor * rounding(theirs, 2..=5)
        };
        fits(1.0) || fits(metric.unit().factor())
    };
    match metric.unit() {
        _ if is_within(SAME, 0.0) => Agreement::Same,
        Unit::Loss if is_within(CLOSE_LOSS, 0.0) => Agreement::Close,
        Unit::Percent if is_within(0.0, NEGLIGIBLE) => Agreement::Close,
        _ => Agreement::Different,
    }
}

/// A trainer may have another loss, another threshold, or another way with classes that no image has. So one number that
/// agrees outweighs those that do not. Where the inputs are its own, only its mAP can contradict.
pub fn compare(ours: &Estimates, theirs: &TrainerMetrics, has_own_inputs: bool) -> Option<Comparison> {
    let mut found = BTreeMap::new();
    for (metric, &theirs) in theirs.iter().filter_map(|(name, value)| Some((metric_called(name)?, value))) {
        // Any network that has learnt nothing, or everything, has the F1 of any other.
        if let Some(ours) = ours.value(metric).filter(|&ours| ours != 0.0 && ours != 100.0) {
            found.insert(metric, agreement(metric, ours, theirs));
        }
    }
    let (loss, has_map) = (found.get(&Metric::LOSS).copied(), found.contains_key(&Metric::MAP));
    // A slightly wrong preprocessing often leaves an F1 as it is, so that does not outweigh the mAP.
    let counts = |metric: Metric| !has_map || [Metric::LOSS, Metric::MAP].contains(&metric);
    let has = |wanted| found.iter().any(|(&metric, &agreement)| counts(metric) && agreement == wanted);
    let contradiction = (has_map || !(has_own_inputs || found.is_empty())).then_some(Agreement::Different);
    let accuracy = [Agreement::Same, Agreement::Close].into_iter().find(|&wanted| has(wanted)).or(contradiction)?;
    Some(Comparison { accuracy, loss, odds: if loss == Some(Agreement::Same) { TELLING_ODDS } else { 1.0 } })
}

/// For each label that has enough images: how far each output's mean is higher with it than without, in deviations.
fn separations(answers: &Answers) -> Option<BTreeMap<usize, Vec<f64>>> {
    let (classes, images) = (answers.classes, answers.len() as f64);
    let (mut sums, mut squares) = (vec![0.0; classes], vec![0.0; classes]);
    let mut of_labels = vec![(0f64, vec![0.0; classes]); classes];
    for row in 0..answers.len() {
        let logits = || answers.logits_of(row).map(|logits| logits.iter().copied().map(f64::from));
        for ((sum, square), logit) in sums.iter_mut().zip(&mut squares).zip(logits()?) {
            (*sum, *square) = (*sum + logit, *square + logit * logit);
        }
        for label in answers.labels(row) {
            of_labels[label].0 += 1.0;
            of_labels[label].1.iter_mut().zip(logits()?).for_each(|(sum, logit)| *sum += logit);
        }
    }
    let of_label = |count: f64, own: &[f64], output: usize| {
        let deviation = (squares[output] / images - (sums[output] / images).powi(2)).sqrt();
        let separation = (own[output] / count - (sums[output] - own[output]) / (images - count)) / deviation;
        if separation.is_finite() { separation } else { 0.0 }
    };
    let common = of_labels.iter().enumerate().filter(|(_, (count, _))| count.min(images - count) >= LEAST_IMAGES);
    Some(
        common
            .map(|(label, (count, own))| (label, (0..classes).map(|it| of_label(*count, own, it)).collect()))
            .collect(),
    )
}

/// As [`super::label_order::examine`].
pub fn examine_order(answers: &Answers, class_names: &[String]) -> (LabelOrder, Option<Vec<String>>) {
    let separations =
        (answers.classes <= MOST_CLASSES_PAIRED).then(|| separations(answers)).flatten().unwrap_or_default();
    let pairs = separations.iter().flat_map(|(&label, row)| (0..row.len()).map(move |output| (label, output)));
    let mut pairs = Vec::from_iter(pairs.map(|(label, output)| (separations[&label][output], label, output)));
    pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut pairing, mut taken) = (BTreeMap::new(), BTreeSet::new());
    for (_, label, output) in pairs {
        if !pairing.contains_key(&label) && taken.insert(output) {
            pairing.insert(label, output);
        }
    }
    let moved = Vec::from_iter(pairing.iter().filter(|(label, output)| label != output));
    let before: f64 = moved.iter().map(|&(label, _)| separations[label][*label]).sum();
    let after: f64 = moved.iter().map(|&(label, &output)| separations[label][output]).sum();
    if moved.len() > 1 && after >= LEAST_SEPARATION * moved.len() as f64 && after >= LEAST_FACTOR * before {
        return (LabelOrder::Other, Some(in_order(&pairing, class_names)));
    }
    (if moved.is_empty() && !pairing.is_empty() { LabelOrder::Fits } else { LabelOrder::Unclear }, None)
}

#[cfg(test)]
mod tests {
    use dawnwatch_metrics::{Estimate, Label};

    use super::*;

    #[test]
    fn one_number_that_is_the_trainers_confirms_and_an_f1_does_not_outweigh_the_map() {
        use Agreement::{Close, Different, Same};
        let values = [(Metric::LOSS, 0.412_345), (Metric::MAP, 61.234_567), (Metric::F1_MICRO, 50.0)];
        let ours = Estimates::from_iter(values.map(|(metric, value)| (metric, Estimate { value, interval: None })));
        for (theirs, has_own_inputs, expected) in [
            (&[("eval_map", 61.234_57), ("eval_loss", 0.9)][..], false, Some(Same)),
            (&[("val/mAP", 0.6123)], false, Some(Same)),
            (&[("eval_map", 61.9), ("eval_loss", 0.4128)], false, Some(Close)),
            (&[("eval_map", 60.1), ("eval_loss", 0.43), ("eval_micro_f1", 50.0)], true, Some(Different)),
            (&[("val_loss", 0.9), ("val_f1_micro", 0.5)], false, Some(Same)),
            (&[("val_loss", 0.43)], false, Some(Different)),
            (&[("val_loss", 0.43)], true, None),
            (&[("eval_accuracy", 0.2), ("loss", 0.9)], false, None),
        ] {
            let numbers = theirs.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
            assert_eq!(compare(&ours, &numbers, has_own_inputs).map(|it| it.accuracy), expected, "{theirs:?}");
        }
    }

    #[test]
    fn labels_in_another_order_show_themselves() {
        let has = |image: usize, class: usize| (image >> class) & 1 == 1;
        let labels = Vec::from_iter((0..64).map(|image| Label::Several((0..3).filter(|&it| has(image, it)).collect())));
        let examined = |order: [usize; 3]| {
            let logits =
                (0..64).flat_map(|image| order.map(|class| f32::from(has(image, class)) + (image / 8) as f32 / 8.0));
            examine_order(&Answers::of_logits(&labels, 3, logits.collect(), 0.5), &["a", "b", "c"].map(String::from))
        };
        assert_eq!(examined([0, 1, 2]), (LabelOrder::Fits, None));
        assert_eq!(examined([2, 1, 0]), (LabelOrder::Other, Some(["c", "b", "a"].map(String::from).into())));
    }
}
