//! Test-time augmentation: averaging logits over several views of an image.

use anyhow::Result;
use dawnwatch_core::config::{InputShape, Tta};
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
    fn append(self, image: &[f32], shape: InputShape, values: &mut Vec<f32>) {
        let InputShape { size, channels } = shape;
        if channels == InputShape::RGB_CHANNELS {
            let start = values.len();
            values.extend_from_slice(image);
            return self.apply(&mut values[start..], size.width);
        }
        // A picture of the pixels' own places shows where each comes from.
        let mut places = Vec::from_iter((0..size.rgb_len() as u32).map(|at| f32::from_bits(at / 3)));
        self.apply(&mut places, size.width);
        for place in places.into_iter().step_by(3) {
            values.extend_from_slice(&image[place.to_bits() as usize * channels..][..channels]);
        }
    }

    fn apply(self, rgb: &mut [f32], width: usize) {
        let has_room_to_shift = width > 1 && rgb.len() > 3 * width;
        if self.shift != 0 && has_room_to_shift {
            shift_with_reflection(rgb, width, [self.shift; 2]);
        }
        if self.is_mirrored {
            mirror(rgb, width);
        }
    }
}

/// `images` are normalised, and each is `[height, width, channels]`.
pub fn logits(classifier: &dyn Classifier, tta: Tta, images: Vec<f32>, shape: InputShape) -> Result<Vec<f32>> {
    let views: &[View] = match tta {
        Tta::None => return classify(classifier, images, shape),
        Tta::Flip => &MIRRORED,
        Tta::Selective => &MIRRORED_AND_SHIFTED,
    };
    let classes = classifier.classes();
    let image_len = shape.len();
    let mut logits = classify(classifier, images.clone(), shape)?;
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
            view.append(&images[image * image_len..][..image_len], shape, &mut values);
        }
        for (&(image, view), row) in batch.iter().zip(classify(classifier, values, shape)?.chunks(classes)) {
            for (mean, logit) in logits[image * classes..].iter_mut().zip(row) {
                *mean += view.weight * logit;
            }
        }
    }
    Ok(logits)
}

fn classify(classifier: &dyn Classifier, images: Vec<f32>, shape: InputShape) -> Result<Vec<f32>> {
    let dims = shape.batch_dims(images.len() / shape.len());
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
