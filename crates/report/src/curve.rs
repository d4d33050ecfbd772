//! The trainer's loss and speed, in bounded memory however long the journal grows.

use anyhow::Result;
use dawnwatch_core::run::journal::{self, Event};
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;

const MAX_SAMPLES: usize = 600;

/// Means over some lines of the journal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// The step of the last line.
    step: Step,
    pub epoch: f64,
    pub loss: f64,
    pub images_per_second: f64,
    lines: usize,
}

impl Sample {
    fn merged(self, later: Self) -> Self {
        let lines = self.lines + later.lines;
        let mean = |a: f64, b: f64| (a * self.lines as f64 + b * later.lines as f64) / lines as f64;
        Self {
            loss: mean(self.loss, later.loss),
            images_per_second: mean(self.images_per_second, later.images_per_second),
            lines,
            ..later
        }
    }
}

#[derive(Clone, Default)]
pub struct Curve {
    pub samples: Vec<Sample>,
    /// How often samples have been merged in pairs.
    halvings: u32,
    reader: journal::Reader,
}

impl Curve {
    /// Takes in what the journal has gained.
    pub fn update(&mut self, storage: &dyn Storage, steps_per_epoch: u64) -> Result<()> {
        // A copy, because `add` needs the rest of `self`.
        let mut reader = self.reader.clone();
        let outcome = reader.read_new(storage, |event| {
            if let Event::Progress { step, loss, images_per_second, .. } = event {
                let epoch = step.0 as f64 / steps_per_epoch as f64;
                self.add(Sample { step, epoch, loss, images_per_second, lines: 1 });
            }
        });
        // Even after an error, so that no line is added twice.
        self.reader = reader;
        outcome?;
        Ok(())
    }

    fn add(&mut self, sample: Sample) {
        // A resumed trainer takes some steps again.
        self.samples.truncate(self.samples.partition_point(|earlier| earlier.step < sample.step));
        let lines_per_sample = 1 << self.halvings;
        match self.samples.last_mut() {
            Some(last) if last.lines < lines_per_sample => *last = last.merged(sample),
            _ => self.samples.push(sample),
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples =
                self.samples.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Sample::merged)).collect();
            self.halvings += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_journal_keeps_its_mean_and_a_resume_replaces_its_steps() {
        let mut curve = Curve::default();
        for (step, loss) in (1..=50).map(|step| (step, 1e9)).chain((1..=100_000).map(|step| (step, step as f64))) {
            curve.add(Sample { step: Step(step), epoch: 0.0, loss, images_per_second: 1.0, lines: 1 });
        }
        assert!((MAX_SAMPLES / 2..=MAX_SAMPLES).contains(&curve.samples.len()));
        let all = curve.samples.into_iter().reduce(Sample::merged).unwrap();
        assert_eq!((all.step, all.lines), (Step(100_000), 100_000));
        assert!((all.loss - 50_000.5).abs() < 1e-6);
    }
}
