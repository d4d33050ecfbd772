//! Batch normalisation in training, fused with the residual and the nonlinearity that follow it.
//!
//! Every function takes whole pixels, and as few or as many of the batch's as its caller likes.

use crate::channel_sums::{ChannelSums, TASK_ROWS, as_row};
use crate::inference::{Function, apply_in_place, multiply_by_gelu_slope};
use crate::parallel;
use crate::shape::Nonlinearity;
use crate::simd::opaque_number;

/// One batch's normalisation, channel by channel.
pub struct BatchNorm {
    pub mean: Vec<f32>,
    /// Biased, as the batch is normalised with it.
    pub variance: Vec<f32>,
    inverse_deviation: Vec<f32>,
    pixels: usize,
    // Rows, where `output = scale · (value − centre) + shift`.
    centre: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
}

pub struct NormGradients {
    pub gamma: Vec<f32>,
    pub beta: Vec<f32>,
    // Rows, where the gradient through the batch's mean and variance is `slope · value + offset`.
    slope: Vec<f32>,
    offset: Vec<f32>,
}

impl BatchNorm {
    pub fn new(moments: &ChannelSums, pixels: usize, gamma: &[f32], beta: &[f32], epsilon: f32) -> Self {
        assert_eq!(gamma.len(), moments.channels(), "gamma has the wrong length");
        assert_eq!(beta.len(), moments.channels(), "beta has the wrong length");
        let mut mean = Vec::new();
        let mut variance = Vec::new();
        for channel in 0..moments.channels() {
            let [average, average_square] = moments.of_channel(channel).map(|sum| sum / pixels as f64);
            let difference = (average_square - average * average) as f32;
            mean.push(average as f32);
            // Not `max`, which would hide a NaN.
            variance.push(if difference < 0.0 { 0.0 } else { difference });
        }
        let inverse_deviation: Vec<f32> = variance.iter().map(|variance| 1.0 / (variance + epsilon).sqrt()).collect();
        Self {
            centre: as_row(mean.iter().copied()),
            scale: as_row(gamma.iter().zip(&inverse_deviation).map(|(gamma, inverse)| gamma * inverse)),
            shift: as_row(beta.iter().copied()),
            mean,
            variance,
            inverse_deviation,
            pixels,
        }
    }

    /// Calls `work` with each row of `target` and its offset.
    #[inline(always)]
    fn for_each_row(&self, target: &mut [f32], work: impl Fn(usize, &mut [f32]) + Sync) {
        let width = self.scale.len();
        parallel::for_each_chunk(target, TASK_ROWS * width, |task, target| {
            vectorized!(|_| for (index, row) in target.chunks_mut(width).enumerate() {
                work((task * TASK_ROWS + index) * width, row);
            })
        });
    }

    pub fn apply(&self, values: &[f32], residual: Option<&[f32]>, nonlinearity: Nonlinearity, output: &mut [f32]) {
        let floor = if nonlinearity == Nonlinearity::Relu { 0.0 } else { f32::NEG_INFINITY };
        self.for_each_row(
            output,
            #[inline(always)]
            |start, output| {
                self.apply_to_row(output, &values[start..], residual.map(|residual| &residual[start..]), floor);
                if nonlinearity == Nonlinearity::Gelu {
                    apply_in_place(Function::Gelu, output);
                }
            },
        );
    }

    // These cut their arguments to length first, which frees the loops of bounds checks.

    #[inline(always)]
    fn apply_to_row(&self, output: &mut [f32], values: &[f32], residual: Option<&[f32]>, floor: f32) {
        let len = output.len();
        let [centre, scale, shift, values] =
            [&self.centre[..len], &self.scale[..len], &self.shift[..len], &values[..len]];
        // Without a residual this is never read, so any slice will do.
        let added = &residual.unwrap_or(shift)[..len];
        for i in 0..len {
            let mut value = (values[i] - centre[i]) * scale[i] + shift[i];
            if residual.is_some() {
                value += added[i];
            }
            // Not `max`, which would hide a NaN.
            output[i] = if value < floor { floor } else { value };
        }
    }

    /// The first half of the backward pass. It takes `gradient` back through the nonlinearity, which makes it the
    /// residual's too, and adds to `sums`. Only a ReLU needs the `output`.
    pub fn reverse_nonlinearity(
        &self,
        nonlinearity: Nonlinearity,
        [values, output]: [&[f32]; 2],
        gradient: &mut [f32],
        sums: &mut ChannelSums,
    ) {
        let width = self.scale.len();
        let mut task_sums = sums.task_sums(gradient.len());
        parallel::for_each_chunk_pair(
            gradient,
            TASK_ROWS * width,
            &mut task_sums,
            2 * width,
            |task, gradient, sums| {
                sums.fill(0.0);
                let (plain, weighted) = sums.split_at_mut(width);
                let mut normalised = vec![0.0; if nonlinearity == Nonlinearity::Gelu { width } else { 0 }];
                vectorized!(|_| for (index, gradient) in gradient.chunks_mut(width).enumerate() {
                    let start = (task * TASK_ROWS + index) * width;
                    let values = &values[start..];
                    match nonlinearity {
                        Nonlinearity::Identity => self.add_sums::<false>(plain, weighted, gradient, values, values),
                        Nonlinearity::Relu => {
                            self.add_sums::<true>(plain, weighted, gradient, values, &output[start..])
                        }
                        Nonlinearity::Gelu => {
                            let normalised = &mut normalised[..gradient.len()];
                            self.apply_to_row(normalised, values, None, f32::NEG_INFINITY);
                            multiply_by_gelu_slope(gradient, normalised);
                            self.add_sums::<false>(plain, weighted, gradient, values, values);
                        }
                    }
                })
            },
        );
        sums.add_task_sums(&task_sums);
    }

    /// With `MASKED`, it first clears the gradient wherever the output is not positive.
    #[inline(always)]
    fn add_sums<const MASKED: bool>(
        &self,
        plain: &mut [f32],
        weighted: &mut [f32],
        gradient: &mut [f32],
        values: &[f32],
        output: &[f32],
    ) {
        let len = gradient.len();
        let [centre, values, output] = [&self.centre[..len], &values[..len], &output[..len]];
        let [plain, weighted] = [&mut plain[..len], &mut weighted[..len]];
        // If the compiler saw that some values stay as they are, it would make a conditional store, which is slow.
        let all_bits = opaque_number(usize::MAX) as u32;
        for i in 0..len {
            let mut value = gradient[i];
            if MASKED {
                value = f32::from_bits(value.to_bits() & if output[i] > 0.0 { all_bits } else { 0 });
                gradient[i] = value;
            }
            plain[i] += value;
            weighted[i] += value * (values[i] - centre[i]);
        }
    }

    /// From what [`Self::reverse_nonlinearity`] has summed over the whole batch.
    pub fn gradients(&self, sums: &ChannelSums) -> NormGradients {
        let channels = 0..self.mean.len();
        let totals: Vec<_> = channels.clone().map(|channel| sums.of_channel(channel)).collect();
        let beta: Vec<_> = totals.iter().map(|[plain, _]| *plain as f32).collect();
        let gamma: Vec<_> = channels.clone().map(|at| totals[at][1] as f32 * self.inverse_deviation[at]).collect();
        let factor = |at: usize| -self.scale[at] / self.pixels as f32;
        let slope = as_row(channels.clone().map(|at| factor(at) * gamma[at] * self.inverse_deviation[at]));
        let offset = as_row(channels.map(|at| factor(at) * beta[at] - slope[at] * self.mean[at]));
        NormGradients { gamma, beta, slope, offset }
    }

    /// The second half: the gradient of `values`. `gradient` is as [`Self::reverse_nonlinearity`] left it.
    pub fn input_gradient(&self, parameters: &NormGradients, values: &[f32], gradient: &[f32], result: &mut [f32]) {
        self.for_each_row(
            result,
            #[inline(always)]
            |start, result| {
                let len = result.len();
                let [scale, slope, offset] = [&self.scale[..len], &parameters.slope[..len], &parameters.offset[..len]];
                let [values, gradient] = [&values[start..][..len], &gradient[start..][..len]];
                for i in 0..len {
                    result[i] = gradient[i] * scale[i] + (values[i] * slope[i] + offset[i]);
                }
            },
        );
    }

    /// Only its term that comes through the batch's mean and variance.
    pub fn gradient_through_statistics(&self, parameters: &NormGradients, values: &[f32], result: &mut [f32]) {
        self.affine(&parameters.slope, Some(&parameters.offset), values, result);
    }

    /// Only its term that comes from each value's own output.
    pub fn gradient_through_output(&self, gradient: &[f32], result: &mut [f32]) {
        self.affine(&self.scale, None, gradient, result);
    }

    fn affine(&self, factors: &[f32], terms: Option<&[f32]>, values: &[f32], result: &mut [f32]) {
        self.for_each_row(
            result,
            #[inline(always)]
            |start, result| {
                let len = result.len();
                let [factors, added, values] =
                    [&factors[..len], &terms.unwrap_or(factors)[..len], &values[start..][..len]];
                for i in 0..len {
                    result[i] = values[i] * factors[i] + if terms.is_some() { added[i] } else { 0.0 };
                }
            },
        );
    }
}
