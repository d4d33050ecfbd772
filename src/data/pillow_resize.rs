//! Pillow's antialiased resize, to the bit. The resizing crates take the passes in the other
//! order and round more coarsely, which moves a trained network's logits.
//!
//! The horizontal pass always comes first, as in PyTorch and up to Pillow 12.

use image::RgbImage;

use super::preprocess::Region;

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
        match self {
            _ if x >= self.support() => 0.0,
            Self::Nearest => 1.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// Along one axis: each output's first input, and the weights of the inputs from there on.
struct Taps {
    spans: Vec<(usize, std::ops::Range<usize>)>,
    weights: Vec<i32>,
}

impl Taps {
    fn new(filter: Filter, (start, extent): (f64, f64), inputs: usize, outputs: usize) -> Self {
        let (mut taps, mut exact) = (Self { spans: Vec::with_capacity(outputs), weights: Vec::new() }, Vec::new());
        let scale = extent / outputs as f64;
        if let Filter::Nearest = filter {
            return Self::nearest(start, scale, inputs, outputs);
        }
        let (stretch, reach) = (scale.max(1.0), filter.support() * scale.max(1.0));
        for output in 0..outputs {
            let centre = start + (output as f64 + 0.5) * scale;
            let first = ((centre - reach + 0.5) as usize).min(inputs - 1);
            let end = ((centre + reach + 0.5) as usize).clamp(first + 1, inputs);
            exact.clear();
            exact.extend((first..end).map(|input| filter.weight((input as f64 - centre + 0.5) / stretch)));
            let (total, begin) = (exact.iter().sum::<f64>(), taps.weights.len());
            let fixed = |weight: f64| (weight * f64::from(1 << PRECISION) + 0.5f64.copysign(weight)) as i32;
            taps.weights.extend(exact.iter().map(|weight| fixed(weight / total)));
            taps.spans.push((first, begin..taps.weights.len()));
        }
        taps
    }

    /// Pillow steps across the whole image by repeated addition, whose rounding decides ties.
    fn nearest(start: f64, scale: f64, inputs: usize, outputs: usize) -> Self {
        let (resized, skipped) = (inputs as f64 / scale, (start / scale).round());
        let is_of_the_whole = (resized - resized.round()).abs() + (start / scale - skipped).abs() < 1e-6;
        let (origin, step, skipped) =
            if is_of_the_whole { (0.0, inputs as f64 / resized.round(), skipped as usize) } else { (start, scale, 0) };
        let centres = std::iter::successors(Some(origin + step / 2.0), |centre| Some(centre + step));
        let spans = centres.skip(skipped).take(outputs).map(|centre| ((centre as usize).min(inputs - 1), 0..1));
        Self { spans: spans.collect(), weights: vec![1 << PRECISION] }
    }

    #[inline(always)]
    fn iter(&self) -> impl DoubleEndedIterator<Item = (usize, &[i32])> {
        self.spans.iter().map(|(first, weights)| (*first, &self.weights[weights.clone()]))
    }
}

#[inline(always)]
fn byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

/// Sums each output line from the lines of `source`, which are `stride` apart and begin with `offset`.
#[inline(always)]
fn blend_lines(taps: &Taps, (source, stride, offset): (&[u8], usize, usize), len: usize) -> Vec<u8> {
    let (mut output, mut sums) = (vec![0; taps.spans.len() * len], vec![0; len]);
    for ((first, weights), line) in taps.iter().zip(output.chunks_mut(len)) {
        sums.fill(HALF);
        for (index, &weight) in weights.iter().enumerate() {
            let values = &source[(first + index - offset) * stride..][..len];
            sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += weight * i32::from(value));
        }
        line.iter_mut().zip(&sums).for_each(|(value, &sum)| *value = byte(sum));
    }
    output
}

#[inline(always)]
fn transposed(source: &[u8], stride: usize, rows: usize, columns: usize) -> Vec<u8> {
    let mut target = vec![[0; 3]; rows * columns];
    for row in 0..rows {
        let pixels = source[row * stride..][..3 * columns].as_chunks::<3>().0;
        target[row..].iter_mut().step_by(rows).zip(pixels).for_each(|(to, from)| *to = *from);
    }
    target.into_flattened()
}

pub fn resize(image: &RgbImage, region: Region, filter: Filter, size: usize) -> Vec<u8> {
    let (width, height) = (image.width() as usize, image.height() as usize);
    if [width, height] == [size; 2] && [region.width, region.height] == [size as f64; 2] {
        return image.as_raw().clone();
    }
    let across = Taps::new(filter, (region.left, region.width), width, size);
    let down = Taps::new(filter, (region.top, region.height), height, size);
    let [(left, columns), (top, rows)] = [&across, &down].map(|taps| {
        let (first, end) = (taps.spans[0].0, taps.iter().map(|(first, weights)| first + weights.len()).max());
        (first, end.unwrap_or(first) - first)
    });
    // The horizontal pass runs on the transposed image, where it vectorises like the vertical one.
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || {
            let turned = transposed(&image.as_raw()[3 * (top * width + left)..], 3 * width, rows, columns);
            let narrowed = blend_lines(&across, (&turned, 3 * rows, left), 3 * rows);
            blend_lines(&down, (&transposed(&narrowed, 3 * rows, size, rows), 3 * size, top), 3 * size)
        },
    )
}
