//! Ticks jobs in turn, and sleeps when none has anything to do.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use anyhow::Result;
use dawnwatch_models::device::Device;

use crate::job::Job;
use crate::outcome::Outcome;
use crate::settings::Settings;
use crate::stages::EvalIo;
use crate::tick::Tick;

/// Evaluates one model directory to its end.
pub fn run(io: EvalIo, settings: &Settings, device: &Device) -> Result<Outcome> {
    run_all([Job::new(io, settings, device)]).remove(0)
}

/// Returns how each job ended, in the order given. One's error stops no other.
pub fn run_all<'a>(jobs: impl IntoIterator<Item = Job<'a>>) -> Vec<Result<Outcome>> {
    let mut queue: VecDeque<_> = jobs.into_iter().enumerate().map(|(id, job)| (Instant::now(), id, job)).collect();
    let mut outcomes = BTreeMap::new();
    while let Some(earliest) = queue.iter().map(|(due, ..)| *due).min() {
        let now = Instant::now();
        let first_due = queue.iter().position(|(due, _, job)| *due <= now || job.take_notification());
        let Some((_, id, mut job)) = first_due.and_then(|index| queue.remove(index)) else {
            // A notification unparks this thread.
            std::thread::park_timeout(earliest - now);
            continue;
        };
        match job.tick() {
            Ok(Tick::Again) => queue.push_back((now, id, job)),
            Ok(Tick::At(due)) => queue.push_back((due, id, job)),
            Ok(Tick::Done(outcome)) => outcomes.extend([(id, Ok(outcome))]),
            Err(error) => outcomes.extend([(id, Err(error))]),
        }
    }
    outcomes.into_values().collect()
}

#[cfg(test)]
mod tests;
