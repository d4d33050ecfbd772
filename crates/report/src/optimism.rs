//! How far the best score of some runs is flattered, from the logits of the checkpoints that came near it.

use std::collections::HashMap;

use dawnwatch_core::progress::counted;
use dawnwatch_metrics::{Blocks, Metric};
use rayon::prelude::*;

use super::point::{Point, best};
use super::run::Run;

/// In half-widths of the best score's interval. A checkpoint that is further behind would never be chosen.
const REACH: f64 = 2.5;
/// The files of logits that are read: as many as have this many images in all, within these bounds.
const IMAGES_READ: u64 = 2_000_000;
const FILES_READ: [u64; 2] = [16, 2000];

/// A run's path, the file of logits, and the metric's value, which a rescoring would change.
type Key = (String, String, u64);

/// What has been read for earlier reports by the same criteria.
#[derive(Default)]
pub struct Readings(HashMap<Key, Option<Blocks>>);

#[derive(Clone, Copy, Debug)]
pub struct Optimism {
    pub metric: Metric,
    pub best: f64,
    /// What the best checkpoint may be expected to score on new images.
    pub expected: f64,
    /// How many it was chosen from.
    pub checkpoints: usize,
    /// Whether some that came near were left out, so that it may be more.
    pub is_lower_bound: bool,
    /// Whether the report also has runs on other images, as of other folds.
    pub is_of_one_set: bool,
}

impl Optimism {
    /// `runs` were scored on the same images. `None` if there was no choice, or the logits are not kept.
    pub fn of(runs: &[&Run], metric: Metric, readings: &mut Readings) -> Option<Self> {
        let top = best(runs.iter().flat_map(|run| &run.points), metric)?;
        let (value, [low, high]) = top.value(metric).zip(top.interval(metric))?;
        let with_value = |run, point| Some((run, point, Point::value(point, metric)?));
        let all = runs.iter().flat_map(|&run| run.points.iter().filter_map(move |point| with_value(run, point)));
        let mut near: Vec<(&Run, &Point, f64)> = all.collect();
        let checkpoints = near.len();
        near.retain(|(.., other)| (other - value).abs() <= REACH * (high - low) / 2.0);
        near.sort_by(|a, b| metric.badness(a.2).total_cmp(&metric.badness(b.2)));
        let rivals = near.len();
        near.truncate((IMAGES_READ / top.images?.max(1)).clamp(FILES_READ[0], FILES_READ[1]) as usize);

        let key = |&(run, point, value): &(&Run, &Point, f64)| {
            (run.path.clone(), point.logits.clone().unwrap_or_default(), value.to_bits())
        };
        let read = |run: &Run, point: &Point| Blocks::of(metric, &run.source.as_ref()?.logits(point)?.answers);
        let known = &readings.0;
        let with_blocks =
            |it: &(&Run, &Point, f64)| (key(it), known.get(&key(it)).cloned().unwrap_or_else(|| read(it.0, it.1)));
        readings.0 = near.par_iter().map(with_blocks).collect();
        readings.0[&key(near.first().filter(|_| checkpoints > 1)?)].as_ref()?;
        let blocks = Vec::from_iter(near.iter().filter_map(|it| readings.0[&key(it)].as_ref()));
        let expected = metric.badness(metric.badness(value) + dawnwatch_metrics::optimism(&blocks));
        Some(Self {
            metric,
            best: value,
            expected,
            checkpoints,
            is_lower_bound: blocks.len() < rivals,
            is_of_one_set: false,
        })
    }

    pub fn sentence(&self) -> String {
        let Self { metric, best, expected, checkpoints, is_lower_bound, is_of_one_set } = *self;
        let (best, expected, all) = (metric.show(best), metric.show(expected), counted(checkpoints, "checkpoint"));
        let outlook = match is_lower_bound {
            true => format!("expect {expected} or worse on new ones"),
            false if best == expected => "it leads so clearly that this does not flatter it".to_owned(),
            false => format!("expect about {expected} on new ones"),
        };
        let opening = if is_of_one_set { "On the commonest set of images, the" } else { "The" };
        format!("{opening} best {metric}, {best}, was chosen from {all} on the images that score it: {outlook}.")
    }
}
