//! Labels in the wrong order show themselves: another pairing of outputs and classes then scores far better.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::run::check::LabelOrder;

use dawnwatch_metrics::Prediction;

/// The gain must be this many standard errors,
const LEAST_ERRORS: f64 = 2.5;
/// and the classes that move must get this many times their hits.
const LEAST_FACTOR: f64 = 1.5;
/// Either they then get this share of their images right,
const MOST_OF_THEIR_IMAGES: f64 = 0.5;
/// or the accuracy rises by this share of all the images.
const LARGE_GAIN: f64 = 0.1;

/// Each image's label, and the output that it went to.
type Answers = Vec<(usize, usize)>;

/// With another order, also the classes in that order.
pub fn examine(predictions: &[Prediction], class_names: &[String]) -> (LabelOrder, Option<Vec<String>>) {
    let mut answers: Answers = predictions.iter().filter_map(|it| Some((it.label, it.predicted()?))).collect();
    // Every other image of each class then goes to each half.
    answers.sort_by_key(|&(label, _)| label);
    if is_far_better(&answers) {
        return (LabelOrder::Other, Some(in_order(&pairing(&answers), class_names)));
    }
    let counts = counts(&answers);
    let beats_the_label = |(&(label, output), count)| label != output && Some(count) >= counts.get(&(label, label));
    let fits = !counts.is_empty() && !counts.iter().any(beats_the_label);
    (if fits { LabelOrder::Fits } else { LabelOrder::Unclear }, None)
}

fn counts(answers: &[(usize, usize)]) -> BTreeMap<(usize, usize), usize> {
    let mut counts = BTreeMap::new();
    for &answer in answers {
        *counts.entry(answer).or_insert(0) += 1;
    }
    counts
}

/// The output for each label. The commonest pairs are taken first, and a label keeps its own output in a tie.
fn pairing(answers: &[(usize, usize)]) -> BTreeMap<usize, usize> {
    let mut pairs: Vec<_> = counts(answers).into_iter().collect();
    pairs.sort_by_key(|&((label, output), count)| (Reverse(count), label != output));
    let (mut pairing, mut taken) = (BTreeMap::new(), BTreeSet::new());
    for ((label, output), _) in pairs {
        if !pairing.contains_key(&label) && taken.insert(output) {
            pairing.insert(label, output);
        }
    }
    pairing
}

/// A pairing is found on half of the images and tried on the rest, since with few images in a class any would fit.
fn is_far_better(answers: &Answers) -> bool {
    let half = |parity: usize| -> Answers { answers.iter().copied().skip(parity).step_by(2).collect() };
    // For each class that moves: its images, and their hits before and after.
    let mut moved: BTreeMap<usize, [f64; 3]> = BTreeMap::new();
    for parity in [0, 1] {
        let pairing = pairing(&half(1 - parity));
        let taken: BTreeSet<_> = pairing.values().collect();
        for (label, output) in half(parity) {
            let paired = pairing.get(&label).copied().or((!taken.contains(&label)).then_some(label));
            if paired != Some(label) {
                let [images, before, after] = moved.entry(label).or_default();
                *images += 1.0;
                *before += f64::from(output == label);
                *after += f64::from(Some(output) == paired);
            }
        }
    }
    let [images, before, after] = [0, 1, 2].map(|index| moved.values().map(|counts| counts[index]).sum::<f64>());
    let gain = after - before;
    // A network that gives every image one answer gains by giving that to the largest class, but only in that class.
    let gaining_classes =
        moved.values().filter(|&&[images, before, after]| after - before >= LARGE_GAIN * images).count();
    gaining_classes >= 2
        && gain > LEAST_ERRORS * (after + before).sqrt()
        && after >= LEAST_FACTOR * before
        && (after >= MOST_OF_THEIR_IMAGES * images || gain >= LARGE_GAIN * answers.len() as f64)
}

/// Classes that have no output yet keep their own if it is free, and else fill the gaps. It is empty if they do not fit.
pub fn in_order(pairing: &BTreeMap<usize, usize>, class_names: &[String]) -> Vec<String> {
    let mut labels: BTreeMap<usize, usize> = pairing.iter().map(|(&label, &output)| (output, label)).collect();
    let mut left = Vec::new();
    for label in (0..class_names.len()).filter(|label| !pairing.contains_key(label)) {
        if *labels.entry(label).or_insert(label) != label {
            left.push(label);
        }
    }
    let name = |output| class_names.get(labels.get(&output).copied().or_else(|| left.pop())?).cloned();
    (0..class_names.len()).map(name).collect::<Option<_>>().unwrap_or_default()
}
