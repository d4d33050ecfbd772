//! Runs that differ only in their seed, taken together.

use dawnwatch_core::config::{DataSource, RunConfig};
use dawnwatch_core::run::conditions::{DataId, Method};
use dawnwatch_metrics::Metric;

use super::caveats::Bound;
use super::criteria::Criteria;
use super::run::Run;

/// All that decides a run's rows, besides its seed.
#[derive(PartialEq)]
struct Setup<'a> {
    config: RunConfig,
    method: Option<&'a Method>,
    validation: Option<&'a DataId>,
}

impl<'a> Setup<'a> {
    /// `None` unless our trainer made the run, and it has a row.
    fn of(run: &'a Run) -> Option<Self> {
        let mut config = RunConfig { seed: 0, ..run.config.clone()? };
        let conditions = &run.details.as_ref()?.score.conditions;
        let mut validation = Some(&conditions.data);
        if config.data.val_split.is_some() {
            // The seed chooses the images that are held out, so only their folder can be compared.
            config.data.fingerprint.clear();
            validation = None;
        } else if let DataSource::Path(path) = &mut config.data.source {
            // The fingerprint stands for the images, wherever each host keeps them.
            path.clear();
        }
        Some(Self { config, method: conditions.method.as_ref(), validation })
    }
}

/// The indices of each set of such runs, in the order given. Any other run is a set of its own.
pub fn sets(runs: &[Run]) -> Vec<Vec<usize>> {
    let setups: Vec<_> = runs.iter().map(Setup::of).collect();
    let seed = |index: usize| runs[index].config.as_ref().map(|config| config.seed);
    let mut sets = Vec::<Vec<usize>>::new();
    for (index, setup) in setups.iter().enumerate() {
        // A repeat of a seed would count it twice.
        let takes_it = |set: &&mut Vec<usize>| {
            setup.is_some() && setups[set[0]] == *setup && set.iter().all(|&other| seed(other) != seed(index))
        };
        match sets.iter_mut().find(takes_it) {
            Some(set) => set.push(index),
            None => sets.push(vec![index]),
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
        let mut bounds = members().filter_map(|run| Some(run.bound(run.first_at_target(criteria)?, criteria)));
        Self {
            runs: set.len(),
            reached: crossings().flatten().count(),
            hours: Spread::of(crossings().map(|point| point?.hours)),
            epoch: Spread::of(crossings().map(|point| Some(point?.epoch))),
            // Our trainer's start is always known, so several runs have at most one kind of doubt.
            bound: bounds.find(|&bound| bound != Bound::Exact).unwrap_or(Bound::Exact),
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
