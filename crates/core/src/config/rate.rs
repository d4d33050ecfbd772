//! Learning-rate schedules.

use std::f64::consts::PI;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::epochs::step_at;
use super::numbers::{pairs, parse_non_negative};
use crate::units::Step;

/// A schedule as people write it, in epochs.
#[derive(Clone, Debug, PartialEq)]
pub enum RateSchedule {
    /// Multiplier and first epoch. The rate rises linearly to the first pair.
    Stepped(Vec<(f64, f64)>),
    Cosine {
        warmup_epochs: f64,
    },
    OneCycle,
    /// A linear rise, and then a linear fall to zero.
    Linear {
        warmup_epochs: f64,
    },
}

impl FromStr for RateSchedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let explain = |cause: String| {
            format!(
                "{cause}; write `multiplier:first epoch` pairs, as in 1:5,0.1:30, or onecycle, \
                 cosine, linear, cosine:WARMUP_EPOCHS or linear:WARMUP_EPOCHS"
            )
        };
        let text = text.trim().to_lowercase();
        let (shape, warmup) = text.split_once(':').unwrap_or((&text, "0"));
        let warmup = || parse_non_negative(warmup).map_err(explain);
        match shape {
            "cosine" => return Ok(Self::Cosine { warmup_epochs: warmup()? }),
            "linear" => return Ok(Self::Linear { warmup_epochs: warmup()? }),
            "onecycle" | "one-cycle" | "one_cycle" if shape == text => return Ok(Self::OneCycle),
            _ => {}
        }
        let pairs = pairs(&text).ok_or_else(|| explain("not a schedule".into()))?;
        let mut levels = Vec::new();
        for (multiplier, epoch) in pairs {
            let multiplier = parse_non_negative(multiplier).map_err(explain)?;
            let epoch = parse_non_negative(epoch).map_err(explain)?;
            levels.push((multiplier, epoch));
        }
        if !levels.is_sorted_by(|a, b| a.1 < b.1) {
            return Err(explain("the epochs must increase".into()));
        }
        Ok(Self::Stepped(levels))
    }
}

impl RateSchedule {
    pub fn in_steps(&self, peak: f64, steps_per_epoch: f64, steps: u64) -> LearningRate {
        match self {
            Self::Stepped(levels) => {
                let level = |&(multiplier, epoch): &(f64, f64)| Level {
                    first_step: step_at(epoch, steps_per_epoch).0,
                    rate: peak * multiplier,
                };
                LearningRate::Stepped { levels: levels.iter().map(level).collect() }
            }
            Self::Cosine { warmup_epochs } => {
                LearningRate::Cosine { peak, warmup_steps: step_at(*warmup_epochs, steps_per_epoch).0, steps }
            }
            Self::Linear { warmup_epochs } => {
                LearningRate::Linear { peak, warmup_steps: step_at(*warmup_epochs, steps_per_epoch).0, steps }
            }
            Self::OneCycle => LearningRate::OneCycle { peak, steps },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Level {
    first_step: u64,
    rate: f64,
}

/// A schedule in steps. Past its end it holds its last rate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "schedule", rename_all = "snake_case")]
pub enum LearningRate {
    Stepped { levels: Vec<Level> },
    Cosine { peak: f64, warmup_steps: u64, steps: u64 },
    OneCycle { peak: f64, steps: u64 },
    Linear { peak: f64, warmup_steps: u64, steps: u64 },
}

/// Half a cosine wave from `from` to `to`, as `progress` goes from 0 to 1.
fn anneal(from: f64, to: f64, progress: f64) -> f64 {
    to + (from - to) * (1.0 + (PI * progress).cos()) / 2.0
}

impl LearningRate {
    pub fn peak(&self) -> f64 {
        match *self {
            Self::Stepped { ref levels } => levels.iter().map(|level| level.rate).fold(0.0, f64::max),
            Self::Cosine { peak, .. } | Self::OneCycle { peak, .. } | Self::Linear { peak, .. } => peak,
        }
    }

    /// The rate of the step that follows `steps_taken`.
    pub fn after(&self, Step(steps_taken): Step) -> f64 {
        let warming = |rate: f64, until: u64| rate * steps_taken as f64 / until as f64;
        match *self {
            Self::Stepped { ref levels } => match levels.iter().rfind(|level| level.first_step <= steps_taken) {
                Some(level) => level.rate,
                None => levels.first().map_or(0.0, |first| warming(first.rate, first.first_step)),
            },
            Self::Cosine { peak, warmup_steps, steps } | Self::Linear { peak, warmup_steps, steps } => {
                if steps_taken < warmup_steps {
                    return warming(peak, warmup_steps);
                }
                let span = steps.saturating_sub(warmup_steps).max(1);
                let progress = (steps_taken - warmup_steps).min(span - 1) as f64 / span as f64;
                if matches!(self, Self::Linear { .. }) { peak * (1.0 - progress) } else { anneal(peak, 0.0, progress) }
            }
            // PyTorch's `OneCycleLR` with its defaults, without its cycling of momentum.
            Self::OneCycle { peak, steps } => {
                let last = steps.saturating_sub(1) as f64;
                let step = (steps_taken as f64).min(last);
                let top = 0.3 * steps as f64 - 1.0;
                if step < top {
                    anneal(peak / 25.0, peak, step / top)
                } else {
                    anneal(peak, peak / 25e4, (step - top) / (last - top))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates<const N: usize>(text: &str, steps: [u64; N]) -> [f64; N] {
        let schedule = text.parse::<RateSchedule>().unwrap().in_steps(0.4, 10.0, 100);
        steps.map(|step| (schedule.after(Step(step)) * 1e6).round() / 1e6)
    }

    #[test]
    fn stepped_warms_up_from_zero_and_then_drops() {
        assert_eq!(rates("1:2,0.1:5", [0, 10, 20, 49, 50, 999]), [0.0, 0.2, 0.4, 0.4, 0.04, 0.04]);
        assert_eq!(rates("1:0", [0]), [0.4]);
    }

    #[test]
    fn curves_hold_their_last_rate() {
        assert_eq!(rates("cosine:2", [10, 20, 60, 99, 500]), [0.2, 0.4, 0.2, 0.000154, 0.000154]);
        assert_eq!(rates("linear:2", [10, 20, 60, 99, 500]), [0.2, 0.4, 0.2, 0.005, 0.005]);
        assert_eq!(rates("onecycle", [0, 29, 99, 500]), [0.016, 0.4, 0.000002, 0.000002]);
    }
}
