//! A run's name beside a sample of its line.

use crate::chart;
use crate::run::Run;

pub struct RunLabel {
    pub css_class: String,
    pub name: String,
}

impl RunLabel {
    pub fn new(run_index: usize, runs: &[Run]) -> Self {
        Self { css_class: chart::css_class(run_index), name: runs[run_index].names.title.clone() }
    }
}
