//! Making every direction of a descriptor count alike. A network's features otherwise tell little but the class.

use xxhash_rust::xxh3::xxh3_64;

/// Wider descriptors are folded to this.
const WIDTH: usize = 256;
/// So many descriptors are enough to show their covariance.
const SAMPLE: usize = 8192;

pub struct Whitening {
    mean: Vec<f32>,
    /// The columns of the covariance's Cholesky factor, each from the diagonal down.
    columns: Vec<Vec<f32>>,
}

/// Adds the values into fewer places with random signs, which keeps distances nearly as they are.
pub fn folded(descriptor: &[f32]) -> Vec<f32> {
    if descriptor.len() <= WIDTH {
        return descriptor.to_vec();
    }
    let mut sums = vec![0.0; WIDTH];
    for (place, &value) in descriptor.iter().enumerate() {
        sums[place % WIDTH] += if xxh3_64(&(place as u64).to_le_bytes()) & 1 == 0 { value } else { -value };
    }
    sums
}

fn subtract_multiple<T: Copy + std::ops::Mul<Output = T> + std::ops::SubAssign>(
    from: &mut [T],
    factor: T,
    other: &[T],
) {
    from.iter_mut().zip(other).for_each(|(value, &other)| *value -= factor * other);
}

impl Whitening {
    /// All descriptors are as wide. `floor` is a share of the mean variance that every direction is given, so that noise
    /// is not blown up.
    pub fn of(descriptors: &[&[f32]], floor: f64) -> Self {
        let width = descriptors.first().map_or(0, |first| first.len());
        let some = descriptors.iter().step_by(descriptors.len().div_ceil(SAMPLE).max(1));
        let sample = Vec::from_iter(some.filter(|it| it.iter().all(|value| value.is_finite())));
        let count = sample.len().max(1) as f64;
        let mean = Vec::from_iter((0..width).map(|at| sample.iter().map(|it| f64::from(it[at])).sum::<f64>() / count));
        let mut columns = Vec::from_iter((0..width).map(|at| vec![0.0; width - at]));
        for descriptor in sample {
            let centred = Vec::from_iter(descriptor.iter().zip(&mean).map(|(&value, mean)| f64::from(value) - mean));
            for (at, column) in columns.iter_mut().enumerate() {
                subtract_multiple(column, -centred[at] / count, &centred[at..]);
            }
        }
        let least = (floor * columns.iter().map(|column| column[0]).sum::<f64>() / width as f64).max(1e-20);
        for at in 0..width {
            let (column, later) = columns[at..].split_first_mut().expect("it is within the width");
            let root = (column[0].max(0.0) + least).sqrt();
            column.iter_mut().for_each(|value| *value /= root);
            column[0] = root;
            for (offset, other) in (1..).zip(later) {
                subtract_multiple(other, column[offset], &column[offset..]);
            }
        }
        let narrow = |values: &Vec<f64>| values.iter().map(|&value| value as f32).collect();
        Self { mean: narrow(&mean), columns: columns.iter().map(narrow).collect() }
    }

    /// Of this length, unless it is the mean or is not finite.
    pub fn direction(&self, descriptor: &[f32], length: f32) -> Vec<f32> {
        let mut values = Vec::from_iter(descriptor.iter().zip(&self.mean).map(|(value, mean)| value - mean));
        for (at, column) in self.columns.iter().enumerate() {
            values[at] /= column[0];
            let factor = values[at];
            subtract_multiple(&mut values[at + 1..], factor, &column[1..]);
        }
        let own = values.iter().map(|value| value * value).sum::<f32>().sqrt();
        values.into_iter().map(|value| if own.is_normal() { value * length / own } else { 0.0 }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_skewed_cloud_becomes_round() {
        let point = |step: u8| {
            let (y, x) = (f32::from(step) * std::f32::consts::TAU / 12.0).sin_cos();
            [5.0 + 100.0 * x, 99.0 * x + y]
        };
        let points = Vec::from_iter((0..12).map(point));
        let whitening = Whitening::of(&Vec::from_iter(points.iter().map(|point| &point[..])), 0.0);
        for [a, b] in points.array_windows().map(|pair| pair.map(|point| whitening.direction(&point, 1.0))) {
            assert!((a[0] * b[0] + a[1] * b[1] - 0.75f32.sqrt()).abs() < 1e-3);
        }
    }
}
