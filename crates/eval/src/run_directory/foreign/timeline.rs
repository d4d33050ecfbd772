//! The epochs, the image sizes and the last step of another trainer's run, as the flags give them.

use anyhow::{Result, ensure};
use dawnwatch_core::config::{PhaseBoundary, PhaseList, Recipe, RecipeName, Sourced, step_at};
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_core::run::conditions::SizeRule;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::Kind;

use super::numbering::FoundCheckpoint;
use crate::run_directory::interface::RunContext;
use crate::settings::ScheduleFlags;

/// The defaults of tensorflow/tpu's script.
const IMAGENET_IMAGES: u64 = 1_281_167;
const IMAGENET_BATCH: u64 = 1024;
const EPOCH_FLAGS: &str = "--num_train_images and --train_batch_size";
/// Phases are looked up by step. Where only a checkpoint's epoch is known, an epoch is given this many steps.
const NOMINAL_STEPS_PER_EPOCH: f64 = 1e6;

pub struct Timeline {
    steps_per_epoch: Option<Sourced<u64>>,
    /// The same, if the last, smaller batch of each epoch is left out.
    steps_rounded_down: Option<u64>,
    /// The steps in an epoch as the trainer counted them for its phases. It need not be whole.
    steps_per_phase_epoch: Option<f64>,
    phases: Option<PhaseList>,
    boundary: PhaseBoundary,
    last_step: Option<Step>,
    /// Only where the last step cannot be worked out from it.
    last_epoch: Option<f64>,
}

/// An epoch as `--num_train_images` and `--train_batch_size` give it.
#[derive(Clone, Copy)]
struct EpochSize {
    images: u64,
    batch: u64,
}

impl EpochSize {
    /// `None` if the flags do not give one, or if `--steps_per_epoch` makes it needless.
    fn of(flags: &ScheduleFlags, is_imagenet: bool) -> Result<Option<Self>> {
        let images = flags.train_images.or(is_imagenet.then_some(IMAGENET_IMAGES));
        let batch = flags.batch_size.or(is_imagenet.then_some(IMAGENET_BATCH));
        let (Some(images), Some(batch), None) = (images, batch, flags.steps_per_epoch) else { return Ok(None) };
        ensure!(
            images >= batch,
            "--num_train_images {images} is less than a batch of {batch}; check --train_batch_size"
        );
        log::info!("an epoch is {images} images (--num_train_images) in batches of {batch} (--train_batch_size)");
        Ok(Some(Self { images, batch }))
    }

    /// PyTorch's loaders keep the last, smaller batch unless told otherwise. The steps that were saved show which.
    fn steps_in_pytorch(self, saved: &[Step], earlier: Option<u64>) -> Sourced<u64> {
        let choices = [self.images.div_ceil(self.batch), self.images / self.batch];
        let ends_an_epoch = |steps: &u64| saved.iter().any(|step| step.0 > 0 && step.0.is_multiple_of(*steps));
        let steps = earlier.filter(|steps| choices.contains(steps)).or(choices.into_iter().find(ends_an_epoch));
        match steps.unwrap_or(choices[0]) {
            steps if choices[0] == choices[1] || ends_an_epoch(&steps) => Sourced::recorded(steps, EPOCH_FLAGS),
            steps => Sourced::assumed(steps),
        }
    }
}

impl Timeline {
    /// `kind` is that of the run's first checkpoint, and `saved` are its steps so far. `earlier` is the number of steps
    /// in an epoch that its stored scores have.
    pub fn new(context: &RunContext, kind: Kind, saved: &[Step], earlier: Option<u64>) -> Result<Self> {
        let RunContext { settings, scoring, .. } = *context;
        let flags = &settings.schedule;
        let recipe = flags.recipe.map(Recipe::named);
        let is_fast_recipe = flags.recipe == Some(RecipeName::ImagenetResnet50Fast);
        let is_tpu_script = kind == Kind::TensorFlow && scoring.command.is_none();
        let is_imagenet = is_fast_recipe || is_tpu_script || flags.recipe == Some(RecipeName::ImagenetResnet50);

        let epoch_size = EpochSize::of(flags, is_imagenet)?;
        let steps_rounded_down = flags.steps_per_epoch.or(epoch_size.map(|size| size.images / size.batch));
        let by_size = epoch_size.map(|size| match is_imagenet || kind == Kind::TensorFlow {
            true => Sourced::recorded(size.images / size.batch, EPOCH_FLAGS),
            false => size.steps_in_pytorch(saved, earlier),
        });
        let steps_per_epoch = flags.steps_per_epoch.map(Sourced::flag).or(by_size);
        let whole_steps = steps_per_epoch.as_ref().map(|steps| steps.value as f64);
        let trainers_steps = match epoch_size {
            // That script's trainer does not round an epoch down to whole steps, though its evaluator does.
            Some(size) if is_fast_recipe && kind == Kind::TensorFlow => Some(size.images as f64 / size.batch as f64),
            _ => whole_steps,
        };

        let recipe_epochs = if is_fast_recipe { recipe.as_ref().map(|recipe| recipe.epochs) } else { None };
        let last_epoch = flags.epochs.or(recipe_epochs);
        let step_of_last_epoch = last_epoch.zip(trainers_steps).map(|(epochs, steps)| step_at(epochs, steps));
        let one_size = settings.image_size.map(|size| PhaseList(vec![(0.0, size)]));
        Ok(Self {
            steps_per_epoch,
            steps_rounded_down,
            steps_per_phase_epoch: match settings.boundary {
                PhaseBoundary::Own => trainers_steps,
                PhaseBoundary::Next => whole_steps,
            },
            phases: one_size.or(flags.phases.clone()).or(recipe.and_then(|recipe| recipe.fixed_phases())),
            boundary: settings.boundary,
            last_step: flags.last_step.into_iter().chain(step_of_last_epoch).min(),
            last_epoch: if trainers_steps.is_none() { last_epoch } else { None },
        })
    }

    pub fn steps_per_epoch(&self) -> Option<u64> {
        self.steps_per_epoch.as_ref().map(|steps| steps.value)
    }

    pub fn steps_rounded_down(&self) -> Option<u64> {
        self.steps_rounded_down
    }

    /// `None` if no flag gives an epoch's length.
    pub fn explain(&self) -> Option<Sourced<String>> {
        self.steps_per_epoch.clone().map(|steps| steps.map(|steps| format!("{steps} steps each")))
    }

    pub fn epoch(&self, found: &FoundCheckpoint) -> Option<f64> {
        match (found.step, self.steps_per_epoch()) {
            (Some(step), Some(steps_per_epoch)) => Some(step.0 as f64 / steps_per_epoch as f64),
            _ => found.epochs,
        }
    }

    /// Whether two checkpoints would get one epoch from their names, which shows that they were saved within it.
    pub fn gives_same_epoch(&self, first: &FoundCheckpoint, second: &FoundCheckpoint) -> bool {
        self.steps_per_epoch.is_none()
            && first.epochs.is_some()
            && first.epochs == second.epochs
            && first.step != second.step
    }

    /// `None` if no flag gives one.
    pub fn image_size(&self, found: &FoundCheckpoint, epoch: f64) -> Option<usize> {
        let (step, steps_per_epoch) = match (found.step, self.steps_per_phase_epoch) {
            (Some(step), Some(steps_per_epoch)) => (step, steps_per_epoch),
            _ => (step_at(epoch, NOMINAL_STEPS_PER_EPOCH), NOMINAL_STEPS_PER_EPOCH),
        };
        Some(self.phases.as_ref()?.in_steps(steps_per_epoch).size_at(step, self.boundary))
    }

    /// `None` if no flag gives the run's end.
    pub fn is_last(&self, found: &FoundCheckpoint, epoch: f64) -> Option<bool> {
        let by_step = found.step.zip(self.last_step).map(|(step, last)| step >= last);
        by_step.max(self.last_epoch.map(|last| epoch >= last))
    }

    pub fn has_several_sizes(&self) -> bool {
        self.small_copies_up_to().is_some()
    }

    /// Puts the phases in the place of the first checkpoint's size.
    pub fn describe_sizes(&self, statements: &mut [Statement]) {
        for statement in
            statements.iter_mut().filter(|statement| statement.topic == Topic::Size && self.has_several_sizes())
        {
            statement.value = self.size_rule(None).to_string();
        }
    }

    /// The largest size that `--data_dir_small` serves: that of the first of several phases.
    pub fn small_copies_up_to(&self) -> Option<usize> {
        match self.phases.as_ref()?.0[..] {
            [(_, first_size), _, ..] => Some(first_size),
            _ => None,
        }
    }

    /// `configured_size` is the size where no flag gives one, unless that is left to the checkpoints.
    pub fn size_rule(&self, configured_size: Option<usize>) -> SizeRule {
        match (&self.phases, configured_size) {
            (Some(phases), _) => SizeRule::of_phases(phases, self.boundary),
            (None, Some(pixels)) => SizeRule::Fixed { pixels },
            (None, None) => SizeRule::FromCheckpoint,
        }
    }
}
