//! The weights behind a stored score: a checkpoint's, or the mean of several.

use anyhow::{Result, ensure};
use dawnwatch_core::config::{ImageSize, InputShape};
use dawnwatch_core::run::averaging::Member;
use dawnwatch_core::run::conditions::{Method, ScoredBy};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::tally::Tally;
use dawnwatch_data::snapshot::TrainersSet;
use dawnwatch_metrics::Metric;
use dawnwatch_models::export::{About, Ingredient};
use dawnwatch_runs::error::CheckpointError;

use crate::engines::mean::Mean;
use crate::open::Checkpoint;

/// As a share of the loss, and besides that. Half precision and test-time augmentation stay within them.
const LOSS_TOLERANCE: (f64, f64) = (0.05, 0.01);
/// In points, and besides that in images.
const HEADLINE_TOLERANCE: (f64, f64) = (2.0, 2.0);

/// The checkpoints that a score is of, the earliest first.
pub fn members(score: &Score) -> Vec<Member> {
    let own = || vec![Member { step: score.step, weights: score.weights.clone().unwrap_or_default() }];
    if score.averaged.is_empty() { own() } else { score.averaged.clone() }
}

/// The last of its checkpoints, with the mean in place of that one's weights.
pub fn reopen(
    score: &Score,
    mut open: impl FnMut(&Member) -> Result<Checkpoint, CheckpointError>,
) -> Result<Checkpoint, CheckpointError> {
    let members = members(score);
    let (last, earlier) = members.split_last().ok_or(CheckpointError::Gone)?;
    let last = open(last)?;
    let mut mean = Mean::of(last.model);
    // In the order in which it was made, so that it is rounded alike.
    for member in earlier.iter().rev() {
        if !mean.add(&open(member)?.model) {
            return Err(CheckpointError::Gone);
        }
    }
    Ok(Checkpoint { model: mean.model, ..last })
}

/// A trainer's own images may have any number of channels.
pub fn input_shape(checkpoint: &Checkpoint, size: ImageSize) -> InputShape {
    let images = checkpoint.validation_set.as_ref().map(|set| TrainersSet::open(set, None));
    let channels = images.and_then(|images| Some(images.snapshot().ok()?.shape().channels));
    InputShape { size, channels: channels.unwrap_or(InputShape::RGB_CHANNELS) }
}

pub fn is_by_trainer(score: &Score) -> bool {
    matches!(score.conditions.method, Some(Method { scored_by: ScoredBy::Trainer, .. }))
}

/// A row from the trainer's own logits has not shown that we run its network as it does. `ours` is of the same weights.
pub fn ensure_repeats(row: &Score, ours: &Tally) -> Result<()> {
    let [headline, _] = Metric::headline(ours.problem());
    let images = ours.images.max(1) as f64;
    let loss = row.tally.loss.unwrap_or_default();
    for (metric, tolerance) in [
        (Metric::LOSS, LOSS_TOLERANCE.0 * loss + LOSS_TOLERANCE.1),
        (headline, HEADLINE_TOLERANCE.0 + 100.0 * HEADLINE_TOLERANCE.1 / images),
    ] {
        if let (Some(theirs), Some(ours)) = (row.tally.metrics.value(metric), ours.metrics.value(metric)) {
            ensure!(
                (ours - theirs).abs() <= tolerance,
                "outside the script, the weights of step {} have a {metric} of {}, and not its {}",
                row.step,
                metric.show(ours),
                metric.show(theirs)
            );
        }
    }
    Ok(())
}

/// What an export of these weights says of itself. `names` need not reach the last class.
pub fn about(score: &Score, checkpoint: &Checkpoint, names: &[String]) -> About {
    let name = |label: usize| names.get(label).cloned().unwrap_or_else(|| label.to_string());
    let saved = checkpoint.native.as_ref();
    About {
        run_id: score.conditions.run_id.clone(),
        step: score.step,
        epoch: score.epoch,
        image_size: score.image_size,
        saved_at: saved.map_or(score.evaluated_at, |saved| saved.saved_at),
        train_seconds: saved.map_or(0.0, |saved| saved.train_seconds),
        classes: (0..score.tally.per_class.images.len()).map(name).collect(),
        preprocessing: score.conditions.preprocessing(),
        transform: None,
        assumed: Vec::new(),
        mean_of: score.averaged.iter().map(|member| Ingredient { run: None, step: member.step }).collect(),
    }
}
