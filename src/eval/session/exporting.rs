//! Keeping `export/best` and `export/final` in step with the scores, whatever was interrupted.

use anyhow::Result;
use dawnwatch_storage::lease::Lost;

use super::Session;
use crate::checkpoint::native::Metadata;
use crate::eval::classifier::Model;
use crate::eval::pictures;
use crate::eval::predictions::Prediction;
use crate::eval::reading::Read;
use crate::eval::source::Loaded;
use crate::export::kept::{Candidate, Found, Identity, Kept};
use crate::report::{Point, best};
use crate::run::gallery::Gallery;
use crate::run::score::Score;

#[derive(Default)]
pub struct Exports {
    /// Whether `export/best` has been looked at since the last score.
    pub is_checked: bool,
    /// Set once the checkpoints turn out to hold no weights of ours to export.
    is_impossible: bool,
    warned: Vec<String>,
}

impl Exports {
    fn postpone(&mut self, error: &anyhow::Error) {
        if error.is::<Lost>() {
            self.is_checked = false;
        } else {
            self.warn(format!("{error:#}. Scoring goes on, and the export is made when it can be"));
        }
    }

    fn warn(&mut self, message: String) {
        if !self.warned.contains(&message) {
            log::warn!("{message}");
            self.warned.push(message);
        }
    }
}

impl Session<'_, '_> {
    pub(super) fn is_best(&self, score: &Score) -> bool {
        let (settings, points) = (self.job.settings, &self.ledger.points);
        let [earlier, later] =
            [points.range(..score.step), points.range(score.step + 1..)].map(|range| range.map(|(_, point)| point));
        let point = Point::of(score, settings.clock);
        score.is_whole() && best(earlier.chain([&point]).chain(later), settings.question.best_metric) == Some(&point)
    }

    /// Gives a score that is about to become the best its pictures and its export.
    pub(super) fn honour_if_best(&mut self, score: &Score, predictions: &[Prediction]) -> Result<()> {
        let Some(validation) = self.examiner.validation().filter(|_| self.is_best(score)) else { return Ok(()) };
        let pictures = pictures::of(&*validation.images, predictions, &score.tally.confusions);
        let gallery = Gallery {
            step: score.step,
            weights: score.weights.clone(),
            classes: validation.class_names.clone(),
            pictures,
        };
        gallery.write(&*self.outputs, &self.job.settings.evaluation)?;
        if let Err(error) = self.export(Kept::Best, score) {
            self.exports.postpone(&error);
        }
        Ok(())
    }

    /// Whether the export now holds the score's weights, or is not ours to make.
    fn export(&mut self, kept: Kept, score: &Score) -> Result<bool> {
        let (outputs, evaluation) = (&*self.outputs, &self.job.settings.evaluation);
        let Some(validation) =
            self.examiner.validation().filter(|_| self.job.settings.keeps_exports && !self.exports.is_impossible)
        else {
            return Ok(true);
        };
        let has_its_weights = match kept.find(outputs, evaluation)? {
            Found::Ours { metrics, is_whole } => match metrics.score.identity == Identity::of(score) {
                true if is_whole => return Ok(true),
                is_same => is_same,
            },
            Found::Anothers => {
                let folder = outputs.locate(&kept.folder(evaluation));
                self.exports.warn(format!(
                    "{folder} is not ours, and is left alone; --output_dir gives the exports another place"
                ));
                return Ok(true);
            }
            Found::Nothing | Found::Unlabelled => false,
        };
        self.compute.release_memory();
        let loaded = self.checkpoints.get(&score.step).and_then(|file| self.source.load(score.step, file).ok());
        let Some(Loaded { read, .. }) = loaded.filter(|loaded| Some(&loaded.read.hash) == score.weights.as_ref())
        else {
            return Ok(has_its_weights);
        };
        let Read { model: Model::Network(weights), spec: Some(model), native, .. } = read else {
            self.exports.is_impossible = true;
            return Ok(true);
        };
        let name = |label: usize| validation.class_names.get(label).cloned().unwrap_or_else(|| label.to_string());
        let metadata = Metadata {
            run_id: score.conditions.run_id.clone(),
            step: score.step,
            epoch: score.epoch,
            image_size: score.image_size,
            saved_at: native.as_ref().map_or(score.evaluated_at, |saved| saved.saved_at),
            train_seconds: native.as_ref().map_or(0.0, |saved| saved.train_seconds),
            model,
            classes: (0..weights.architecture.classes).map(name).collect(),
            preprocessing: validation.preprocessing,
        };
        let (best_metric, is_at_hand) =
            (self.job.settings.question.best_metric, &|step| self.checkpoints.contains_key(&step));
        kept.replace(outputs, evaluation, Candidate { weights, metadata: &metadata, score, best_metric, is_at_hand })
            .map(|()| true)
    }

    /// Of the checkpoints that are still there, or exported already.
    pub(super) fn keep_best(&mut self) -> Result<()> {
        let (settings, mut passed_over) = (self.job.settings, Vec::new());
        let exported = Kept::Best.step(&**self.job.output_dir, &settings.evaluation)?;
        let overall = best(self.ledger.points.values(), settings.question.best_metric).and_then(|point| point.step);
        loop {
            let is_at_hand = |step: &u64| {
                (self.checkpoints.contains_key(step) || Some(*step) == exported) && !passed_over.contains(step)
            };
            let at_hand = self.ledger.points.iter().filter(|(step, _)| is_at_hand(step)).map(|(_, point)| point);
            let Some(step) = best(at_hand, settings.question.best_metric).and_then(|point| point.step) else {
                return Ok(());
            };
            if self.ledger.read(step)?.map_or(Ok(false), |score| self.export(Kept::Best, &score))? {
                if let Some(overall) = overall.filter(|&overall| {
                    overall != step && settings.keeps_exports && self.examiner.validation().is_some()
                }) {
                    self.exports.warn(format!(
                        "the best checkpoint, of step {overall}, is gone, so the export is of step {step}"
                    ));
                }
                return Ok(());
            }
            passed_over.push(step);
        }
    }

    pub(super) fn try_keeping_best(&mut self) {
        if !std::mem::replace(&mut self.exports.is_checked, true)
            && let Err(error) = self.with_outputs(true, Self::keep_best)
        {
            self.exports.postpone(&error);
        }
    }

    /// Only if the run's last checkpoint has a whole score.
    pub(super) fn keep_final(&mut self) -> Result<()> {
        if self.last_step.is_some_and(|step| !self.checkpoints.contains_key(&step)) {
            return Ok(());
        }
        let last = self.last_step.map_or(Ok(None), |step| self.ledger.read(step))?;
        let is_kept = last.filter(Score::is_whole).map_or(Ok(false), |score| self.export(Kept::Final, &score))?;
        if let (false, Some(step)) = (is_kept, Kept::Final.step(&**self.job.output_dir, &self.job.settings.evaluation)?)
        {
            self.exports
                .warn(format!("the last checkpoint has no whole score, so the final export is still of step {step}"));
        }
        Ok(())
    }
}
