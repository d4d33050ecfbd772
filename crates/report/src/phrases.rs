//! Phrases that the terminal's report and the page share.

use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::{counted, duration};
use dawnwatch_metrics::{Estimate, Estimates, Metric, Unit};

use super::caveats::Bound;
use super::criteria::Criteria;
use super::human_time;
use super::point::{Point, best};
use super::run::Run;

#[derive(Clone, Copy)]
pub enum TimeStyle {
    /// `0.214395`, as in `results.tsv`.
    Hours,
    /// `12m 52s`.
    Human,
}

/// The epoch and the time, with the cost if there is a price.
pub fn moment(point: &Point, criteria: &Criteria, style: TimeStyle) -> String {
    bounded_moment(point, Bound::Exact, criteria, style)
}

fn bounded_moment(point: &Point, bound: Bound, criteria: &Criteria, style: TimeStyle) -> String {
    let hours = point.hours.filter(|_| bound != Bound::Unknown);
    let prefix = bound_prefix(bound);
    let time = match (hours, style) {
        (Some(hours), TimeStyle::Hours) => format!("{prefix}{hours:.6} hours ({})", duration(hours * human_time::HOUR)),
        (Some(hours), TimeStyle::Human) => format!("{prefix}{}", human_time::rounded(hours * human_time::HOUR)),
        (None, TimeStyle::Hours) => "hours unknown".to_owned(),
        (None, TimeStyle::Human) => "time unknown".to_owned(),
    };
    let cost =
        hours.and(criteria.cost(point)).map(|cost| format!(", cost {prefix}{}", money(cost))).unwrap_or_default();
    let earlier = if matches!(bound, Bound::AtMost | Bound::Unknown) { " or before" } else { "" };
    format!("epoch {}{earlier}, {time}{cost}", format_epoch(point.epoch))
}

pub fn bound_prefix(bound: Bound) -> &'static str {
    match bound {
        Bound::AtMost => "at most ",
        Bound::AtLeast => "at least ",
        Bound::Exact | Bound::Unknown => "",
    }
}

pub fn money(cost: f64) -> String {
    if cost < 0.1 { format!("{cost:.4}") } else { format!("{cost:.2}") }
}

/// `top-1 (%)`, or `loss`.
pub fn with_unit(metric: Metric) -> String {
    if metric.unit() == Unit::Percent { format!("{metric} (%)") } else { metric.to_string() }
}

/// `93.58–94.51`.
pub fn interval([low, high]: [f64; 2], metric: Metric) -> String {
    // A dash could be read as the sign of a number.
    let (decimals, between) = (metric.unit().decimals(), if low < 0.0 { " to " } else { "–" });
    format!("{low:.decimals$}{between}{high:.decimals$}")
}

/// `94.06% (93.58–94.51)`.
pub fn estimate(estimates: &Estimates, metric: Metric) -> Option<String> {
    let Estimate { value, interval: ends } = estimates.get(metric)?;
    let ends = ends.map(|ends| format!(" ({})", interval(ends, metric))).unwrap_or_default();
    Some(format!("{}{ends}", metric.show(value)))
}

/// As in `top-1 94.06% (93.58–94.51)`, for those of the metrics that are known, and then the trainer's own top-1.
pub fn scores(point: &Point, metrics: &[Metric]) -> String {
    let named = |&metric: &Metric| Some(format!("{metric} {}", estimate(&point.metrics, metric)?));
    let own = point.trainer_top1.map(|theirs| format!("the trainer's own top-1 {theirs:.2}%"));
    Vec::from_iter(metrics.iter().filter_map(named).chain(own)).join(", ")
}

pub fn state(run: &Run) -> String {
    match run.state {
        Some(_) if run.is_unscored() && run.config.is_none() => "unscored".to_owned(),
        Some(_) if run.has_no_scores() && run.config.is_none() => "it has saved no checkpoint".to_owned(),
        Some(state) => state.to_string(),
        None => format!("a results file with {}", counted(run.points.len(), "row")),
    }
}

/// When the target was reached, or how near the run came. `None` without a target.
pub fn verdict(run: &Run, criteria: &Criteria, style: TimeStyle) -> Option<String> {
    let target = criteria.target?;
    if let Some(point) = run.first_at_target(criteria) {
        return Some(format!(
            "{target} reached at {}",
            bounded_moment(point, run.bound(point, criteria), criteria, style)
        ));
    }
    Some(match best(&run.points, target.metric).and_then(|point| point.value(target.metric)) {
        Some(value) => {
            let extreme = if target.metric.is_lower_better() { "lowest" } else { "highest" };
            format!("{target} missed; the {extreme} is {}", target.metric.show(value))
        }
        None if run.points.is_empty() => format!("{target} missed; nothing is scored"),
        None => format!("{target} missed; no row has a {}", target.metric),
    })
}

/// Replaces control characters, which names and paths may hold.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// The command that scores these runs, as a shell takes it.
pub fn command_for<'a>(paths: impl IntoIterator<Item = &'a str>, eval_name: &str) -> String {
    let word = |path: &str| {
        let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
        shlex::try_quote(&path).map_or_else(|_| printable(&path), Into::into)
    };
    let named = if eval_name.is_empty() { String::new() } else { format!(" --eval_name {eval_name}") };
    format!("dawnwatch eval {}{named}", Vec::from_iter(paths.into_iter().map(word)).join(" "))
}

/// `a, b and 3 more`.
pub fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>, most: usize) -> String {
    let more = names.len().saturating_sub(most);
    let shown = Vec::from_iter(names.take(most)).join(", ");
    if more > 0 { format!("{shown} and {more} more") } else { shown }
}
