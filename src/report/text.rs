//! The report for a terminal, and the phrases that the page shares with it.

use super::{Point, Question, Run, ranking};
use crate::config::{Metric, format_epoch};
use crate::progress::{counted, duration};

/// The most classes or slices listed.
const LISTED: usize = 5;
const LISTED_SLICES: usize = 30;

/// `epoch 3, 0.081944 hours (4m 55s)`, with the cost if there is a price.
pub fn moment(point: &Point, question: &Question) -> String {
    let time =
        point.hours.map_or("hours unknown".into(), |hours| format!("{hours:.6} hours ({})", duration(hours * 3600.0)));
    let cost = question.cost(point).map(|cost| format!(", cost {}", money(cost))).unwrap_or_default();
    format!("epoch {}, {time}{cost}", format_epoch(point.epoch))
}

pub fn money(cost: f64) -> String {
    if cost < 0.1 { format!("{cost:.4}") } else { format!("{cost:.2}") }
}

/// `94.06% (93.58–94.51)`.
pub fn accuracy(point: &Point, metric: Metric) -> Option<String> {
    let interval = point.interval(metric).map(|[low, high]| format!(" ({low:.2}–{high:.2})")).unwrap_or_default();
    Some(format!("{:.2}%{interval}", point.value(metric)?))
}

fn scores(point: &Point) -> String {
    let accuracies = [Metric::Top1, Metric::Top5]
        .into_iter()
        .filter_map(|metric| Some(format!("{metric} {}", accuracy(point, metric)?)));
    accuracies.chain(point.loss.map(|loss| format!("loss {loss:.4}"))).collect::<Vec<_>>().join(", ")
}

pub fn state(run: &Run) -> String {
    run.state
        .map_or_else(|| format!("a results file with {}", counted(run.points.len(), "row")), |state| state.to_string())
}

/// When the target was reached, or how near the run came.
pub fn verdict(run: &Run, question: &Question) -> Option<String> {
    let target = question.target?;
    let nearest = super::best(&run.points, target.metric).and_then(|point| point.value(target.metric));
    Some(match (run.crossing(question), nearest) {
        (Some(point), _) => format!("{target} reached at {}", moment(point, question)),
        (None, Some(nearest)) => format!("{target} missed; the highest is {nearest:.2}%"),
        (None, None) => format!("{target} missed; nothing is scored"),
    })
}

fn describe(run: &Run, question: &Question) -> Vec<String> {
    let mut lines = vec![format!("{}: {}", run.path, state(run))];
    for (word, point) in [("best", run.best(question)), ("last", run.points.last())] {
        lines.extend(point.map(|point| format!("  {word:8}{} at {}", scores(point), moment(point, question))));
    }
    lines.extend(verdict(run, question).map(|verdict| format!("  target  {verdict}")));
    let Some(details) = &run.details else { return lines };
    let mut classes: Vec<_> =
        details.classes().into_iter().filter_map(|class| Some((class.top1?, class.name))).collect();
    classes.sort_by(|a, b| a.0.total_cmp(&b.0));
    let weakest: Vec<_> = classes.iter().take(LISTED).map(|(top1, name)| format!("{name} {top1:.1}%")).collect();
    lines.extend((!weakest.is_empty()).then(|| format!("  weakest {}", weakest.join(", "))));
    let slices = details.slices();
    for slice in slices.iter().take(LISTED_SLICES) {
        let (attribute, [top1, top5]) =
            (slice.attribute.unwrap_or_default(), [slice.top1, slice.top5].map(Option::unwrap_or_default));
        let images = counted(slice.images as usize, "image");
        lines.push(format!("  slice   {attribute} = {}: top-1 {top1:.2}%, top-5 {top5:.2}%, of {images}", slice.name));
    }
    lines.extend(
        (slices.len() > LISTED_SLICES)
            .then(|| format!("  slice   and {} more, which --format html shows", slices.len() - LISTED_SLICES)),
    );
    lines
}

/// The ranked comparison: a header, and a row for each run.
pub fn comparison(runs: &[Run], question: &Question) -> Vec<Vec<String>> {
    let metric = question.best_metric;
    let mut header = vec!["rank".to_owned()];
    header.extend(question.target.iter().flat_map(|_| ["hours to target", "epoch"].map(String::from)));
    header.extend(question.target.and(question.cost_per_hour).map(|_| "cost".to_owned()));
    header.extend([format!("best {metric}"), "run".to_owned()]);
    let row = |(rank, index): (usize, usize)| {
        let (run, mut cells) = (&runs[index], vec![rank.to_string()]);
        let crossing = run.crossing(question);
        if question.target.is_some() {
            cells.push(
                crossing.map_or("missed".into(), |point| {
                    point.hours.map_or("unknown".into(), |hours| format!("{hours:.6}"))
                }),
            );
            cells.push(crossing.map(|point| format_epoch(point.epoch)).unwrap_or_default());
            cells.extend(
                question
                    .cost_per_hour
                    .map(|_| crossing.and_then(|point| question.cost(point)).map(money).unwrap_or_default()),
            );
        }
        let shown = |point: &Point| {
            if metric == Metric::Loss { point.loss.map(|loss| format!("{loss:.4}")) } else { accuracy(point, metric) }
        };
        cells.extend([run.best(question).and_then(shown).unwrap_or_default(), run.path.clone()]);
        cells
    };
    std::iter::once(header).chain((1..).zip(ranking(runs, question)).map(row)).collect()
}

pub fn render(runs: &[Run], question: &Question) -> String {
    let mut paragraphs: Vec<_> = runs.iter().map(|run| describe(run, question)).collect();
    if runs.len() > 1 {
        let rows = comparison(runs, question);
        let widths: Vec<_> =
            (0..rows[0].len()).map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0)).collect();
        let line = |row: &Vec<String>| {
            String::from_iter(row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")))
        };
        paragraphs.push(rows.iter().map(|row| line(row).trim_end().to_owned()).collect());
    }
    let with_interval: Vec<_> =
        runs.iter().filter_map(|run| run.points.last()).map(|point| point.images.is_some()).collect();
    let notes = [
        (true, "In brackets: the 95% interval for this many images."),
        (false, "A results file gets intervals from --num_eval_images."),
    ];
    paragraphs.push(
        notes.into_iter().filter(|(has, _)| with_interval.contains(has)).map(|(_, note)| note.to_owned()).collect(),
    );
    // Names may hold escape sequences.
    let plain = |lines: &Vec<String>| {
        String::from_iter(lines.iter().map(|line| line.replace(char::is_control, "\u{fffd}") + "\n"))
    };
    paragraphs.iter().filter(|lines| !lines.is_empty()).map(plain).collect::<Vec<_>>().join("\n")
}
