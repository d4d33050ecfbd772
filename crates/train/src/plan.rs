//! Everything that can be checked before a model directory is touched.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::{
    DataRecord, DataSource, Hardware, ImageSize, Recipe, RecipeName, RunConfig, format_epoch,
};
use dawnwatch_core::units::WallTime;
use dawnwatch_data::{ClassList, DataSet, FolderRule, Purpose, Request, SharedImages};
use dawnwatch_models::builtin::{Architecture, Weights};
use dawnwatch_storage::is_url;

use super::memory;
use super::pretrained::Pretrained;
use super::settings::Settings;
use super::state::TrainState;
use crate::compute::Compute;

pub struct Plan {
    pub settings: Settings,
    /// One for each replica in this process.
    pub(super) computes: Vec<Compute>,
    pub(super) images: SharedImages,
    /// `--data_dir_small`.
    pub(super) small_copies: Option<SharedImages>,
    pub(super) classes: Vec<String>,
    /// The configuration of a new run. A resumed run may have another.
    pub(super) config: RunConfig,
    pub(super) began: Instant,
    /// `began`, in Unix seconds.
    pub(super) began_at: WallTime,
    pub(super) pretrained: Option<Pretrained>,
    pub recipe: Recipe,
    pub has_validation: bool,
}

impl Plan {
    /// Starts the run's clock, since loading counts.
    pub fn new(settings: Settings) -> Result<Self> {
        let began = Instant::now();
        let began_at = WallTime::now();
        let threads = settings.hardware.threads.or(settings.ranks.threads());
        let mut computes = Compute::for_replicas(&Hardware { threads, ..settings.hardware }, settings.ranks.gpus)?;

        let data = DataSet::open(&data_request(&settings))?;
        let images = training_images(&data)?;
        ensure!(
            data.classes.len() >= 2,
            "{} has only the class `{}`; training needs two or more. Check --data_dir",
            data.description,
            data.classes.join("")
        );
        let small_copies = open_small_copies(&settings, &data)?;
        let [width, height] = images.typical_dimensions()?;

        let default_recipe = RecipeName::for_images([width, height], data.format.suggests_imagenet());
        let mut recipe = Recipe::named(settings.recipe.unwrap_or(default_recipe));
        // Ranks have to agree, and their CPUs may differ.
        if recipe.allows_bf16 && settings.hardware.dtype.is_none() && !settings.ranks.are_several() {
            computes = computes.into_iter().map(Compute::at_its_fastest).collect();
        }
        let mut pretrained = None;
        if let Some(location) = &settings.init {
            let weights = Pretrained::read(location, settings.init_weight_set, &settings.overrides)?;
            recipe = weights.adapt(recipe);
            pretrained = Some(weights);
        }
        let record = data_record(&settings, &data, &images, width.min(height))?;
        let config = RunConfig::resolve(&recipe, &settings.overrides, record, None)?;
        fit_replicas(&mut computes, &settings, config.batch_size)?;
        if computes[0].is_cpu() {
            memory::check(&config, settings.ranks)?;
        }

        log_data(&data, &settings, images.len());
        if settings.recipe.is_none() {
            let name = recipe.name;
            log::info!("the images are about {width}×{height}, so the recipe is {name} (--recipe picks another)");
        }
        Ok(Self {
            settings,
            computes,
            images,
            small_copies,
            has_validation: data.validation.is_some(),
            classes: data.classes,
            config,
            began,
            began_at,
            pretrained,
            recipe,
        })
    }

    pub fn devices(&self) -> Vec<dawnwatch_models::device::Device> {
        self.computes.iter().map(Compute::without_burn).collect()
    }

    /// The configuration, with sizes and rates laid out as they were for an earlier start.
    pub(super) fn config_continuing(&self, earlier: &RunConfig) -> Result<RunConfig> {
        let data = self.config.data.clone();
        RunConfig::resolve(&self.recipe, &self.settings.overrides, data, Some(earlier))
    }

    pub(super) fn initial_state(&mut self) -> Result<TrainState> {
        const WHITENING_PIXELS: usize = 1 << 19;
        let RunConfig { model, seed, phases, total_steps, preprocessing, .. } = &self.config;
        if let Some(pretrained) = self.pretrained.take() {
            return Ok(TrainState::without_momentum(pretrained.weights(&self.classes, *seed)));
        }
        let mut weights = Weights::initial(Architecture::of(model, self.classes.len()), *seed);
        if weights.needs_whitening() {
            let size = phases.size_of_checkpoint(*total_steps);
            let count = WHITENING_PIXELS.div_ceil(size * size).max(32);
            let sample = self.images.sample(count, preprocessing, ImageSize::square(size))?;
            weights.whiten(&sample, size);
        }
        Ok(TrainState::without_momentum(weights))
    }

    pub(super) fn log_config(&self, config: &RunConfig) {
        let RunConfig { model, recipe, batch_size, total_steps, steps_per_epoch, .. } = config;
        log::info!(
            "{model} ({:.2} M parameters), recipe {recipe}: to epoch {}, {steps_per_epoch} steps each, batch {batch_size}, \
             phases {}, on {}",
            Architecture::of(model, self.classes.len()).parameter_count() as f64 / 1e6,
            format_epoch(config.epoch(*total_steps)),
            config.phases.describe(*total_steps, steps_per_epoch.get()),
            self.computes[0]
        );
        let ranks = self.settings.ranks.job.count;
        let replicas = ranks * self.computes.len();
        if replicas > 1 {
            let in_ranks = if ranks > 1 { format!(" in {ranks} ranks") } else { String::new() };
            log::info!("{replicas} replicas{in_ranks} divide each batch");
        }
        if self.settings.overrides.batch_size.is_none() && *batch_size < self.recipe.batch_size {
            log::info!("the batch is reduced from {} to fit the data", self.recipe.batch_size);
        }
    }
}

fn data_request(settings: &Settings) -> Request<'_> {
    Request {
        source: &settings.source,
        folder_rule: FolderRule::default(),
        purpose: Purpose::Training,
        classes: settings.classes.as_ref(),
        may_split_labels: false,
        class_count: settings.class_count,
        val_split: settings.val_split,
        seed: settings.overrides.seed,
        memory_bytes: settings.cache_bytes,
    }
}

fn training_images(data: &DataSet) -> Result<SharedImages> {
    data.train.clone().with_context(|| {
        format!("{} has only validation images; give --data_dir a data set with a training part", data.description)
    })
}

fn open_small_copies(settings: &Settings, full: &DataSet) -> Result<Option<SharedImages>> {
    let Some(path) = &settings.small_copies else { return Ok(None) };
    let classes = ClassList { names: full.classes.clone(), origin: full.description.clone() };
    let source = DataSource::Path(path.clone());
    let request = Request { source: &source, classes: Some(&classes), ..data_request(settings) };
    let small = DataSet::open(&request).and_then(|data| training_images(&data)).context("--data_dir_small")?;
    let expected = training_images(full)?.len();
    ensure!(
        small.len() == expected,
        "--data_dir_small has {} training images and --data_dir has {expected}; it must hold a copy of each",
        small.len()
    );
    Ok(Some(small))
}

/// What `run.json` says of the data.
fn data_record(settings: &Settings, data: &DataSet, images: &SharedImages, image_size: usize) -> Result<DataRecord> {
    let source = match &settings.source {
        DataSource::Path(path) => DataSource::Path(absolute(path)?),
        other => other.clone(),
    };
    Ok(DataRecord {
        source,
        small_copies: settings.small_copies.as_deref().map(absolute).transpose()?,
        val_split: data.val_split,
        classes: data.classes.len(),
        train_images: images.len(),
        image_size,
        fingerprint: images.quick_fingerprint()?,
    })
}

/// Recorded paths must work from the evaluator's directory too.
fn absolute(path: &Path) -> Result<PathBuf> {
    if is_url(path) {
        return Ok(path.to_owned());
    }
    let absolute = std::path::absolute(path).with_context(|| format!("cannot use the path {}", path.display()))?;
    ensure!(absolute.to_str().is_some(), "the path {} is not valid Unicode; rename it", absolute.display());
    Ok(absolute)
}

/// Batch norm needs two images on each replica. Unless a flag gave their number, surplus devices are left idle.
fn fit_replicas(computes: &mut Vec<Compute>, settings: &Settings, batch_size: usize) -> Result<()> {
    let ranks = settings.ranks.job.count;
    if settings.hardware.gpus.is_none() && settings.hardware.cpu_replicas.is_none() {
        computes.truncate((batch_size / 2 / ranks).max(1));
    }
    let replicas = ranks * computes.len();
    ensure!(
        batch_size >= 2 * replicas,
        "a batch of {batch_size} cannot give each of {replicas} replicas two images; raise --train_batch_size to {}, or \
         use fewer ranks or devices",
        2 * replicas
    );
    Ok(())
}

fn log_data(data: &DataSet, settings: &Settings, train_images: usize) {
    let validation_images = data.validation.as_ref().map_or(0, |images| images.len());
    log::info!(
        "{}: {train_images} training and {validation_images} validation images, {} classes",
        data.description,
        data.classes.len()
    );
    if let Some(stated) = settings.train_images.filter(|&stated| stated != train_images) {
        log::warn!("--num_train_images {stated} is unused: an epoch is the {train_images} images that are there");
    }
    if validation_images == 0 {
        log::warn!("with no validation images, the evaluator will need a --data_dir of its own");
    } else if let Some(share) = data.val_split {
        log::info!("{share} of each class is held out for validation (--val_split)");
    } else if settings.val_split.is_some() {
        log::warn!("--val_split is unused: the data has its own validation set");
    }
}
