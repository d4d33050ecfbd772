//! Which checkpoints are kept. One that has no score yet always is.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::units::Step;
use dawnwatch_metrics::{Metric, Target};
use dawnwatch_report::{Point, best};

/// For averaging.
const LATEST: usize = 3;
/// For audits.
const ALONG_THE_WAY: usize = 5;

/// Of these checkpoints, those that are not needed.
pub fn needless(points: &BTreeMap<Step, Point>, target: Option<Target>) -> Vec<Step> {
    let mut kept: BTreeSet<Step> = points.keys().rev().take(LATEST).copied().collect();
    kept.extend(Metric::ALL.into_iter().filter_map(|metric| best(points.values(), metric)?.step));
    kept.extend(target.and_then(|target| points.values().find(|point| point.meets(target))?.step));
    let (mut steps, mut needless) = (Vec::from_iter(points.keys().copied()), Vec::new());
    while steps.len() > kept.len() + ALONG_THE_WAY {
        // The last is kept, so each of the others has a next one.
        let gap_without = |at: usize| steps[at + 1].0 - at.checked_sub(1).map_or(0, |before| steps[before].0);
        let spare = (0..steps.len()).filter(|&at| !kept.contains(&steps[at])).min_by_key(|&at| gap_without(at));
        needless.extend(spare.map(|at| steps.remove(at)));
    }
    needless
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(dawnwatch_testing::seeded(64))]

        #[test]
        fn the_best_and_the_latest_stay_and_the_rest_is_spread_out(rows in prop::collection::vec(prop::array::uniform3(0..100u8), 1..300)) {
            let mut points = BTreeMap::new();
            for (step, row) in (1..).map(Step).zip(&rows) {
                let values = Metric::WITHOUT_LOGITS.into_iter().zip(row.map(f64::from));
                points.insert(step, Point { step: Some(step), ..Point::with_values(values, None) });
                for step in needless(&points, None) {
                    points.remove(&step);
                }
            }
            prop_assert!(points.len() <= 11);
            prop_assert!((1..=rows.len() as u64).rev().take(3).all(|step| points.contains_key(&Step(step))));
            let values = |metric| points.values().filter_map(move |point| point.value(metric)).map(|value| value as u8);
            prop_assert_eq!(values(Metric::TOP1).max(), rows.iter().map(|row| row[0]).max());
            prop_assert_eq!(values(Metric::TOP5).max(), rows.iter().map(|row| row[1]).max());
            prop_assert_eq!(values(Metric::LOSS).min(), rows.iter().map(|row| row[2]).min());
            let steps = Vec::from_iter([0].into_iter().chain(points.keys().map(|step| step.0)));
            prop_assert!(steps.array_windows().all(|[a, b]| b - a <= 1 + rows.len() as u64 / 2));
        }
    }
}
