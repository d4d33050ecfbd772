//! The steps, the epochs, the image sizes and the end of another trainer's run.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use dawnwatch_core::config::{ImageSize, PhaseBoundary, PhaseList, Recipe, RecipeName, Sourced, step_at};
use dawnwatch_core::run::conditions::SizeRule;
use dawnwatch_core::units::Step;

use super::inputs::Inputs;
use crate::evidence::Directory;
use crate::evidence::stored::StoredScores;
use crate::flags::{Flags, ScheduleFlags};
use crate::trainers::interface::{Epoch, EpochSize};
use crate::trainers::tensorflow_tpu::IMAGENET_EPOCH;
use crate::watch::discovery::CheckpointFile;
use crate::watch::numbering::{NumberedFile, Numbering, infer_counting};

const EPOCH_FLAGS: &str = "--num_train_images and --train_batch_size";
/// Phases are looked up by step. Where only a checkpoint's epoch is known, an epoch is given this many steps.
const NOMINAL_STEPS_PER_EPOCH: f64 = 1e6;

#[derive(Clone)]
pub struct Schedule {
    pub numbering: Numbering,
    pub steps_per_epoch: Option<Sourced<u64>>,
    /// What that was worked out from, if no flag gives it.
    pub epoch_size: Option<EpochSize>,
    /// The steps in an epoch as the trainer counted them for its phases. It need not be whole.
    steps_per_phase_epoch: Option<f64>,
    phases: Option<PhaseList<ImageSize>>,
    boundary: PhaseBoundary,
    last_step: Option<Step>,
    /// Only where the last step cannot be worked out from it.
    last_epoch: Option<f64>,
}

/// `None` if the flags and the `default` do not give one, or if `--steps_per_epoch` makes it needless.
fn epoch_size(flags: &ScheduleFlags, default: Option<EpochSize>) -> Result<Option<EpochSize>> {
    let images = flags.train_images.or(default.map(|size| size.images));
    let batch = flags.batch_size.or(default.map(|size| size.batch));
    let (Some(images), Some(batch), None) = (images, batch, flags.steps_per_epoch) else { return Ok(None) };
    ensure!(images >= batch, "--num_train_images {images} is less than a batch of {batch}; check --train_batch_size");
    Ok(Some(EpochSize { images, batch }))
}

/// PyTorch's loaders keep the last, smaller batch unless told otherwise. The steps that were saved show which.
fn steps_of_a_loader(size: EpochSize, saved: &[Step], earlier: Option<u64>) -> Sourced<u64> {
    let choices = [size.images.div_ceil(size.batch), size.images / size.batch];
    let ends_an_epoch = |steps: &u64| saved.iter().any(|step| step.0 > 0 && step.0.is_multiple_of(*steps));
    let steps = earlier.filter(|steps| choices.contains(steps)).or(choices.into_iter().find(ends_an_epoch));
    match steps.unwrap_or(choices[0]) {
        steps if choices[0] == choices[1] || ends_an_epoch(&steps) => Sourced::recorded(steps, EPOCH_FLAGS),
        steps => Sourced::assumed(steps),
    }
}

pub fn unknown_epoch(path: &str, found: &NumberedFile) -> anyhow::Error {
    let cause = found.file.facts.unusable_record.as_ref().map(|cause| format!(", because {cause}")).unwrap_or_default();
    anyhow!(
        "the epoch of {path} is not known{cause}; give --steps_per_epoch, or --num_train_images with --train_batch_size"
    )
}

/// Refuses a run whose epochs cannot be told, before anything is written.
pub(super) fn of_directory(inputs: &Inputs, directory: &Directory) -> Result<Schedule> {
    let schedule = Schedule::resolve(inputs.flags, &directory.files, inputs.stored)?;
    let (first, path) = &directory.first;
    let may_be_told_later = inputs.records.is_native() || first.file.facts.epoch == Some(Epoch::Unfinished);
    ensure!(may_be_told_later || schedule.epoch(first, &directory.checkpoints).is_some(), unknown_epoch(path, first));
    let is_untold = first.epochs.is_some_and(f64::is_nan);
    ensure!(
        !(is_untold && schedule.has_several_sizes()),
        "{path} tells no epoch to choose a phase by; give --image_size"
    );
    Ok(schedule)
}

impl Schedule {
    /// It needs only a first look at the directory, so that checkpoints can be held while the rest is read.
    pub fn resolve(flags: &Flags, files: &[CheckpointFile], stored: &StoredScores) -> Result<Self> {
        let given = &flags.schedule;
        let earlier = stored.own.as_ref().and_then(|rows| Some((rows.basis.as_ref()?, &rows.conditions.method)));
        let counting = earlier.map_or_else(|| infer_counting(files, given.gives_epoch_length()), |it| it.0.counting);
        let found = Numbering { counting, steps_per_epoch: None }.number(files).checkpoints;
        let streamed = found.values().next().and_then(|first| first.file.trainer.conventions().streamed_epoch);

        let is_fast_recipe = given.recipe == Some(RecipeName::ImagenetResnet50Fast);
        let of_recipe =
            (is_fast_recipe || given.recipe == Some(RecipeName::ImagenetResnet50)).then_some(IMAGENET_EPOCH);
        let epoch_size = epoch_size(given, of_recipe.or(streamed.filter(|_| !flags.has_command())))?;
        let by_size = epoch_size.map(|size| match of_recipe.or(streamed) {
            Some(_) => Sourced::recorded(size.images / size.batch, EPOCH_FLAGS),
            None => {
                let saved: Vec<Step> = found.values().filter_map(|found| found.step).collect();
                steps_of_a_loader(size, &saved, earlier.and_then(|(_, method)| method.as_ref()?.steps_per_epoch))
            }
        });
        let steps_per_epoch = given.steps_per_epoch.map(Sourced::flag).or(by_size);
        let whole_steps = steps_per_epoch.as_ref().map(|steps| steps.value as f64);
        let trainers_steps = match epoch_size {
            // On a stream, that recipe's trainer does not round an epoch down to whole steps, though its evaluator does.
            Some(size) if is_fast_recipe && streamed.is_some() => Some(size.images as f64 / size.batch as f64),
            _ => whole_steps,
        };

        let recipe = given.recipe.map(Recipe::named);
        let last_epoch = given.epochs.or(recipe.as_ref().filter(|_| is_fast_recipe).map(|recipe| recipe.epochs));
        let step_of_last_epoch = last_epoch.zip(trainers_steps).map(|(epochs, steps)| step_at(epochs, steps));
        let one_size = flags.image_size.map(|size| PhaseList(vec![(0.0, size)]));
        Ok(Self {
            numbering: Numbering { counting, steps_per_epoch: steps_per_epoch.as_ref().map(|steps| steps.value) },
            steps_per_epoch,
            epoch_size,
            steps_per_phase_epoch: match flags.boundary {
                PhaseBoundary::Own => trainers_steps,
                PhaseBoundary::Next => whole_steps,
            },
            phases: one_size
                .or(given.phases.clone())
                .or(recipe.and_then(|recipe| recipe.fixed_phases()).map(PhaseList::of_squares)),
            boundary: flags.boundary,
            last_step: given.last_step.into_iter().chain(step_of_last_epoch).min(),
            last_epoch: if trainers_steps.is_none() { last_epoch } else { None },
        })
    }

    /// From the flags, else from its record or its name, else from the length that another of `all` gives an epoch.
    pub fn epoch(&self, found: &NumberedFile, all: &BTreeMap<Step, NumberedFile>) -> Option<f64> {
        let in_epochs = |steps: Option<f64>| Some(found.step?.0 as f64 / steps?);
        in_epochs(self.numbering.steps_per_epoch.map(|steps| steps as f64))
            .or(found.epochs)
            .or_else(|| in_epochs(all.values().find_map(|other| other.file.facts.steps_per_epoch)))
    }

    /// Whether two checkpoints would get one epoch from their names, which shows that they were saved within it.
    pub fn gives_same_epoch(&self, first: &NumberedFile, second: &NumberedFile) -> bool {
        self.steps_per_epoch.is_none()
            && first.epochs.is_some()
            && first.epochs == second.epochs
            && first.step != second.step
    }

    /// `None` if no flag gives one.
    pub fn image_size(&self, found: &NumberedFile, epoch: f64) -> Option<ImageSize> {
        let (step, steps_per_epoch) = match (found.step, self.steps_per_phase_epoch) {
            (Some(step), Some(steps_per_epoch)) => (step, steps_per_epoch),
            _ => (step_at(epoch, NOMINAL_STEPS_PER_EPOCH), NOMINAL_STEPS_PER_EPOCH),
        };
        Some(self.phases.as_ref()?.size_at(step, steps_per_epoch, self.boundary))
    }

    /// The same, of the run's first checkpoint.
    pub(super) fn first_image_size(&self, directory: &Directory) -> Option<ImageSize> {
        let (first, _) = &directory.first;
        self.image_size(first, self.epoch(first, &directory.checkpoints).unwrap_or(0.0))
    }

    /// `None` if no flag gives the run's end.
    pub fn is_last(&self, found: &NumberedFile, epoch: f64) -> Option<bool> {
        let by_step = found.step.zip(self.last_step).map(|(step, last)| step >= last);
        by_step.max(self.last_epoch.map(|last| epoch >= last))
    }

    pub fn has_several_sizes(&self) -> bool {
        self.small_copies_up_to().is_some()
    }

    /// The largest size that `--data_dir_small` serves: that of the first of several phases.
    pub fn small_copies_up_to(&self) -> Option<ImageSize> {
        match self.phases.as_ref()?.0[..] {
            [(_, first_size), _, ..] => Some(first_size),
            _ => None,
        }
    }

    /// `configured_size` is the size where no flag gives one, unless that is left to the checkpoints.
    pub fn size_rule(&self, configured_size: Option<ImageSize>) -> SizeRule {
        match (&self.phases, configured_size) {
            (Some(phases), _) => SizeRule::of_phases(phases, self.boundary),
            (None, Some(pixels)) => SizeRule::Fixed { pixels },
            (None, None) => SizeRule::FromCheckpoint,
        }
    }
}
