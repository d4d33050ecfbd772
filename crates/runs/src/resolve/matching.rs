//! The preprocessing that a run does not record may be found from the accuracy that it does. This says what to try.

use dawnwatch_core::config::{Framing, ImageSize, Interpolation, Normalization, Origin, Preprocessing, Sourced};

use super::inputs::Inputs;
use super::spec::{Candidate, Transform};
use crate::evidence::Match;
use crate::evidence::images::ImageSizes;
use crate::evidence::stored::StoredRows;

/// As many as there are for photographs of which nothing is known.
const MAX_CANDIDATES: usize = 81;
const USUAL_SIZES: [ImageSize; 3] = [ImageSize::square(224), ImageSize::square(128), ImageSize::square(64)];
const SQUASH: Framing = Framing::Squash { crop_pct: 1.0 };
const FRAMINGS: [Framing; 3] = [Framing::Centre { crop_pct: 0.875 }, Framing::Centre { crop_pct: 1.0 }, SQUASH];

const HALVES: Normalization = Normalization::Fixed { mean: [0.5; 3], std: [0.5; 3] };
const UNSCALED: Normalization = Normalization::Fixed { mean: [0.0; 3], std: [1.0; 3] };
/// Both deviations are widely copied for CIFAR-10. The last is CIFAR-100's.
const CIFAR: [Normalization; 3] = [
    Normalization::Fixed { mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010] },
    Normalization::Fixed { mean: [0.4914, 0.4822, 0.4465], std: [0.2470, 0.2435, 0.2616] },
    Normalization::Fixed { mean: [0.5071, 0.4865, 0.4409], std: [0.2673, 0.2564, 0.2762] },
];

/// MNIST's and Fashion-MNIST's.
const MNIST: [Normalization; 2] = [
    Normalization::Fixed { mean: [0.1307; 3], std: [0.3081; 3] },
    Normalization::Fixed { mean: [0.2860; 3], std: [0.3530; 3] },
];

/// None where the trainer's numbers have nothing left to confirm, or to correct.
pub fn candidates(inputs: &Inputs, transform: &Transform, has_doubts: bool) -> Vec<Candidate> {
    let Some(images) = inputs.evidence.images.as_ref().filter(|_| !inputs.flags.has_command()) else {
        return Vec::new();
    };
    let has_rows = inputs.stored.own.is_some() && !inputs.flags.rescore;
    let mut candidates = variants(transform, images.sizes);
    // A table that has rows must go on as it began.
    if has_rows || inputs.precedent().is_some_and(StoredRows::are_matched) {
        candidates.truncate(1);
    }
    if has_doubts || candidates.len() > 1 { candidates } else { Vec::new() }
}

/// What was assumed, and what differs from the record, is marked as matched. Until that is sure, it is assumed.
pub fn with_match(transform: &Transform, Match { preprocessing, size, is_sure }: Match) -> Transform {
    fn replaced<T: PartialEq>(before: &Sourced<T>, value: T, is_sure: bool) -> Sourced<T> {
        let origin = match before.origin == Origin::Assumed || before.value != value {
            true if is_sure => Origin::Matched,
            true => Origin::Assumed,
            false => before.origin.clone(),
        };
        Sourced { value, origin }
    }
    Transform {
        size: replaced(&transform.size, size, is_sure),
        framing: replaced(&transform.framing, preprocessing.framing, is_sure),
        interpolation: replaced(&transform.interpolation, preprocessing.interpolation, is_sure),
        normalization: replaced(&transform.normalization, preprocessing.normalization, is_sure),
        ..transform.clone()
    }
}

/// Whether the trainer may have done otherwise in this part.
fn is_open<T>(transform: &Transform, part: &Sourced<T>) -> bool {
    part.origin == Origin::Assumed || (transform.may_be_overridden && matches!(part.origin, Origin::Recorded(_)))
}

/// The part's value, and then the others if it may be changed.
fn choices<T: Copy + PartialEq>(part: &Sourced<T>, may_change: bool, others: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut choices = vec![part.value];
    for other in others.into_iter().filter(|_| may_change) {
        if !choices.contains(&other) {
            choices.push(other);
        }
    }
    choices
}

fn variants(transform: &Transform, sizes: ImageSizes) -> Vec<Candidate> {
    let Transform { size: first_size, framing, interpolation, normalization, .. } = transform;
    let first = transform.preprocessing();
    let of_data_set: &[Normalization] = match sizes.common_size.map(ImageSize::sides) {
        Some([28, 28]) => &MNIST,
        Some([32, 32]) => &CIFAR,
        _ => &[],
    };
    let usual = [Normalization::IMAGENET, HALVES].into_iter().chain(of_data_set.iter().copied()).chain([UNSCALED]);
    let normalizations = choices(normalization, is_open(transform, normalization), usual);
    let usual = [Interpolation::Bilinear, Interpolation::Bicubic, Interpolation::OpencvLinear];
    let filters = choices(interpolation, is_open(transform, interpolation), usual);
    let usual = sizes.common_size.into_iter().chain(USUAL_SIZES);
    let mut candidates = Vec::new();
    for size in choices(first_size, first_size.origin == Origin::Assumed, usual) {
        for framing in choices(framing, is_open(transform, framing), FRAMINGS) {
            // Squashing squares to a square is cropping. If images have the size already, no filter is applied.
            let are_square = sizes.common_size.is_some_and(ImageSize::is_square) && size.is_square();
            if are_square && framing == SQUASH && framing != first.framing {
                continue;
            }
            for &interpolation in &filters[..if sizes.are_resized(size, framing) { filters.len() } else { 1 }] {
                for &normalization in &normalizations {
                    let changed = [
                        size != first_size.value,
                        framing != first.framing,
                        interpolation != first.interpolation,
                        normalization != first.normalization,
                    ];
                    let preprocessing = Preprocessing { framing, interpolation, normalization, ..first };
                    candidates.push(Candidate { preprocessing, size, changes: changed.map(usize::from).iter().sum() });
                }
            }
        }
    }
    candidates.sort_by_key(|candidate| candidate.changes);
    candidates.truncate(MAX_CANDIDATES);
    candidates
}
