//! Whoever started the evaluator.

use dawnwatch_core::progress::Progress;
use dawnwatch_core::run::results::Row;

pub trait Audience: Sync {
    /// First those that were stored already, then each new one. In a sweep it has its run's name.
    fn row(&self, row: Row, run: Option<&str>);

    fn progress(&self, progress: Progress);

    /// A title line, and then one for each run of a sweep, the most pressing first.
    fn table(&self, lines: &[String], is_final: bool);
}
