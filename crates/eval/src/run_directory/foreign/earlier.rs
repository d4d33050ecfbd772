//! Going on from the scores that a run has already.
//!
//! What was assumed or matched for them must not be decided again, since the files that decided it may be gone. Scores
//! without a basis are from a release that read less of a run, and are set aside where the run shows them to be wrong.

use std::collections::BTreeSet;

use anyhow::Result;
use dawnwatch_core::config::{Origin, Preprocessing, Sourced, WeightSet};
use dawnwatch_core::run::basis::{Basis, Topic};
use dawnwatch_core::run::conditions::{Conditions, DataId, Method, ScoredBy, SizeRule};
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_data::{FolderRule, Images};
use dawnwatch_runs::trainers::RecordedView;
use dawnwatch_storage::Storage;
use rayon::prelude::*;

use super::labelling::open_data;
use super::model_config::ModelConfig;
use super::view::View;
use crate::open::USUAL_IMAGE_SIZE;
use crate::run_directory::interface::RunContext;

pub struct Earlier {
    /// The steps that have a score's file.
    pub steps: BTreeSet<Step>,
    pub first: Score,
    pub last: Score,
}

/// What a release that read only flags and JSON files made of this command line, where that differs from now.
pub struct FormerReading {
    pub size_rule: SizeRule,
    pub steps_per_epoch: Option<u64>,
}

fn has_turned_image(images: &dyn Images) -> bool {
    let pixels = |index, exif_transpose| images.read(index, exif_transpose).ok().map(|example| example.image);
    (0..images.len()).into_par_iter().any(|index| pixels(index, true) != pixels(index, false))
}

impl Earlier {
    /// `None` if the run has no row.
    pub fn read(outputs: &dyn Storage, names: &EvalNames, run_id: &str) -> Result<Option<Self>> {
        let steps = Score::steps(outputs, names)?;
        let first_row = |steps: &mut dyn Iterator<Item = &Step>| -> Result<Option<Score>> {
            for &step in steps {
                match Score::read(outputs, names, step)? {
                    Some(score) if score.conditions.run_id == run_id && score.status == Status::Scored => {
                        return Ok(Some(score));
                    }
                    _ => {}
                }
            }
            Ok(None)
        };
        let Some(first) = first_row(&mut steps.iter())? else { return Ok(None) };
        let last = first_row(&mut steps.iter().rev())?.unwrap_or_else(|| first.clone());
        Ok(Some(Self { steps, first, last }))
    }

    pub fn basis(&self) -> Option<&Basis> {
        self.last.basis.as_ref()
    }

    pub fn method(&self) -> Option<&Method> {
        self.last.conditions.method.as_ref()
    }

    fn preprocessing(&self) -> Option<Preprocessing> {
        match self.method()?.scored_by {
            ScoredBy::BuiltIn { preprocessing, .. } => Some(preprocessing),
            ScoredBy::Command { .. } => None,
        }
    }

    /// Gives `view` what was matched or assumed for these scores. `usual` is what their framework's default was.
    pub fn pass_on(&self, view: &mut View, usual: Preprocessing, images: &dyn Images) {
        let Some(was) = self.preprocessing() else { return };
        self.pass_on_part(&mut view.size, Topic::Size, self.last.image_size, USUAL_IMAGE_SIZE);
        self.pass_on_part(&mut view.framing, Topic::Crop, was.framing, usual.framing);
        self.pass_on_part(&mut view.interpolation, Topic::Interpolation, was.interpolation, usual.interpolation);
        self.pass_on_part(&mut view.normalization, Topic::Normalization, was.normalization, usual.normalization);
        if view.exif_transpose != was.exif_transpose && (self.basis().is_some() || !has_turned_image(images)) {
            view.exif_transpose = was.exif_transpose;
        }
    }

    fn pass_on_part<T: PartialEq>(&self, part: &mut Sourced<T>, topic: Topic, was: T, usual: T) {
        let origin = match self.basis() {
            Some(basis) => basis.statement(topic).map(|statement| statement.origin.clone()),
            None => (was == usual).then_some(Origin::Assumed),
        };
        match origin {
            Some(Origin::Matched) if part.origin != Origin::Flag => {
                *part = Sourced { value: was, origin: Origin::Matched }
            }
            Some(Origin::Assumed) if part.origin == Origin::Assumed && part.value != was => {
                log::warn!("the {} stays as it was for the earlier rows; --rescore assumes it afresh", topic.name());
                part.value = was;
            }
            _ => {}
        }
    }

    /// Whether these scores differ from `now` only because less of the run was read for them. With other flags than
    /// theirs they are refused instead, as they always were.
    pub fn are_corrected_by(
        &self,
        now: &Conditions,
        former: FormerReading,
        config: &ModelConfig,
        context: &RunContext,
    ) -> Result<bool> {
        let old = &self.last.conditions;
        let (None, Some(was), Some(method)) = (self.basis(), &old.method, &now.method) else { return Ok(false) };
        if old == now {
            return Ok(false);
        }
        let flags = &context.settings.preprocessing;
        let mut scored_by = method.scored_by.clone();
        if let (ScoredBy::BuiltIn { preprocessing, .. }, Some(old_preprocessing)) =
            (&mut scored_by, self.preprocessing())
        {
            // A saved preprocessing won over the flags, and was read in a simpler way.
            let was_saved = !flags.ignore_saved && (config.sidecar.preprocessing.is_some() || config.native.is_some());
            let by_flags = View::new(RecordedView::default(), config.kind.usual_preprocessing()).with_flags(flags)?;
            *preprocessing = if was_saved { old_preprocessing } else { by_flags.preprocessing() };
        }
        let is_size_from_json = config.sidecar.image_size.is_some() && config.view.size.origin != Origin::Flag;
        let formerly = Method {
            image_size: if is_size_from_json { was.image_size.clone() } else { former.size_rule },
            scored_by,
            steps_per_epoch: former.steps_per_epoch,
            hours_from: method.hours_from,
            ema_weights: context.settings.weight_set == Some(WeightSet::Ema),
            network: None,
        };
        Ok(formerly == *was && (old.data == now.data || self.has_formerly_labelled_data(context)))
    }

    /// Whether the scores are of `--data_dir`, with the split and the labels that it has by itself.
    fn has_formerly_labelled_data(&self, context: &RunContext) -> bool {
        let settings = &context.scoring.data;
        let (Some(source), DataId::Images { fingerprint, .. }) = (&settings.source, &self.last.conditions.data) else {
            return false;
        };
        let data = open_data(source, settings.classes.as_ref(), FolderRule::default(), settings).ok();
        data.and_then(|data| data.validation?.thorough_fingerprint().ok()).as_ref() == Some(fingerprint)
    }

    /// Whether a score without a basis has another epoch than its checkpoint is now known to have, or is stored under
    /// its epoch where the step is now known. `epochs` has the step and the epoch of each checkpoint.
    pub fn has_misplaced_score(&self, epochs: &[(Step, f64)], context: &RunContext) -> Result<bool> {
        if self.first.basis.is_some() {
            return Ok(false);
        }
        let read = |step| {
            Ok::<_, anyhow::Error>(
                Score::read(&**context.output_dir, &context.outputs.names, step)?.filter(|score| score.basis.is_none()),
            )
        };
        for &(step, epoch) in epochs {
            let is_at_epoch = |score: &Score| (score.epoch - epoch).abs() < 1e-6;
            let is_misplaced = match self.steps.contains(&step) {
                true => read(step)?.is_some_and(|score| score.status == Status::Scored && !is_at_epoch(&score)),
                false => read(Step(epoch as u64))?.is_some_and(|score| is_at_epoch(&score)),
            };
            if is_misplaced {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
