//! A small picture of an image, for a private page.

use base64::Engine;
use image::codecs::jpeg::JpegEncoder;
use image::imageops;

use crate::images::Images;

/// The page shows them at 64 pixels. This keeps them sharp on a dense screen.
const LARGEST_SIDE: u32 = 96;
const JPEG_QUALITY: u8 = 85;

/// A JPEG file in base 64. `None` if the image can no longer be read, which is not worth stopping for.
pub fn thumbnail(images: &dyn Images, index: usize) -> Option<String> {
    let exif_transpose = true;
    let image = images.read(index, exif_transpose).ok()?.image;
    let side = image.width().min(image.height());
    let square =
        imageops::crop_imm(&image, (image.width() - side) / 2, (image.height() - side) / 2, side, side).to_image();
    let small = imageops::thumbnail(&square, side.min(LARGEST_SIDE), side.min(LARGEST_SIDE));
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY).encode_image(&small).ok()?;
    Some(base64::prelude::BASE64_STANDARD.encode(bytes))
}
