//! Whether a score and the trainer's own numbers are those of one validation, and how much it says if they are.
//!
//! The trainer may have computed in 16 bits, which moves each logit a little and so decides the near ties. The constants
//! for that are from ResNets under PyTorch's bf16 autocast, and those for a wrong preprocessing from a wrong crop.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use dawnwatch_core::run::check::{Agreement, Comparison};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_runs::trainers::interface::ReportedAccuracy;

use super::readings::{self, Reading};
use dawnwatch_metrics::Prediction;

/// The mean error of a margin in bf16, as a share of the logits' scale. It is taken to have Laplace's distribution.
const MARGIN_ERROR: f64 = 0.009;
/// Near ties do not explain a difference that they give less often than this.
const LEAST_CHANCE: f64 = 1e-3;
/// In points. Up to this, an accuracy need not be a count of our images, since it may be averaged in any way.
pub const NEGLIGIBLE: f64 = 0.1;
/// In points, as of a percentage with two decimals.
const FINE_ROUNDING: f64 = 0.005;
/// A slightly wrong preprocessing changes about this share of the hits that another network would.
const CHANGED_HITS: f64 = 0.2;
/// It moves the mean loss by about this share of the deviation between the images of a class.
const CHANGED_LOSS: f64 = 0.05;
/// The error of the mean loss in bf16, as shares of the logits' scale: what all images have in common, and each one's own.
const LOSS_ERRORS: [f64; 2] = [0.0008, 0.007];
const MOST_LOSS_ERRORS: f64 = 6.0;
/// Another loss counts against a score, but only so much, since the trainer may use another function.
const ODDS_OF_ANOTHER_LOSS: f64 = 3.0;
const LABEL_SMOOTHINGS: [f64; 2] = [0.0, 0.1];

pub fn compare(tally: &Tally, predictions: &[Prediction], reported: ReportedAccuracy) -> Comparison {
    // A percentage under 1 has been taken for a fraction.
    let may_be_percent = reported.top1 > 10.0 && tally.accuracies()[0] < 1.5;
    let of_top1 = |top1| match predictions.is_empty() {
        true => compare_counts(tally, top1),
        false => compare_accuracy(predictions, top1),
    };
    let found = of_top1(reported.top1).or_else(|| of_top1(reported.top1 / 100.0).filter(|_| may_be_percent));
    let (accuracy, odds) = found.unwrap_or((Agreement::Different, 1.0));
    let of_loss = reported.loss.filter(|_| tally.loss.is_some() && !predictions.is_empty());
    let (loss, loss_odds) = of_loss.map(|loss| compare_loss(predictions, loss)).unzip();
    Comparison { accuracy, loss, odds: odds * loss_odds.unwrap_or(1.0) }
}

/// Whether an accuracy can be a count of so many images.
pub fn is_share_of(top1: f64, images: u64) -> bool {
    Logged::new(top1, images as usize).is_count_of(images as usize)
}

/// An accuracy as the trainer logged it, in images.
#[derive(Clone, Copy)]
struct Logged {
    hits: f64,
    /// How far rounding may have moved it.
    rounding: f64,
    images: f64,
}

impl Logged {
    fn new(top1: f64, images: usize) -> Self {
        let images = images as f64;
        let hits = top1 / 100.0 * images;
        // A number that is a count of the images has not been rounded to whole points.
        let fewest_decimals = i32::from((hits - hits.round()).abs() < 1e-3);
        let points = rounding(top1, fewest_decimals..=2).max(1e-3);
        Self { hits, rounding: points / 100.0 * images, images }
    }

    fn is_count_of(self, divisor: usize) -> bool {
        let scale = divisor as f64 / self.images;
        (self.hits * scale - (self.hits * scale).round()).abs() <= self.rounding * scale
    }

    /// How far `hits` would have to move, with its sign.
    fn distance_from(self, hits: f64) -> f64 {
        hits.clamp(self.hits - self.rounding, self.hits + self.rounding) - hits
    }
}

/// Half the last place of a number that has only so many decimals. It may have been through an f32.
pub fn rounding(number: f64, decimals: impl Iterator<Item = i32>) -> f64 {
    let mut places = decimals.map(|decimals| 0.1f64.powi(decimals));
    let last = places.find(|place| (number - (number / place).round() * place).abs() <= 1e-7 * number.abs());
    last.unwrap_or(0.0) / 2.0
}

/// Without logits, as with `--eval_command`, a network is taken to have the usual number of near ties.
fn compare_counts(tally: &Tally, top1: f64) -> Option<(Agreement, f64)> {
    const TIES_BY_ROOT_OF_IMAGES: f64 = 0.15;
    let logged = Logged::new(top1, tally.images as usize);
    let off = logged.distance_from(tally.correct()[0] as f64).abs();
    let agreement = if off == 0.0 { Agreement::Same } else { Agreement::Close };
    (off <= TIES_BY_ROOT_OF_IMAGES * logged.images.sqrt()).then_some((agreement, 1.0))
}

/// `None` if nothing explains the difference.
fn compare_accuracy(predictions: &[Prediction], top1: f64) -> Option<(Agreement, f64)> {
    let images = predictions.len();
    let logged = Logged::new(top1, images);
    let spread = spread_of_wrong_counts(predictions);
    let chance_of = |window: f64| (window.max(1.0).max(2.0 * logged.rounding) / spread).min(1.0);
    let is_plain = logged.is_count_of(images);
    let mut all = vec![Reading::plain(images)];
    if !is_plain {
        all.extend(readings::others(predictions));
    }
    let hits = || predictions.iter().map(|prediction| prediction.hits()[0] as f64);
    // With much rounding, one of so many readings would fit any number.
    let finely = Logged { rounding: logged.rounding.min(FINE_ROUNDING / 100.0 * logged.images), ..logged };
    let distance = |reading: &Reading| {
        (if reading.divisor == Some(images) { logged } else { finely }).distance_from(reading.sum(hits()))
    };
    let distances: Vec<f64> = all.iter().map(distance).collect();
    // Any count of some other number of images may look like one with padding.
    let is_padded = |reading: &Reading| reading.divisor > Some(images);
    if all.iter().zip(&distances).any(|(reading, &distance)| distance == 0.0 && !is_padded(reading)) {
        return Some((Agreement::Same, chance_of(1.0)));
    }

    let scale = median_scale(predictions);
    let by_ties = |reading: &Reading, distance: f64| {
        if distance == 0.0 {
            return Some(chance_of(1.0));
        }
        let ties = Ties::new(predictions, reading, scale);
        let chance = ties.chance_of(distance);
        (chance >= LEAST_CHANCE).then(|| chance_of(TAU.sqrt() * ties.deviation()) / chance)
    };
    let mut odds = Vec::new();
    for (reading, &distance) in all.iter().zip(&distances) {
        let is_negligible = 100.0 * distance.abs() / logged.images <= NEGLIGIBLE;
        if is_negligible
            || reading
                .divisor
                .is_some_and(|divisor| if divisor == images { is_plain } else { finely.is_count_of(divisor) })
        {
            odds.extend(by_ties(reading, distance));
        }
    }
    // A sampler that shuffles repeats other images than the first, of which any number may be hits.
    for padding in
        readings::paddings(images).into_iter().filter(|padding| !is_plain && finely.is_count_of(images + padding))
    {
        let extra_hits = (logged.hits * (images + padding) as f64 / logged.images).round() - hits().sum::<f64>();
        let distance = extra_hits - extra_hits.clamp(0.0, padding as f64);
        odds.extend(by_ties(&all[0], distance).map(|odds| odds * (padding + 1) as f64));
    }
    odds.into_iter().reduce(f64::min).map(|odds| (Agreement::Close, odds))
}

/// Over how many counts a slightly wrong preprocessing scatters. A network that always says the same is not moved at all.
fn spread_of_wrong_counts(predictions: &[Prediction]) -> f64 {
    let images = predictions.len() as f64;
    let mut answers = BTreeMap::new();
    for prediction in predictions {
        *answers.entry(prediction.predicted()).or_insert(0.0) += 1.0 / images;
    }
    let unusual_answers = 1.0 - answers.into_values().fold(0.0, f64::max);
    let accuracy = predictions.iter().map(|prediction| prediction.hits()[0] as f64).sum::<f64>() / images;
    let changed = CHANGED_HITS * 2.0 * images * (accuracy * (1.0 - accuracy)).min(unusual_answers);
    (TAU * changed).max(1.0).sqrt()
}

fn median_scale(predictions: &[Prediction]) -> f64 {
    let mut scales: Vec<f64> = predictions.iter().map(Prediction::scale).collect();
    let middle = scales.len() / 2;
    *scales.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// For each near tie, the chance that the trainer decided it otherwise, and what that adds to its hits.
struct Ties(Vec<(f64, f64)>);

impl Ties {
    fn new(predictions: &[Prediction], reading: &Reading, scale: f64) -> Self {
        let error = (MARGIN_ERROR * scale).max(f64::MIN_POSITIVE);
        // Copies of one image are decided together.
        let mut ties: BTreeMap<_, (f64, f64)> = BTreeMap::new();
        for (prediction, weight) in predictions.iter().zip(&reading.weights) {
            let chance = 0.5 * (-prediction.margin().abs() / error).exp();
            if chance > LEAST_CHANCE * LEAST_CHANCE {
                let is_hit = prediction.hits()[0] == 1;
                let key = (prediction.label, is_hit, (1000.0 * prediction.margin() / error).round() as i64);
                ties.entry(key).or_insert((chance, 0.0)).1 += if is_hit { -weight } else { *weight };
            }
        }
        Self(ties.into_values().collect())
    }

    fn deviation(&self) -> f64 {
        self.0.iter().map(|(chance, change)| chance * (1.0 - chance) * change * change).sum::<f64>().sqrt()
    }

    /// Chernoff's bound on the chance that they move the hits by at least `distance`, in its direction.
    fn chance_of(&self, distance: f64) -> f64 {
        let log_bound = |slope: f64| {
            let of_tie = |&(chance, change): &(f64, f64)| (chance * (slope * change).exp_m1()).ln_1p();
            self.0.iter().map(of_tie).sum::<f64>() - slope * distance
        };
        let slopes = (-24..12).map(|power| 1.3f64.powi(power).copysign(distance));
        slopes.map(log_bound).fold(0.0, f64::min).exp()
    }
}

fn compare_loss(predictions: &[Prediction], theirs: f64) -> (Agreement, f64) {
    let images = predictions.len() as f64;
    let rounding = rounding(theirs, 2..=5);
    let off = |reading: &Reading, smoothing: f64| {
        let losses = predictions.iter().map(|it| (1.0 - smoothing) * it.loss() + smoothing * it.uniform_loss());
        (reading.sum(losses) / images - theirs).abs()
    };
    let scale = median_scale(predictions);
    let same = rounding + 2e-6 * (scale + theirs.abs());
    // An image that is classified with certainty keeps its loss, however its logits are rounded.
    let doubt = (predictions.iter().map(|it| (-it.loss()).exp_m1().powi(2)).sum::<f64>() / images).sqrt();
    let error = same + scale * doubt * (LOSS_ERRORS[0] + LOSS_ERRORS[1] / images.sqrt());
    let spread = CHANGED_LOSS * deviation_within_classes(predictions);
    let judge = |off: f64, tries: usize| {
        let chance = (tries as f64 * off.max(same) / spread).min(1.0);
        let agreement = if off <= same { Agreement::Same } else { Agreement::Close };
        let odds = chance * (off / error - 1.0).max(0.0).exp();
        (off <= MOST_LOSS_ERRORS * error && odds < ODDS_OF_ANOTHER_LOSS).then_some((agreement, odds))
    };
    let plain = Reading::plain(predictions.len());
    let as_it_is = judge(off(&plain, 0.0), 1);
    let mut others = readings::others(predictions);
    others.push(plain);
    let offs: Vec<f64> = others.iter().flat_map(|it| LABEL_SMOOTHINGS.map(|smoothing| off(it, smoothing))).collect();
    // So many readings cover much ground, so one counts only where chance does not explain it.
    let otherwise =
        judge(offs.iter().copied().fold(f64::INFINITY, f64::min), offs.len()).filter(|&(_, odds)| odds < 0.5);
    let best = as_it_is.into_iter().chain(otherwise).min_by(|a, b| a.1.total_cmp(&b.1));
    best.unwrap_or((Agreement::Different, ODDS_OF_ANOTHER_LOSS))
}

fn deviation_within_classes(predictions: &[Prediction]) -> f64 {
    let mut classes: BTreeMap<usize, [f64; 3]> = BTreeMap::new();
    for (label, loss) in predictions.iter().map(|it| (it.label, it.loss())) {
        let [count, sum, squares] = classes.entry(label).or_default();
        (*count, *sum, *squares) = (*count + 1.0, *sum + loss, *squares + loss * loss);
    }
    let squares: f64 = classes.values().map(|[count, sum, squares]| squares - sum * sum / count).sum();
    match predictions.len() - classes.len() {
        // With one image in each class, only the mean can stand in for it.
        0 => predictions.iter().map(|it| it.loss()).sum::<f64>() / predictions.len() as f64,
        freedom => (squares.max(0.0) / freedom as f64).sqrt(),
    }
}
