//! A small picture of an image, for a private page.

use base64::Engine;
use dawnwatch_core::config::InputShape;
use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage, imageops};

use crate::images::Images;

/// The page shows them at 64 pixels. This keeps them sharp on a dense screen.
const LARGEST_SIDE: u32 = 96;
const JPEG_QUALITY: u8 = 85;

/// A JPEG file in base 64. `None` if the image can no longer be read, which is not worth stopping for.
pub fn thumbnail(images: &dyn Images, index: usize) -> Option<String> {
    let exif_transpose = true;
    thumbnail_of(&images.read(index, exif_transpose).ok()?.image)
}

/// A network's input for people to look at: its first channels, stretched to the range of a byte.
pub fn as_picture(values: &[f32], shape: InputShape) -> RgbImage {
    let [height, width, channels] = shape.dims();
    let low = values.iter().copied().fold(f32::INFINITY, f32::min);
    let high = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    RgbImage::from_fn(width as u32, height as u32, |x, y| {
        let pixel = &values[(y as usize * width + x as usize) * channels..][..channels];
        Rgb([0, 1, 2].map(|colour| (255.0 * (pixel[colour % channels] - low) / (high - low)) as u8))
    })
}

pub fn thumbnail_of(image: &RgbImage) -> Option<String> {
    let side = image.width().min(image.height());
    let square =
        imageops::crop_imm(image, (image.width() - side) / 2, (image.height() - side) / 2, side, side).to_image();
    let small = imageops::thumbnail(&square, side.min(LARGEST_SIDE), side.min(LARGEST_SIDE));
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY).encode_image(&small).ok()?;
    Some(base64::prelude::BASE64_STANDARD.encode(bytes))
}
