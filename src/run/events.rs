//! TensorBoard's event files. Each process has its own, so that a torn record costs no later one.

use anyhow::Result;
use dawnwatch_formats::tensorflow::event::Event;
use dawnwatch_storage::Storage;

use super::clock;
use super::score::Score;

pub struct EventFile {
    name: String,
    /// What is still to be written before the first scalars.
    opening: Vec<u8>,
}

impl EventFile {
    /// `folder` is empty or ends in `/`. Nothing is written yet.
    pub fn new(folder: &str) -> Self {
        let (now, host) = (clock::now(), gethostname::gethostname());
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
    pub fn restarting_at(mut self, step: u64) -> Self {
        self.opening.extend(Event::restart(clock::now(), step).to_record());
        self
    }

    pub fn add(&mut self, storage: &dyn Storage, event: &Event) -> Result<()> {
        storage.append(&self.name, &[&self.opening[..], &event.to_record()].concat())?;
        self.opening.clear();
        Ok(())
    }
}

/// At the checkpoint's time, so that the evaluator's lag does not show.
pub fn of_score(score: &Score) -> Event {
    let [top1, top5] = score.tally.accuracies().map(|percent| percent / 100.0);
    let mut scalars = vec![("top_1_accuracy", top1), ("top_5_accuracy", top5), ("current_epoch", score.epoch)];
    scalars.extend(score.tally.loss.map(|loss| ("loss", loss)));
    let saved_at =
        score.started_at.zip(score.wall_hours).map_or(score.evaluated_at, |(start, hours)| start + 3600.0 * hours);
    Event::scalars(saved_at, score.step, &scalars)
}

/// Makes a file hold these records. Where it can it appends, since a running TensorBoard keeps the file open.
pub fn restore<'a>(storage: &dyn Storage, name: &str, records: impl Iterator<Item = &'a Vec<u8>>) -> Result<()> {
    // Any fixed time serves, and lets every writer make the same file.
    let mut wanted = Event::header(1.0).to_record();
    records.for_each(|record| wanted.extend(record));
    match storage.read_range(name, 0, wanted.len() as u64 + 1)? {
        Some(found) if found == wanted => Ok(()),
        Some(found) if wanted.starts_with(&found) && !storage.is_bucket() => {
            storage.append(name, &wanted[found.len()..])
        }
        _ => storage.publish(name, &wanted),
    }
}
