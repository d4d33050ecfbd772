//! The report for a terminal.

use dawnwatch_core::progress::counted;
use dawnwatch_metrics::{Estimates, Metric};

use super::comparison::{Comparison, time_cell};
use super::criteria::Criteria;
use super::details::Details;
use super::phrases::{self, TimeStyle};
use super::point::Point;
use super::report::Report;
use super::run::Run;

const MAX_CLASSES: usize = 5;
const MAX_SLICES: usize = 30;
const MAX_RANKS: usize = 20;
const MAX_PATHS: usize = 3;
/// More runs than this, even if each is named, get only the ranking.
const MAX_DETAILED: usize = 4;

/// `epoch 3, 0.081944 hours (4m 55s)`, with the cost if there is a price.
pub fn moment(point: &Point, criteria: &Criteria) -> String {
    phrases::moment(point, criteria, TimeStyle::Hours)
}

/// When the target was reached, or how near the run came.
pub fn verdict(run: &Run, criteria: &Criteria) -> Option<String> {
    phrases::verdict(run, criteria, TimeStyle::Hours)
}

/// As in `12m 52s`. `None` unless the run has reached a target.
pub fn time_to_target(run: &Run, criteria: &Criteria) -> Option<String> {
    let point = run.first_at_target(criteria)?;
    Some(time_cell(point.hours, run.bound(point, criteria), TimeStyle::Human))
}

/// The command that scores these runs.
pub fn command_for<'a>(paths: impl IntoIterator<Item = &'a str>, eval_name: &str) -> String {
    phrases::command_for(paths, eval_name)
}

/// The verdict, the ranking and the runs that need attention, where there are several. `eval_name` may be empty.
pub fn render(report: &Report, eval_name: &str) -> String {
    let Report { runs, criteria, .. } = report;
    let named = Vec::from_iter(runs.iter().filter(|run| !run.is_found || runs.len() == 1));
    let detailed = if named.len() <= MAX_DETAILED { named } else { Vec::new() };
    let details = detailed.iter().map(|run| run_lines(run, criteria));
    let mut paragraphs = match runs.len() {
        1 => details.chain([report.sentences(), unscored_lines(runs, eval_name)]).collect(),
        _ => {
            let ranking =
                [report.sentences(), comparison_lines(report), trouble_lines(runs), unscored_lines(runs, eval_name)];
            Vec::from_iter(ranking.into_iter().chain(details))
        }
    };
    let hint =
        (detailed.len() < runs.len()).then(|| "For a run's details, give `dawnwatch report` its path.".to_owned());
    paragraphs.push(interval_notes(runs).into_iter().chain(hint).collect());

    let mut text = String::new();
    for lines in paragraphs.iter().filter(|lines| !lines.is_empty()) {
        if !text.is_empty() {
            text.push('\n');
        }
        for line in lines {
            // Names may hold escape sequences.
            text += &phrases::printable(line);
            text.push('\n');
        }
    }
    text
}

/// As in `top-1 22.50%, top-5 76.10%`, for those of the metrics that are known.
pub fn values(estimates: &Estimates, metrics: impl IntoIterator<Item = Metric>) -> String {
    let named = |metric: Metric| Some(format!("{metric} {}", metric.show(estimates.value(metric)?)));
    Vec::from_iter(metrics.into_iter().filter_map(named)).join(", ")
}

fn run_lines(run: &Run, criteria: &Criteria) -> Vec<String> {
    let leading = run.leading_metrics(criteria);
    let scores = |point: &Point| {
        let loss = point.value(Metric::LOSS).filter(|_| !leading.contains(&Metric::LOSS));
        let loss = loss.map(|loss| format!(", loss {loss:.4}")).unwrap_or_default();
        format!("{}{loss} at {}", phrases::scores(point, &leading), moment(point, criteria))
    };
    let mut lines = vec![format!("{}: {}", run.path, phrases::state(run))];
    if let Some(point) = run.best(criteria) {
        lines.push(format!("  best    {}", scores(point)));
        let is_other = |metric: &Metric| !leading.contains(metric) && !Metric::WITHOUT_LOGITS.contains(metric);
        let others = values(&point.metrics, Metric::ALL.into_iter().filter(is_other));
        lines.extend((!others.is_empty()).then(|| format!("          {others}")));
    }
    if let Some(point) = run.points.last() {
        lines.push(format!("  last    {}", scores(point)));
    }
    if let Some(verdict) = verdict(run, criteria) {
        lines.push(format!("  target  {verdict}"));
    }
    for (index, line) in run.average_lines(criteria, TimeStyle::Hours).into_iter().enumerate() {
        lines.push(format!("  {:7} {line}", if index == 0 { "average" } else { "" }));
    }
    if let Some(details) = &run.details {
        lines.extend(weakest_classes_line(details));
        lines.extend(slice_lines(details, &leading));
    }
    lines.extend(run.notes().into_iter().map(|(title, note)| format!("  {title:7} {note}")));
    lines
}

/// By top-1, or in a multi-label run by F1.
fn weakest_classes_line(details: &Details) -> Option<String> {
    let with_images = details.classes().into_iter().filter(|class| class.images > 0);
    let mut classes: Vec<_> = with_images.filter_map(|class| Some((class.name, class.top1.or(class.f1)?))).collect();
    if classes.is_empty() {
        return None;
    }
    classes.sort_by(|(_, a), (_, b)| a.total_cmp(b));
    let weakest: Vec<_> = classes.iter().take(MAX_CLASSES).map(|(name, rate)| format!("{name} {rate:.1}%")).collect();
    let by = if details.score.tally.problem().is_single_label() { "" } else { ", by F1" };
    Some(format!("  weakest {}{by}", weakest.join(", ")))
}

fn slice_lines(details: &Details, metrics: &[Metric]) -> Vec<String> {
    let slices = details.slices();
    let mut lines = Vec::new();
    for slice in slices.iter().take(MAX_SLICES) {
        let (values, images) =
            (values(&slice.metrics, metrics.iter().copied()), counted(slice.images as usize, "image"));
        lines.push(format!("  slice   {} = {}: {values}, of {images}", slice.attribute, slice.value));
    }
    if slices.len() > MAX_SLICES {
        lines.push(format!("  slice   and {} more, which --format html shows", slices.len() - MAX_SLICES));
    }
    lines
}

fn comparison_lines(report: &Report) -> Vec<String> {
    let Comparison { titles, rows, notes } =
        Comparison::new(&report.runs, &report.ranking, report.criteria, TimeStyle::Hours);
    let has_settings = rows.iter().any(|row| !row.differs.is_empty());
    let line = |rank: String, cells: &[String], differs: &str, run: String| {
        [&[rank], cells, has_settings.then(|| differs.to_owned()).as_slice(), &[run]].concat()
    };
    let mut table = vec![line("rank".into(), &titles, "what differs", "run".into())];
    for row in rows.iter().take(MAX_RANKS) {
        let paths = phrases::listed(row.runs.iter().map(|&index| &*report.runs[index].path), MAX_PATHS);
        table.push(line(row.rank.to_string(), &row.cells, &row.differs, paths));
    }
    let mut lines = if rows.is_empty() { Vec::new() } else { aligned(&table) };
    if rows.len() > MAX_RANKS {
        lines.push(format!("And {} more, which --format html, xlsx and json have.", rows.len() - MAX_RANKS));
    }
    lines.extend(notes.into_iter().map(String::from));
    lines
}

/// The runs that are dead, or have been scored without getting a row.
fn trouble_lines(runs: &[Run]) -> Vec<String> {
    let line = |run: &Run| {
        let differs = run.names.differs();
        let name = if differs.is_empty() { String::new() } else { format!(" ({differs})") };
        match run.death {
            Some(death) => Some(format!("{}{name} is dead: {death}.", run.path)),
            None if run.points.is_empty() && !run.is_unscored() => {
                Some(format!("{} has no row: {}.", run.path, phrases::state(run)))
            }
            None => None,
        }
    };
    let mut lines = Vec::from_iter(runs.iter().filter_map(line));
    let more = lines.split_off(lines.len().min(MAX_RANKS)).len();
    lines.extend((more > 0).then(|| format!("And {more} more are dead or have no row.")));
    lines
}

fn unscored_lines(runs: &[Run], eval_name: &str) -> Vec<String> {
    let mut paths = Vec::from_iter(runs.iter().filter(|run| run.is_unscored()).map(|run| &*run.path));
    paths.sort_unstable();
    let command = command_for(paths.iter().copied().take(MAX_RANKS), eval_name);
    match paths.len() {
        0 => Vec::new(),
        1 => vec![format!("1 run is unscored. To score it: {command}")],
        count @ ..=MAX_RANKS => vec![format!("{count} runs are unscored. To score them: {command}")],
        count => vec![format!("{count} runs are unscored. To score the first {MAX_RANKS}: {command}")],
    }
}

/// Pads all but the last cell of each row.
pub fn aligned(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let lines = rows.iter().map(|row| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")));
    lines.map(|cells| cells.collect::<String>().trim_end().to_owned()).collect()
}

fn interval_notes(runs: &[Run]) -> Vec<String> {
    let last_points: Vec<_> = runs.iter().filter_map(|run| run.points.last()).collect();
    let mut notes = Vec::new();
    if last_points.iter().any(|point| point.images.is_some()) {
        notes.push("In brackets: the 95% interval for this many images.".to_owned());
    }
    if last_points.iter().any(|point| point.images.is_none()) {
        notes.push("A results file gets intervals from --num_eval_images.".to_owned());
    }
    notes
}
