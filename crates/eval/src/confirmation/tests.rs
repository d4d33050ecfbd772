//! Scores are made from logits that are written out here, so that each near tie is where the test puts it.

use dawnwatch_core::config::Origin;
use dawnwatch_core::run::check::{Agreement, Comparison, LabelOrder};
use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::*;
use crate::scoring::count;
use dawnwatch_metrics::Prediction;

/// Images of two classes in turn, each with the lead of its label's logit. The other logit is 4.
fn with_margins(margins: impl IntoIterator<Item = f32>) -> Vec<Prediction> {
    let prediction = |(index, margin): (usize, f32)| {
        let mut logits = [4.0; 2];
        logits[index % 2] += margin;
        Prediction::new(index, index % 2, &logits)
    };
    margins.into_iter().enumerate().map(prediction).collect()
}

fn tally(predictions: &[Prediction], classes: usize) -> Tally {
    count(&Answers { classes, predictions: predictions.to_vec(), ..Answers::default() }, None)
}

/// No image is near a tie.
fn clear(hits: usize, misses: usize) -> Vec<f32> {
    (0..hits + misses).map(|index| (1.0 + (index % 7) as f32) * if index < hits { 1.0 } else { -1.0 }).collect()
}

fn compared(margins: &[f32], top1: f64, loss: Option<f64>) -> Comparison {
    let predictions = with_margins(margins.to_vec());
    agreement::compare(&tally(&predictions, 2), &predictions, ReportedAccuracy { top1, loss })
}

#[test]
fn only_near_ties_padding_and_ways_of_averaging_explain_a_difference() {
    use Agreement::{Close, Different, Same};
    let share = |hits: u32, images: u32| 100.0 * f64::from(hits) / f64::from(images);
    let with_tie = [clear(16, 7), vec![-0.01]].concat();
    let with_copies = [clear(600, 310), vec![-0.01; 90]].concat();
    for (case, margins, top1, expected) in [
        ("the same count", clear(16, 8), share(16, 24), Same),
        ("rounded to two places", clear(16, 8), 66.67, Same),
        ("rounded to whole points", clear(16, 8), 67.0, Same),
        ("one image of 24", clear(16, 8), share(17, 24), Different),
        ("a near tie", with_tie.clone(), share(17, 24), Close),
        ("a near tie on the wrong side", with_tie.clone(), share(15, 24), Different),
        ("more images than near ties", with_tie, share(18, 24), Different),
        ("copies of two near ties", with_copies, share(690, 1000), Close),
        ("two ranks repeat the first image", clear(16, 9), share(17, 26), Close),
        ("they repeat another", clear(16, 9), share(16, 26), Close),
        ("more hits than they repeat", clear(16, 9), share(18, 26), Different),
        ("a mean over batches of 16", clear(16, 9), 50.0, Same),
        ("a mean over the classes", clear(15, 10), (share(8, 13) + share(7, 12)) / 2.0, Same),
        ("a count of other images", clear(100, 50), share(67, 101), Different),
        ("a percentage under 1", clear(8, 992), 80.0, Same),
    ] {
        assert_eq!(compared(&margins, top1, None).accuracy, expected, "{case}");
    }
}

#[test]
fn a_loss_counts_for_a_score_or_against_it() {
    let margins = clear(100, 50);
    let ours = tally(&with_margins(margins.clone()), 2).loss.unwrap();
    let with_loss = |loss| compared(&margins, 100.0 * 100.0 / 150.0, loss);
    let [none, same, close, other] = [None, Some(ours), Some(ours * 1.001), Some(ours * 1.16)].map(with_loss);
    let losses = [same, close, other].map(|comparison| comparison.loss);
    assert_eq!(losses, [Agreement::Same, Agreement::Close, Agreement::Different].map(Some));
    assert!(
        same.odds < judge::TELLING_ODDS && same.odds < close.odds && close.odds < none.odds && none.odds < other.odds
    );
}

#[test]
fn a_network_that_always_says_the_same_confirms_nothing() {
    let predictions: Vec<_> = (0..150).map(|index| Prediction::new(index, index % 3, &[1.0, 0.5, 0.0])).collect();
    let tally = tally(&predictions, 3);
    let reported = ReportedAccuracy { top1: 100.0 / 3.0, loss: tally.loss };
    assert_eq!(agreement::compare(&tally, &predictions, reported).odds, 1.0);
}

fn label_order(answers: impl IntoIterator<Item = (usize, usize)>, classes: usize) -> (LabelOrder, Option<Vec<String>>) {
    let prediction = |(index, (label, output))| {
        Prediction::new(index, label, &Vec::from_iter((0..classes).map(|class| f32::from(class == output))))
    };
    let names: Vec<_> = (0..classes).map(|class| class.to_string()).collect();
    label_order::examine(&Vec::from_iter(answers.into_iter().enumerate().map(prediction)), &names)
}

#[test]
fn another_order_of_labels_is_found_and_named() {
    let sent_to = |outputs: &[usize], each: usize| {
        label_order((0..each * outputs.len()).map(|index| (index / each, outputs[index / each])), outputs.len())
    };
    assert_eq!(sent_to(&[0, 1, 2, 3], 6), (LabelOrder::Fits, None));
    assert_eq!(sent_to(&[1, 2, 0], 6), (LabelOrder::Other, Some(["2", "0", "1"].map(String::from).into())));
    let weakly_swapped = (0..100).map(|index| (index / 50, usize::from((index % 25 < 16) == (index < 50))));
    assert_eq!(label_order(weakly_swapped, 2).0, LabelOrder::Other);
    let two_of_many: Vec<_> = [1, 0].into_iter().chain(2..100).collect();
    assert_eq!(sent_to(&two_of_many, 10).0, LabelOrder::Other);
    // Any pairing fits one image of each class.
    assert_eq!(sent_to(&Vec::from_iter((0..100).rev()), 1).0, LabelOrder::Unclear);
    let always_the_smaller_class = (0..500).map(|index| (usize::from(index >= 50), 0));
    assert_eq!(label_order(always_the_smaller_class, 2).0, LabelOrder::Unclear);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_weak_network_is_not_taken_for_another_order(
        classes in 2..12usize,
        skill in 0..4usize,
        draws in proptest::collection::vec((0..10usize, 0..1000usize), 24..400),
    ) {
        let answer = |(index, &(luck, guess)): (usize, &(usize, usize))| {
            (index % classes, if luck < skill { index } else { guess } % classes)
        };
        prop_assert_ne!(label_order(draws.iter().enumerate().map(answer), classes).0, LabelOrder::Other);
    }
}

/// A letter for each score's cause, or `+` for a row. The trainer's top-1 is two thirds of a point below ours.
fn verdicts(checks: &Checks, scores: &[Check], outlook: Outlook) -> String {
    let mut judge = Judge::new(checks);
    let tally = tally(&with_margins(clear(100, 50)), 2);
    for (step, &check) in scores.iter().enumerate() {
        judge.insert(Step(step as u64), Subject::new(check, &tally, Some(66.0), None), true);
    }
    let letter = |(_, cause)| match cause {
        None => '+',
        Some(Cause::Waiting) => 'w',
        Some(Cause::Contradiction(_)) => 'x',
        Some(Cause::Inexact(_)) => 'i',
        Some(Cause::LabelOrder) => 'l',
        Some(Cause::Doubts { .. }) => '?',
    };
    judge.causes(outlook).map(letter).collect()
}

#[test]
fn each_score_is_judged_with_the_others() {
    use Outlook::{Busy, Ending, Idle};
    let of = |accuracy, odds| Check { trainer: Some(Comparison { accuracy, loss: None, odds }), ..Check::default() };
    let (same, close, other) = (of(Agreement::Same, 0.1), of(Agreement::Close, 0.3), of(Agreement::Different, 1.0));
    let (sure, barely, silent) = (of(Agreement::Same, 1e-5), of(Agreement::Close, 30.0), Check::default());
    let labelled = |label_order, check| Check { label_order, ..check };
    let stated = Checks { label_order: Some(Origin::Assumed), ..Checks::default() };
    for (scores, outlook, expected) in [
        (&[silent][..], Busy, "+"),
        (&[same], Busy, "w"),
        (&[same], Idle, "+"),
        (&[sure], Busy, "+"),
        (&[close], Idle, "w"),
        (&[close], Ending, "i"),
        (&[close, same, close], Busy, "i+i"),
        (&[close, same, same, same], Busy, "++++"),
        (&[silent, close, silent], Ending, "iii"),
        (&[barely, sure], Idle, "++"),
        (&[same, other, silent], Ending, "xxx"),
        (&[sure, same, same, close, other], Idle, "++++x"),
        (&[silent, labelled(LabelOrder::Other, silent)], Ending, "ll"),
        (&[labelled(LabelOrder::Other, silent), labelled(LabelOrder::Fits, silent)], Idle, "++"),
        (&[labelled(LabelOrder::Other, same)], Idle, "+"),
    ] {
        assert_eq!(verdicts(&stated, scores, outlook), expected, "{scores:?}, {outlook:?}");
    }
    let recorded = Checks { is_recorded: true, ..stated.clone() };
    assert_eq!([close, barely].map(|score| verdicts(&recorded, &[score], Ending)), ["+", "i"]);
    let doubts = vec![dawnwatch_runs::resolve::spec::Doubt::Other(String::new())];
    assert_eq!(verdicts(&Checks { doubts, ..stated }, &[sure, silent], Ending), "??");
}
