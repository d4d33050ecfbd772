//! The lines of `metrics.tsv`: every metric, and then the trainer's own numbers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use dawnwatch_metrics::{Metric, Problem};
use dawnwatch_storage::Storage;

use super::clock::Clock;
use super::names::{EvalNames, TRAINER_HAS_METRICS};
use super::results::{Row, cell};
use super::score::Score;
use crate::config::text;
use crate::table::key;

/// Of the trainer's numbers, in one score and in one table.
pub const MAX_TRAINER_METRICS: usize = 200;
const LEADING: [&str; 3] = ["epoch", "hours", "step"];

/// A name of the trainer's as a column's title. It is none of ours, and a spreadsheet takes it for text.
pub fn column_title(name: &str) -> String {
    let title = name.trim().replace(|letter: char| letter.is_control() || letter == '"', "_");
    let is_ours =
        LEADING.into_iter().chain(["image_size"]).chain(Metric::ALL.map(Metric::name)).any(|it| key(it) == key(&title));
    if is_ours || !title.starts_with(char::is_alphanumeric) { format!("trainer_{title}") } else { title }
}

pub struct Columns {
    problem: Problem,
    of_trainer: BTreeSet<String>,
}

/// A row, whatever the trainer's columns come to be.
pub struct MetricsRow {
    ours: String,
    of_trainer: BTreeMap<String, f64>,
}

impl Columns {
    pub fn new(problem: Problem) -> Self {
        Self { problem, of_trainer: BTreeSet::new() }
    }

    /// Those of a single-label run are in every table.
    fn metrics(&self) -> impl Iterator<Item = Metric> {
        Metric::ALL.into_iter().filter(|metric| metric.suits(Problem::SingleLabel) || metric.suits(self.problem))
    }

    pub fn header(&self) -> String {
        let ours = LEADING.into_iter().chain(self.metrics().map(Metric::name));
        Vec::from_iter(ours.map(String::from).chain(self.of_trainer.iter().cloned())).join("\t") + "\n"
    }

    /// Returns whether that has changed the header.
    pub fn make_room_for(&mut self, row: &MetricsRow) -> bool {
        let before = self.of_trainer.len();
        let new = Vec::from_iter(row.of_trainer.keys().filter(|&title| !self.of_trainer.contains(title)).cloned());
        self.of_trainer.extend(new.into_iter().take(MAX_TRAINER_METRICS - before));
        self.of_trainer.len() > before
    }

    pub fn row(&self, score: &Score, clock: Clock) -> MetricsRow {
        let mut ours = format!("{}\t{}", Row::of(score, clock).moment(), score.step);
        for metric in self.metrics() {
            ours += &format!("\t{}", cell(score.tally.metrics.value(metric), metric.unit().decimals() + 2));
        }
        let of_trainer = score.trainer_metrics.iter().map(|(name, &value)| (column_title(name), value)).collect();
        MetricsRow { ours, of_trainer }
    }

    pub fn line(&self, row: &MetricsRow) -> String {
        let cell = |title| row.of_trainer.get(title).map_or("\t".to_owned(), |value| format!("\t{value}"));
        format!("{}{}\n", row.ours, String::from_iter(self.of_trainer.iter().map(cell)))
    }
}

/// The name that the table has, or is to get. Many scripts write a `metrics.tsv` of their own, which must stay theirs.
pub fn file_name(storage: &dyn Storage, names: &EvalNames) -> Result<String> {
    let [usual, substitute] = names.metrics();
    if storage.stat(&substitute)?.is_some() {
        return Ok(substitute);
    }
    let is_ours = match storage.stat(&usual)? {
        None => usual != EvalNames::default().metrics()[0] || storage.stat(TRAINER_HAS_METRICS)?.is_none(),
        Some(entry) if entry.is_folder => false,
        // A spreadsheet may have saved it, with a title or another separator.
        Some(_) => {
            let start = key(&text::decode(&storage.read_range(&usual, 0, 4096)?.unwrap_or_default()));
            start.contains(&key(&LEADING.concat())) && start.contains("kappaquadratic")
        }
    };
    Ok(if is_ours { usual } else { substitute })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trainers_name_stays_one_cell_of_text_and_hides_none_of_ours() {
        let names = ["val/F1", "Loss", "mAP", "=cmd()", "a\tb\"", " -1", "step"];
        let titles = ["val/F1", "trainer_Loss", "trainer_mAP", "trainer_=cmd()", "a_b_", "trainer_-1", "trainer_step"];
        assert_eq!(names.map(column_title), titles);
    }
}
