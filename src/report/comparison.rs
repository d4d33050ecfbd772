//! Ranking runs, and the table that compares them.

use std::cmp::Ordering;

use super::doubts::Bound;
use super::phrases::{self, TimeStyle};
use super::{Criteria, Run, human_time};
use crate::config::{Metric, format_epoch};

/// Indices of `runs`, the winner first: by time to the target, and then by the best checkpoint.
pub fn ranking(runs: &[Run], criteria: &Criteria) -> Vec<usize> {
    let keys: Vec<_> = runs.iter().map(|run| RankKey::of(run, criteria)).collect();
    let mut order: Vec<_> = (0..runs.len()).collect();
    order.sort_by(|&a, &b| keys[a].compare(&keys[b]));
    order
}

struct RankKey {
    has_missed: bool,
    hours_to_target: Option<f64>,
    best_error: Option<f64>,
}

impl RankKey {
    fn of(run: &Run, criteria: &Criteria) -> Self {
        let crossing = run.first_at_target(criteria);
        Self {
            has_missed: crossing.is_none(),
            // Hours that leave out the beginning must not beat those that do not.
            hours_to_target: crossing.and_then(|point| point.hours).filter(|_| run.is_start_known()),
            best_error: run.best(criteria).and_then(|point| point.lower_is_better(criteria.best_metric)),
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        let by_reaching = self.has_missed.cmp(&other.has_missed);
        let by_time = unknown_last(self.hours_to_target, other.hours_to_target);
        let by_best = unknown_last(self.best_error, other.best_error);
        by_reaching.then(by_time).then(by_best)
    }
}

fn unknown_last(a: Option<f64>, b: Option<f64>) -> Ordering {
    match (a, b) {
        (Some(a), Some(b)) => a.total_cmp(&b),
        _ => a.is_none().cmp(&b.is_none()),
    }
}

/// The columns other than the rank and the run's name, which each format places for itself.
pub struct Comparison {
    pub titles: Vec<String>,
    /// The winner first.
    pub rows: Vec<RankedRun>,
}

pub struct RankedRun {
    pub rank: usize,
    pub run_index: usize,
    pub cells: Vec<String>,
}

impl Comparison {
    pub fn new(runs: &[Run], criteria: &Criteria, style: TimeStyle) -> Self {
        let mut rows = Vec::new();
        for (rank, run_index) in (1..).zip(ranking(runs, criteria)) {
            rows.push(RankedRun { rank, run_index, cells: cells(&runs[run_index], criteria, style) });
        }
        Self { titles: titles(criteria, style), rows }
    }
}

fn titles(criteria: &Criteria, style: TimeStyle) -> Vec<String> {
    let mut titles = Vec::new();
    if criteria.target.is_some() {
        titles.push(match style {
            TimeStyle::Hours => "hours to target".to_owned(),
            TimeStyle::Human => "time to target".to_owned(),
        });
        titles.push("epoch".to_owned());
        if criteria.cost_per_hour.is_some() {
            titles.push("cost".to_owned());
        }
    }
    titles.push(format!("best {}", criteria.best_metric));
    titles
}

fn cells(run: &Run, criteria: &Criteria, style: TimeStyle) -> Vec<String> {
    let mut cells = Vec::new();
    if criteria.target.is_some() {
        let crossing = run.first_at_target(criteria);
        cells.push(crossing.map_or("missed".to_owned(), |point| time_cell(point.hours, run.bound(point), style)));
        cells.push(crossing.map(|point| format_epoch(point.epoch)).unwrap_or_default());
        if criteria.cost_per_hour.is_some() {
            let cost = crossing.and_then(|point| criteria.cost(point));
            cells.push(cost.map(phrases::money).unwrap_or_default());
        }
    }
    let best = run.best(criteria).and_then(|point| match criteria.best_metric {
        Metric::Loss => point.loss.map(|loss| format!("{loss:.4}")),
        metric => phrases::accuracy(point, metric),
    });
    cells.push(best.unwrap_or_default());
    cells
}

fn time_cell(hours: Option<f64>, bound: Bound, style: TimeStyle) -> String {
    let Some(hours) = hours.filter(|_| bound != Bound::Unknown) else { return "unknown".to_owned() };
    let prefix = phrases::bound_prefix(bound);
    match style {
        TimeStyle::Hours => format!("{prefix}{hours:.6}"),
        TimeStyle::Human => format!("{prefix}{}", human_time::rounded(hours * human_time::HOUR)),
    }
}
