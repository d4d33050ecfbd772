//! Thumbnails of the worst mistakes.

use dawnwatch_core::run::mistakes::Picture;
use dawnwatch_core::run::tally::Confusion;
use dawnwatch_data::{Images, thumbnail};
use dawnwatch_metrics::Prediction;

const PER_CONFUSION: usize = 4;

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
