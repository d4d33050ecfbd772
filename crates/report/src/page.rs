//! The report as one HTML file, with no script and no network use.
//!
//! These modules work out what the page says. The markup is in `templates/report`, which escapes every value.

pub(crate) mod breakdown;
mod charts;
mod groups;
mod matrix;
mod ranking;
mod reliability;

use askama::Template;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::overlap::Overlap;

use super::criteria::Criteria;
use super::phrases::{self, TimeStyle};
use super::point::Point;
use super::report::Report;
use super::run::Run;
use super::run_label::RunLabel;
use super::seal;
use breakdown::Breakdown;
use charts::Charts;
use ranking::Ranking;

/// As many as the charts have kinds of line for.
const MOST_CHARTED: usize = 16;
const REFRESH_SECONDS: u32 = 10;

#[derive(Template)]
#[template(path = "report/page.html")]
struct Page {
    subject: String,
    heading: String,
    /// The lines under it.
    remarks: Vec<String>,
    /// `None` for a single run.
    ranking: Option<Ranking>,
    summaries: Vec<RunSummary>,
    charts: Charts,
    breakdowns: Vec<Breakdown>,
    private_page: Option<String>,
    refresh_seconds: Option<u32>,
    written_at: String,
}

#[derive(Default)]
pub struct Options<'a> {
    /// The relative address of the page with the pictures, if there is one.
    pub private_page: Option<String>,
    /// Whether it is going to be written again.
    pub is_live: bool,
    pub eval_name: &'a str,
}

pub fn render(report: &Report, options: Options) -> Vec<u8> {
    let Report { runs: all, criteria, .. } = report;
    // A dead run's loss would flatten every other curve.
    let is_all_dead = report.by_rank().all(|index| all[index].death.is_some());
    let alive = report.by_rank().filter(|&index| is_all_dead || all[index].death.is_none());
    let mut charted = Vec::from_iter(alive.take(MOST_CHARTED));
    // While all fit, a run keeps its colour as the ranking changes.
    charted.sort_unstable();
    let runs = &match &all[..] {
        [only] => vec![only.clone()],
        _ => charted.iter().map(|&index| all[index].clone()).collect(),
    };
    let mut remarks = report.sentences();
    let heading = match &all[..] {
        [run] => {
            let (heading, remark) = answer(run, criteria);
            let of_means = run.average_lines(criteria, TimeStyle::Human).into_iter().filter(|_| !run.means.is_empty());
            let troubles = [
                run.death.map(|death| format!("This run is dead: {death}.")),
                run.overlap.and_then(Overlap::warning).map(|warning| format!("{warning}.")),
            ];
            let of_means = of_means.map(|line| format!("With averaged weights: {line}."));
            remarks.splice(0..0, remark.into_iter().chain(of_means).chain(troubles.into_iter().flatten()));
            heading
        }
        _ if report.verdict.is_some() => remarks.remove(0),
        _ => "There is no verdict until two runs are scored.".to_owned(),
    };
    let page = Page {
        subject: if let [run] = &all[..] { run.names.folder.clone() } else { counted(all.len(), "run") },
        heading,
        remarks,
        ranking: (all.len() != 1).then(|| Ranking::new(report, &charted, options.eval_name)),
        summaries: (0..runs.len()).map(|index| RunSummary::new(index, runs, criteria)).collect(),
        charts: Charts::new(runs, criteria),
        breakdowns: (0..runs.len()).filter_map(|index| Breakdown::new(index, runs, criteria)).collect(),
        private_page: options.private_page,
        refresh_seconds: options.is_live.then_some(REFRESH_SECONDS),
        written_at: chrono::Local::now().format("%Y-%m-%d %H:%M:%S").to_string(),
    };
    seal::sealed(format!("{page}\n").into_bytes())
}

/// When the target was reached, if there is one, and how good the run got.
fn answer(run: &Run, criteria: &Criteria) -> (String, Option<String>) {
    let metric = criteria.best_metric(run.problem());
    let best = run.best(criteria).and_then(|point| {
        let moment = phrases::moment(point, criteria, TimeStyle::Human);
        Some(format!("Best {metric}: {} at {moment}", phrases::estimate(&point.metrics, metric)?))
    });
    match phrases::verdict(run, criteria, TimeStyle::Human) {
        Some(verdict) => (format!("Target: {verdict}"), best),
        None => (best.unwrap_or_else(|| format!("No row has a {metric} yet")), None),
    }
}

struct RunSummary {
    run: RunLabel,
    target: Option<String>,
    best: Option<String>,
    last: Option<String>,
    average: Vec<String>,
    state: String,
    /// Titles and sentences.
    notes: Vec<(&'static str, String)>,
}

impl RunSummary {
    fn new(run_index: usize, runs: &[Run], criteria: &Criteria) -> Self {
        let run = &runs[run_index];
        let scores = |point: &Point| {
            format!(
                "{} at {}",
                phrases::scores(point, &run.leading_metrics(criteria)),
                phrases::moment(point, criteria, TimeStyle::Human)
            )
        };
        Self {
            run: RunLabel::new(run_index, runs),
            target: phrases::verdict(run, criteria, TimeStyle::Human),
            best: run.best(criteria).map(scores),
            last: run.points.last().map(scores),
            average: run.average_lines(criteria, TimeStyle::Human),
            state: phrases::state(run),
            notes: run.shareable_notes().into_iter().map(|(title, note)| (title, phrases::printable(&note))).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(path: &str, hours: f64) -> Run {
        let point = Point {
            epoch: 14.0,
            hours: Some(hours),
            ..Point::with_values([(dawnwatch_metrics::Metric::TOP1, 89.0)], None)
        };
        Run { path: path.to_owned(), points: vec![point], ..Run::default() }
    }

    fn html(runs: &[Run]) -> String {
        let criteria = Criteria { target: Some("top1=88".parse().unwrap()), ..Criteria::default() };
        String::from_utf8(render(&Report::new(runs.to_vec(), &criteria), Options::default())).unwrap()
    }

    #[test]
    fn every_time_is_shown_as_people_say_it() {
        let html = html(&[run("quick", 0.214395), run("slow", 0.37)]);
        for expected in [
            "<th>time to target</th>",
            "<td>12m 52s</td>",
            "reached at epoch 14, 12m 52s</strong>",
            "<title>89.00 at 12m 52s</title>",
            ">25m</text>",
        ] {
            assert!(html.contains(expected), "{expected} is not in {html}");
        }
        assert!(!html.contains("0.214") && !html.contains("hours"), "{html}");
    }

    #[test]
    fn a_path_stays_text() {
        let path = "<i>\"it's\"\u{1b}&";
        for html in [html(&[run(path, 1.0)]), html(&[run(path, 1.0), run(path, 2.0)])] {
            assert!(html.contains("&#60;i&#62;&#34;it&#39;s&#34;\u{fffd}&#38;"), "{html}");
            assert!(!html.contains("<i>") && !html.contains('\u{1b}'), "{html}");
        }
    }
}
