//! What the harness prints.

use super::summary::{EXP_PER_SECOND, LATENCIES, PEAK_MEMORY, TIME_TO_ACCURACY, TOP_1, TOP_5};
use super::{Case, Finished};

/// Each metric's title and decimals.
const COLUMNS: [(&str, &str, usize); 8] = [
    (EXP_PER_SECOND, "images/s", 1),
    (TOP_1, "top-1", 4),
    (TOP_5, "top-5", 4),
    (TIME_TO_ACCURACY, "s to bound", 1),
    (LATENCIES[0], "mean ms", 3),
    (LATENCIES[1], "p50 ms", 3),
    (LATENCIES[2], "p99 ms", 3),
    (PEAK_MEMORY, "peak MB", 0),
];

/// Pads all but the last cell of each row.
fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().replace(char::is_control, " ") + "\n"
    };
    rows.iter().map(line).collect()
}

/// A row for each trial, and a column for each metric that some trial has.
pub fn results(trials: &[Finished]) -> String {
    let is_known = |(name, ..): &(&str, &str, usize)| trials.iter().any(|trial| trial.summary.metric(name).is_some());
    let columns: Vec<_> = COLUMNS.into_iter().filter(is_known).collect();
    let titles = ["benchmark", "trial"].into_iter().chain(columns.iter().map(|column| column.1)).chain(["result"]);
    let mut rows = vec![titles.map(str::to_owned).collect()];
    for Finished { summary, verdict } in trials {
        let mut row = vec![summary.benchmark_result.name.clone(), summary.benchmark_result.trial_id.to_string()];
        row.extend(columns.iter().map(|&(name, _, decimals)| {
            summary.metric(name).map_or("-".into(), |value| format!("{value:.decimals$}"))
        }));
        let (word, reason) = verdict.in_words();
        row.push(reason.map_or(word.to_owned(), |reason| format!("{word}: {reason}")));
        rows.push(row);
    }
    aligned(&rows)
}

/// For `--list`.
pub fn catalogue(cases: &[Case]) -> String {
    let row = |case: &Case| {
        let flags = case.flags.iter().filter(|(name, _)| *name != "execution_mode");
        let flags: Vec<_> = flags.map(|(name, value)| format!("--{name}={value}")).collect();
        vec![case.name.clone(), case.mode.to_string(), flags.join(" ")]
    };
    aligned(&cases.iter().map(row).collect::<Vec<_>>())
}
