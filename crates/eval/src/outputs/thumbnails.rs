//! Thumbnails of the worst mistakes.

use base64::Engine;
use dawnwatch_core::run::mistakes::Picture;
use dawnwatch_core::run::tally::Confusion;
use dawnwatch_data::Images;
use dawnwatch_metrics::Prediction;
use image::codecs::jpeg::JpegEncoder;
use image::imageops;

const PER_CONFUSION: usize = 4;
/// The page shows them at 64 pixels. This keeps them sharp on a dense screen.
const LARGEST_SIDE: u32 = 96;
const JPEG_QUALITY: u8 = 85;

/// For each pair of confused classes, the mistakes that were made with most confidence.
pub fn of_mistakes(images: &dyn Images, predictions: &[Prediction], confusions: &[Confusion]) -> Vec<Picture> {
    let mut pictures = Vec::new();
    for &Confusion { label, predicted, .. } in confusions {
        let mut mistakes: Vec<_> =
            predictions.iter().filter(|found| found.label == label && found.predicted() == Some(predicted)).collect();
        mistakes.sort_by(|a, b| b.confidence().total_cmp(&a.confidence()));
        for (index, confidence) in mistakes.iter().take(PER_CONFUSION).map(|it| (it.index, it.confidence())) {
            if let Some(thumbnail) = thumbnail(images, index) {
                pictures.push(Picture { image: images.name(index), label, predicted, confidence, thumbnail });
            }
        }
    }
    pictures
}

/// A JPEG file in base 64. `None` if the image can no longer be read, which is not worth stopping for.
fn thumbnail(images: &dyn Images, index: usize) -> Option<String> {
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
