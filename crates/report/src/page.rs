//! The report as one HTML file, with no script and no network use.
//!
//! These modules work out what the page says. The markup is in `templates/report`, which escapes every value.

pub(crate) mod breakdown;
mod charts;
mod groups;
mod matrix;
mod reliability;

use askama::Template;
use dawnwatch_core::progress::counted;

use super::comparison::Comparison;
use super::criteria::Criteria;
use super::phrases::{self, TimeStyle};
use super::point::Point;
use super::run::Run;
use super::run_label::RunLabel;
use super::seal;
use breakdown::Breakdown;
use charts::Charts;

#[derive(Template)]
#[template(path = "report/page.html")]
struct Page {
    subject: String,
    /// For a single run: the heading, and the line under it.
    answer: Option<(String, Option<String>)>,
    /// `None` for a single run.
    comparison: Option<Comparison>,
    summaries: Vec<RunSummary>,
    charts: Charts,
    breakdowns: Vec<Breakdown>,
    private_page: Option<String>,
    written_at: String,
}

/// `private_page` is the relative address of the page with the pictures, if there is one.
pub fn render(runs: &[Run], criteria: &Criteria, private_page: Option<String>) -> Vec<u8> {
    let page = Page {
        subject: match runs {
            [run] => phrases::printable(&run.name_among(runs)),
            _ => counted(runs.len(), "run"),
        },
        answer: if let [run] = runs { Some(answer(run, criteria)) } else { None },
        comparison: (runs.len() != 1).then(|| Comparison::new(runs, criteria, TimeStyle::Human)),
        summaries: (0..runs.len()).map(|index| RunSummary::new(index, runs, criteria)).collect(),
        charts: Charts::new(runs, criteria),
        breakdowns: (0..runs.len()).filter_map(|index| Breakdown::new(index, runs, criteria)).collect(),
        private_page,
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
        String::from_utf8(render(runs, &criteria, None)).unwrap()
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
