//! 95% intervals for the choice of validation images, from how a value changes as each image is left out.
//!
//! This is the jackknife. It needs no random numbers, and costs about as much as the value itself. For an accuracy, the
//! result is Wilson's interval.

use serde::{Deserialize, Serialize};

use crate::unit::Unit;

pub(crate) const Z: f64 = 1.959_963_984_540_054;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    /// Of an accuracy in percent.
    pub fn of_accuracy(value: f64, images: Option<u64>) -> Self {
        let interval = images.filter(|&images| images > 0).map(|images| wilson(value, 100.0, images as f64));
        Self { value, interval }
    }
}

/// A value, as a share and not in percent, with what its interval is made from.
#[derive(Clone, Debug)]
pub struct Measured {
    pub value: f64,
    /// For each image, the value without it, less any constant.
    pub without_each: Vec<f64>,
    /// How many images it rests on, for where none of them changes it. In a mean over classes the rare ones count most.
    pub images: f64,
    /// How far chance alone is expected to have raised it.
    pub bias: f64,
}

impl Measured {
    pub fn new(value: f64, without_each: Vec<f64>) -> Self {
        Self { value, images: without_each.len() as f64, without_each, bias: 0.0 }
    }

    /// `None` unless each value is finite.
    pub fn mean(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values: Vec<f64> = values.collect();
        let (total, count) = (values.iter().sum::<f64>(), values.len() as f64);
        let without_each = values.iter().map(|value| -value / (count - 1.0).max(1.0)).collect();
        Some(Self::new(total / count, without_each)).filter(|mean| mean.value.is_finite())
    }

    /// For a mean over classes of these sizes.
    pub fn over_classes(self, sizes: impl Iterator<Item = f64>) -> Self {
        let (count, rarity) =
            sizes.filter(|&size| size > 0.0).fold((0.0, 0.0), |(n, sum), it| (n + 1.0, sum + 1.0 / it));
        Self { images: (count * count / rarity).min(self.images), ..self }
    }

    fn variance(&self) -> f64 {
        let count = self.without_each.len() as f64;
        let mean = self.without_each.iter().sum::<f64>() / count;
        self.without_each.iter().map(|value| (value - mean).powi(2)).sum::<f64>() * (1.0 - 1.0 / count).powi(2)
    }

    /// Wilson's interval, for as many images as would give an accuracy this variance.
    fn of_share(&self, share: f64, variance: f64) -> [f64; 2] {
        const ONLY_ROUNDING: f64 = 1e-24;
        let spread = share * (1.0 - share);
        wilson(share, 1.0, if variance > ONLY_ROUNDING && spread > 0.0 { spread / variance } else { self.images })
    }

    pub fn estimate(&self, unit: Unit) -> Estimate {
        let (value, variance) = (self.value, self.variance());
        let [low, high] = match unit {
            Unit::Percent => self.of_share(value, variance),
            Unit::Correlation => self.of_share((value + 1.0) / 2.0, variance / 4.0).map(|end| 2.0 * end - 1.0),
            Unit::Loss if value == 0.0 => [0.0; 2],
            // A few images give most of a loss, so it is far likelier to be too low than too high.
            Unit::Loss => [-Z, Z].map(|z| value * (z * variance.sqrt() / value).exp()),
        };
        let ends = [(low - self.bias).max(unit.range()[0]).min(value), high.max(value)];
        let is_known = ends.iter().all(|end| end.is_finite()) && (unit != Unit::Loss || self.images > 1.0);
        Estimate { value: unit.factor() * value, interval: is_known.then(|| ends.map(|end| unit.factor() * end)) }
    }
}

/// Of a part of `whole`, and in the same unit.
fn wilson(part: f64, whole: f64, images: f64) -> [f64; 2] {
    let share = part / whole;
    let centre = share + Z * Z / images / 2.0;
    let margin = Z * (share * (1.0 - share) / images + (Z / images / 2.0).powi(2)).sqrt();
    [centre - margin, centre + margin].map(|end| (whole * end / (1.0 + Z * Z / images)).clamp(0.0, whole))
}
