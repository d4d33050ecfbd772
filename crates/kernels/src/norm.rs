//! Batch normalisation in training, fused with the residual and ReLU that follow it.

use super::buffer::Buffer;
use super::parallel::{self, Disjoint};

/// One batch's normalisation: `output = scale · (value − mean) + shift`, channel by channel.
#[derive(Clone, Debug)]
pub struct Normalization {
    pub mean: Vec<f32>,
    /// Biased, as the batch is normalised with it.
    pub variance: Vec<f32>,
    inverse_deviation: Vec<f32>,
    pub scale: Vec<f32>,
    shift: Vec<f32>,
    pixels: usize,
}

/// What tells the backward pass where the ReLU let values through.
#[derive(Clone, Copy)]
pub enum Gate<'a> {
    /// There was no ReLU.
    Open,
    /// Nothing was added before it, so the normalised values tell, and the output need not be kept.
    Recomputed,
    Output(&'a [f32]),
}

/// What a batch's gradient comes to, channel by channel.
pub struct Totals {
    pub of_gamma: Vec<f32>,
    pub of_beta: Vec<f32>,
}

impl Normalization {
    /// `moments` holds each channel's sum, then each channel's sum of squares.
    pub fn new(moments: &[f64], pixels: usize, gamma: &[f32], beta: &[f32], epsilon: f32) -> Self {
        let (sums, squares) = moments.split_at(gamma.len());
        let count = pixels as f64;
        let mean = sums.iter().map(|sum| (sum / count) as f32).collect();
        let variance: Vec<f32> = (sums.iter().zip(squares))
            .map(|(sum, square)| (square / count - (sum / count).powi(2)) as f32)
            .map(|variance| if variance < 0.0 { 0.0 } else { variance })
            .collect();
        let inverse_deviation: Vec<f32> = variance.iter().map(|v| 1.0 / (v + epsilon).sqrt()).collect();
        let scale = gamma.iter().zip(&inverse_deviation).map(|(a, b)| a * b).collect();
        Self { mean, variance, inverse_deviation, scale, shift: beta.to_vec(), pixels }
    }

    /// Repeats per-channel values, so that even few channels make a loop long enough to vectorise.
    fn widened(&self, values: &[f32]) -> Vec<f32> {
        values.repeat(256usize.div_ceil(self.mean.len()))
    }

    fn line(&self) -> Line {
        let [mean, scale, shift] = [&self.mean, &self.scale, &self.shift].map(|v| self.widened(v));
        Line { mean, scale, shift }
    }

    pub fn apply(&self, values: &[f32], residual: Option<&[f32]>, relu: bool) -> Buffer {
        let line = self.line();
        let floor = if relu { 0.0 } else { f32::NEG_INFINITY };
        let mut output = Buffer::new(values.len());
        parallel::for_each_chunk(&mut output, line.task_len(), |task, output| {
            vectorized!(|_| for (index, output) in output.chunks_mut(line.len()).enumerate() {
                let start = task * line.task_len() + index * line.len();
                line.apply(output, &values[start..], residual.map(|r| &r[start..]), floor);
            })
        });
        output
    }

    /// The first half of the backward pass. [`Gate::Output`] also turns `gradient` into the residual's.
    pub fn totals(&self, values: &[f32], gradient: &mut [f32], gate: Gate) -> Totals {
        let line = self.line();
        let (width, task_len) = (line.len(), line.task_len());
        let mut partial = Buffer::new(values.len().div_ceil(task_len) * 2 * width);
        let shared = Disjoint::new(&mut partial);
        parallel::for_each_chunk(gradient, task_len, |task, gradient| {
            // SAFETY: each task has its own row of sums.
            let sums = unsafe { shared.slice(task * 2 * width..(task + 1) * 2 * width) };
            sums.fill(0.0);
            let (weighted, plain) = sums.split_at_mut(width);
            vectorized!(|_| for (index, gradient) in gradient.chunks_mut(width).enumerate() {
                let start = task * task_len + index * width;
                if let Gate::Output(output) = gate {
                    gate_by_output(gradient, &output[start..]);
                }
                match gate {
                    Gate::Recomputed => line.add_sums::<true>(weighted, plain, gradient, &values[start..]),
                    _ => line.add_sums::<false>(weighted, plain, gradient, &values[start..]),
                }
            })
        });
        let [weighted, of_beta] = self.folded(&partial, width);
        Totals { of_gamma: weighted.iter().zip(&self.inverse_deviation).map(|(a, b)| a * b).collect(), of_beta }
    }

    /// The second half, which turns `values` into their gradient. That is the sum of what comes
    /// through the batch's mean and variance (`totals`) and what comes to each value itself (`own`).
    pub fn differentiate(&self, values: &mut [f32], totals: Option<&Totals>, own: Option<(&[f32], Gate)>) {
        let (line, channels) = (self.line(), 0..self.mean.len());
        let share = |c: usize, total: fn(&Totals) -> &Vec<f32>| {
            totals.map_or(0.0, |totals| -self.scale[c] / self.pixels as f32 * total(totals)[c])
        };
        let slope: Vec<f32> = channels.clone().map(|c| share(c, |t| &t.of_gamma) * self.inverse_deviation[c]).collect();
        let offset: Vec<f32> = channels.map(|c| share(c, |t| &t.of_beta)).collect();
        let (slope, offset) = (self.widened(&slope), self.widened(&offset));
        parallel::for_each_chunk(values, line.task_len(), |task, values| {
            vectorized!(|_| for (index, values) in values.chunks_mut(line.len()).enumerate() {
                let start = task * line.task_len() + index * line.len();
                match own {
                    Some((own, Gate::Recomputed)) => line.differentiate::<true>(values, &own[start..], &slope, &offset),
                    Some((own, _)) => line.differentiate::<false>(values, &own[start..], &slope, &offset),
                    None => line.differentiate_shared(values, &slope, &offset),
                }
            })
        });
    }

    /// Folds the tasks' two rows of `width` sums each into two sums for each channel.
    fn folded(&self, partial: &[f32], width: usize) -> [Vec<f32>; 2] {
        let mut wide = vec![0.0f64; 2 * width];
        vectorized!(|_| for row in partial.chunks(2 * width) {
            for (total, &value) in wide.iter_mut().zip(row) {
                *total += f64::from(value);
            }
        });
        let channels = self.mean.len();
        [&wide[..width], &wide[width..]]
            .map(|row| (0..channels).map(|c| row[c..].iter().step_by(channels).sum::<f64>() as f32).collect())
    }
}

/// The coefficients for a whole number of pixels. Methods handle up to that many values, and cut
/// their other arguments to length first, which frees the loops of bounds checks.
struct Line {
    mean: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
}

impl Line {
    #[inline(always)]
    fn len(&self) -> usize {
        self.mean.len()
    }

    #[inline(always)]
    fn task_len(&self) -> usize {
        self.len() * 64
    }

    #[inline(always)]
    fn cut(&self, len: usize) -> (&[f32], &[f32], &[f32]) {
        (&self.mean[..len], &self.scale[..len], &self.shift[..len])
    }

    #[inline(always)]
    fn apply(&self, output: &mut [f32], values: &[f32], residual: Option<&[f32]>, floor: f32) {
        let len = output.len();
        let ((mean, scale, shift), values) = (self.cut(len), &values[..len]);
        let added = &residual.unwrap_or(shift)[..len];
        for i in 0..len {
            let mut value = (values[i] - mean[i]) * scale[i] + shift[i];
            if residual.is_some() {
                value += added[i];
            }
            // Not `max`, which would hide a NaN.
            output[i] = if value < floor { floor } else { value };
        }
    }

    #[inline(always)]
    fn add_sums<const GATED: bool>(&self, weighted: &mut [f32], plain: &mut [f32], gradient: &[f32], values: &[f32]) {
        let len = gradient.len();
        let (weighted, plain) = (&mut weighted[..len], &mut plain[..len]);
        let ((mean, scale, shift), values) = (self.cut(len), &values[..len]);
        for i in 0..len {
            let (centred, gradient) = (values[i] - mean[i], gradient[i]);
            let gradient = if !GATED || centred * scale[i] + shift[i] > 0.0 { gradient } else { 0.0 };
            weighted[i] += gradient * centred;
            plain[i] += gradient;
        }
    }

    #[inline(always)]
    fn differentiate<const GATED: bool>(&self, values: &mut [f32], gradient: &[f32], slope: &[f32], offset: &[f32]) {
        let len = values.len();
        let (mean, scale, shift) = self.cut(len);
        let (gradient, slope, offset) = (&gradient[..len], &slope[..len], &offset[..len]);
        for i in 0..len {
            let (centred, gradient) = (values[i] - mean[i], gradient[i]);
            let gradient = if !GATED || centred * scale[i] + shift[i] > 0.0 { gradient } else { 0.0 };
            values[i] = gradient * scale[i] + centred * slope[i] + offset[i];
        }
    }

    #[inline(always)]
    fn differentiate_shared(&self, values: &mut [f32], slope: &[f32], offset: &[f32]) {
        let len = values.len();
        let (mean, slope, offset) = (&self.mean[..len], &slope[..len], &offset[..len]);
        for i in 0..len {
            values[i] = (values[i] - mean[i]) * slope[i] + offset[i];
        }
    }
}

#[inline(always)]
fn gate_by_output(gradient: &mut [f32], output: &[f32]) {
    for (gradient, &output) in gradient.iter_mut().zip(output) {
        *gradient = if output > 0.0 { *gradient } else { 0.0 };
    }
}
