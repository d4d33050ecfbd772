//! A run's name beside a sample of its line.

use crate::run::Run;
use crate::{chart, phrases};

pub struct RunLabel {
    pub css_class: String,
    pub path: String,
}

impl RunLabel {
    pub fn new(run_index: usize, run: &Run) -> Self {
        Self { css_class: chart::css_class(run_index), path: phrases::printable(&run.path) }
    }
}
