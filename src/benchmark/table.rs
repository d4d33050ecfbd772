//! What the harness prints.

use dawnwatch_report::text::aligned;

use super::case::Case;
use super::summary::{
    EXP_PER_SECOND, LATENCY_MEAN, LATENCY_P50, LATENCY_P99, PEAK_MEMORY, TIME_TO_ACCURACY, TOP_1, TOP_5,
};
use super::verdict::TrialResult;

struct Column {
    metric: &'static str,
    title: &'static str,
    decimals: usize,
}

const COLUMNS: [Column; 8] = [
    Column { metric: EXP_PER_SECOND, title: "images/s", decimals: 1 },
    Column { metric: TOP_1, title: "top-1", decimals: 4 },
    Column { metric: TOP_5, title: "top-5", decimals: 4 },
    Column { metric: TIME_TO_ACCURACY, title: "s to bound", decimals: 1 },
    Column { metric: LATENCY_MEAN, title: "mean ms", decimals: 3 },
    Column { metric: LATENCY_P50, title: "p50 ms", decimals: 3 },
    Column { metric: LATENCY_P99, title: "p99 ms", decimals: 3 },
    Column { metric: PEAK_MEMORY, title: "peak MB", decimals: 0 },
];

/// A row for each trial, and a column for each metric that some trial has.
pub fn results(trials: &[TrialResult]) -> String {
    let is_used = |column: &Column| trials.iter().any(|trial| trial.summary.metric(column.metric).is_some());
    let columns: Vec<_> = COLUMNS.into_iter().filter(is_used).collect();
    let mut header = vec!["benchmark".to_owned(), "trial".to_owned()];
    header.extend(columns.iter().map(|column| column.title.to_owned()));
    header.push("result".to_owned());

    let mut rows = vec![header];
    for TrialResult { summary, verdict } in trials {
        let mut row = vec![summary.benchmark_result.name.clone(), summary.benchmark_result.trial_id.to_string()];
        for &Column { metric, decimals, .. } in &columns {
            row.push(summary.metric(metric).map_or("-".to_owned(), |value| format!("{value:.decimals$}")));
        }
        row.push(verdict.to_string());
        rows.push(row);
    }
    render(&rows)
}

/// For `--list`.
pub fn catalogue(cases: &[Case]) -> String {
    let mut rows = Vec::new();
    for case in cases {
        let flags = case.flags.iter().filter(|(name, _)| *name != "execution_mode");
        let flags: Vec<_> = flags.map(|(name, value)| format!("--{name}={value}")).collect();
        rows.push(vec![case.name.clone(), case.mode.to_string(), flags.join(" ")]);
    }
    render(&rows)
}

fn render(rows: &[Vec<String>]) -> String {
    aligned(rows).iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}
