//! A small grey copy of an image, and laying one over another to see how well their details agree.

use dawnwatch_core::config::InputShape;

const SIDE: usize = 32;
const COARSE: usize = SIDE / 2;
/// The largest shift that is tried, in coarse pixels.
const REACH: isize = 3;
const SCALES: [f32; 3] = [1.0, 0.84, 1.19];
/// A coarse match below this is not refined.
const WORTH_REFINING: f32 = 0.45;
/// The steps of the refinement, in pixels at the image's edge.
const STEPS: [f32; 3] = [1.0, 0.5, 0.25];
const MOST_MOVES: usize = 4;
/// The share of the image that an overlay has to cover.
const LEAST_COVER: f32 = 0.5;
/// What a pixel of stretching costs, and the most that it can. A match that needs none is less likely to be chance.
const STRETCH_COST: (f32, f32) = (0.01, 0.02);
/// An overlay that moves no edge further than this is of the same view.
const UNMOVED: f32 = 0.45;

/// Stretched to the range of a byte.
#[derive(Clone)]
pub struct Sketch(Box<[u8; SIDE * SIDE]>);

/// Where one image lies over the other.
#[derive(Clone, Copy)]
pub struct Overlay {
    /// Of the details, less the cost of any stretching.
    pub correlation: f32,
    pub is_mirrored: bool,
    /// In pixels of a sketch: the shift across and down, and how far each edge moves outwards.
    moves: [f32; 4],
}

/// A sketch without its smooth parts, which any two pictures of a thing on a plain ground have in common.
pub struct Details {
    fine: Vec<f32>,
    coarse: Vec<f32>,
}

/// The sources of each of `parts` equal parts of `len` pixels, with their shares.
fn shares(len: usize, parts: usize) -> Vec<Vec<(usize, f32)>> {
    let of_part = |part: usize| {
        let (start, end) = (part * len, (part + 1) * len);
        let share =
            |pixel: usize| (pixel, (end.min((pixel + 1) * parts) - start.max(pixel * parts)) as f32 / len as f32);
        (start / parts..end.div_ceil(parts)).map(share).collect()
    };
    (0..parts).map(of_part).collect()
}

/// To a square, by the mean over each new pixel's area.
pub fn shrunk(grey: &[f32], width: usize, side: usize) -> Vec<f32> {
    let (across, down) = (shares(width, side), shares(grey.len() / width, side));
    let mut result = Vec::with_capacity(side * side);
    for sources in &down {
        let mut row = vec![0.0; width];
        for &(y, share) in sources {
            row.iter_mut().zip(&grey[y * width..]).for_each(|(sum, value)| *sum += share * value);
        }
        result.extend(across.iter().map(|sources| sources.iter().map(|&(x, share)| share * row[x]).sum::<f32>()));
    }
    result
}

/// By 1-2-1 in both directions, so many times.
fn blurred(image: &[f32], side: usize, times: usize) -> Vec<f32> {
    let mut image = image.to_vec();
    for _ in 0..2 * times {
        let mut turned = vec![0.0; image.len()];
        for (y, row) in image.chunks(side).enumerate() {
            for x in 0..side {
                turned[x * side + y] = (row[x.saturating_sub(1)] + 2.0 * row[x] + row[(x + 1).min(side - 1)]) / 4.0;
            }
        }
        image = turned;
    }
    image
}

fn difference(first: &[f32], second: &[f32]) -> Vec<f32> {
    first.iter().zip(second).map(|(a, b)| a - b).collect()
}

impl Sketch {
    /// `values` are `[height, width, channels]`.
    pub fn of(values: &[f32], shape: InputShape) -> Self {
        let grey = Vec::from_iter(values.chunks(shape.channels).map(|pixel| pixel.iter().sum::<f32>()));
        let small = shrunk(&grey, shape.size.width, SIDE);
        let low = small.iter().copied().fold(f32::INFINITY, f32::min);
        let range = small.iter().copied().fold(f32::NEG_INFINITY, f32::max) - low;
        Self(Box::new(std::array::from_fn(|at| (255.0 * (small[at] - low) / range).round() as u8)))
    }

    fn floats(&self) -> Vec<f32> {
        self.0.iter().map(|&value| f32::from(value)).collect()
    }

    pub fn details(&self) -> Details {
        let smooth = blurred(&self.floats(), SIDE, 1);
        let coarse = shrunk(&smooth, SIDE, COARSE);
        Details {
            fine: difference(&smooth, &blurred(&smooth, SIDE, 3)),
            coarse: difference(&coarse, &blurred(&coarse, COARSE, 3)),
        }
    }
}

/// The sums from which a correlation follows. Details have a mean near zero.
#[derive(Default)]
struct Sums {
    products: [f32; COARSE],
    squares: [[f32; COARSE]; 2],
}

impl Sums {
    fn add(&mut self, first: &[f32], second: &[f32]) {
        for (first, second) in first.chunks(COARSE).zip(second.chunks(COARSE)) {
            let [of_first, of_second] = &mut self.squares;
            let sums = self.products.iter_mut().zip(of_first).zip(of_second);
            for (((product, of_first), of_second), (a, b)) in sums.zip(first.iter().zip(second)) {
                (*product, *of_first, *of_second) = (*product + a * b, *of_first + a * a, *of_second + b * b);
            }
        }
    }

    fn correlation(&self) -> f32 {
        let [first, second] = self.squares.map(|squares| squares.iter().sum::<f32>());
        self.products.iter().sum::<f32>() / (first * second).sqrt().max(f32::MIN_POSITIVE)
    }
}

/// For each pixel along an axis that stays within the image: itself, the source before its place, and the next one's share.
fn sources(side: usize, shift: f32, growth: f32, is_mirrored: bool) -> Vec<(usize, usize, f32)> {
    let middle = (side - 1) as f32 / 2.0;
    let source = |pixel: usize| {
        let from_middle = (pixel as f32 - middle) * (1.0 + growth / middle) + shift;
        let place = middle + if is_mirrored { -from_middle } else { from_middle };
        let before = (place as usize).min(side - 2);
        (from_middle.abs() <= middle + 0.01).then_some((pixel, before, place - before as f32))
    };
    (0..side).filter_map(source).collect()
}

/// Calls `visit` with each row of the moved image, its number, and its first column.
fn for_each_moved_row(
    image: &[f32],
    side: usize,
    overlay: &Overlay,
    mut visit: impl FnMut(usize, usize, &[f32]),
) -> f32 {
    let [across, down, wider, higher] = overlay.moves.map(|pixels| pixels * side as f32 / SIDE as f32);
    let (columns, rows) = (sources(side, across, wider, overlay.is_mirrored), sources(side, down, higher, false));
    let (mut mixed, mut moved) = ([0.0; SIDE], [0.0; SIDE]);
    for &(y, above, share) in rows.iter().filter(|_| !columns.is_empty()) {
        let pairs = image[above * side..].iter().zip(&image[(above + 1) * side..]);
        mixed[..side].iter_mut().zip(pairs).for_each(|(mixed, (a, b))| *mixed = a + share * (b - a));
        for (moved, &(_, before, share)) in moved.iter_mut().zip(&columns) {
            *moved = mixed[before] + share * (mixed[before + 1] - mixed[before]);
        }
        visit(y, columns[0].0, &moved[..columns.len()]);
    }
    (columns.len() * rows.len()) as f32 / (side * side) as f32
}

impl Details {
    /// The best way to lay `other` over this.
    pub fn overlay(&self, other: &Self) -> Overlay {
        let coarse = self.coarse_overlay(other);
        let mut best = self.judged(other, coarse);
        for step in STEPS.into_iter().filter(|_| coarse.correlation >= WORTH_REFINING) {
            for _ in 0..MOST_MOVES {
                let before = best.correlation;
                for (which, sign) in (0..4).flat_map(|which| [(which, 1.0), (which, -1.0)]) {
                    let mut tried = best;
                    tried.moves[which] += sign * step;
                    best = best.or_better(self.judged(other, tried));
                }
                if best.correlation == before {
                    break;
                }
            }
        }
        best
    }

    fn judged(&self, other: &Self, overlay: Overlay) -> Overlay {
        let mut sums = Sums::default();
        let cover = for_each_moved_row(&other.fine, SIDE, &overlay, |y, x, row| {
            sums.add(&self.fine[y * SIDE + x..][..row.len()], row)
        });
        let cost = (STRETCH_COST.0 * (overlay.moves[2].abs() + overlay.moves[3].abs())).min(STRETCH_COST.1);
        Overlay { correlation: if cover < LEAST_COVER { -1.0 } else { sums.correlation() - cost }, ..overlay }
    }

    fn coarse_overlay(&self, other: &Self) -> Overlay {
        const PADDED: usize = COARSE + 2 * REACH as usize;
        let mut best = Overlay { correlation: -1.0, is_mirrored: false, moves: [0.0; 4] };
        for (is_mirrored, scale) in
            [false, true].into_iter().flat_map(|is_mirrored| SCALES.map(|scale| (is_mirrored, scale)))
        {
            let growth = (scale - 1.0) * (SIDE - 1) as f32 / 2.0;
            let unshifted = Overlay { correlation: 0.0, is_mirrored, moves: [0.0, 0.0, growth, growth] };
            let mut scaled = [0.0; PADDED * PADDED];
            for_each_moved_row(&other.coarse, COARSE, &unshifted, |y, x, row| {
                scaled[(y + REACH as usize) * PADDED + x + REACH as usize..][..row.len()].copy_from_slice(row);
            });
            for (down, across) in (-REACH..=REACH).flat_map(|down| (-REACH..=REACH).map(move |across| (down, across))) {
                let (mut sums, start) = (Sums::default(), (down + REACH) as usize * PADDED + (across + REACH) as usize);
                for (own, theirs) in self.coarse.as_chunks::<COARSE>().0.iter().zip(scaled[start..].chunks(PADDED)) {
                    sums.add(own, &theirs[..COARSE]);
                }
                let [across, down] = [across, down].map(|pixels| pixels as f32 * scale * (SIDE / COARSE) as f32);
                best = best.or_better(Overlay {
                    correlation: sums.correlation(),
                    is_mirrored,
                    moves: [across, down, growth, growth],
                });
            }
        }
        best
    }
}

impl Overlay {
    fn or_better(self, other: Self) -> Self {
        if other.correlation > self.correlation { other } else { self }
    }

    pub fn is_moved(&self) -> bool {
        self.moves.iter().any(|pixels| pixels.abs() > UNMOVED)
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_core::config::ImageSize;
    use proptest::prelude::*;
    use xxhash_rust::xxh3::xxh3_64_with_seed;

    use super::*;

    /// A square of `side` pixels from a random scene of 80.
    fn view(seed: u64, [left, top]: [usize; 2], side: usize, is_mirrored: bool) -> Details {
        let noise = Vec::from_iter((0..80 * 80u64).map(|at| (xxh3_64_with_seed(&at.to_le_bytes(), seed) % 256) as f32));
        let scene = blurred(&noise, 80, 8);
        let column = |x: usize| left + if is_mirrored { side - 1 - x } else { x };
        let pixels = Vec::from_iter((0..side * side).map(|at| scene[(top + at / side) * 80 + column(at % side)]));
        Sketch::of(&pixels, InputShape { size: ImageSize::square(side), channels: 1 }).details()
    }

    proptest! {
        #![proptest_config(dawnwatch_testing::seeded(48))]

        #[test]
        fn a_crop_or_a_mirror_image_agrees_and_another_scene_does_not(seed in 0..1000u64, corner in [4..12usize, 4..12usize], side in 56..=64usize, is_mirrored: bool) {
            let original = view(seed, [8, 8], 64, false);
            let overlay = original.overlay(&view(seed, corner, side, is_mirrored));
            prop_assert!(overlay.correlation > 0.87 && overlay.is_mirrored == is_mirrored, "{}", overlay.correlation);
            prop_assert!(original.overlay(&view(seed + 1, corner, side, is_mirrored)).correlation < 0.6);
            prop_assert!(!original.overlay(&view(seed, [8, 8], 64, is_mirrored)).is_moved());
        }
    }
}
