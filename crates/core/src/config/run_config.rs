//! Everything that decides what a run computes, resolved from a recipe, the flags and the data.

use std::num::NonZeroU64;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::choice::name_of;
use super::data_source::DataRecord;
use super::epochs::{format_epoch, step_at};
use super::layout::ModelSpec;
use super::model_name::ModelName;
use super::phases::{PhaseList, Phases};
use super::preprocessing::{Augmentation, Preprocessing, Tta};
use super::rate::{LearningRate, RateSchedule};
use super::recipe::{Optimizer, Recipe};
use crate::units::Step;

/// What the flags change in a recipe.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub model: Option<ModelName>,
    pub phases: Option<PhaseList>,
    pub epochs: Option<f64>,
    pub steps: Option<Step>,
    pub batch_size: Option<usize>,
    pub seed: u64,
    pub base_learning_rate: Option<f64>,
    pub rate_schedule: Option<RateSchedule>,
    pub optimizer: Option<Optimizer>,
    pub momentum: Option<f64>,
    pub nesterov: Option<bool>,
    pub weight_decay: Option<f64>,
    pub label_smoothing: Option<f64>,
    pub batch_norm_decay: Option<f64>,
    pub augmentation: Option<Augmentation>,
    /// Whether the run is only the start of a longer one, whose later phases it need not reach.
    pub is_sample: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunConfig {
    pub recipe: String,
    pub model: ModelSpec,
    /// What identifies `--init_checkpoint`.
    pub init: Option<String>,
    pub data: DataRecord,
    pub seed: u64,
    pub batch_size: usize,
    pub steps_per_epoch: NonZeroU64,
    /// The length that phases and rates were laid out for; extending a run leaves it alone.
    pub planned_steps: Step,
    pub total_steps: Step,
    pub phases: Phases,
    pub learning_rate: LearningRate,
    pub optimizer: Optimizer,
    pub momentum: f64,
    pub nesterov: bool,
    pub weight_decay: f64,
    pub label_smoothing: f64,
    pub batch_norm_decay: f64,
    pub augmentation: Augmentation,
    pub preprocessing: Preprocessing,
    /// How the run is scored, unless `--tta` says otherwise.
    #[serde(default, skip_serializing_if = "Tta::is_none")]
    pub tta: Tta,
}

/// Whether this is a fine-tuning whose rate is left to us.
fn takes_relative_rate(recipe: &Recipe, flags: &Overrides, earlier: Option<&RunConfig>) -> bool {
    let is_chosen = flags.base_learning_rate.is_some() || flags.rate_schedule.is_some() || flags.optimizer.is_some();
    // A run goes on with the optimiser that it began with.
    let began_plainly = earlier.is_some_and(|earlier| earlier.optimizer == Optimizer::Sgd);
    recipe.init.is_some() && recipe.optimizer == Optimizer::Sgd && !is_chosen && !began_plainly
}

fn batch_size(recipe: &Recipe, requested: Option<usize>, images: usize) -> Result<usize> {
    ensure!(images >= 2, "the data has {images} training image; training needs at least 2");
    match requested {
        Some(batch) if batch > images => {
            bail!("--train_batch_size {batch} is more than the {images} training images; lower it, or leave it out")
        }
        Some(batch) => Ok(batch),
        None if recipe.batch_size > images => Ok((1 << (images / 2).ilog2()).max(2)),
        None => Ok(recipe.batch_size),
    }
}

impl RunConfig {
    /// `earlier` is the run being continued, if any.
    pub fn resolve(recipe: &Recipe, flags: &Overrides, data: DataRecord, earlier: Option<&Self>) -> Result<Self> {
        let relative = takes_relative_rate(recipe, flags, earlier).then(|| recipe.clone().with_relative_rate());
        let recipe = relative.as_ref().unwrap_or(recipe);
        let batch_size = batch_size(recipe, flags.batch_size, data.train_images)?;
        let steps_per_epoch = NonZeroU64::try_from((data.train_images / batch_size) as u64)?;
        let per_epoch = steps_per_epoch.get() as f64;
        let by_epochs = step_at(flags.epochs.unwrap_or(recipe.epochs), per_epoch);
        let total_steps = match flags.steps {
            Some(steps) if flags.epochs.is_some() || recipe.steps_only_cap => steps.min(by_epochs),
            Some(steps) => steps,
            None => by_epochs,
        };
        ensure!(
            total_steps > Step(0),
            "--train_epochs is less than one step ({steps_per_epoch} make an epoch); raise it"
        );
        let planned_steps = earlier.map_or(total_steps, |earlier| earlier.planned_steps);
        let planned_epochs = planned_steps.0 as f64 / per_epoch;

        let phases_must_begin_by = if flags.is_sample { Step::MAX } else { total_steps };
        let phases = match &flags.phases {
            Some(list) => checked_phases(list, per_epoch, phases_must_begin_by)?,
            None => recipe.phases(planned_epochs, data.image_size).in_steps(per_epoch),
        };
        let base_rate = flags.base_learning_rate.unwrap_or(recipe.base_learning_rate);
        let peak = base_rate * batch_size as f64 / recipe.reference_batch as f64;
        let schedule = flags.rate_schedule.clone().unwrap_or_else(|| recipe.rate_schedule(planned_epochs));
        let model = match flags.model {
            // Weights to start from bring their own network.
            Some(name) if recipe.init.is_none() => ModelSpec::Named(name),
            _ => recipe.model.clone(),
        };
        Ok(Self {
            recipe: recipe.name.to_string(),
            model,
            init: recipe.init.clone(),
            data,
            seed: flags.seed,
            batch_size,
            steps_per_epoch,
            planned_steps,
            total_steps,
            phases,
            learning_rate: schedule.in_steps(peak, per_epoch, planned_steps.0),
            optimizer: flags.optimizer.unwrap_or(recipe.optimizer),
            momentum: flags.momentum.unwrap_or(recipe.momentum),
            nesterov: flags.nesterov.unwrap_or(recipe.nesterov),
            weight_decay: flags.weight_decay.unwrap_or(recipe.weight_decay),
            label_smoothing: flags.label_smoothing.unwrap_or(recipe.label_smoothing),
            batch_norm_decay: flags.batch_norm_decay.unwrap_or(recipe.batch_norm_decay),
            augmentation: flags.augmentation.unwrap_or(recipe.augmentation),
            preprocessing: recipe.preprocessing,
            tta: recipe.tta,
        })
    }

    pub fn epoch(&self, step: Step) -> f64 {
        step.0 as f64 / self.steps_per_epoch.get() as f64
    }

    /// What keeps `new` from continuing this run after `steps_taken`, one difference a line.
    pub fn differences(&self, new: &Self, steps_taken: Step) -> Vec<String> {
        let mut differences = Vec::new();
        for ((name, old), (_, new)) in self.settings(steps_taken).into_iter().zip(new.settings(steps_taken)) {
            if old != new {
                differences.push(format!("{name}: was {old}, now {new}"));
            }
        }
        if let Some(step) =
            (0..steps_taken.0).map(Step).find(|&step| self.learning_rate.after(step) != new.learning_rate.after(step))
        {
            let old = self.learning_rate.after(step) as f32;
            let new = new.learning_rate.after(step) as f32;
            differences.push(format!(
                "the learning rate at step {step} (--base_learning_rate, --lr_schedule): was {old}, now {new}"
            ));
        }
        differences
    }

    /// What must stay the same when a run continues, by name and value.
    fn settings(&self, steps_taken: Step) -> [(&'static str, String); 18] {
        let DataRecord { train_images, fingerprint, val_split, classes, .. } = &self.data;
        [
            ("--model", self.model.to_string()),
            ("--init_checkpoint", self.init.clone().unwrap_or("not given".into())),
            ("the training data (--data_dir)", format!("{train_images} images with fingerprint {fingerprint}")),
            ("the number of classes", classes.to_string()),
            ("--data_dir_small", if self.data.small_copies.is_some() { "given" } else { "not given" }.into()),
            ("--val_split", val_split.map_or("unused".into(), |share| share.to_string())),
            ("--seed", self.seed.to_string()),
            ("--train_batch_size", self.batch_size.to_string()),
            ("--phases so far", self.phases.describe(steps_taken, self.steps_per_epoch.get())),
            ("--optimizer", name_of(&self.optimizer)),
            ("--momentum", self.momentum.to_string()),
            ("--nesterov", self.nesterov.to_string()),
            ("--weight_decay", self.weight_decay.to_string()),
            ("--label_smoothing", self.label_smoothing.to_string()),
            ("--batch_norm_decay", self.batch_norm_decay.to_string()),
            ("--augmentation", format!("{:?}", self.augmentation)),
            ("the preprocessing (--recipe)", self.preprocessing.to_string()),
            ("the test-time augmentation (--recipe)", name_of(&self.tta)),
        ]
    }
}

fn checked_phases(list: &PhaseList, steps_per_epoch: f64, total_steps: Step) -> Result<Phases> {
    let phases = list.in_steps(steps_per_epoch);
    ensure!(
        phases.within(Step::MAX).len() == list.0.len(),
        "--phases: a phase is shorter than one step ({steps_per_epoch} make an epoch); move its epochs apart"
    );
    if let Some((epoch, size)) = list.0.get(phases.within(total_steps).len()) {
        bail!(
            "--phases: the phase {epoch}:{size} would never begin, because the run ends at epoch {}; \
             begin it earlier or raise --train_epochs",
            format_epoch(total_steps.0 as f64 / steps_per_epoch)
        );
    }
    Ok(phases)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{DataSource, RecipeName};

    fn resolve(name: RecipeName, images: usize, flags: Overrides, earlier: Option<&RunConfig>) -> RunConfig {
        RunConfig::resolve(&Recipe::named(name), &flags, data(images), earlier).unwrap()
    }

    fn data(images: usize) -> DataRecord {
        DataRecord {
            source: DataSource::Synthetic,
            small_copies: None,
            val_split: None,
            classes: 10,
            train_images: images,
            image_size: 32,
            fingerprint: String::new(),
        }
    }

    #[test]
    fn imagenet_recipes_have_the_published_lengths_and_rates() {
        let standard = resolve(RecipeName::ImagenetResnet50, 1_281_167, Overrides::default(), None);
        assert_eq!((standard.steps_per_epoch.get(), standard.total_steps), (1251, Step(112_590)));
        let rates = [5, 29, 30, 60, 80].map(|epoch| standard.learning_rate.after(Step(epoch * 1251)) as f32);
        assert_eq!(rates, [0.4, 0.4, 0.04, 0.004, 0.0004]);

        let flags = Overrides { steps: Some(Step(112_590)), ..Overrides::default() };
        let fast = resolve(RecipeName::ImagenetResnet50Fast, 1_281_167, flags, None);
        assert_eq!(fast.total_steps, Step(50 * 1251));
        assert_eq!(fast.phases.describe(fast.total_steps, 1251), "0:128,18:224,41:288");
    }

    #[test]
    fn only_a_new_fine_tuning_without_a_rate_is_relative() {
        let small = Recipe::named(RecipeName::Small);
        let recipe = small.clone().for_fine_tuning(small.model, "weights".into(), &small.preprocessing, None);
        let resolve = |flags, earlier| RunConfig::resolve(&recipe, &flags, data(1280), earlier).unwrap();
        let new = resolve(Overrides::default(), None);
        assert_eq!(new.optimizer, Optimizer::RelativeSgd);
        assert_eq!(resolve(Overrides::default(), Some(&new)), new);
        let with_rate = resolve(Overrides { base_learning_rate: Some(0.1), ..Overrides::default() }, None);
        assert_eq!(with_rate.optimizer, Optimizer::Sgd);
        let old = resolve(Overrides { optimizer: Some(Optimizer::Sgd), ..Overrides::default() }, None);
        assert_eq!((old.momentum, old.learning_rate.after(Step(100)) as f32), (0.9, 0.01));
        assert_eq!(resolve(Overrides::default(), Some(&old)), old);
    }

    #[test]
    fn a_default_batch_shrinks_to_fit() {
        let batch = |images| resolve(RecipeName::Small, images, Overrides::default(), None).batch_size;
        assert_eq!([2, 3, 27, 127, 128].map(batch), [2, 2, 8, 32, 128]);
    }

    #[test]
    fn an_extension_keeps_the_schedule_and_only_the_past_must_agree() {
        let epochs = |epochs| Overrides { epochs: Some(epochs), ..Overrides::default() };
        let first = resolve(RecipeName::Small, 1280, epochs(6.0), None);
        let longer = resolve(RecipeName::Small, 1280, epochs(9.0), Some(&first));
        assert_eq!(first.differences(&longer, Step(60)), Vec::<String>::new());
        assert_eq!(longer.learning_rate.after(Step(89)), first.learning_rate.after(Step(59)));

        let flags = Overrides { phases: Some(PhaseList(vec![(0.0, 16), (2.0, 24), (4.0, 28)])), ..epochs(6.0) };
        let other = resolve(RecipeName::Small, 1280, flags, Some(&first));
        assert!(first.differences(&other, Step(40)).is_empty());
        assert_eq!(first.differences(&other, Step(41)), ["--phases so far: was 0:16,2:24,4:32, now 0:16,2:24,4:28"]);
    }
}
