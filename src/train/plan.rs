//! Everything that can be checked before a model directory is touched.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dawnwatch_storage::is_url;

use super::learner::State;
use super::pretrained::Pretrained;
use super::{Retention, Settings, memory};
use crate::compute::Compute;
use crate::config::{DataRecord, DataSource, Hardware, Recipe, RecipeName, RunConfig, format_epoch};
use crate::data::{ClassList, DataSet, Format, Purpose, Request, SharedImages};
use crate::model::{Architecture, Weights};
use crate::run::clock;

pub struct Plan {
    pub(super) settings: Settings,
    /// One for each replica in this process.
    pub(super) computes: Vec<Compute>,
    /// The training images, and their small copies.
    pub(super) images: (SharedImages, Option<SharedImages>),
    pub(super) classes: Vec<String>,
    /// As it would be in an empty directory.
    pub(super) config: RunConfig,
    pub(super) began: Instant,
    /// `began`, in Unix seconds.
    pub(super) began_at: f64,
    pub(super) pretrained: Option<Pretrained>,
    recipe: Recipe,
    has_validation: bool,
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

fn training_images(data: &DataSet) -> Result<SharedImages> {
    data.train.clone().with_context(|| {
        format!("{} has only validation images; give --data_dir a data set with a training part", data.description)
    })
}

fn small_copies(path: &Path, request: &Request, full: &DataSet) -> Result<SharedImages> {
    let classes = ClassList { names: full.classes.clone(), origin: full.description.clone() };
    let source = DataSource::Path(path.to_owned());
    let request = Request { source: &source, classes: Some(&classes), ..request.clone() };
    let small = DataSet::open(&request).and_then(|data| training_images(&data)).context("--data_dir_small")?;
    let wanted = training_images(full)?.len();
    ensure!(
        small.len() == wanted,
        "--data_dir_small has {} training images and --data_dir has {wanted}; it must hold a copy of each",
        small.len()
    );
    Ok(small)
}

/// Batch norm needs two images. Devices that nobody asked for by number are left idle if need be.
fn fit_replicas(computes: &mut Vec<Compute>, settings: &Settings, batch_size: usize) -> Result<()> {
    let ranks = settings.ranks.job.count;
    if settings.hardware.gpus.or(settings.hardware.cpu_replicas).is_none() {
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

impl Plan {
    /// Starts the run's clock, since loading counts.
    pub fn new(settings: Settings) -> Result<Self> {
        let (began, began_at) = (Instant::now(), clock::now());
        let hardware =
            Hardware { threads: settings.hardware.threads.or(settings.ranks.threads()), ..settings.hardware };
        let mut computes = Compute::for_replicas(&hardware, settings.ranks.host)?;
        let request = Request {
            source: &settings.source,
            purpose: Purpose::Training,
            classes: settings.classes.as_ref(),
            class_count: settings.class_count,
            val_split: settings.val_split,
            seed: settings.overrides.seed,
            memory_bytes: settings.cache_bytes,
        };
        let data = DataSet::open(&request)?;
        let train = training_images(&data)?;
        ensure!(
            data.classes.len() >= 2,
            "{} has only the class `{}`; training needs two or more, each in its own folder. Check --data_dir",
            data.description,
            data.classes.join("")
        );
        let small = settings.small_copies.as_ref().map(|path| small_copies(path, &request, &data)).transpose()?;
        let [width, height] = train.typical_dimensions()?;
        let mut recipe = Recipe::named(
            settings.recipe.unwrap_or(RecipeName::for_images([width, height], data.format == Format::Records)),
        );
        let read = |(location, wanted): &(_, _)| Pretrained::read(location, *wanted, &settings.overrides);
        let pretrained = settings.init.as_ref().map(read).transpose()?;
        if let Some(pretrained) = &pretrained {
            recipe = pretrained.adapt(recipe);
        }
        let record = DataRecord {
            source: match &settings.source {
                DataSource::Path(path) => DataSource::Path(absolute(path)?),
                other => other.clone(),
            },
            small_copies: settings.small_copies.as_deref().map(absolute).transpose()?,
            val_split: data.val_split,
            classes: data.classes.len(),
            train_images: train.len(),
            image_size: width.min(height),
            fingerprint: train.fingerprint(false)?,
        };
        let config = RunConfig::resolve(&recipe, &settings.overrides, record, None)?;
        fit_replicas(&mut computes, &settings, config.batch_size)?;
        if computes[0].is_cpu() {
            memory::check(&config, settings.ranks)?;
        }

        log_data(&data, &settings, train.len());
        if settings.recipe.is_none() {
            log::info!(
                "the images are about {width}×{height}, so the recipe is {} (--recipe picks another)",
                recipe.name
            );
        }
        let (images, has_validation) = ((train, small), data.validation.is_some());
        Ok(Self {
            settings,
            computes,
            images,
            classes: data.classes,
            config,
            began,
            began_at,
            pretrained,
            recipe,
            has_validation,
        })
    }

    pub fn recipe(&self) -> RecipeName {
        self.recipe.name
    }

    pub fn retention(&self) -> Retention {
        self.settings.retention
    }

    pub fn computes(&self) -> &[Compute] {
        &self.computes
    }

    pub fn has_validation(&self) -> bool {
        self.has_validation
    }

    /// The configuration, with sizes and rates laid out as they were for an earlier start.
    pub(super) fn continuing(&self, earlier: &RunConfig) -> Result<RunConfig> {
        let data = self.config.data.clone();
        RunConfig::resolve(&self.recipe, &self.settings.overrides, data, Some(earlier.planned_steps))
    }

    pub(super) fn initial_state(&mut self) -> Result<State> {
        const WHITENING_PIXELS: usize = 1 << 19;
        let RunConfig { model, seed, phases, total_steps, preprocessing, .. } = &self.config;
        if let Some(pretrained) = self.pretrained.take() {
            return Ok(State::at_rest(pretrained.weights(&self.classes, *seed)));
        }
        let mut weights = Weights::initial(Architecture::of(model, self.classes.len()), *seed);
        if weights.needs_whitening() {
            let size = phases.size_of_checkpoint(*total_steps);
            weights.whiten(
                &self.images.0.sample(WHITENING_PIXELS.div_ceil(size * size).max(32), preprocessing, size)?,
                size,
            );
        }
        Ok(State::at_rest(weights))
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
        let (ranks, here) = (self.settings.ranks.job.count, self.computes.len());
        if ranks * here > 1 {
            let among = if ranks > 1 { format!(" in {ranks} ranks") } else { String::new() };
            log::info!("{} replicas{among} divide each batch", ranks * here);
        }
        if self.settings.overrides.batch_size.is_none() && *batch_size < self.recipe.batch_size {
            log::info!("the batch is reduced from {} to fit the data", self.recipe.batch_size);
        }
    }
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
    match data.val_split {
        _ if validation_images == 0 => {
            log::warn!("with no validation images, the evaluator will need a --data_dir of its own")
        }
        Some(share) => log::info!("there is no validation set, so {share} of each class is held out (--val_split)"),
        None if settings.val_split.is_some() => {
            log::warn!("--val_split is unused: the data has its own validation set")
        }
        None => {}
    }
}
