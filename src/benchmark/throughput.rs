//! Model Garden's training metrics, from the trainer's journal.

use anyhow::Result;
use dawnwatch_storage::Storage;

use super::summary::{EXP_PER_SECOND, Metric};
use crate::run::journal::{self, Event};

/// The steps since the line before.
#[derive(Clone, Copy)]
struct Span {
    last_step: u64,
    steps: f64,
    seconds: f64,
    top1: Option<f64>,
    /// At its end.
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
        let &Event::Progress { step, images_per_second, top1, train_seconds, .. } = event else { return };
        // A resumed trainer takes some steps again.
        self.spans.truncate(self.spans.partition_point(|span| span.last_step < step));
        let steps = (step - self.spans.last().map_or(0, |span| span.last_step)) as f64;
        let seconds = steps * self.batch_size / images_per_second;
        self.spans.push(Span { last_step: step, steps, seconds, top1, train_seconds });
    }

    fn rate(&self, is_counted: impl Fn(u64) -> bool) -> Option<f64> {
        let counted = self.spans.iter().filter(|span| is_counted(span.last_step));
        let (steps, seconds) =
            counted.fold((0.0, 0.0), |(steps, seconds), span| (steps + span.steps, seconds + span.seconds));
        (seconds > 0.0).then(|| self.batch_size * steps / seconds)
    }

    /// When the first step began, on the run's own clock.
    pub fn first_step_seconds(&self) -> Option<f64> {
        self.spans.first().map(|span| span.train_seconds - span.seconds)
    }

    /// `exp_per_second` runs from the first multiple of `log_steps` to the last, and so leaves out the warm-up.
    pub fn metrics(&self, log_steps: u64, steps_per_epoch: u64) -> Vec<Metric> {
        let last = self.spans.last().map_or(0, |span| span.last_step);
        let last_epoch = self.spans.iter().filter(|span| span.last_step + steps_per_epoch > last);
        let hits: Option<f64> = last_epoch.clone().map(|span| Some(span.top1? * span.steps)).sum();
        let values = [
            (EXP_PER_SECOND, self.rate(|step| step > log_steps && step <= last / log_steps * log_steps)),
            ("avg_exp_per_second", self.rate(|_| true)),
            (
                "top_1_train_accuracy",
                hits.filter(|_| last > 0).map(|hits| hits / last_epoch.map(|span| span.steps).sum::<f64>()),
            ),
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
            let (images_per_second, top1) =
                (8.0 * f64::from(steps) / seconds, Some(if step == 34 { 1.0 } else { 0.1 }));
            throughput.add(&Event::Progress {
                step,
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
