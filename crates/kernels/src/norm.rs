//! Batch normalisation in training, fused with the residual and ReLU that follow it.

use crate::buffer::Buffer;
use crate::parallel;

/// One batch's normalisation: `output = scale · (value − mean) + shift`, channel by channel.
#[derive(Clone, Debug)]
pub struct BatchNorm {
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
pub enum ReluMask<'a> {
    NoRelu,
    /// Nothing was added before the ReLU, so the normalised values tell, and the output need not be kept.
    Recomputed,
    FromOutput(&'a [f32]),
}

/// The gradient of the output, as [`BatchNorm::parameter_gradients`] left it.
#[derive(Clone, Copy)]
pub struct OutputGradient<'a> {
    pub values: &'a [f32],
    pub mask: ReluMask<'a>,
}

pub struct NormGradients {
    pub gamma: Vec<f32>,
    pub beta: Vec<f32>,
}

impl BatchNorm {
    /// `moments` holds each channel's sum, then each channel's sum of squares.
    pub fn new(moments: &[f64], pixels: usize, gamma: &[f32], beta: &[f32], epsilon: f32) -> Self {
        assert_eq!(2 * gamma.len(), moments.len(), "gamma has the wrong length");
        assert_eq!(2 * beta.len(), moments.len(), "beta has the wrong length");
        let (sums, squares) = moments.split_at(gamma.len());
        let count = pixels as f64;
        let mean = sums.iter().map(|sum| (sum / count) as f32).collect();
        let variance: Vec<f32> = (sums.iter().zip(squares))
            .map(|(sum, square)| (square / count - (sum / count).powi(2)) as f32)
            .map(|variance| if variance < 0.0 { 0.0 } else { variance })
            .collect();
        let inverse_deviation: Vec<f32> = variance.iter().map(|variance| 1.0 / (variance + epsilon).sqrt()).collect();
        let scale = products(gamma, &inverse_deviation);
        Self { mean, variance, inverse_deviation, scale, shift: beta.to_vec(), pixels }
    }

    pub fn apply(&self, values: &[f32], residual: Option<&[f32]>, relu: bool) -> Buffer {
        let row = self.coefficients();
        let floor = if relu { 0.0 } else { f32::NEG_INFINITY };
        let mut output = Buffer::new(values.len());
        parallel::for_each_chunk(&mut output, row.task_len(), |task, output| {
            vectorized!(|_| for (index, output) in output.chunks_mut(row.len()).enumerate() {
                let start = task * row.task_len() + index * row.len();
                row.apply(output, &values[start..], residual.map(|residual| &residual[start..]), floor);
            })
        });
        output
    }

    /// The first half of the backward pass. [`ReluMask::FromOutput`] also turns `gradient` into the residual's.
    pub fn parameter_gradients(&self, values: &[f32], gradient: &mut [f32], mask: ReluMask) -> NormGradients {
        let row = self.coefficients();
        let width = row.len();
        let task_len = row.task_len();
        let mut task_sums = Buffer::new(values.len().div_ceil(task_len) * 2 * width);
        parallel::for_each_chunk_pair(gradient, task_len, &mut task_sums, 2 * width, |task, gradient, sums| {
            sums.fill(0.0);
            let (weighted, plain) = sums.split_at_mut(width);
            vectorized!(|_| for (index, gradient) in gradient.chunks_mut(width).enumerate() {
                let start = task * task_len + index * width;
                if let ReluMask::FromOutput(output) = mask {
                    mask_by_output(gradient, &output[start..]);
                }
                match mask {
                    ReluMask::Recomputed => row.add_sums::<true>(weighted, plain, gradient, &values[start..]),
                    _ => row.add_sums::<false>(weighted, plain, gradient, &values[start..]),
                }
            })
        });
        let totals = sum_rows(&task_sums, 2 * width);
        let (weighted, plain) = totals.split_at(width);
        NormGradients {
            gamma: products(&self.channel_sums(weighted), &self.inverse_deviation),
            beta: self.channel_sums(plain),
        }
    }

    /// The second half, which replaces `values` by their gradient. That is the sum of two terms, and
    /// either can be left out. One comes through the batch's mean and variance, and needs `parameters`.
    /// The other comes from each value's own output.
    pub fn input_gradient(
        &self,
        values: &mut [f32],
        parameters: Option<&NormGradients>,
        output: Option<OutputGradient>,
    ) {
        let row = self.coefficients();
        let mut slope = vec![0.0; self.mean.len()];
        let mut offset = vec![0.0; self.mean.len()];
        if let Some(NormGradients { gamma, beta }) = parameters {
            let factors: Vec<f32> = self.scale.iter().map(|scale| -scale / self.pixels as f32).collect();
            slope = products(&factors, gamma);
            offset = products(&factors, beta);
        }
        let slope = self.repeated(&products(&slope, &self.inverse_deviation));
        let offset = self.repeated(&offset);
        parallel::for_each_chunk(values, row.task_len(), |task, values| {
            vectorized!(|_| for (index, values) in values.chunks_mut(row.len()).enumerate() {
                let start = task * row.task_len() + index * row.len();
                match output {
                    Some(OutputGradient { values: gradient, mask: ReluMask::Recomputed }) => {
                        row.gradient::<true>(values, &gradient[start..], &slope, &offset)
                    }
                    Some(output) => row.gradient::<false>(values, &output.values[start..], &slope, &offset),
                    None => row.gradient_through_statistics(values, &slope, &offset),
                }
            })
        });
    }

    /// Repeats per-channel values, so that even few channels make a loop long enough to vectorise.
    fn repeated(&self, values: &[f32]) -> Vec<f32> {
        values.repeat(256usize.div_ceil(self.mean.len()))
    }

    /// The reverse of `repeated`: adds up each channel's values.
    fn channel_sums(&self, values: &[f64]) -> Vec<f32> {
        let channels = self.mean.len();
        (0..channels).map(|channel| values[channel..].iter().step_by(channels).sum::<f64>() as f32).collect()
    }

    fn coefficients(&self) -> Coefficients {
        Coefficients {
            mean: self.repeated(&self.mean),
            scale: self.repeated(&self.scale),
            shift: self.repeated(&self.shift),
        }
    }
}

fn products(left: &[f32], right: &[f32]) -> Vec<f32> {
    left.iter().zip(right).map(|(left, right)| left * right).collect()
}

/// Adds up rows of `width` floats, in order.
fn sum_rows(rows: &[f32], width: usize) -> Vec<f64> {
    let mut totals = vec![0.0f64; width];
    vectorized!(|_| for row in rows.chunks(width) {
        for (total, &value) in totals.iter_mut().zip(row) {
            *total += f64::from(value);
        }
    });
    totals
}

/// The coefficients for a whole number of pixels. Methods handle up to that many values, and cut
/// their other arguments to length first, which frees the loops of bounds checks.
///
/// With `MASKED`, they recompute where the ReLU let values through.
struct Coefficients {
    mean: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
}

impl Coefficients {
    #[inline(always)]
    fn len(&self) -> usize {
        self.mean.len()
    }

    /// Values in one task.
    #[inline(always)]
    fn task_len(&self) -> usize {
        self.len() * 64
    }

    /// The first `len` means, scales and shifts.
    #[inline(always)]
    fn first(&self, len: usize) -> [&[f32]; 3] {
        [&self.mean[..len], &self.scale[..len], &self.shift[..len]]
    }

    #[inline(always)]
    fn apply(&self, output: &mut [f32], values: &[f32], residual: Option<&[f32]>, floor: f32) {
        let len = output.len();
        let [mean, scale, shift] = self.first(len);
        let values = &values[..len];
        // Without a residual this is never read, so any slice will do.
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
    fn add_sums<const MASKED: bool>(&self, weighted: &mut [f32], plain: &mut [f32], gradient: &[f32], values: &[f32]) {
        let len = gradient.len();
        let [mean, scale, shift] = self.first(len);
        let weighted = &mut weighted[..len];
        let plain = &mut plain[..len];
        let values = &values[..len];
        for i in 0..len {
            let centred = values[i] - mean[i];
            // Loaded before the choice, so that the load is not conditional.
            let gradient = gradient[i];
            let gradient = if !MASKED || centred * scale[i] + shift[i] > 0.0 { gradient } else { 0.0 };
            weighted[i] += gradient * centred;
            plain[i] += gradient;
        }
    }

    #[inline(always)]
    fn gradient<const MASKED: bool>(&self, values: &mut [f32], gradient: &[f32], slope: &[f32], offset: &[f32]) {
        let len = values.len();
        let [mean, scale, shift] = self.first(len);
        let gradient = &gradient[..len];
        let slope = &slope[..len];
        let offset = &offset[..len];
        for i in 0..len {
            let centred = values[i] - mean[i];
            let gradient = gradient[i];
            let gradient = if !MASKED || centred * scale[i] + shift[i] > 0.0 { gradient } else { 0.0 };
            values[i] = gradient * scale[i] + centred * slope[i] + offset[i];
        }
    }

    #[inline(always)]
    fn gradient_through_statistics(&self, values: &mut [f32], slope: &[f32], offset: &[f32]) {
        let len = values.len();
        let mean = &self.mean[..len];
        let slope = &slope[..len];
        let offset = &offset[..len];
        for i in 0..len {
            values[i] = (values[i] - mean[i]) * slope[i] + offset[i];
        }
    }
}

#[inline(always)]
fn mask_by_output(gradient: &mut [f32], output: &[f32]) {
    for (gradient, &output) in gradient.iter_mut().zip(output) {
        *gradient = if output > 0.0 { *gradient } else { 0.0 };
    }
}
