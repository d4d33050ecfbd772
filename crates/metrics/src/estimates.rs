//! All the metrics of some images.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::interval::Estimate;
use crate::metric::Metric;
use crate::sample::Sample;

/// One that is undefined or unknown is not among them. They are stored as a table by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Estimates(BTreeMap<Metric, Estimate>);

impl Estimates {
    pub fn of(sample: &Sample) -> Self {
        Metric::ALL.into_iter().filter_map(|metric| Some((metric, metric.measure(sample)?))).collect()
    }

    /// All that is known without logits. `correct` is by top-1 and by top-5.
    pub fn of_counts(images: u64, correct: [u64; 2], loss: Option<f64>) -> Self {
        let accuracy = |correct: u64| Estimate::of_accuracy(100.0 * correct as f64 / images as f64, Some(images));
        let accuracies = [Metric::TOP1, Metric::TOP5].into_iter().zip(correct.map(accuracy)).filter(|_| images > 0);
        accuracies.chain(loss.map(|value| (Metric::LOSS, Estimate { value, interval: None }))).collect()
    }

    pub fn get(&self, metric: Metric) -> Option<Estimate> {
        self.0.get(&metric).copied()
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.get(metric).map(|estimate| estimate.value)
    }

    /// In the list's order.
    pub fn iter(&self) -> impl Iterator<Item = (Metric, Estimate)> {
        self.0.iter().map(|(&metric, &estimate)| (metric, estimate))
    }
}

/// A later one replaces an earlier one.
impl FromIterator<(Metric, Estimate)> for Estimates {
    fn from_iter<I: IntoIterator<Item = (Metric, Estimate)>>(pairs: I) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl Serialize for Estimates {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

/// A later release's metrics are passed over.
impl<'de> Deserialize<'de> for Estimates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let known = |(name, estimate): (String, Estimate)| {
            Some((Metric::ALL.into_iter().find(|metric| metric.name() == name)?, estimate))
        };
        Ok(BTreeMap::deserialize(deserializer)?.into_iter().filter_map(known).collect())
    }
}
