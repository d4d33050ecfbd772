//! A chart's axis: round ticks that cover some values.

use std::ops::Range;

use super::human_time;

/// The values span at most this many steps, so that the labels do not collide.
const STEPS_IN_SPAN: f64 = 6.0;
/// A limit for values that are not finite.
const MAX_STEPS: usize = 12;
/// Allows for rounding errors.
const EPSILON: f64 = 1e-9;

#[derive(Clone, Copy)]
pub enum Unit {
    Number,
    Seconds,
}

pub struct Tick {
    /// In pixels.
    pub position: f64,
    pub label: String,
}

pub struct Axis {
    unit: Unit,
    /// The value at the first tick.
    start: f64,
    step: f64,
    steps: usize,
    pixels: Range<f64>,
}

impl Axis {
    pub fn covering(values: &[f64], unit: Unit, pixels: Range<f64>) -> Self {
        let low = values.iter().copied().fold(f64::MAX, f64::min);
        let high = values.iter().copied().fold(f64::MIN, f64::max);
        let values_differ = high - low > EPSILON * high.abs().max(EPSILON);
        let span = if values_differ { high - low } else { high.abs().max(1.0) / 10.0 };
        let step = match unit {
            Unit::Number => decimal_step(span),
            Unit::Seconds => time_step(span),
        };
        let start = (low / step).floor() * step;
        let steps = ((high - start) / step - EPSILON).ceil() as usize;
        Self { unit, start, step, steps: steps.clamp(1, MAX_STEPS), pixels }
    }

    /// Where `value` lies, in pixels.
    pub fn position(&self, value: f64) -> f64 {
        let fraction = (value - self.start) / (self.step * self.steps as f64);
        self.pixels.start + fraction * (self.pixels.end - self.pixels.start)
    }

    pub fn ticks(&self) -> Vec<Tick> {
        let values = (0..=self.steps).map(|index| self.start + index as f64 * self.step);
        values.map(|value| Tick { position: self.position(value), label: self.label(value) }).collect()
    }

    fn label(&self, value: f64) -> String {
        match self.unit {
            // A loss that has exploded would not fit the margin.
            Unit::Number if value.abs() >= 1e6 => format!("{value:.1e}"),
            Unit::Number => {
                let decimals = (-self.step.log10().floor()).max(0.0) as usize;
                format!("{value:.decimals$}")
            }
            Unit::Seconds => human_time::tick_label(value),
        }
    }
}

/// 1, 2 or 5 times a power of ten.
fn decimal_step(span: f64) -> f64 {
    let power = 10f64.powf((span / STEPS_IN_SPAN).log10().floor());
    let candidates = [power, 2.0 * power, 5.0 * power];
    candidates.into_iter().find(|step| span / step <= STEPS_IN_SPAN).unwrap_or(10.0 * power)
}

/// A round interval or, for months, a round number of days.
fn time_step(seconds: f64) -> f64 {
    let interval = human_time::round_intervals().find(|step| seconds / step <= STEPS_IN_SPAN);
    interval.unwrap_or_else(|| decimal_step(seconds / human_time::DAY) * human_time::DAY)
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;

    use super::*;
    use crate::human_time::{DAY, HOUR};

    fn time_labels(seconds: f64) -> Vec<String> {
        let ticks = Axis::covering(&[0.0, seconds], Unit::Seconds, 0.0..1.0).ticks();
        ticks.into_iter().map(|tick| tick.label).collect()
    }

    #[test]
    fn time_ticks_are_round_from_milliseconds_to_months() {
        for (seconds, expected) in [
            (0.0002, "0, 1ms"),
            (0.35, "0, 100ms, 200ms, 300ms, 400ms"),
            (1.8, "0, 500ms, 1s, 1.5s, 2s"),
            (70.0, "0, 15s, 30s, 45s, 1m, 1m 15s"),
            (140.0, "0, 30s, 1m, 1m 30s, 2m, 2m 30s"),
            (0.37 * HOUR, "0, 5m, 10m, 15m, 20m, 25m"),
            (1.9 * HOUR, "0, 30m, 1h, 1h 30m, 2h"),
            (7.0 * HOUR, "0, 2h, 4h, 6h, 8h"),
            (40.0 * HOUR, "0, 12h, 1d, 1d 12h, 2d"),
            (20.0 * DAY, "0, 7d, 14d, 21d"),
            (200.0 * DAY, "0, 50d, 100d, 150d, 200d"),
        ] {
            assert_eq!(time_labels(seconds).join(", "), expected);
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn an_axis_covers_its_values(values in proptest::collection::vec((0.0..10.0f64, -8..9i32), 1..4)) {
            let values: Vec<f64> = values.into_iter().map(|(digits, power)| digits * 10f64.powi(power)).collect();
            for unit in [Unit::Number, Unit::Seconds] {
                let axis = Axis::covering(&values, unit, 0.0..1.0);
                prop_assert!(values.iter().all(|&value| (-1e-6..1.000_001).contains(&axis.position(value))));
            }
        }

        #[test]
        fn a_time_axis_has_few_labels_and_none_twice(digits in 0.0..10.0f64, power in -8..12i32) {
            let labels = time_labels(digits * 10f64.powi(power));
            prop_assert!((2..=7).contains(&labels.len()));
            prop_assert!(labels.windows(2).all(|pair| pair[0] != pair[1]));
        }
    }
}
