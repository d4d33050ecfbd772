//! Finding the preprocessing that a run does not record, from the accuracy that it does.
//!
//! The usual ways are tried in order of how little they differ from the assumption. One is taken only because it
//! reproduces the trainer's numbers, never because it scores higher.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use dawnwatch_core::config::{Framing, Interpolation, Normalization, Origin, Sourced};
use dawnwatch_core::run::score::Tally;
use dawnwatch_models::device::Device;
use dawnwatch_runs::trainers::Measured;

use super::view::{ImageSizes, View};
use crate::classifier::Classifier;
use crate::engines::{Model, Planner};
use crate::scoring::Validation;

const MAX_CANDIDATES: usize = 48;
/// With more images than twice this, a candidate is first tried on this many.
const SAMPLE_IMAGES: usize = 1000;
/// A sample this many standard errors from the trainer's accuracy rules a candidate out.
const SAMPLE_ERRORS: f64 = 4.0;
/// As shares of the trainer's loss. JPEG decoders differ by about the first, and filters by more than the second.
const SAME_LOSS: f64 = 0.001;
const SIMILAR_LOSS: f64 = 0.005;
const USUAL_SIZES: [usize; 3] = [224, 128, 64];
/// Without a loss, an accuracy under this many times chance confirms nothing: a network that has learnt little
/// gives it however the images are prepared.
const TELLING_ACCURACY: f64 = 1.5;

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

/// A checkpoint whose accuracy the trainer has recorded.
pub struct Witness<'a> {
    pub measured: Measured,
    /// `None` if it cannot be opened.
    pub open: Box<dyn Fn() -> Option<Model> + 'a>,
}

pub struct Calibration<'a> {
    witnesses: Vec<Witness<'a>>,
    validation: &'a Validation,
    planner: Planner,
    /// By witness and size.
    classifiers: HashMap<(usize, usize), Option<Box<dyn Classifier>>>,
}

struct Candidate {
    view: View,
    /// In how many ways it differs from the assumption.
    changes: usize,
}

/// How near a candidate comes to the trainer's numbers.
#[derive(Clone, Copy)]
struct Fit {
    images_off: f64,
    /// As a share of the trainer's loss.
    loss_off: Option<f64>,
    is_telling: bool,
}

impl Fit {
    /// Lower is better. A loss that agrees says far more than a count, which many candidates hit by chance.
    fn rank(&self, changes: usize) -> (bool, f64) {
        match self.loss_off.filter(|&off| off < SIMILAR_LOSS) {
            Some(off) => (false, off),
            None => (true, self.images_off.round() + changes as f64),
        }
    }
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

/// The assumption first.
fn candidates(view: &View, sizes: ImageSizes) -> Vec<Candidate> {
    let framings =
        [Framing::Centre { crop_pct: 0.875 }, Framing::Centre { crop_pct: 1.0 }, Framing::Squash { crop_pct: 1.0 }];
    let of_data_set: &[Normalization] = match sizes.common_side {
        Some(28) => &MNIST,
        Some(32) => &CIFAR,
        _ => &[],
    };
    let normalizations =
        [Normalization::IMAGENET, HALVES].into_iter().chain(of_data_set.iter().copied()).chain([UNSCALED]);
    let normalizations = choices(&view.normalization, view.is_open(&view.normalization), normalizations);
    let filters = [Interpolation::Bilinear, Interpolation::Bicubic];
    let filters = choices(&view.interpolation, view.is_open(&view.interpolation), filters);
    let mut candidates: Vec<Candidate> = Vec::new();
    for size in
        choices(&view.size, view.size.origin == Origin::Assumed, sizes.common_side.into_iter().chain(USUAL_SIZES))
    {
        for framing in choices(&view.framing, view.is_open(&view.framing), framings) {
            // Where the images are squares, squashing is cropping. If they have the size too, no filter is applied.
            let is_squashed_square = sizes.common_side.is_some() && framing == framings[2];
            if is_squashed_square && framing != view.framing.value {
                continue;
            }
            let is_resized = sizes.common_side != Some(size) || framing.crop_pct(size) < 1.0;
            for &interpolation in &filters[..if is_resized { filters.len() } else { 1 }] {
                for &normalization in &normalizations {
                    let mut changed = view.clone();
                    let changes = [
                        std::mem::replace(&mut changed.size.value, size) != size,
                        std::mem::replace(&mut changed.framing.value, framing) != framing,
                        std::mem::replace(&mut changed.interpolation.value, interpolation) != interpolation,
                        std::mem::replace(&mut changed.normalization.value, normalization) != normalization,
                    ];
                    candidates.push(Candidate { view: changed, changes: changes.into_iter().map(usize::from).sum() });
                }
            }
        }
    }
    candidates.sort_by_key(|candidate| candidate.changes);
    candidates.truncate(MAX_CANDIDATES);
    candidates
}

/// Marks what was assumed, and what differs from the record, as confirmed.
fn confirmed(mut chosen: View, first: &View) -> View {
    fn confirm<T: PartialEq>(part: &mut Sourced<T>, first: &Sourced<T>) {
        if part.origin == Origin::Assumed || part.value != first.value {
            part.origin = Origin::Matched;
        }
    }
    confirm(&mut chosen.size, &first.size);
    confirm(&mut chosen.framing, &first.framing);
    confirm(&mut chosen.interpolation, &first.interpolation);
    confirm(&mut chosen.normalization, &first.normalization);
    chosen
}

impl<'a> Calibration<'a> {
    pub fn new(witnesses: Vec<Witness<'a>>, validation: &'a Validation, device: &Device, largest_batch: usize) -> Self {
        Self { witnesses, validation, planner: Planner::new(device, largest_batch), classifiers: HashMap::new() }
    }

    /// `view`, or a usual variant of it, if one reproduces every witness's accuracy.
    pub fn find(mut self, view: &View, sizes: ImageSizes) -> Option<View> {
        let has_loss = self.witnesses.first()?.measured.loss.is_some();
        let mut best: Option<((bool, f64), Fit, View)> = None;
        for (index, Candidate { view, changes }) in candidates(view, sizes).into_iter().enumerate() {
            let is_settled = best.as_ref().is_some_and(|&((is_by_count, off), ..)| match is_by_count {
                true => !has_loss && off <= changes as f64,
                false => off < SAME_LOSS,
            });
            if is_settled {
                break;
            }
            if index == 1 {
                log::info!(
                    "trying the usual kinds of preprocessing, to find the one that gives the trainer's accuracy"
                );
            }
            let Some(fit) = self.fit(&view) else { continue };
            let rank = fit.rank(changes);
            if best.as_ref().is_none_or(|(best_rank, ..)| rank < *best_rank) {
                best = Some((rank, fit, view));
            }
        }
        let ((is_by_count, _), fit, chosen) = best?;
        (fit.is_telling || !is_by_count).then(|| confirmed(chosen, view))
    }

    /// `None` if it misses any witness's accuracy.
    fn fit(&mut self, view: &View) -> Option<Fit> {
        let mut fit = Fit { images_off: 0.0, loss_off: Some(0.0), is_telling: false };
        for index in 0..self.witnesses.len() {
            let Measured { top1, loss, .. } = self.witnesses[index].measured;
            if self.validation.images().len() > 2 * SAMPLE_IMAGES {
                let [sampled, _] = self.count(index, view, SAMPLE_IMAGES)?.accuracies();
                let standard_error = (top1 * (100.0 - top1) / SAMPLE_IMAGES as f64).sqrt();
                if (sampled - top1).abs() > SAMPLE_ERRORS * standard_error + 100.0 / SAMPLE_IMAGES as f64 {
                    return None;
                }
            }
            let tally = self.count(index, view, usize::MAX).filter(|tally| tally.agrees_with(top1))?;
            let loss_off = loss.zip(tally.loss).map(|(theirs, ours)| (ours / theirs - 1.0).abs());
            let chance = 100.0 / self.validation.class_names().len().max(1) as f64;
            fit.images_off += tally.images_from(top1);
            fit.loss_off = fit.loss_off.zip(loss_off).map(|(worst, off)| worst.max(off));
            fit.is_telling |= top1 > TELLING_ACCURACY * chance;
        }
        Some(fit)
    }

    /// A failure is left for the scoring itself to report.
    fn count(&mut self, witness: usize, view: &View, most_images: usize) -> Option<Tally> {
        let size = view.size.value;
        let classifier = match self.classifiers.entry((witness, size)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let model = (self.witnesses[witness].open)();
                entry.insert(model.and_then(|model| model.into_classifier(&mut self.planner, size).ok()))
            }
        };
        let scored =
            self.validation.trial(view.preprocessing(), most_images).score(classifier.as_deref()?, size, &|_| {});
        scored.ok().map(|(tally, _predictions)| tally)
    }
}
