//! The intervals. `tests/outside/test_metrics.py` compares the values with scikit-learn's.

use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64;

use crate::list::LIST;
use crate::{Answers, Calibration, Estimate, Estimates, Label, Metric, Problem, Sample};

/// A network whose probabilities are right once its logits are divided by `temperature`. The classes are unbalanced.
fn simulated(seed: u64, problem: Problem, [images, classes]: [usize; 2], temperature: f32) -> Answers {
    let mut random = Pcg64::seed_from_u64(seed);
    let (mut labels, mut logits) = (Vec::new(), Vec::new());
    for _ in 0..images {
        let draw = |class| 2.0 * random.sample::<f32, _>(StandardNormal) - 0.4 * class as f32;
        let row: Vec<f32> = (0..classes).map(draw).collect();
        // Gumbel's noise draws from a softmax.
        let noisy: Vec<f32> = row.iter().map(|logit| logit - (-random.random::<f32>().ln()).ln()).collect();
        labels.push(match problem {
            Problem::SingleLabel => Label::One((0..classes).max_by(|&a, &b| noisy[a].total_cmp(&noisy[b])).unwrap()),
            Problem::MultiLabel => Label::Several((0..classes).filter(|&class| noisy[class] > 0.5).collect()),
        });
        logits.extend(row.iter().map(|logit| logit * temperature));
    }
    Answers::of_logits(&labels, classes, logits, 0.5)
}

#[test]
fn an_accuracys_interval_is_that_of_newcombes_examples() {
    // Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3.
    for (correct, images, expected) in
        [(81, 263, [25.53, 36.62]), (15, 148, [6.24, 16.05]), (0, 20, [0.0, 16.11]), (1, 29, [0.61, 17.18])]
    {
        let labels: Vec<_> = (0..images).map(|image| Label::One(usize::from(image >= correct))).collect();
        let answers = Answers::of_logits(&labels, 2, [1.0, 0.0].repeat(images), 0.5);
        let by_counts = Estimate::of_accuracy(100.0 * correct as f64 / images as f64, Some(images as u64));
        for estimate in [by_counts, Metric::TOP1.measure(&Sample::whole(&answers)).unwrap()] {
            assert_eq!(estimate.interval.unwrap().map(|end| (end * 100.0).round() / 100.0), expected);
        }
    }
}

#[test]
fn the_intervals_hold_the_true_value_about_95_times_in_100() {
    const DRAWS: u64 = 400;
    for (problem, classes, temperature) in
        [(Problem::SingleLabel, 2, 1.0), (Problem::SingleLabel, 8, 2.0), (Problem::MultiLabel, 6, 1.0)]
    {
        let of =
            |seed, images| Estimates::of(&Sample::whole(&simulated(seed, problem, [images, classes], temperature)));
        let draws: Vec<_> = (1..=DRAWS).map(|seed| of(seed, 300)).collect();
        for (metric, truth) in of(0, 100_000).iter().filter(|(_, truth)| truth.value < 100.0) {
            let intervals = draws.iter().map(|draw| draw.get(metric).unwrap().interval.unwrap());
            let held =
                intervals.filter(|[low, high]| (low..=high).contains(&&truth.value)).count() as f64 / DRAWS as f64;
            // The calibration error's is made wider on purpose.
            let most = if metric.name() == "ece" { 1.0 } else { 0.985 };
            assert!((0.90..=most).contains(&held), "{metric} with {classes} classes: {held}");
        }
    }
}

#[test]
fn the_temperature_undoes_a_scaling_of_the_logits() {
    for temperature in [0.1, 1.0, 2.5, 20.0] {
        let calibration = Calibration::of(&simulated(1, Problem::SingleLabel, [20_000, 6], temperature)).unwrap();
        assert!((calibration.temperature.unwrap() / f64::from(temperature) - 1.0).abs() < 0.03, "{calibration:?}");
        assert!(crate::Bin::error(&calibration.corrected_bins) < 1.5);
    }
    let backwards = Calibration::of(&simulated(1, Problem::SingleLabel, [500, 6], -1.0)).unwrap();
    assert_eq!((backwards.temperature, backwards.corrected_bins), (None, Vec::new()));
}

#[test]
fn stored_metrics_that_are_not_in_the_list_are_passed_over() {
    let stored = r#"{"mcc": {"value": 0.5, "interval": null}, "brier": {"value": 1, "interval": [0, 2]}}"#;
    let estimates: Estimates = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&estimates).unwrap(), r#"{"mcc":{"value":0.5,"interval":null}}"#);
}

proptest! {
    #![proptest_config(dawnwatch_testing::seeded(300))]

    #[test]
    fn leaving_an_image_out_gives_what_measuring_the_rest_does(
        seed: u64, is_multi_label: bool, images in 2..25usize, classes in 2..20usize
    ) {
        let problem = if is_multi_label { Problem::MultiLabel } else { Problem::SingleLabel };
        let drawn = simulated(seed, problem, [images, classes], 0.5);
        // Whole numbers tie.
        let logits = drawn.logits.iter().flatten().map(|logit| logit.round()).collect();
        let label = |row| if is_multi_label { Label::Several(drawn.labels(row).collect()) } else { Label::One(drawn.predictions[row].label) };
        let answers = Answers::of_logits(&Vec::from_iter((0..images).map(label)), classes, logits, 0.5);
        // Kappa keeps the distances between the classes of the whole.
        for definition in LIST.iter().filter(|it| it.problems.contains(&problem) && it.name != "kappa_quadratic") {
            let Some(whole) = (definition.measure)(&Sample::whole(&answers)) else { continue };
            let rest = |left_out| Sample::of_rows(&answers, (0..images).filter(|&row| row != left_out).collect());
            let offsets = (0..images).filter_map(|row| Some((definition.measure)(&rest(row))?.value - whole.without_each[row]));
            let offsets: Vec<f64> = offsets.collect();
            prop_assert!(offsets.iter().all(|it| (it - offsets[0]).abs() < 1e-9), "{}: {offsets:?}", definition.name);
            let Estimate { value, interval } = whole.estimate(definition.unit);
            prop_assert!(interval.is_some_and(|[low, high]| low <= value && value <= high));
        }
    }
}
