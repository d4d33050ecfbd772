//! The table that compares runs, and the runs that need attention.

use crate::chart::css_class;
use crate::comparison::Comparison;
use crate::phrases::{self, TimeStyle};
use crate::report::Report;
use crate::run::Run;

/// The rest are shown on request.
const FIRST_ROWS: usize = 20;
const MAX_NAMES: usize = 50;

pub struct Ranking {
    pub titles: Vec<String>,
    pub rows: Vec<Row>,
    pub later_rows: Vec<Row>,
    pub notes: Vec<&'static str>,
    /// Names, and what is wrong.
    pub troubles: Vec<(String, String)>,
    /// How many, and the command that scores them.
    pub unscored: Option<(usize, String)>,
    pub uncharted: usize,
}

pub struct Row {
    pub rank: usize,
    pub differs: String,
    /// The class of each one's line, if it is charted, and its folder.
    pub runs: Vec<(Option<String>, String)>,
    pub cells: Vec<String>,
}

impl Ranking {
    /// `charted` are the indices of the runs in the charts.
    pub fn new(report: &Report, charted: &[usize], eval_name: &str) -> Self {
        let Report { runs, criteria, ranking, .. } = report;
        let Comparison { titles, rows, notes } = Comparison::new(runs, ranking, criteria, TimeStyle::Human);
        let label = |index: usize| {
            (charted.iter().position(|&it| it == index).map(css_class), runs[index].names.folder.clone())
        };
        let mut rows = Vec::from_iter(rows.into_iter().map(|row| Row {
            rank: row.rank,
            differs: row.differs,
            runs: row.runs.into_iter().map(label).collect(),
            cells: row.cells,
        }));
        let trouble = |run: &Run| {
            let without_row =
                (run.points.is_empty() && !run.is_unscored()).then(|| format!("has no row: {}", phrases::state(run)));
            Some((run.names.title.clone(), run.death.map(|death| format!("is dead: {death}")).or(without_row)?))
        };
        let unscored = Vec::from_iter(runs.iter().filter(|run| run.is_unscored()).map(|run| &*run.names.folder));
        let command = phrases::command_for(unscored.iter().copied().take(MAX_NAMES), eval_name);
        Self {
            titles,
            later_rows: rows.split_off(rows.len().min(FIRST_ROWS)),
            rows,
            notes,
            troubles: runs.iter().filter_map(trouble).collect(),
            unscored: (!unscored.is_empty()).then_some((unscored.len(), command)),
            uncharted: report.by_rank().count() - charted.len(),
        }
    }

    pub fn has_settings(&self) -> bool {
        self.rows.iter().chain(&self.later_rows).any(|row| !row.differs.is_empty())
    }
}
