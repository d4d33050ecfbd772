//! Thumbnails of the worst mistakes.

use base64::Engine;
use image::codecs::jpeg::JpegEncoder;
use image::imageops;

use super::predictions::Prediction;
use crate::data::{Example, Images};
use crate::run::gallery::Picture;
use crate::run::score::Confusion;

const PER_PAIR: usize = 4;
/// Sharp on a dense screen, at the 64 pixels that the page gives them.
const LARGEST_SIDE: u32 = 96;
const QUALITY: u8 = 85;

/// `None` if the image can no longer be read, which is not worth stopping for.
fn thumbnail(images: &dyn Images, index: usize) -> Option<String> {
    let Example { image, .. } = images.read(index, true).ok()?;
    let side = image.width().min(image.height());
    let square =
        imageops::crop_imm(&image, (image.width() - side) / 2, (image.height() - side) / 2, side, side).to_image();
    let (small, mut bytes) = (imageops::thumbnail(&square, side.min(LARGEST_SIDE), side.min(LARGEST_SIDE)), Vec::new());
    JpegEncoder::new_with_quality(&mut bytes, QUALITY).encode_image(&small).ok()?;
    Some(base64::prelude::BASE64_STANDARD.encode(bytes))
}

/// For each pair, the mistakes made with most confidence.
pub fn of(images: &dyn Images, predictions: &[Prediction], pairs: &[Confusion]) -> Vec<Picture> {
    let of_pair = |&Confusion { label, predicted, .. }: &Confusion| {
        let mut mistakes: Vec<_> =
            predictions.iter().filter(|found| found.label == label && found.predicted() == Some(predicted)).collect();
        mistakes.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
        mistakes.into_iter().take(PER_PAIR).filter_map(move |&Prediction { index, confidence, .. }| {
            Some(Picture {
                image: images.name(index),
                label,
                predicted,
                confidence,
                thumbnail: thumbnail(images, index)?,
            })
        })
    };
    pairs.iter().flat_map(of_pair).collect()
}
