//! One run, as far as a report knows it.

use dawnwatch_core::config::RunConfig;
use dawnwatch_core::run::hyperparameters::{Hyperparameters, Settings};
use dawnwatch_core::run::overlap::Overlap;
use dawnwatch_metrics::{Metric, Problem};

use super::criteria::Criteria;
use super::curve::Curve;
use super::details::Details;
use super::health::Death;
use super::point::{Point, best};
use super::source::{ImageSet, Source};
use super::state::{RunState, TrainerStatus};

/// What a [`Report`](crate::Report) calls a run. None of it is a path or a secret.
#[derive(Clone, Default)]
pub struct Names {
    /// That of its folder or file, with only as many above that as tell it from the others.
    pub folder: String,
    /// The settings that tell its recipe from the others, as in `lr=0.1`. It may be empty.
    pub recipe: String,
    /// Those and its seed, or else its folder.
    pub title: String,
    /// Each setting that varies among the runs.
    pub settings: Settings,
}

impl Names {
    /// Its title without its folder, and so perhaps nothing.
    pub fn differs(&self) -> &str {
        if self.title == self.folder {
            ""
        } else {
            self.title.strip_suffix(&format!(" ({})", self.folder)).unwrap_or(&self.title)
        }
    }

    pub fn in_full(&self) -> String {
        match self.differs() {
            "" => self.folder.clone(),
            settings => format!("{settings} ({})", self.folder),
        }
    }
}

#[derive(Clone, Default)]
pub struct Run {
    pub path: String,
    pub names: Names,
    /// Whether it was found below a folder, and not asked for by name.
    pub is_found: bool,
    /// `None` for a results file.
    pub state: Option<RunState>,
    /// In the order of training.
    pub points: Vec<Point>,
    /// Those of `--average`.
    pub means: Vec<Point>,
    pub overlap: Option<Overlap>,
    /// The epochs of the checkpoints that were corrupt, vanished or skipped.
    pub unscored_epochs: Vec<f64>,
    pub training: Curve,
    /// The details of the best checkpoint.
    pub details: Option<Details>,
    /// Known if our trainer made the run.
    pub config: Option<RunConfig>,
    pub hyperparameters: Hyperparameters,
    pub death: Option<Death>,
    pub source: Option<Source>,
}

impl Run {
    pub fn problem(&self) -> Problem {
        self.points.first().map(|point| point.problem).unwrap_or_default()
    }

    /// That of the first that has a row.
    pub(super) fn problem_of(runs: &[Self]) -> Problem {
        runs.iter().find(|run| !run.points.is_empty()).map(Self::problem).unwrap_or_default()
    }

    pub fn best(&self, criteria: &Criteria) -> Option<&Point> {
        best(&self.points, criteria.best_metric(self.problem()))
    }

    /// Whether it has checkpoints, and no evaluator has come to any of them.
    pub fn is_unscored(&self) -> bool {
        self.has_no_scores() && self.state.is_some_and(|state| state.pending > 0)
    }

    pub fn has_no_scores(&self) -> bool {
        self.state.is_some_and(|state| {
            state == RunState { trainer: state.trainer, pending: state.pending, ..RunState::default() }
        })
    }

    pub fn is_training(&self) -> bool {
        self.state.is_some_and(|state| state.trainer == TrainerStatus::Running)
    }

    /// `None` for a results file.
    pub fn images(&self) -> Option<ImageSet> {
        let score = &self.details.as_ref()?.score;
        let place = self.source.as_ref().and_then(|source| source.image_place.as_ref());
        let unnamed_snapshot = place.and_then(|place| place.unnamed_snapshot()).map(String::from);
        Some(ImageSet { data: score.conditions.data.clone(), unnamed_snapshot, count: score.tally.images })
    }

    /// Top-5 says nothing with five classes or fewer.
    pub(super) fn is_worth_showing(&self, metric: Metric) -> bool {
        let classes = self.details.as_ref().map_or(0, |details| details.score.tally.per_class.images.len());
        metric != Metric::TOP5 || !(1..=5).contains(&classes)
    }

    pub(super) fn leading_metrics(&self, criteria: &Criteria) -> Vec<Metric> {
        criteria.leading_metrics(self.problem()).into_iter().filter(|&metric| self.is_worth_showing(metric)).collect()
    }

    /// The first row that meets the target.
    pub fn first_at_target(&self, criteria: &Criteria) -> Option<&Point> {
        let target = criteria.target?;
        self.points.iter().find(|point| point.meets(target))
    }
}
