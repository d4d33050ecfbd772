//! Runs that differ only in their seed or their fold, taken together.

use std::collections::HashMap;

use dawnwatch_core::run::conditions::{Method, ScoredBy};
use dawnwatch_core::run::hyperparameters::Settings;
use dawnwatch_metrics::Metric;

use super::caveats::Bound;
use super::criteria::Criteria;
use super::run::Run;
use super::source::ImageSet;

/// What must be compared between two runs that have the same settings.
struct Replicate<'a> {
    method: Option<Method>,
    images: ImageSet,
    seeds: &'a Settings,
    has_random_seed: bool,
    /// Whether the seed or the fold may choose its validation images.
    may_choose_images: bool,
    /// Whether its script is known to be the same, so that other images can only be another fold.
    has_known_script: bool,
}

impl<'a> Replicate<'a> {
    /// `None` unless it has a row, and says how it was trained.
    fn of(run: &'a Run) -> Option<Self> {
        let (conditions, settings) = (&run.details.as_ref()?.score.conditions, &run.hyperparameters);
        // Folds may differ by a step.
        let method = conditions.method.clone().map(|it| Method { steps_per_epoch: None, hours_from: None, ..it });
        let has_trainers_set =
            method.as_ref().is_some_and(|it| matches!(it.scored_by, ScoredBy::Trainer | ScoredBy::Snapshot { .. }));
        let holds_images_out = run.config.as_ref().is_some_and(|config| config.data.val_split.is_some());
        Some(Self {
            method,
            images: run.images().filter(|_| !settings.is_empty())?,
            seeds: &settings.seeds,
            has_random_seed: settings.has_random_seed,
            may_choose_images: has_trainers_set || holds_images_out || settings.has_fold(),
            has_known_script: has_trainers_set && settings.hidden.contains_key("script"),
        })
    }

    /// A repeat of a seed would count it twice.
    fn goes_with(&self, other: &Self) -> bool {
        let has_same_images = self.images == other.images;
        let is_other_draw =
            self.seeds != other.seeds || self.has_random_seed || (self.has_known_script && !has_same_images);
        self.method == other.method && (has_same_images || self.may_choose_images) && is_other_draw
    }
}

/// The indices of each set of such runs, in the order given. Any other run is a set of its own.
pub fn sets(runs: &[Run]) -> Vec<Vec<usize>> {
    let replicates: Vec<_> = runs.iter().map(Replicate::of).collect();
    let (mut sets, mut with_settings) = (Vec::<Vec<usize>>::new(), HashMap::<_, Vec<usize>>::new());
    for (index, run) in runs.iter().enumerate() {
        let trainer = run.basis().map(|basis| &basis.trainer);
        let alike =
            with_settings.entry((trainer, &run.hyperparameters.shown, &run.hyperparameters.hidden)).or_default();
        let goes_with = |&other: &usize| {
            replicates[index].as_ref().zip(replicates[other].as_ref()).is_some_and(|(a, b)| a.goes_with(b))
        };
        match alike.iter().find(|&&set| sets[set].iter().all(goes_with)) {
            Some(&set) => sets[set].push(index),
            None => {
                alike.extend(replicates[index].as_ref().map(|_| sets.len()));
                sets.push(vec![index]);
            }
        }
    }
    sets
}

/// The median of some runs' values, and the range of those that have one.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Spread {
    pub median: Option<f64>,
    pub range: Option<[f64; 2]>,
}

impl Spread {
    /// A missing value counts as larger than any, since leaving out the runs that missed would flatter the rest.
    fn of(values: impl ExactSizeIterator<Item = Option<f64>>) -> Self {
        let count = values.len();
        let mut known: Vec<f64> = values.flatten().collect();
        known.sort_by(f64::total_cmp);
        let middle = known.get(count.saturating_sub(1) / 2).zip(known.get(count / 2));
        Self {
            median: middle.map(|(lower, upper)| (lower + upper) / 2.0),
            range: known.first().zip(known.last()).map(|(&lowest, &highest)| [lowest, highest]),
        }
    }
}

/// Of one set.
pub struct Summary {
    pub runs: usize,
    /// How many reached the target. This and the next three are empty without one.
    pub reached: usize,
    pub hours: Spread,
    pub epoch: Spread,
    pub bound: Bound,
    /// Of each run's best checkpoint, by `metric`.
    pub best: Spread,
    pub metric: Metric,
}

impl Summary {
    pub fn of(runs: &[Run], set: &[usize], criteria: &Criteria) -> Self {
        let metric = criteria.best_metric(Run::problem_of(runs));
        let members = || set.iter().map(|&index| &runs[index]);
        let crossings = || members().map(|run| run.first_at_target(criteria));
        let bounds = members().filter_map(|run| Some(run.bound(run.first_at_target(criteria)?, criteria)));
        Self {
            runs: set.len(),
            reached: crossings().flatten().count(),
            hours: Spread::of(crossings().map(|point| point?.hours)),
            epoch: Spread::of(crossings().map(|point| Some(point?.epoch))),
            bound: bounds
                .filter(|&it| it != Bound::Exact)
                .reduce(|a, b| if a == b { a } else { Bound::Unknown })
                .unwrap_or(Bound::Exact),
            best: Spread::of(members().map(|run| run.best(criteria)?.value(metric))),
            metric,
        }
    }

    /// Whether the median run reached the target.
    pub fn has_reached(&self) -> bool {
        self.epoch.median.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_counts_toward_the_median_and_not_the_range() {
        let spread = |values: &[Option<f64>]| Spread::of(values.iter().copied());
        assert_eq!(spread(&[Some(4.0), None, Some(1.0)]), Spread { median: Some(4.0), range: Some([1.0, 4.0]) });
        assert_eq!(spread(&[Some(4.0), None, Some(1.0), Some(2.0)]).median, Some(3.0));
        assert_eq!(spread(&[None, Some(1.0)]), Spread { median: None, range: Some([1.0, 1.0]) });
        assert_eq!(spread(&[None]), Spread::default());
    }
}
