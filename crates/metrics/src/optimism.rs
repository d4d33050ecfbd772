//! How far the best of many scores is flattered by having been chosen on the images that measure it.
//!
//! The choice is made again on resampled images, and judged on those that each resample left out. This is the bootstrap
//! bias correction of Tsamardinos, Greasidou and Borboudakis (2018), over blocks of images so that it is quick.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::answers::Answers;
use crate::metric::Metric;
use crate::sample::Sample;

const MOST_BLOCKS: usize = 128;
const RESAMPLES: usize = 500;

/// One checkpoint's metric on each block of images, to first order, with a sign that makes lower better.
#[derive(Clone, Debug)]
pub struct Blocks(Vec<f64>);

impl Blocks {
    pub fn of(metric: Metric, answers: &Answers) -> Option<Self> {
        let measured = metric.with_each_image(&Sample::whole(answers))?;
        let (images, count) = (measured.without_each.len() as f64, measured.without_each.len().min(MOST_BLOCKS));
        let centre = measured.without_each.iter().sum::<f64>() / images;
        let mut blocks = vec![measured.value; count];
        // In turn, because images are listed class by class.
        for (row, without) in measured.without_each.iter().enumerate() {
            blocks[row % count] += (centre - without) * (images - 1.0) * count as f64 / images;
        }
        Some(Self(blocks.into_iter().map(|value| metric.badness(metric.unit().factor() * value)).collect()))
    }

    fn mean_by(&self, weights: &[f64]) -> f64 {
        self.0.iter().zip(weights).map(|(value, weight)| value * weight).sum::<f64>() / weights.iter().sum::<f64>()
    }
}

/// In the metric's unit, and never negative. All are of the same images, and the best comes first.
pub fn optimism(candidates: &[&Blocks]) -> f64 {
    let Some(best) = candidates.first() else { return 0.0 };
    let (mut random, count) = (Pcg64Mcg::seed_from_u64(0), best.0.len());
    let mut total = 0.0;
    for _ in 0..RESAMPLES {
        let mut drawn = vec![0.0; count];
        (0..count).for_each(|_| drawn[random.random_range(0..count)] += 1.0);
        let left_out = Vec::from_iter(drawn.iter().map(|&times| f64::from(times == 0.0)));
        let scored = candidates.iter().map(|candidate| (candidate, candidate.mean_by(&drawn)));
        if let Some((chosen, _)) = scored.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| left_out.contains(&1.0)) {
            total += chosen.mean_by(&left_out) - best.mean_by(&left_out);
        }
    }
    (total / RESAMPLES as f64).max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::label::Label;

    const IMAGES: usize = 500;

    /// The best top-1 of checkpoints that have these true accuracies, and its optimism.
    fn best_of(accuracies: &[f64], random: &mut Pcg64Mcg) -> (f64, f64) {
        let checkpoint = |&accuracy: &f64| {
            let logits = (0..IMAGES).flat_map(|_| [f32::from(random.random_bool(accuracy)), 0.5]).collect();
            let blocks = Blocks::of(Metric::TOP1, &Answers::of_logits(&vec![Label::One(0); IMAGES], 2, logits, 0.5));
            blocks.map(|blocks| (-blocks.mean_by(&[1.0; MOST_BLOCKS]), blocks))
        };
        let mut all = Vec::from_iter(accuracies.iter().filter_map(checkpoint));
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        (all[0].0, optimism(&Vec::from_iter(all.iter().map(|(_, blocks)| blocks))))
    }

    #[test]
    fn the_best_of_equals_is_brought_back_to_their_accuracy() {
        let random = &mut Pcg64Mcg::seed_from_u64(1);
        for count in [2, 10, 100] {
            let trials = [(); 30].map(|()| best_of(&vec![0.7; count], random));
            let corrected = trials.iter().map(|(best, optimism)| best - optimism).sum::<f64>() / 30.0;
            assert!((corrected - 70.0).abs() < 0.7, "{count}: {corrected}");
        }
    }

    #[test]
    fn a_clear_winner_is_not_flattered() {
        assert_eq!(best_of(&[0.5, 0.9, 0.5], &mut Pcg64Mcg::seed_from_u64(1)).1, 0.0);
    }
}
