//! Epochs, sizes and the last step of another trainer's run, as the flags give them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::discovery::Found;
use crate::checkpoint::Kind;
use crate::config::{PhaseBoundary, PhaseList, Recipe, RecipeName, format_epoch, step_at};
use crate::eval::Settings;

/// The defaults of tensorflow/tpu's script.
const IMAGENET_IMAGES: u64 = 1_281_167;
const IMAGENET_BATCH: u64 = 1024;

pub struct Timeline {
    steps_per_epoch: Option<u64>,
    /// The steps in an epoch as the trainer counted them for its phases.
    phase_unit: Option<f64>,
    phases: Option<PhaseList>,
    boundary: PhaseBoundary,
    last_step: Option<u64>,
    last_epoch: Option<f64>,
}

impl Timeline {
    pub fn new(settings: &Settings, kind: Kind) -> Result<Self> {
        let (told, recipe) = (&settings.told, settings.told.recipe.map(Recipe::named));
        let is_fast = told.recipe == Some(RecipeName::ImagenetResnet50Fast);
        let is_the_scripts = kind == Kind::TensorFlow && settings.command.is_none();
        let is_imagenet = is_fast || is_the_scripts || told.recipe == Some(RecipeName::ImagenetResnet50);
        let images = told.train_images.or(is_imagenet.then_some(IMAGENET_IMAGES));
        let batch = told.schedule.batch_size.map(|batch| batch as u64).or(is_imagenet.then_some(IMAGENET_BATCH));
        let counted = images.zip(batch).filter(|_| told.steps_per_epoch.is_none());
        if let Some((images, batch)) = counted {
            ensure!(
                images >= batch,
                "--num_train_images {images} is less than a batch of {batch}; check --train_batch_size"
            );
            log::info!("an epoch is {images} images (--num_train_images) in batches of {batch} (--train_batch_size)");
        }
        let steps_per_epoch = told.steps_per_epoch.or(counted.map(|(images, batch)| images / batch));
        // The script's trainer does not round an epoch down to whole steps, though its evaluator does.
        let exact =
            counted.filter(|_| is_fast && kind == Kind::TensorFlow).map(|(images, batch)| images as f64 / batch as f64);
        let unit = exact.or(steps_per_epoch.map(|steps| steps as f64));
        let last_epoch = told.schedule.epochs.or(recipe.as_ref().filter(|_| is_fast).map(|recipe| recipe.epochs));
        let by_epochs = last_epoch.zip(unit).map(|(epochs, unit)| step_at(epochs, unit));
        let fixed = settings.image_size.map(|size| PhaseList(vec![(0.0, size)]));
        Ok(Self {
            steps_per_epoch,
            phase_unit: if settings.boundary == PhaseBoundary::Own {
                unit
            } else {
                steps_per_epoch.map(|steps| steps as f64)
            },
            phases: fixed.or(told.schedule.phases.clone()).or(recipe.and_then(|recipe| recipe.fixed_phases())),
            boundary: settings.boundary,
            last_step: told.schedule.steps.into_iter().chain(by_epochs).min(),
            last_epoch: last_epoch.filter(|_| unit.is_none()),
        })
    }

    /// Gives checkpoints named by epoch their step, if an epoch's length is known.
    pub fn by_step(&self, found: BTreeMap<u64, Found>) -> BTreeMap<u64, Found> {
        let with_step = found.into_iter().map(|(key, found)| {
            let step = found.step.or_else(|| found.epochs?.checked_mul(self.steps_per_epoch?));
            (step.unwrap_or(key), Found { step, ..found })
        });
        with_step.collect()
    }

    pub fn epoch(&self, found: &Found) -> Option<f64> {
        let by_step = found.step.zip(self.steps_per_epoch).map(|(step, steps)| step as f64 / steps as f64);
        by_step.or(found.epochs.map(|epochs| epochs as f64))
    }

    /// Whether both would get one epoch from their names, which shows that they were saved within it.
    pub fn confuses(&self, first: &Found, second: &Found) -> bool {
        self.steps_per_epoch.is_none()
            && first.epochs.is_some()
            && first.epochs == second.epochs
            && first.step != second.step
    }

    /// `None` if no flag gives one.
    pub fn image_size(&self, found: &Found, epoch: f64) -> Option<usize> {
        const FINE: f64 = 1e6;
        let (step, unit) = found.step.zip(self.phase_unit).unwrap_or((step_at(epoch, FINE), FINE));
        Some(self.phases.as_ref()?.in_steps(unit).size_at(step, self.boundary))
    }

    pub fn is_last(&self, found: &Found, epoch: f64) -> bool {
        found.step.zip(self.last_step).is_some_and(|(step, last)| step >= last)
            || self.last_epoch.is_some_and(|last| epoch >= last)
    }

    pub fn small_copies_up_to(&self) -> Option<usize> {
        self.phases.as_ref().filter(|phases| phases.0.len() > 1).map(|phases| phases.0[0].1)
    }

    pub fn describe(&self, saved_size: Option<usize>) -> String {
        let sizes = match (self.phases.as_ref().map(|phases| &phases.0[..]), saved_size) {
            (Some(&[(_, size)]), _) | (None, Some(size)) => format!("{size} pixels"),
            (None, None) => "the model's own size or else 224 pixels".to_owned(),
            (Some(phases), _) => {
                let phases: Vec<_> =
                    phases.iter().map(|(epoch, size)| format!("{}:{size}", format_epoch(*epoch))).collect();
                format!("phases {}{}", phases.join(","), self.boundary.remark())
            }
        };
        self.steps_per_epoch.map_or(sizes.clone(), |steps| format!("{steps} steps an epoch, {sizes}"))
    }
}
