//! TensorBoard's event files. Each process has its own, so that a torn record costs no later one.

use anyhow::Result;

use super::clock;
use crate::storage::Storage;
use crate::tf_format::event::Event;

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

    pub fn add(&mut self, storage: &dyn Storage, (wall_time, step): (f64, u64), scalars: &[(&str, f64)]) -> Result<()> {
        storage
            .append(&self.name, &[&self.opening[..], &Event::scalars(wall_time, step, scalars).to_record()].concat())?;
        self.opening.clear();
        Ok(())
    }
}
