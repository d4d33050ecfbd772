//! Ranking runs, and the table that compares them.

use std::cmp::Ordering;

use dawnwatch_core::config::format_epoch;
use dawnwatch_metrics::Metric;

use super::caveats::Bound;
use super::criteria::Criteria;
use super::human_time;
use super::phrases::{self, TimeStyle};
use super::run::{Names, Run};
use super::seeds::{Spread, Summary};
use super::unfinished::cut_short;

/// Sets of indices of `runs`, the winner first: by the median time to the target, and then by the best checkpoint.
pub fn ranked(sets: Vec<Vec<usize>>, runs: &[Run], criteria: &Criteria) -> Vec<Vec<usize>> {
    let mut keyed = Vec::from_iter(sets.into_iter().map(|set| (RankKey::of(runs, &set, criteria), set)));
    keyed.sort_by(|(a, _), (b, _)| a.compare(b));
    keyed.into_iter().map(|(_, set)| set).collect()
}

struct RankKey {
    has_missed: bool,
    hours_to_target: Option<f64>,
    best_error: Option<f64>,
}

impl RankKey {
    fn of(runs: &[Run], set: &[usize], criteria: &Criteria) -> Self {
        let summary = Summary::of(runs, set, criteria);
        Self {
            has_missed: !summary.has_reached(),
            // Hours that leave out the beginning must not beat those that do not.
            hours_to_target: summary.hours.median.filter(|_| set.iter().all(|&index| runs[index].is_start_known())),
            best_error: summary.best.median.map(|best| summary.metric.badness(best)),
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
    /// What a reader needs to know of the rows.
    pub notes: Vec<&'static str>,
}

pub struct RankedRun {
    pub rank: usize,
    /// Several if they differ only in their seed or their fold.
    pub runs: Vec<usize>,
    /// The settings that tell it from the other rows. It may be empty.
    pub differs: String,
    pub cells: Vec<String>,
}

impl Comparison {
    /// Runs without a row are left out.
    pub fn new(runs: &[Run], ranking: &[Vec<usize>], criteria: &Criteria, style: TimeStyle) -> Self {
        let sets = ranking.iter().filter(|set| !runs[set[0]].points.is_empty()).cloned();
        let has_seeds = ranking.len() < runs.len();
        let counts_seeds = has_seeds && criteria.target.is_some();
        let (mut rows, is_short) = (Vec::new(), cut_short(runs));
        for (rank, mut run_indices) in (1..).zip(sets) {
            run_indices.sort_by_key(|&index| (runs[index].path.len(), &runs[index].path));
            let summary = Summary::of(runs, &run_indices, criteria);
            let mut cells = match run_indices[..] {
                [only] => cells(&runs[only], summary.metric, criteria, style),
                _ => summary_cells(&summary, criteria, style),
            };
            cells.extend(counts_seeds.then(|| format!("{} of {}", summary.reached, summary.runs)));
            let names @ Names { recipe, .. } = &runs[run_indices[0]].names;
            let mut differs = match run_indices.len() {
                1 => names.differs().to_owned(),
                count if recipe.is_empty() => format!("{count} runs"),
                count => format!("{recipe}, {count} runs"),
            };
            match run_indices.iter().filter(|&&index| is_short[index]).count() {
                0 => {}
                _ if run_indices.len() == 1 => differs = format!("{differs} (unfinished)").trim_start().to_owned(),
                count => differs += &format!(" ({count} unfinished)"),
            }
            rows.push(RankedRun { rank, runs: run_indices, differs, cells });
        }
        let mut titles = titles(criteria.best_metric(Run::problem_of(runs)), criteria, style);
        titles.extend(counts_seeds.then(|| "reached".to_owned()));
        let images = |row: &RankedRun| Vec::from_iter(row.runs.iter().filter_map(|&index| runs[index].images()));
        let of_first = rows.first().map(images).unwrap_or_default();
        let is_on_others = |own: Vec<_>| {
            let has_all = |some: &[_], others: &[_]| some.iter().all(|images| others.contains(images));
            !(own.is_empty() || of_first.is_empty() || (has_all(&own, &of_first) && has_all(&of_first, &own)))
        };
        let notes = [
            has_seeds.then_some(
                "Runs that differ only in their seed or fold share a row, which has their median and their range.",
            ),
            rows.iter()
                .map(images)
                .any(is_on_others)
                .then_some("Not all rows are of the same images, so their order may mislead."),
        ];
        Self { titles, rows, notes: notes.into_iter().flatten().collect() }
    }
}

fn titles(metric: Metric, criteria: &Criteria, style: TimeStyle) -> Vec<String> {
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
    titles.push(format!("best {metric}"));
    titles
}

fn cells(run: &Run, metric: Metric, criteria: &Criteria, style: TimeStyle) -> Vec<String> {
    let mut cells = Vec::new();
    if criteria.target.is_some() {
        let crossing = run.first_at_target(criteria);
        cells.push(
            crossing.map_or("missed".to_owned(), |point| time_cell(point.hours, run.bound(point, criteria), style)),
        );
        cells.push(crossing.map(|point| format_epoch(point.epoch)).unwrap_or_default());
        if criteria.cost_per_hour.is_some() {
            let cost = crossing.and_then(|point| criteria.cost(point));
            cells.push(cost.map(phrases::money).unwrap_or_default());
        }
    }
    let best = run.best(criteria).and_then(|point| phrases::estimate(&point.metrics, metric));
    cells.push(best.unwrap_or_default());
    cells
}

fn summary_cells(summary: &Summary, criteria: &Criteria, style: TimeStyle) -> Vec<String> {
    let with_range = |median: String, spread: Spread, show: &dyn Fn(f64) -> String| match spread.range {
        Some([lowest, highest]) => format!("{median} ({} to {})", show(lowest), show(highest)),
        None => median,
    };
    let mut cells = Vec::new();
    if criteria.target.is_some() {
        let hours = summary.hours;
        let median =
            if summary.has_reached() { time_cell(hours.median, summary.bound, style) } else { "missed".to_owned() };
        cells.push(with_range(median, hours, &|hours| time_cell(Some(hours), Bound::Exact, style)));
        cells.push(summary.epoch.median.map(format_epoch).unwrap_or_default());
        if let Some(price) = criteria.cost_per_hour {
            cells.push(hours.median.map(|hours| phrases::money(hours * price)).unwrap_or_default());
        }
    }
    let show = |value: f64| summary.metric.show(value);
    cells.push(with_range(summary.best.median.map(show).unwrap_or_default(), summary.best, &show));
    cells
}

pub fn time_cell(hours: Option<f64>, bound: Bound, style: TimeStyle) -> String {
    let Some(hours) = hours.filter(|_| bound != Bound::Unknown) else { return "unknown".to_owned() };
    let prefix = phrases::bound_prefix(bound);
    match style {
        TimeStyle::Hours => format!("{prefix}{hours:.6}"),
        TimeStyle::Human => format!("{prefix}{}", human_time::rounded(hours * human_time::HOUR)),
    }
}
