//! Pillow's antialiased resize, to the bit. The resizing crates take the passes in the other
//! order and round more coarsely, which moves a trained network's logits.
//!
//! The horizontal pass always comes first, as in PyTorch and up to Pillow 12.

use std::ops::Range;

use dawnwatch_core::config::ImageSize;
use image::RgbImage;

use super::region::{Region, Span};

/// Weights are integers with this many bits after the point.
const PRECISION: u32 = 22;
const HALF: i32 = 1 << (PRECISION - 1);

#[derive(Clone, Copy)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// The distance beyond which the weight is zero.
    fn support(self) -> f64 {
        match self {
            Self::Nearest => 0.5,
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * std::f64::consts::PI).sin() / (x * std::f64::consts::PI) };
        if x >= self.support() {
            return 0.0;
        }
        match self {
            Self::Nearest => 1.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The inputs that one output is blended from.
struct Window {
    first_input: usize,
    /// Where their weights are in [`Taps::weights`].
    weights: Range<usize>,
}

/// How one axis is resampled.
struct Taps {
    /// One for each output.
    windows: Vec<Window>,
    weights: Vec<i32>,
}

impl Taps {
    fn new(filter: Filter, span: Span, inputs: usize, outputs: usize) -> Self {
        let scale = span.len / outputs as f64;
        if let Filter::Nearest = filter {
            return Self::nearest(span.start, scale, inputs, outputs);
        }
        // Widening the filter when shrinking is what antialiases.
        let stretch = scale.max(1.0);
        let reach = filter.support() * stretch;
        let mut taps = Self { windows: Vec::with_capacity(outputs), weights: Vec::new() };
        let mut exact_weights = Vec::new();
        for output in 0..outputs {
            let centre = span.start + (output as f64 + 0.5) * scale;
            let first_input = ((centre - reach + 0.5) as usize).min(inputs - 1);
            let end = ((centre + reach + 0.5) as usize).clamp(first_input + 1, inputs);
            exact_weights.clear();
            exact_weights
                .extend((first_input..end).map(|input| filter.weight((input as f64 - centre + 0.5) / stretch)));
            let total: f64 = exact_weights.iter().sum();
            let first_weight = taps.weights.len();
            taps.weights.extend(exact_weights.iter().map(|weight| to_fixed_point(weight / total)));
            taps.windows.push(Window { first_input, weights: first_weight..taps.weights.len() });
        }
        taps
    }

    /// Pillow steps across the whole image by repeated addition, whose rounding decides ties.
    fn nearest(start: f64, scale: f64, inputs: usize, outputs: usize) -> Self {
        let resized = inputs as f64 / scale;
        let cropped_off = (start / scale).round();
        let is_crop_of_resized = (resized - resized.round()).abs() + (start / scale - cropped_off).abs() < 1e-6;
        let mut origin = start;
        let mut step = scale;
        let mut skipped = 0;
        if is_crop_of_resized {
            origin = 0.0;
            step = inputs as f64 / resized.round();
            skipped = cropped_off as usize;
        }
        let centres = std::iter::successors(Some(origin + step / 2.0), |centre| Some(centre + step));
        let window = |centre: f64| Window { first_input: (centre as usize).min(inputs - 1), weights: 0..1 };
        Self { windows: centres.skip(skipped).take(outputs).map(window).collect(), weights: vec![1 << PRECISION] }
    }

    /// The inputs that any output needs.
    fn used_inputs(&self) -> Range<usize> {
        let first = self.windows[0].first_input;
        let end = self.windows.iter().map(|window| window.first_input + window.weights.len()).max();
        first..end.unwrap_or(first)
    }
}

fn to_fixed_point(weight: f64) -> i32 {
    (weight * f64::from(1 << PRECISION) + 0.5f64.copysign(weight)) as i32
}

#[inline(always)]
fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

/// Blends each output line from the lines of `source`, which have `line_len` bytes and begin with input `first_line`.
#[inline(always)]
fn blend_lines(taps: &Taps, source: &[u8], first_line: usize, line_len: usize) -> Vec<u8> {
    let mut output = vec![0; taps.windows.len() * line_len];
    let mut sums = vec![0; line_len];
    for (window, line) in taps.windows.iter().zip(output.chunks_mut(line_len)) {
        sums.fill(HALF);
        for (index, &weight) in taps.weights[window.weights.clone()].iter().enumerate() {
            let values = &source[(window.first_input + index - first_line) * line_len..][..line_len];
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum += weight * i32::from(value);
            }
        }
        for (value, &sum) in line.iter_mut().zip(&sums) {
            *value = to_byte(sum);
        }
    }
    output
}

/// Swaps the rows and columns of RGB pixels. The rows of `source` are `stride` bytes apart.
#[inline(always)]
fn transposed(source: &[u8], stride: usize, rows: usize, columns: usize) -> Vec<u8> {
    let mut target = vec![[0; 3]; rows * columns];
    for row in 0..rows {
        let (pixels, _) = source[row * stride..][..3 * columns].as_chunks::<3>();
        for (to, from) in target[row..].iter_mut().step_by(rows).zip(pixels) {
            *to = *from;
        }
    }
    target.into_flattened()
}

/// Resizes `region` to `size`.
pub fn resize(image: &RgbImage, region: Region, filter: Filter, size: ImageSize) -> Vec<u8> {
    let width = image.width() as usize;
    let height = image.height() as usize;
    if [height, width] == size.sides() && [region.down.len, region.across.len] == [height as f64, width as f64] {
        return image.as_raw().clone();
    }
    let across = Taps::new(filter, region.across, width, size.width);
    let down = Taps::new(filter, region.down, height, size.height);
    let columns = across.used_inputs();
    let rows = down.used_inputs();
    let corner = &image.as_raw()[3 * (rows.start * width + columns.start)..];
    // The horizontal pass runs on the transposed image, where it vectorises like the vertical one.
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            let by_column = transposed(corner, 3 * width, rows.len(), columns.len());
            let narrowed = blend_lines(&across, &by_column, columns.start, 3 * rows.len());
            let by_row = transposed(&narrowed, 3 * rows.len(), size.width, rows.len());
            blend_lines(&down, &by_row, rows.start, 3 * size.width)
        },
    )
}
