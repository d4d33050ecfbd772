//! Test-time augmentation: averaging logits over several views of an image.

use anyhow::Result;
use dawnwatch_core::config::{ImageSize, Tta};
use dawnwatch_data::{mirror, shift_with_reflection};
use dawnwatch_kernels::on_this_thread;

use crate::classifier::Classifier;

/// An image is doubtful if its best logit leads the next by less than this. Other views seldom overturn a larger lead.
const SURE_LEAD: f32 = 1.0;

#[derive(Clone, Copy)]
struct View {
    /// Pixels down and to the right.
    shift: i32,
    is_mirrored: bool,
    /// In the mean. The image itself has the rest.
    weight: f32,
}

const MIRRORED: [View; 1] = [View { shift: 0, is_mirrored: true, weight: 0.5 }];
const MIRRORED_AND_SHIFTED: [View; 5] = [
    View { shift: 0, is_mirrored: true, weight: 0.25 },
    View { shift: 1, is_mirrored: false, weight: 0.125 },
    View { shift: 1, is_mirrored: true, weight: 0.125 },
    View { shift: -1, is_mirrored: false, weight: 0.125 },
    View { shift: -1, is_mirrored: true, weight: 0.125 },
];

impl View {
    fn append(self, image: &[f32], size: ImageSize, values: &mut Vec<f32>) {
        let start = values.len();
        values.extend_from_slice(image);
        if self.shift != 0 {
            shift_with_reflection(&mut values[start..], size.width, [self.shift; 2]);
        }
        if self.is_mirrored {
            mirror(&mut values[start..], size.width);
        }
    }
}

/// `images` are normalised, and each is `[height, width, 3]`.
pub fn logits(classifier: &dyn Classifier, tta: Tta, images: Vec<f32>, size: ImageSize) -> Result<Vec<f32>> {
    let views: &[View] = match tta {
        Tta::None => return classify(classifier, images, size),
        Tta::Flip => &MIRRORED,
        Tta::Selective => &MIRRORED_AND_SHIFTED,
    };
    let classes = classifier.classes();
    let image_len = size.rgb_len();
    let mut logits = classify(classifier, images.clone(), size)?;
    let own_weight = 1.0 - views.iter().map(|view| view.weight).sum::<f32>();
    let mut further = Vec::new();
    for (image, row) in logits.chunks_mut(classes).enumerate() {
        if tta == Tta::Flip || is_doubtful(row) {
            further.extend(views.iter().map(|&view| (image, view)));
            for logit in row {
                *logit *= own_weight;
            }
        }
    }
    for batch in further.chunks(classifier.batching().images) {
        let mut values = Vec::with_capacity(batch.len() * image_len);
        for &(image, view) in batch {
            view.append(&images[image * image_len..][..image_len], size, &mut values);
        }
        for (&(image, view), row) in batch.iter().zip(classify(classifier, values, size)?.chunks(classes)) {
            for (mean, logit) in logits[image * classes..].iter_mut().zip(row) {
                *mean += view.weight * logit;
            }
        }
    }
    Ok(logits)
}

fn classify(classifier: &dyn Classifier, images: Vec<f32>, size: ImageSize) -> Result<Vec<f32>> {
    let dims = size.batch_dims(images.len() / size.rgb_len());
    match classifier.batching().workers {
        1 => classifier.logits(images, dims),
        // Several workers fill the cores by themselves.
        _ => on_this_thread(|| classifier.logits(images, dims)),
    }
}

fn is_doubtful(logits: &[f32]) -> bool {
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().filter(|&&logit| best - logit < SURE_LEAD).count() > 1
}
