//! Which checkpoints each mean is of, which means are still to be made, and which no longer stand. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::config::{ImageSize, WeightSet};
use dawnwatch_core::run::averaging::{Member, Needed};
use dawnwatch_core::units::Step;

/// It is fixed, so the images that are reported have no part in choosing it.
pub const WINDOW: usize = 3;

/// A row of the trainer's own table.
#[derive(Clone, PartialEq)]
pub struct Row {
    pub weights: String,
    pub image_size: ImageSize,
    pub weight_set: Option<WeightSet>,
}

#[derive(Default)]
pub struct Windows {
    rows: BTreeMap<Step, Row>,
    /// The members of each stored mean.
    means: BTreeMap<Step, Vec<Member>>,
    /// The rows without a mean that stands, unless they have been passed over.
    pending: BTreeSet<Step>,
    /// The means that may have begun or ceased to stand.
    changed: BTreeSet<Step>,
}

impl Windows {
    pub fn set_row(&mut self, step: Step, row: Option<Row>) {
        if self.rows.get(&step) == row.as_ref() {
            return;
        }
        match row {
            Some(row) => self.rows.insert(step, row),
            None => self.rows.remove(&step),
        };
        let is_with_it = |members: &Vec<Member>| members.iter().any(|member| member.step == step);
        let with_it = self.means.range(step..).filter(|(_, members)| is_with_it(members)).map(|(&step, _)| step);
        for step in Vec::from_iter(with_it.chain([step])) {
            self.review(step);
        }
    }

    pub fn set_mean(&mut self, step: Step, members: Vec<Member>) {
        self.means.insert(step, members);
        self.review(step);
    }

    pub fn forget_mean(&mut self, step: Step) {
        self.means.remove(&step);
        self.review(step);
    }

    fn review(&mut self, step: Step) {
        if self.rows.contains_key(&step) && !self.stands(step) {
            self.pending.insert(step);
        } else {
            self.pending.remove(&step);
        }
        self.changed.extend(self.means.contains_key(&step).then_some(step));
    }

    /// Whether the step has a mean, all of whose checkpoints still have their rows.
    pub fn stands(&self, step: Step) -> bool {
        let has_row = |member: &Member| self.rows.get(&member.step).is_some_and(|row| row.weights == member.weights);
        self.means.get(&step).is_some_and(|members| members.iter().all(has_row))
    }

    pub fn changed(&self) -> Option<Step> {
        self.changed.first().copied()
    }

    pub fn mark_unchanged(&mut self, step: Step) {
        self.changed.remove(&step);
    }

    pub fn first_pending(&self) -> Option<Step> {
        self.pending.first().copied()
    }

    /// Until its row changes.
    pub fn pass_over(&mut self, step: Step) {
        self.pending.remove(&step);
    }

    /// The latest first. It starts again with each image size, since batch norm's statistics differ between sizes.
    pub fn window(&self, step: Step) -> Vec<Member> {
        let Some(last) = self.rows.get(&step) else { return Vec::new() };
        let is_alike = |row: &Row| (row.image_size, row.weight_set) == (last.image_size, last.weight_set);
        let rows = self.rows.range(..=step).rev().take(WINDOW).take_while(|(_, row)| is_alike(row));
        rows.map(|(&step, row)| Member { step, weights: row.weights.clone() }).collect()
    }

    /// `first_unscored` is the first checkpoint whose row is still to come, and `best` the step of the best mean.
    pub fn needed(&self, first_unscored: Option<Step>, best: Option<Step>) -> Needed {
        let next = self.first_pending().into_iter().chain(first_unscored).min().unwrap_or(Step::MAX);
        let before = self.rows.range(..next).rev().take(WINDOW - 1).map(|(&step, _)| step).last();
        let also = best.and_then(|step| self.means.get(&step)).into_iter().flatten().map(|member| member.step);
        Needed { from: before.unwrap_or_default(), also: also.collect() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn row(weights: u8, side: usize) -> Row {
        Row { weights: weights.to_string(), image_size: ImageSize::square(side), weight_set: None }
    }

    fn make_pending(windows: &mut Windows) {
        while let Some(step) = windows.first_pending() {
            windows.set_mean(step, windows.window(step));
        }
    }

    #[test]
    fn the_window_starts_again_with_each_size() {
        let mut windows = Windows::default();
        for (step, side) in (1..).zip([16, 16, 16, 16, 32, 32]) {
            windows.set_row(Step(step), Some(row(0, side)));
        }
        assert_eq!([1, 2, 4, 5, 6].map(|step| windows.window(Step(step)).len()), [1, 2, 3, 1, 2]);
        assert_eq!(windows.needed(None, None).from, Step(0));
        make_pending(&mut windows);
        assert_eq!(windows.needed(None, Some(Step(2))), Needed { from: Step(5), also: vec![Step(2), Step(1)] });
    }

    proptest! {
        #![proptest_config(dawnwatch_testing::seeded(200))]

        #[test]
        fn after_any_history_each_row_has_a_mean_of_todays_weights(changes in prop::collection::vec((1..8u64, prop::option::of(0..3u8)), 1..40)) {
            let (mut windows, mut rows) = (Windows::default(), BTreeMap::new());
            for (step, weights) in changes {
                windows.set_row(Step(step), weights.map(|weights| row(weights, 8)));
                rows.insert(Step(step), weights.map(|weights| weights.to_string()));
                if let Some(first) = windows.first_pending() {
                    let needed = windows.needed(None, None);
                    prop_assert!(windows.window(first).iter().all(|member| needed.contains(member.step)));
                }
                make_pending(&mut windows);
                for (&step, weights) in &rows {
                    prop_assert_eq!(windows.stands(step), weights.is_some());
                    let members = windows.means.get(&step).filter(|_| weights.is_some()).into_iter().flatten();
                    prop_assert!(members.into_iter().all(|it| rows[&it.step].as_ref() == Some(&it.weights)));
                }
            }
        }
    }
}
