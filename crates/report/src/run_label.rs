//! A run's name beside a sample of its line.

use crate::run::Run;
use crate::{chart, phrases};

pub struct RunLabel {
    pub css_class: String,
    /// For the terminal.
    pub path: String,
    /// For the page.
    pub name: String,
}

impl RunLabel {
    pub fn new(run_index: usize, runs: &[Run]) -> Self {
        let run = &runs[run_index];
        let [path, name] = [&run.path, &run.name_among(runs)].map(|text| phrases::printable(text));
        Self { css_class: chart::css_class(run_index), path, name }
    }
}
