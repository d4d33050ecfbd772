//! From a pass's answers to its counts and its metrics.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dawnwatch_core::run::tally::{Confusion, ConfusionMatrix, PerClass, Tally};
use dawnwatch_metrics::{Answers, Calibration, Estimates, Prediction, Sample};

const MAX_CONFUSIONS: usize = 12;
/// As many as a phone can show side by side.
const MAX_CLASSES_IN_MATRIX: usize = 12;
/// Up to this many, a whole matrix is worth some scrolling.
const MAX_CLASSES_IN_WHOLE_MATRIX: usize = 20;

/// The images with each label and prediction.
fn cells(predictions: &[Prediction]) -> BTreeMap<(usize, usize), u64> {
    let mut cells = BTreeMap::new();
    for cell in predictions.iter().filter_map(|it| Some((it.label, it.predicted()?))) {
        *cells.entry(cell).or_insert(0) += 1;
    }
    cells
}

/// The most frequent first.
fn mistakes(cells: &BTreeMap<(usize, usize), u64>) -> Vec<Confusion> {
    let mistakes = cells.iter().filter(|((label, predicted), _)| label != predicted);
    let mut mistakes =
        Vec::from_iter(mistakes.map(|(&(label, predicted), &images)| Confusion { label, predicted, images }));
    mistakes.sort_by_key(|pair| Reverse(pair.images));
    mistakes
}

/// With many classes it has the most confused, each pair side by side.
fn matrix(
    cells: &BTreeMap<(usize, usize), u64>,
    mistakes: &[Confusion],
    per_class: &PerClass,
) -> Option<ConfusionMatrix> {
    let is_seen = |&class: &usize| per_class.images[class] + per_class.predicted[class] > 0;
    let mut classes = Vec::from_iter((0..per_class.images.len()).filter(is_seen));
    if classes.len() > MAX_CLASSES_IN_WHOLE_MATRIX {
        classes.clear();
        for pair in mistakes {
            let new = Vec::from_iter([pair.label, pair.predicted].into_iter().filter(|class| !classes.contains(class)));
            if classes.len() + new.len() > MAX_CLASSES_IN_MATRIX {
                break;
            }
            classes.extend(new);
        }
    }
    let row = |&label: &usize| {
        classes.iter().map(|&predicted| cells.get(&(label, predicted)).copied().unwrap_or(0)).collect()
    };
    let images = classes.iter().map(row).collect();
    (!cells.is_empty() && !classes.is_empty()).then_some(ConfusionMatrix { classes, images })
}

fn per_class(answers: &Answers) -> PerClass {
    let zeros = |is_wanted: bool| vec![0; if is_wanted { answers.classes } else { 0 }];
    let is_single_label = answers.problem().is_single_label();
    let [images, predicted] = [true; 2].map(zeros);
    let [top1_correct, top5_correct] = [is_single_label; 2].map(zeros);
    let mut counts = PerClass { images, top1_correct, top5_correct, predicted, found: zeros(!is_single_label) };
    for row in 0..answers.len() {
        answers.labels(row).for_each(|class| counts.images[class] += 1);
        answers.predicted(row).for_each(|class| counts.predicted[class] += 1);
    }
    for prediction in &answers.predictions {
        let [top1, top5] = prediction.hits();
        counts.top1_correct[prediction.label] += top1;
        counts.top5_correct[prediction.label] += top5;
    }
    answers.markings.iter().flat_map(|it| it.found()).for_each(|class| counts.found[class as usize] += 1);
    counts
}

/// Some rows' hits by top-1 and by top-5, unless the run is multi-label.
pub fn correct(answers: &Answers, rows: impl Iterator<Item = usize> + Clone) -> Option<[u64; 2]> {
    let count = |rank: usize| rows.clone().map(|row| answers.predictions[row].hits()[rank]).sum();
    answers.problem().is_single_label().then(|| [count(0), count(1)])
}

/// Only the counts, which are quick. `threshold` is that of a multi-label run.
pub fn count(answers: &Answers, threshold: Option<f64>) -> Tally {
    let (images, correct) = (answers.len(), correct(answers, 0..answers.len()));
    let loss = (0..images).map(|row| answers.loss(row)).sum::<f64>() / images as f64;
    Tally {
        images: images as u64,
        top1_correct: correct.map(|[top1, _]| top1),
        top5_correct: correct.map(|[_, top5]| top5),
        threshold,
        loss: Some(loss).filter(|loss| loss.is_finite()),
        per_class: per_class(answers),
        ..Tally::default()
    }
}

pub fn metrics(answers: &Answers, rows: Vec<usize>) -> Estimates {
    // An accuracy has the very digits of a score without logits, so that the two tie when their counts do.
    let accuracies = correct(answers, rows.iter().copied()).map(|it| Estimates::of_counts(rows.len() as u64, it, None));
    Estimates::of(&Sample::of_rows(answers, rows)).iter().chain(accuracies.unwrap_or_default().iter()).collect()
}

/// The counts with all the rest.
pub fn measured(counts: Tally, answers: &Answers) -> Tally {
    let cells = cells(&answers.predictions);
    let mistakes = mistakes(&cells);
    Tally {
        metrics: metrics(answers, (0..answers.len()).collect()),
        from_logits: true,
        confusion_matrix: matrix(&cells, &mistakes, &counts.per_class),
        confusions: mistakes.into_iter().take(MAX_CONFUSIONS).collect(),
        calibration: Calibration::of(answers),
        ..counts
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_metrics::Label;

    use super::*;

    fn each_label(logits: [f32; 10]) -> Tally {
        count(&Answers::of_logits(&Vec::from_iter((0..10).map(Label::One)), 10, logits.repeat(10), 0.5), None)
    }

    #[test]
    fn a_dead_network_scores_chance() {
        let tally = each_label([0.0; 10]);
        assert_eq!(tally.accuracies(), [10.0, 50.0]);
        assert!((tally.loss.unwrap() - 10f64.ln()).abs() < 1e-12);
        assert_eq!(tally.per_class.top5_correct, [1, 1, 1, 1, 1, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn non_finite_logits_miss() {
        for bad in [f32::NAN, f32::INFINITY] {
            let tally = each_label([bad, 9.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
            assert_eq!((tally.accuracies(), tally.loss), ([0.0, 0.0], None));
        }
    }

    #[test]
    fn of_many_classes_the_matrix_has_the_most_confused_pairs() {
        let pairs = Vec::from_iter((0..100).map(|class| (class, class)).chain([(70, 3), (70, 3), (3, 41)]));
        let logits = pairs.iter().flat_map(|&(_, predicted)| (0..100).map(move |class| f32::from(class == predicted)));
        let answers =
            Answers::of_logits(&Vec::from_iter(pairs.iter().map(|it| Label::One(it.0))), 100, logits.collect(), 0.5);
        let matrix = measured(count(&answers, None), &answers).confusion_matrix.unwrap();
        assert_eq!(
            (matrix.classes, matrix.images),
            (vec![70, 3, 41], vec![vec![1, 2, 0], vec![0, 1, 1], vec![0, 0, 1]])
        );
    }
}
