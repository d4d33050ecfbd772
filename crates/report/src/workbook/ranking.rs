//! The sheet that compares runs: one row for each, with the settings that vary.

use std::collections::BTreeSet;

use rust_xlsxwriter::{Worksheet, XlsxError};

use super::sheet::{Cell, new_sheet};
use crate::phrases;
use crate::report::Report;
use crate::run::Run;

const TITLES: [&str; 7] = ["rank", "name", "run", "best", "bestEpoch", "hoursToTarget", "state"];
const MAX_SETTINGS: usize = 200;

pub fn sheet(report: &Report) -> Result<Worksheet, XlsxError> {
    let Report { runs, criteria, ranking, .. } = report;
    let metric = criteria.best_metric(Run::problem_of(runs));
    let keys = BTreeSet::from_iter(runs.iter().flat_map(|run| run.names.settings.keys().map(String::as_str)));
    let keys = Vec::from_iter(keys.into_iter().take(MAX_SETTINGS));
    let row = |rank: usize, run: &Run| {
        let best = run.best(criteria);
        let mut cells = vec![
            Cell::Number(best.map(|_| rank as f64), "0"),
            Cell::text(&run.names.title),
            Cell::text(&run.names.folder),
            Cell::of(metric, best.and_then(|point| point.value(metric))),
            Cell::Number(best.map(|point| point.epoch), "General"),
            Cell::Number(run.first_at_target(criteria).and_then(|point| point.hours), "0.000000"),
            Cell::text(&run.death.map_or_else(|| phrases::state(run), |death| format!("dead: {death}"))),
        ];
        cells.extend(keys.iter().map(|&key| match run.names.settings.get(key) {
            Some(text) if !text.parse().is_ok_and(|number: f64| number.abs() < 1e15) => Cell::text(text),
            number => Cell::Number(number.and_then(|text| text.parse().ok()), "General"),
        }));
        cells
    };
    let rows = (1..).zip(ranking).flat_map(|(rank, set)| set.iter().map(move |&index| row(rank, &runs[index])));
    let mut sheet = new_sheet("Ranking", &[&TITLES[..], &keys].concat(), rows)?;
    sheet.set_column_width(1, 30)?.set_active(true);
    // Beside the table, so that sorting and filtering it work.
    for (row, sentence) in (0..).zip(report.sentences()) {
        sheet.write_string(row, (TITLES.len() + keys.len() + 1) as u16, sentence)?;
    }
    Ok(sheet)
}
