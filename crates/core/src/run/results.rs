//! The lines of `results.tsv`.

use std::fmt;

use dawnwatch_metrics::Problem;

use super::clock::Clock;
use super::score::Score;
use crate::config::{format_epoch, known_epoch};

pub fn header(problem: Problem) -> &'static str {
    match problem {
        Problem::SingleLabel => "epoch\thours\ttop1Accuracy\ttop5Accuracy\n",
        Problem::MultiLabel => "epoch\thours\tmap\tf1_micro\n",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub epoch: f64,
    pub hours: Option<f64>,
    pub problem: Problem,
    /// In percent.
    pub values: [Option<f64>; 2],
}

impl Row {
    pub fn of(score: &Score, clock: Clock) -> Self {
        let hours = match clock {
            Clock::Wall => score.wall_hours,
            Clock::Train => score.train_hours,
        };
        Self { epoch: score.epoch, hours, problem: score.tally.problem(), values: score.tally.headline() }
    }

    /// The first two cells.
    pub(super) fn moment(&self) -> String {
        format!("{}\t{}", known_epoch(self.epoch).map(format_epoch).unwrap_or_default(), cell(self.hours, 6))
    }
}

/// An unknown value is empty.
pub fn cell(value: Option<f64>, decimals: usize) -> String {
    value.map(|value| format!("{value:.decimals$}")).unwrap_or_default()
}

impl PartialEq for Row {
    fn eq(&self, other: &Self) -> bool {
        let parts = |row: &Self| (known_epoch(row.epoch), row.hours, row.values);
        parts(self) == parts(other)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [first, second] = self.values.map(|value| cell(value, 2));
        writeln!(f, "{}\t{first}\t{second}", self.moment())
    }
}
