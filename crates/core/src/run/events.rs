//! TensorBoard's event files. Each process has its own, so that a torn record costs no later one.

use anyhow::Result;
use dawnwatch_formats::tensorflow::event::Event;
use dawnwatch_metrics::Metric;
use dawnwatch_storage::Storage;

use super::score::Score;
use crate::units::{Step, WallTime};

pub struct EventFile {
    name: String,
    /// What is still to be written before the first scalars.
    opening: Vec<u8>,
}

impl EventFile {
    /// `folder` is empty or ends in `/`. Nothing is written yet.
    pub fn new(folder: &str) -> Self {
        let now = WallTime::now().unix_seconds();
        let host = gethostname::gethostname();
        let host = host.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        // Readers take files in the order of their names, so the microseconds come before the process id.
        let name = format!(
            "{folder}events.out.tfevents.{}.{host}.{:06}.{}",
            now as u64,
            (now.fract() * 1e6) as u32,
            std::process::id()
        );
        Self { name, opening: Event::header(now).to_record() }
    }

    /// For a trainer that takes `step` next, whatever an earlier one had logged.
    pub fn restarting_at(mut self, step: Step) -> Self {
        self.opening.extend(Event::restart(WallTime::now().unix_seconds(), step.0).to_record());
        self
    }

    pub fn add(&mut self, storage: &dyn Storage, event: &Event) -> Result<()> {
        storage.append(&self.name, &[&self.opening[..], &event.to_record()].concat())?;
        self.opening.clear();
        Ok(())
    }
}

/// The event has the time at which the checkpoint was saved, so that the evaluator's lag does not show.
pub fn of_score(score: &Score) -> Event {
    // Rates are fractions here, as TensorFlow's estimators wrote them.
    let tag = |metric: Metric| match metric {
        Metric::TOP1 => "top_1_accuracy",
        Metric::TOP5 => "top_5_accuracy",
        other => other.name(),
    };
    let metrics = score.tally.metrics.iter();
    let mut scalars = Vec::from_iter(metrics.map(|(metric, it)| (tag(metric), it.value / metric.unit().factor())));
    scalars.extend(crate::config::known_epoch(score.epoch).map(|epoch| ("current_epoch", epoch)));
    Event::scalars(score.saved_at().unix_seconds(), score.step.0, &scalars)
}

/// Makes a file hold these records. Where it can it appends, since a running TensorBoard keeps the file open.
pub fn restore<'a>(storage: &dyn Storage, name: &str, records: impl Iterator<Item = &'a Vec<u8>>) -> Result<()> {
    // With a fixed time in the header, every writer makes the same file.
    let mut wanted = Event::header(1.0).to_record();
    for record in records {
        wanted.extend(record);
    }
    match storage.read_range(name, 0, wanted.len() as u64 + 1)? {
        Some(found) if wanted.starts_with(&found) => storage.extend(name, &wanted, found.len()),
        _ => storage.publish(name, &wanted),
    }
}
