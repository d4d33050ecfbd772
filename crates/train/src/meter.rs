//! Loss and speed: for the terminal, for the journal, and to stop a run that has diverged.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burn::tensor::Tensor;
use dawnwatch_core::config::RunConfig;
use dawnwatch_core::progress::{OnProgress, Progress, duration};
use dawnwatch_core::units::Step;

use crate::compute::{Compute, read_back};

/// Reading a loss back stalls a GPU until all its queued work is done.
const GPU_READ_INTERVAL: Duration = Duration::from_secs(1);
/// The displayed figures are means over about this long.
const SMOOTHING: Duration = Duration::from_secs(3);

pub fn diverged(subject: &str, step: Step) -> String {
    format!(
        "training diverged: {subject} not finite at step {step}. Nothing of it was saved, and earlier checkpoints \
         are intact. Start again in a new --model_dir with a lower --base_learning_rate, or a longer warm-up such \
         as --lr_schedule 1:5"
    )
}

/// Sums over some steps. They are fractional once they have decayed.
#[derive(Clone, Copy, Default)]
struct Totals {
    steps: f64,
    loss: f64,
    top1: f64,
    seconds: f64,
}

impl Totals {
    fn add(&mut self, other: Self) {
        self.steps += other.steps;
        self.loss += other.loss;
        self.top1 += other.top1;
        self.seconds += other.seconds;
    }

    fn decay(&mut self, factor: f64) {
        self.steps *= factor;
        self.loss *= factor;
        self.top1 *= factor;
        self.seconds *= factor;
    }

    fn means(self, batch_size: usize) -> Means {
        Means {
            loss: self.loss / self.steps,
            top1: self.top1 / self.steps,
            images_per_second: self.steps * batch_size as f64 / self.seconds,
        }
    }
}

pub struct Means {
    pub loss: f64,
    pub top1: f64,
    pub images_per_second: f64,
}

/// Metrics that are still on the device.
struct PendingMetrics {
    sum: Tensor<1>,
    steps: u64,
}

pub struct Meter<'a> {
    config: &'a RunConfig,
    read_interval: Duration,
    on_progress: OnProgress<'a>,
    unread: Option<PendingMetrics>,
    last_read: Instant,
    /// Since the journal's last line.
    unlogged: Totals,
    /// For the terminal.
    recent: Totals,
}

impl<'a> Meter<'a> {
    pub fn new(config: &'a RunConfig, compute: &Compute, on_progress: OnProgress<'a>) -> Self {
        Self {
            config,
            read_interval: if compute.is_cpu() { Duration::ZERO } else { GPU_READ_INTERVAL },
            on_progress,
            unread: None,
            last_read: Instant::now(),
            unlogged: Totals::default(),
            recent: Totals::default(),
        }
    }

    /// Takes a step's loss and accuracy, without waiting for the device.
    pub fn add(&mut self, metrics: Tensor<1>) {
        self.unread = Some(match self.unread.take() {
            Some(PendingMetrics { sum, steps }) => PendingMetrics { sum: sum + metrics, steps: steps + 1 },
            None => PendingMetrics { sum: metrics, steps: 1 },
        });
    }

    pub fn is_read_due(&self) -> bool {
        self.last_read.elapsed() >= self.read_interval
    }

    /// Reads back what was added up to `step`, and shows it. Fails if the loss is not finite.
    pub fn read(&mut self, step: Step) -> Result<()> {
        let Some(unread) = self.unread.take() else { return Ok(()) };
        let sums = read_back(unread.sum)?;
        let loss = f64::from(sums[0]);
        let top1 = f64::from(sums[1]);
        ensure!(loss.is_finite(), diverged("the loss is", step));
        let now = Instant::now();
        let elapsed = now - self.last_read;
        self.last_read = now;

        let new = Totals { steps: unread.steps as f64, loss, top1, seconds: elapsed.as_secs_f64() };
        self.unlogged.add(new);
        self.recent.decay((-elapsed.div_duration_f64(SMOOTHING)).exp());
        self.recent.add(new);
        self.show(step);
        if self.config.phases.one_ends_at(step) {
            self.recent = Totals::default();
        }
        Ok(())
    }

    /// The means of what has been read since the last call.
    pub fn take_means(&mut self) -> Means {
        std::mem::take(&mut self.unlogged).means(self.config.batch_size)
    }

    fn show(&self, step: Step) {
        let RunConfig { phases, total_steps, batch_size, .. } = self.config;
        let Means { loss, images_per_second, .. } = self.recent.means(*batch_size);
        let size = phases.size_of_checkpoint(step);
        // A step's time is proportional to its pixels, so count what is left in steps of this size.
        let steps_left = (phases.pixels_until(*total_steps) - phases.pixels_until(step)) / (size * size) as f64;
        let note = format!(
            "epoch {:.2}, loss {loss:.3}, {size} px, {images_per_second:.0} images/s, {} left",
            self.config.epoch(step),
            duration(steps_left * self.recent.seconds / self.recent.steps)
        );
        (self.on_progress)(Progress { done: step.0, total: total_steps.0, note });
    }
}
