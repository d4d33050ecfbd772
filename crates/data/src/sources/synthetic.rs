//! The demo's data: coloured shapes on noise, drawn from each image's index.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use image::RgbImage;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use xxhash_rust::xxh3::Xxh3;

use crate::data_set::{DataSet, Format};
use crate::images::{Example, Images, ReadError};

const SIDE: u32 = 32;
const TRAIN_IMAGES: usize = 4096;
const VALIDATION_IMAGES: usize = 1000;

/// Whether a point lies in the shape, which spans −1 to 1.
type Shape = fn(f32, f32) -> bool;

fn in_square(x: f32, y: f32, half: f32) -> bool {
    x.abs() < half && y.abs() < half
}

fn in_stripe(position: f32) -> bool {
    ((position + 1.0) * 2.5) as i32 % 2 == 0
}

const SHAPES: [(&str, Shape); 10] = [
    ("disc", |x, y| x * x + y * y < 1.0),
    ("ring", |x, y| (0.4..1.0).contains(&(x * x + y * y))),
    ("square", |x, y| in_square(x, y, 0.85)),
    ("frame", |x, y| in_square(x, y, 0.9) && !in_square(x, y, 0.55)),
    ("triangle", |x, y| y < 0.9 && 2.0 * x.abs() < y + 1.0),
    ("diamond", |x, y| x.abs() + y.abs() < 1.0),
    ("plus", |x, y| in_square(x, y, 1.0) && x.abs().min(y.abs()) < 0.25),
    ("cross", |x, y| in_square(x, y, 0.9) && (x.abs() - y.abs()).abs() < 0.3),
    ("rows", |x, y| in_square(x, y, 1.0) && in_stripe(y)),
    ("columns", |x, y| in_square(x, y, 1.0) && in_stripe(x)),
];

fn random_colour(random: &mut Pcg64Mcg, range: Range<f32>) -> [f32; 3] {
    std::array::from_fn(|_| random.random_range(range.clone()))
}

/// A range of one endless series of images.
struct Shapes(Range<usize>);

impl Images for Shapes {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn read(&self, index: usize, _: bool) -> Result<Example, ReadError> {
        let mut random = Pcg64Mcg::seed_from_u64((self.0.start + index) as u64);
        let label = index % SHAPES.len();
        let (_, contains) = SHAPES[label];
        let radius: f32 = random.random_range(7.0..12.0);
        let centre_x = random.random_range(radius..SIDE as f32 - radius);
        let centre_y = random.random_range(radius..SIDE as f32 - radius);
        let dark = random_colour(&mut random, 30.0..130.0);
        let light = random_colour(&mut random, 110.0..225.0);
        let (background, foreground) = if random.random_bool(0.5) { (dark, light) } else { (light, dark) };
        let mut image = RgbImage::new(SIDE, SIDE);
        for (x, y, pixel) in image.enumerate_pixels_mut() {
            let is_inside = contains((x as f32 + 0.5 - centre_x) / radius, (y as f32 + 0.5 - centre_y) / radius);
            let colour = if is_inside { foreground } else { background };
            for (channel, value) in pixel.0.iter_mut().zip(colour) {
                *channel = (value + random.random_range(-30.0..30.0)) as u8;
            }
        }
        Ok(Example { image, label })
    }

    fn hash_contents(&self, hash: &mut Xxh3, _: bool) -> Result<()> {
        hash.update(format!("shapes {:?}", self.0).as_bytes());
        Ok(())
    }
}

pub fn open() -> DataSet {
    DataSet {
        format: Format::Synthetic,
        description: "the built-in synthetic shapes".to_owned(),
        classes: SHAPES.iter().map(|(name, _)| (*name).to_owned()).collect(),
        train: Some(Arc::new(Shapes(0..TRAIN_IMAGES))),
        validation: Some(Arc::new(Shapes(TRAIN_IMAGES..TRAIN_IMAGES + VALIDATION_IMAGES))),
        val_split: None,
        role: None,
    }
}
