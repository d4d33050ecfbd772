//! Each operation by its definition, in `f64`. Nothing here shares code with the kernels.

use crate::{ConvShape, GlobalPool, Nonlinearity, Window};

/// For each output pixel, the window's taps row by row: the input pixel under each, or `None` in the padding.
fn windows(input: [usize; 4], window: Window) -> Vec<Vec<Option<usize>>> {
    let [batch, height, width, _] = input.map(|extent| extent as isize);
    let size = window.size as isize;
    let [(top, bottom), (left, right)] = window.padding.map(|(before, after)| (before as isize, after as isize));
    let mut all = Vec::new();
    for image in 0..batch {
        for first_y in (-top..=height + bottom - size).step_by(window.stride) {
            for first_x in (-left..=width + right - size).step_by(window.stride) {
                let mut taps = Vec::new();
                for y in first_y..first_y + size {
                    for x in first_x..first_x + size {
                        let is_inside = (0..height).contains(&y) && (0..width).contains(&x);
                        taps.push(is_inside.then_some(((image * height + y) * width + x) as usize));
                    }
                }
                all.push(taps);
            }
        }
    }
    all
}

/// Gives `visit` the indices of the input, weight and output of each of a convolution's multiplications.
fn for_each_product(shape: &ConvShape, mut visit: impl FnMut(usize, usize, usize)) {
    let group_inputs = shape.inputs / shape.groups;
    let group_outputs = shape.outputs / shape.groups;
    for (output_pixel, taps) in windows(shape.input_dims(), shape.window).into_iter().enumerate() {
        for (tap, input_pixel) in taps.into_iter().enumerate() {
            let Some(input_pixel) = input_pixel else { continue };
            for input in 0..shape.inputs {
                let group = input / group_inputs;
                let weight_row = tap * group_inputs + input % group_inputs;
                for output in group * group_outputs..(group + 1) * group_outputs {
                    let weight = weight_row * shape.outputs + output;
                    visit(input_pixel * shape.inputs + input, weight, output_pixel * shape.outputs + output);
                }
            }
        }
    }
}

pub fn convolve(shape: &ConvShape, input: &[f64], weights: &[f64]) -> Vec<f64> {
    let mut output = vec![0.0; shape.output_len()];
    for_each_product(shape, |i, w, o| output[o] += input[i] * weights[w]);
    output
}

pub struct ConvGradients {
    pub input: Vec<f64>,
    pub weights: Vec<f64>,
}

pub fn conv_gradients(shape: &ConvShape, input: &[f64], weights: &[f64], gradient: &[f64]) -> ConvGradients {
    let mut found = ConvGradients { input: vec![0.0; input.len()], weights: vec![0.0; weights.len()] };
    for_each_product(shape, |i, w, o| {
        found.input[i] += gradient[o] * weights[w];
        found.weights[w] += gradient[o] * input[i];
    });
    found
}

pub fn add(left: &[f64], right: &[f64]) -> Vec<f64> {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(left, right)| left + right).collect()
}

pub fn multiply(left: &[f64], right: &[f64]) -> Vec<f64> {
    assert_eq!(left.len(), right.len());
    left.iter().zip(right).map(|(left, right)| left * right).collect()
}

pub fn relu(values: &[f64]) -> Vec<f64> {
    values.iter().map(|value| value.max(0.0)).collect()
}

/// The density of the standard normal distribution at `x`, and its share below `x` by Marsaglia's series.
fn normal(x: f64) -> [f64; 2] {
    let density = (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    let mut term = x.clamp(-8.0, 8.0);
    let square = term * term;
    let mut sum = 0.0;
    for odd in (3..300).step_by(2) {
        sum += term;
        term *= square / f64::from(odd);
    }
    [density, 0.5 + sum * (-square / 2.0).exp() / std::f64::consts::TAU.sqrt()]
}

pub fn apply(nonlinearity: Nonlinearity, values: &[f64]) -> Vec<f64> {
    match nonlinearity {
        Nonlinearity::Identity => values.to_vec(),
        Nonlinearity::Relu => relu(values),
        Nonlinearity::Gelu => values.iter().map(|&x| x * normal(x)[1]).collect(),
    }
}

/// The gradient of `apply`'s input.
pub fn reverse(nonlinearity: Nonlinearity, input: &[f64], gradient: &[f64]) -> Vec<f64> {
    let slope = |x: f64| match nonlinearity {
        Nonlinearity::Identity => 1.0,
        Nonlinearity::Relu => f64::from(x > 0.0),
        Nonlinearity::Gelu => {
            let [density, below] = normal(x);
            below + x * density
        }
    };
    input.iter().zip(gradient).map(|(&x, gradient)| slope(x) * gradient).collect()
}

pub fn channel_sums(values: &[f64], channels: usize) -> Vec<f64> {
    (0..channels).map(|channel| values[channel..].iter().step_by(channels).sum()).collect()
}

/// For each pixel of `input`'s pool, the input pixels that it covers.
pub fn pool_regions(input: [usize; 4], window: Window) -> Vec<Vec<usize>> {
    windows(input, window).into_iter().map(|taps| taps.into_iter().flatten().collect()).collect()
}

/// For each image, all of its pixels.
pub fn image_regions(input: [usize; 4]) -> Vec<Vec<usize>> {
    let pixels = input[1] * input[2];
    (0..input[0]).map(|image| (image * pixels..(image + 1) * pixels).collect()).collect()
}

/// For each channel of each region, the index of its first largest value.
pub fn argmax(values: &[f64], channels: usize, regions: &[Vec<usize>]) -> Vec<usize> {
    let mut indices = Vec::new();
    for region in regions {
        for channel in 0..channels {
            let candidates = region.iter().map(|pixel| pixel * channels + channel);
            indices.push(
                candidates.reduce(|best, other| if values[other] > values[best] { other } else { best }).unwrap(),
            );
        }
    }
    indices
}

pub fn gather(values: &[f64], indices: &[usize]) -> Vec<f64> {
    indices.iter().map(|&index| values[index]).collect()
}

/// The gradient of `gather` from `len` values.
pub fn scatter(gradient: &[f64], indices: &[usize], len: usize) -> Vec<f64> {
    let mut result = vec![0.0; len];
    for (value, &index) in gradient.iter().zip(indices) {
        result[index] += value;
    }
    result
}

pub fn global_pool(summary: GlobalPool, values: &[f64], dims: [usize; 4]) -> Vec<f64> {
    let [_, height, width, channels] = dims;
    match summary {
        GlobalPool::Max => gather(values, &argmax(values, channels, &image_regions(dims))),
        GlobalPool::Average => {
            let sums = values.chunks(height * width * channels).flat_map(|image| channel_sums(image, channels));
            sums.map(|sum| sum / (height * width) as f64).collect()
        }
    }
}

pub fn summary_gradient(summary: GlobalPool, values: &[f64], dims: [usize; 4], gradient: &[f64]) -> Vec<f64> {
    let [_, height, width, channels] = dims;
    match summary {
        GlobalPool::Max => scatter(gradient, &argmax(values, channels, &image_regions(dims)), values.len()),
        GlobalPool::Average => {
            let copies = gradient.chunks(channels).flat_map(|image| image.repeat(height * width));
            copies.map(|value| value / (height * width) as f64).collect()
        }
    }
}

pub struct BatchNorm {
    pub mean: Vec<f64>,
    pub variance: Vec<f64>,
    pub output: Vec<f64>,
    standardised: Vec<f64>,
    /// Gamma over the deviation.
    scale: Vec<f64>,
}

pub struct NormGradients {
    pub input: Vec<f64>,
    pub gamma: Vec<f64>,
    pub beta: Vec<f64>,
}

impl BatchNorm {
    pub fn new(values: &[f64], gamma: &[f64], beta: &[f64], epsilon: f32) -> Self {
        let channels = gamma.len();
        let pixels = values.len() / channels;
        let means =
            |values: &[f64]| Vec::from_iter(channel_sums(values, channels).iter().map(|sum| sum / pixels as f64));
        let mean = means(values);
        let centred: Vec<f64> = values.iter().zip(mean.iter().cycle()).map(|(value, mean)| value - mean).collect();
        let variance = means(&multiply(&centred, &centred));
        let inverse_deviation: Vec<f64> =
            variance.iter().map(|variance| (variance + f64::from(epsilon)).powf(-0.5)).collect();
        let standardised = multiply(&centred, &inverse_deviation.repeat(pixels));
        let output = add(&multiply(&standardised, &gamma.repeat(pixels)), &beta.repeat(pixels));
        Self { mean, variance, output, standardised, scale: multiply(gamma, &inverse_deviation) }
    }

    pub fn gradients(&self, gradient: &[f64]) -> NormGradients {
        let channels = self.mean.len();
        let pixels = (gradient.len() / channels) as f64;
        let gamma = channel_sums(&multiply(gradient, &self.standardised), channels);
        let beta = channel_sums(gradient, channels);
        let mut input = Vec::new();
        for (index, (gradient, standardised)) in gradient.iter().zip(&self.standardised).enumerate() {
            let channel = index % channels;
            input.push(self.scale[channel] * (gradient - (beta[channel] + standardised * gamma[channel]) / pixels));
        }
        NormGradients { input, gamma, beta }
    }
}
