//! What a changed copy keeps of an image's colours, whatever the network makes of it. A mirror image has the same.

use dawnwatch_core::config::InputShape;

use super::sketch::shrunk;

const SIDE: usize = 16;
/// Each side of the layout.
const BLOCKS: usize = 4;
const QUANTILES: usize = 8;
/// Mixes of red, green and blue: the brightness, and several contrasts of colour.
const MIXES: [[f32; 3]; 7] =
    [[1., 1., 1.], [3., -3., 0.], [0., 3., -3.], [3., 0., -3.], [3., -6., 3.], [4., 1., -2.], [-2., 1., 4.]];

pub struct Signature {
    /// Where the colours are. A change of brightness or contrast leaves it as it is.
    pub layout: Vec<f32>,
    /// How much there is of each colour. A shift or a crop changes it little.
    pub palette: Vec<f32>,
}

impl Signature {
    /// `values` are `[height, width, channels]`.
    pub fn of(values: &[f32], shape: InputShape) -> Self {
        let planes = [0, 1, 2].map(|colour| {
            let plane = Vec::from_iter(values[colour % shape.channels..].iter().step_by(shape.channels).copied());
            shrunk(&plane, shape.size.width, SIDE)
        });
        Self { layout: layout(&planes), palette: MIXES.iter().flat_map(|mix| quantiles(&planes, mix)).collect() }
    }
}

fn layout(planes: &[Vec<f32>; 3]) -> Vec<f32> {
    let (all, count) = (planes.iter().flatten(), (3 * SIDE * SIDE) as f32);
    let mean = all.clone().sum::<f32>() / count;
    let deviation = (all.map(|value| (value - mean).powi(2)).sum::<f32>() / count).sqrt().max(f32::MIN_POSITIVE);
    let blocks = planes.each_ref().map(|plane| shrunk(plane, SIDE, BLOCKS)).concat();
    let pairs = blocks.chunks(BLOCKS).flat_map(|row| row.iter().zip(row.iter().rev()).take(BLOCKS / 2));
    pairs.flat_map(|(left, right)| [left + right - 2.0 * mean, (left - right).abs()]).map(|it| it / deviation).collect()
}

/// The mean of each equal share of the sorted values.
fn quantiles([red, green, blue]: &[Vec<f32>; 3], mix: &[f32; 3]) -> Vec<f32> {
    let mut values =
        Vec::from_iter((0..SIDE * SIDE).map(|at| mix[0] * red[at] + mix[1] * green[at] + mix[2] * blue[at]));
    values.sort_unstable_by(f32::total_cmp);
    values.chunks(values.len() / QUANTILES).map(|share| share.iter().sum::<f32>() / share.len() as f32).collect()
}
