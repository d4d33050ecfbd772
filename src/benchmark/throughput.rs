//! Model Garden's training metrics, from the trainer's journal.

use std::ops::RangeInclusive;

use anyhow::Result;
use dawnwatch_core::run::journal::{self, Event};
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;

use super::summary::{EXP_PER_SECOND, Metric};

/// The steps between two lines of the journal.
#[derive(Clone, Copy)]
struct Span {
    last_step: u64,
    steps: f64,
    seconds: f64,
    top1: Option<f64>,
    /// The run's clock after the last step.
    train_seconds: f64,
}

#[derive(Default)]
pub struct Throughput {
    batch_size: f64,
    spans: Vec<Span>,
}

impl Throughput {
    pub fn read(model_dir: &dyn Storage, batch_size: usize) -> Result<Self> {
        let mut throughput = Self { batch_size: batch_size as f64, ..Self::default() };
        journal::Reader::default().read_new(model_dir, |event| throughput.add(&event))?;
        Ok(throughput)
    }

    fn add(&mut self, event: &Event) {
        let &Event::Progress { step: Step(step), images_per_second, top1, train_seconds, .. } = event else { return };
        // A resumed trainer takes some steps again.
        self.spans.truncate(self.spans.partition_point(|span| span.last_step < step));
        let steps = (step - self.last_step()) as f64;
        let seconds = steps * self.batch_size / images_per_second;
        self.spans.push(Span { last_step: step, steps, seconds, top1, train_seconds });
    }

    /// Images per second over the spans whose last step is in `range`.
    fn rate(&self, range: RangeInclusive<u64>) -> Option<f64> {
        let mut steps = 0.0;
        let mut seconds = 0.0;
        for span in self.spans.iter().filter(|span| range.contains(&span.last_step)) {
            steps += span.steps;
            seconds += span.seconds;
        }
        (seconds > 0.0).then(|| self.batch_size * steps / seconds)
    }

    fn last_step(&self) -> u64 {
        self.spans.last().map_or(0, |span| span.last_step)
    }

    fn last_epoch_accuracy(&self, steps_per_epoch: u64) -> Option<f64> {
        let last_step = self.last_step();
        if last_step == 0 {
            return None;
        }
        let mut weighted_sum = 0.0;
        let mut steps = 0.0;
        for span in self.spans.iter().filter(|span| span.last_step + steps_per_epoch > last_step) {
            weighted_sum += span.top1? * span.steps;
            steps += span.steps;
        }
        Some(weighted_sum / steps)
    }

    /// When the first step began, on the run's own clock.
    pub fn first_step_seconds(&self) -> Option<f64> {
        self.spans.first().map(|span| span.train_seconds - span.seconds)
    }

    /// `exp_per_second` runs from the first multiple of `log_steps` to the last, and so leaves out the warm-up.
    pub fn metrics(&self, log_steps: u64, steps_per_epoch: u64) -> Vec<Metric> {
        let last_multiple = self.last_step() / log_steps * log_steps;
        let values = [
            (EXP_PER_SECOND, self.rate(log_steps.saturating_add(1)..=last_multiple)),
            ("avg_exp_per_second", self.rate(0..=self.last_step())),
            ("top_1_train_accuracy", self.last_epoch_accuracy(steps_per_epoch)),
        ];
        values.into_iter().filter_map(|(name, value)| Some(Metric::new(name, value?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_metrics_follow_model_gardens_formulas() {
        // The first step begins at 2 s. Step 25 is a save, and the first 30 is lost to a crash.
        let lines = [
            (10, 10, 8.0, 10.0),
            (20, 10, 1.0, 11.0),
            (25, 5, 1.0, 12.0),
            (30, 5, 9.0, 21.0),
            (30, 5, 2.0, 14.0),
            (34, 4, 5.0, 19.0),
        ];
        let mut throughput = Throughput { batch_size: 8.0, ..Throughput::default() };
        for (step, steps, seconds, train_seconds) in lines {
            let images_per_second = 8.0 * f64::from(steps) / seconds;
            let top1 = Some(if step == 34 { 1.0 } else { 0.1 });
            throughput.add(&Event::Progress {
                step: Step(step),
                loss: 1.0,
                top1,
                learning_rate: 0.1,
                image_size: 8,
                images_per_second,
                train_seconds,
            });
        }
        let values: Vec<_> = throughput.metrics(10, 9).iter().map(|metric| metric.value).collect();
        // Timestamps 2, 10, 11 and 14: batch · log_steps · (n − 2) / (t_last − t₁).
        assert_eq!(values, [8.0 * 10.0 * 2.0 / (14.0 - 10.0), 8.0 * 34.0 / 17.0, 4.5 / 9.0]);
        assert_eq!(throughput.first_step_seconds(), Some(2.0));
    }
}
