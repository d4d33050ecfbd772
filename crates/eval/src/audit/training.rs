//! The part of an audit that runs networks: a few checkpoints judge the training labels, and the best finds duplicates.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::InputShape;
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::score::Score;
use dawnwatch_metrics::{Answer, Label};
use dawnwatch_models::device::Device;
use dawnwatch_storage::locked;

use super::duplicates::{Duplicate, Finder, Probe};
use super::labels::{Panel, Suspicion};
use super::parts::{Image, Part, Parts};
use super::pass::{Pass, classify};
use crate::classifier::Classifier;
use crate::engines::Planner;
use crate::scored_run::{Reader, ScoredRun};

/// Early checkpoints have not yet learnt the wrong labels by heart, and late ones know the classes best.
const SHARES_OF_THE_RUN: [f64; 6] = [0.08, 0.2, 0.4, 0.6, 0.8, 1.0];
/// So many weights are loaded at once, so that the images are decoded only once for them all.
const MOST_WEIGHTS: usize = 80_000_000;

pub struct Findings {
    /// For each training image.
    pub labels: Vec<Suspicion>,
    pub duplicates: Vec<Duplicate>,
    /// How many checkpoints have judged.
    pub judges: usize,
}

struct Judge {
    /// The best checkpoint is the first.
    number: usize,
    classifier: Box<dyn Classifier>,
    shape: InputShape,
    weights: usize,
}

pub struct Inquiry<'a> {
    pub run: &'a ScoredRun<'a>,
    pub reader: &'a Reader<'a>,
    pub parts: &'a Parts,
    pub device: &'a Device,
    pub on_progress: OnProgress<'a>,
}

/// The one that is nearest each of the shares of the way to the last. `positions` are in rising order.
fn spread(positions: &[usize]) -> Vec<usize> {
    let (mut left, last) = (positions.to_vec(), positions.last().copied().unwrap_or(0));
    let take_nearest = |share: f64| {
        let wanted = (share * (last + 1) as f64).round() as usize;
        let place = (0..left.len()).min_by_key(|&place| (left[place] + 1).abs_diff(wanted))?;
        Some(left.remove(place))
    };
    SHARES_OF_THE_RUN.into_iter().filter_map(take_nearest).collect()
}

impl Inquiry<'_> {
    /// The best comes first.
    fn judges(&self, best: &Score) -> Result<Vec<Score>> {
        let (points, present) = (&self.run.summary.points, self.run.ranked_steps());
        let present = HashSet::<_>::from_iter(present);
        let is_usable = |&place: &usize| {
            let fits = points[place].image_size.is_some_and(|size| self.parts.training.shape_at(size).is_some());
            fits && points[place].step.is_some_and(|step| present.contains(&step))
        };
        let usable = Vec::from_iter((0..points.len()).filter(is_usable));
        let mut steps = Vec::from_iter(spread(&usable).into_iter().filter_map(|place| points[place].step));
        // The best takes the place of the one nearest to it.
        let nearest = steps.iter().copied().min_by_key(|step| step.0.abs_diff(best.step.0));
        steps.retain(|&step| Some(step) != nearest);
        let others = steps.into_iter().filter_map(|step| self.run.row(step).transpose());
        [Ok(best.clone())].into_iter().chain(others).collect()
    }

    fn load(&self, number: usize, row: &Score, planner: &mut Planner) -> Result<Judge> {
        let shape = self.parts.training.shape_at(row.image_size).context("its images have another size")?;
        let model = self.reader.weights(row)?.model;
        let weights = model.tensors().map_or(MOST_WEIGHTS, |tensors| tensors.iter().map(|it| it.len()).sum());
        let classifier = model.into_classifier(planner, shape)?;
        // Python has one set of weights at a time.
        let weights = if classifier.computed_by().engine == "pytorch" { MOST_WEIGHTS } else { weights };
        Ok(Judge { number, classifier, shape, weights })
    }

    fn pass<'b>(&'b self, part: &'b Part, shapes: &'b [InputShape], workers: usize, task: &'b str) -> Pass<'b> {
        Pass { part, shapes, workers, task, on_progress: self.on_progress }
    }

    fn finder(&self, Judge { classifier, shape, .. }: &Judge) -> Result<Finder> {
        let (probes, part, shapes) = (Mutex::new(Vec::new()), &self.parts.validation, [*shape]);
        let pass = self.pass(part, &shapes, classifier.batching().workers, "reading the validation images");
        pass.run(&Vec::from_iter(0..part.len()), &|images| {
            let outputs = classify(&**classifier, images, 0, *shape)?;
            let new = Vec::from_iter(
                images.iter().zip(outputs).map(|(image, [_, features])| Probe::of(image, *shape, &features)),
            );
            locked(&probes).extend(new);
            Ok(())
        })?;
        Finder::new(std::mem::take(&mut locked(&probes)), *shape)
    }

    fn answer(&self, image: &Image, logits: &[f32]) -> Result<Answer> {
        let name = || self.parts.training.name(image.index);
        ensure!(
            image.classes.iter().all(|&class| class < logits.len()),
            "the training image {} has a class that the model lacks",
            name()
        );
        let label = match (self.run.best.tally.threshold, &image.classes[..]) {
            (Some(_), classes) => Label::Several(classes.to_vec()),
            (None, &[class]) => Label::One(class),
            (None, _) => anyhow::bail!("the training image {} has no one class", name()),
        };
        Ok(Answer::new(image.index, &label, logits, self.run.best.tally.threshold.unwrap_or_default()))
    }

    /// One pass. With a `finder`, the best judge gives it the features.
    fn hear(&self, judges: &[Judge], finder: Option<&Finder>, panel: &Mutex<Panel>) -> Result<()> {
        let mut shapes = Vec::new();
        for judge in judges {
            shapes.extend((!shapes.contains(&judge.shape)).then_some(judge.shape));
        }
        let workers = judges.iter().map(|judge| judge.classifier.batching().workers).min().unwrap_or(1);
        let pass = self.pass(&self.parts.training, &shapes, workers, "judging the training images");
        pass.run(&Vec::from_iter(0..self.parts.training.len()), &|images| {
            for Judge { number, classifier, shape, .. } in judges {
                let place = shapes.iter().position(|it| it == shape).unwrap_or(0);
                let outputs = classify(&**classifier, images, place, *shape)?;
                if let Some(finder) = finder.filter(|_| *number == 0) {
                    finder.offer(images, outputs.iter().map(|[_, features]| &features[..]));
                }
                let answers = images.iter().zip(&outputs).map(|(image, [logits, _])| self.answer(image, logits));
                let answers = answers.collect::<Result<Vec<_>>>()?;
                let mut panel = locked(panel);
                images.iter().zip(&answers).for_each(|(image, answer)| panel.add(*number, image.index, answer));
            }
            Ok(())
        })
    }

    pub fn run(&self, best: &Score) -> Result<Findings> {
        let rows = self.judges(best)?;
        let mut planner = Planner::new(self.device, self.run.settings.scoring.batch_size);
        planner.keeps_features = true;
        let first = self.load(0, best, &mut planner)?;
        planner.keeps_features = false;
        let (finder, shapes) = (self.finder(&first)?, [first.shape]);

        let panel = Mutex::new(Panel::new(rows.len(), self.parts.training.len()));
        let (mut loaded, mut unheard) = (vec![first], Some(&finder));
        for (number, row) in rows.iter().enumerate().skip(1) {
            if loaded.iter().chain(loaded.last()).map(|judge| judge.weights).sum::<usize>() > MOST_WEIGHTS {
                self.hear(&std::mem::take(&mut loaded), unheard.take(), &panel)?;
            }
            loaded.push(self.load(number, row, &mut planner)?);
        }
        self.hear(&std::mem::take(&mut loaded), unheard, &panel)?;
        let panel = panel.into_inner().unwrap_or_else(PoisonError::into_inner);
        let labels = panel.conclude(rows.iter().map(|row| &row.tally));
        let pass = self.pass(&self.parts.training, &shapes, rayon::current_num_threads(), "comparing the nearest");
        Ok(Findings { duplicates: finder.finish(&pass)?, labels, judges: rows.len() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_judges_are_spread_over_the_run_whichever_are_left() {
        assert_eq!(spread(&Vec::from_iter(0..100)), [7, 19, 39, 59, 79, 99]);
        assert_eq!(spread(&[0, 1, 2, 3, 4, 9, 10, 11]), [0, 1, 4, 3, 9, 11]);
        assert_eq!(spread(&[4, 7]), [4, 7]);
    }
}
