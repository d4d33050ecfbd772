//! The lines of `metrics.tsv`, for either kind of table. They all change when a score brings a new column.

use std::collections::BTreeMap;

use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::metrics_table::{Columns, MetricsRow};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Problem;

pub struct MetricsLines {
    columns: Columns,
    clock: Clock,
    rows: BTreeMap<Step, MetricsRow>,
}

pub struct Changes {
    pub new_header: Option<String>,
    /// `None` removes a step's line.
    pub lines: Vec<(Step, Option<String>)>,
}

impl MetricsLines {
    pub fn new(problem: Problem, clock: Clock) -> Self {
        Self { columns: Columns::new(problem), clock, rows: BTreeMap::new() }
    }

    pub fn header(&self) -> String {
        self.columns.header()
    }

    pub fn insert(&mut self, score: &Score) -> Changes {
        self.rows.remove(&score.step);
        self.rows.extend(score.covers_all_images().then(|| (score.step, self.columns.row(score, self.clock))));
        let is_wider = self.rows.get(&score.step).is_some_and(|row| self.columns.make_room_for(row));
        let steps = if is_wider { self.rows.keys().copied().collect() } else { vec![score.step] };
        let line = |step| (step, self.rows.get(&step).map(|row| self.columns.line(row)));
        Changes { new_header: is_wider.then(|| self.header()), lines: steps.into_iter().map(line).collect() }
    }
}
