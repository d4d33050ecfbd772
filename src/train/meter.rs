//! Loss and speed: for the terminal, for the journal, and to stop a run that has diverged.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burn::tensor::Tensor;

use crate::compute::read_back;
use crate::config::RunConfig;
use crate::progress::{Progress, Report, duration};
use crate::run::journal::Event;

/// Reading a loss back stalls a GPU until all its queued work is done.
const GPU_READ_INTERVAL: Duration = Duration::from_secs(1);
/// The displayed figures follow about this many of the last seconds.
const SMOOTHING_SECS: f64 = 3.0;

pub fn diverged(subject: &str, step: u64) -> String {
    format!(
        "training diverged: {subject} not finite at step {step}. Nothing of it was saved, and earlier checkpoints \
         are intact. Start again in a new --model_dir with a lower --base_learning_rate, or a longer warm-up such \
         as --lr_schedule 1:5"
    )
}

#[derive(Clone, Copy, Default)]
struct Totals {
    steps: f64,
    loss: f64,
    top1: f64,
    seconds: f64,
}

impl Totals {
    fn plus(self, other: Self, keep: f64) -> Self {
        Self {
            steps: self.steps * keep + other.steps,
            loss: self.loss * keep + other.loss,
            top1: self.top1 * keep + other.top1,
            seconds: self.seconds * keep + other.seconds,
        }
    }
}

pub struct Meter<'a> {
    config: &'a RunConfig,
    log_steps: u64,
    read_interval: Duration,
    report: Report<'a>,
    /// The sum of the figures not yet read back, and their number.
    unread: Option<(Tensor<1>, u64)>,
    last_read: Instant,
    unlogged: Totals,
    recent: Totals,
}

impl<'a> Meter<'a> {
    pub fn new(config: &'a RunConfig, log_steps: u64, on_cpu: bool, report: Report<'a>) -> Self {
        let read_interval = if on_cpu { Duration::ZERO } else { GPU_READ_INTERVAL };
        let (unlogged, recent) = Default::default();
        Self { config, log_steps, read_interval, report, unread: None, last_read: Instant::now(), unlogged, recent }
    }

    /// Takes a step's loss and accuracy. Returns a line for the journal every `log_steps`, and before each save.
    pub fn add(
        &mut self,
        step: u64,
        figures: Tensor<1>,
        saving: bool,
        train_seconds: impl Fn() -> f64,
    ) -> Result<Option<Event>> {
        let (sum, steps) = match self.unread.take() {
            Some((sum, steps)) => (sum + figures, steps + 1),
            None => (figures, 1),
        };
        let logging = saving || step.is_multiple_of(self.log_steps);
        if !logging && self.last_read.elapsed() < self.read_interval {
            self.unread = Some((sum, steps));
            return Ok(None);
        }
        let sums = read_back(sum)?;
        let [loss, top1] = [sums[0], sums[1]].map(f64::from);
        ensure!(loss.is_finite(), diverged("the loss is", step));
        let seconds = std::mem::replace(&mut self.last_read, Instant::now()).elapsed().as_secs_f64();
        let new = Totals { steps: steps as f64, loss, top1, seconds };
        self.unlogged = self.unlogged.plus(new, 1.0);
        self.recent = self.recent.plus(new, (-seconds / SMOOTHING_SECS).exp());
        self.show(step);
        if self.config.phases.one_ends_at(step) {
            self.recent = Totals::default();
        }
        Ok(logging.then(|| {
            let Totals { steps, loss, top1, seconds } = std::mem::take(&mut self.unlogged);
            Event::Progress {
                step,
                loss: loss / steps,
                top1: Some(top1 / steps),
                learning_rate: self.config.learning_rate.after(step - 1),
                image_size: self.config.phases.size_of_checkpoint(step),
                images_per_second: steps * self.config.batch_size as f64 / seconds,
                train_seconds: train_seconds(),
            }
        }))
    }

    fn show(&self, step: u64) {
        let RunConfig { phases, total_steps, batch_size, .. } = self.config;
        let Totals { steps, loss, seconds, .. } = self.recent;
        let size = phases.size_of_checkpoint(step);
        // A step's time goes by its pixels, so the phases to come are slower.
        let steps_left = (phases.pixels_until(*total_steps) - phases.pixels_until(step)) / (size * size) as f64;
        let note = format!(
            "epoch {:.2}, loss {:.3}, {size} px, {:.0} images/s, {} left",
            self.config.epoch(step),
            loss / steps,
            steps * *batch_size as f64 / seconds,
            duration(steps_left * seconds / steps)
        );
        (self.report)(Progress { done: step, total: *total_steps, note });
    }
}
