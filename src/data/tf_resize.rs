//! TensorFlow 1's bicubic resize, which no image crate offers: no half-pixel offset, no
//! antialiasing, a = −0.75, and fractions rounded to 1/1024.

use image::RgbImage;

use super::preprocess::Region;

/// For each output position, its four inputs and their weights.
fn taps(start: f64, extent: f64, size: usize) -> Vec<[(usize, f32); 4]> {
    const A: f32 = -0.75;
    let near = |x: f32| ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0;
    let far = |x: f32| ((A * x - 5.0 * A) * x + 8.0 * A) * x - 4.0 * A;
    let (first, last) = (start as usize, (extent as usize).max(1) - 1);
    let scale = (last + 1) as f32 / size as f32;
    let position = |output: usize| {
        let source = output as f32 * scale;
        let fraction = (source.fract() * 1024.0).round_ties_even() / 1024.0;
        let weights = [far(fraction + 1.0), near(fraction), near(1.0 - fraction), far(2.0 - fraction)];
        [0, 1, 2, 3].map(|tap| (first + (source as usize + tap).saturating_sub(1).min(last), weights[tap]))
    };
    (0..size).map(position).collect()
}

pub fn bicubic(image: &RgbImage, region: Region, size: usize) -> Vec<f32> {
    let (columns, rows) = (taps(region.left, region.width, size), taps(region.top, region.height, size));
    let (line_len, first) = (3 * image.width() as usize, columns[0][0].0);
    let mut blended = vec![0.0; 3 * (columns[size - 1][3].0 + 1 - first)];
    let mut output = Vec::with_capacity(3 * size * size);
    for row in rows {
        blended.fill(0.0);
        for (y, weight) in row {
            let line = &image.as_raw()[y * line_len + 3 * first..];
            blended.iter_mut().zip(line).for_each(|(sum, &value)| *sum += weight * f32::from(value));
        }
        for column in &columns {
            let channel = |channel: usize| {
                column.iter().map(|(x, weight)| weight * blended[3 * (x - first) + channel]).sum::<f32>()
            };
            output.extend([0, 1, 2].map(channel));
        }
    }
    output
}
