//! From flags to what the trainer and the evaluator are told.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use dawnwatch_storage::is_url;

use super::flags::{Flags, Machine, Watch};
use super::output_flags::Goal;
use super::{Usage, terminal};
use crate::checkpoint::{Location, hub};
use crate::config::{
    DataSource, DeviceChoice, Family, Hardware, Lacks, Noise, Overrides, PhaseList, RecipeName, Strategy,
};
use crate::data::{ClassList, remote};
use crate::report::Question;
use crate::run::backlog::Policy;
use crate::train::ranks::Ranks;
use crate::train::{Retention, SaveEvery};
use crate::{eval, train};

/// An epoch's order has to fit in memory.
const MAX_NOISE_IMAGES: usize = 20_000_000;

/// A benchmark is skipped for want of a network, but not for a wrong name or a bad file.
fn unavailable(error: anyhow::Error) -> anyhow::Error {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Timeout};

    match error.downcast_ref() {
        Some(ConnectProxyFailed(_) | ConnectionFailed | HostNotFound | Io(_) | Timeout(_)) => {
            Lacks(format!("{error:#}")).into()
        }
        _ => error,
    }
}

impl Flags {
    pub(super) fn recipe(&self) -> Option<RecipeName> {
        self.schedule.recipe.or(self.schedule.use_fast_lr.then_some(RecipeName::ImagenetResnet50Fast))
    }

    /// The recipe's kind of data, unless flags say how many images or classes.
    fn noise(&self, classes: Option<&ClassList>) -> DataSource {
        let is_large = self.schedule.model.is_some_and(|model| model.family() == Family::ImageNet);
        let usual = self.recipe().unwrap_or(if is_large { RecipeName::Photos } else { RecipeName::Small }).noise();
        DataSource::Noise(Noise {
            images: self.schedule.num_train_images.unwrap_or(usual.images).min(MAX_NOISE_IMAGES),
            classes: self.data.num_label_classes.or(classes.map(|list| list.names.len())).unwrap_or(usual.classes),
            ..usual
        })
    }

    /// Downloads `--dataset` if need be.
    fn source(&self) -> Result<Option<DataSource>> {
        let fetch = |data| {
            crate::data::download::PublicData::fetch(
                data,
                self.data.dataset_mirror.as_deref(),
                &terminal::show_download,
            )
        };
        Ok(self
            .data
            .dataset
            .map(fetch)
            .transpose()
            .map_err(unavailable)?
            .or_else(|| self.data.data_dir.clone())
            .map(DataSource::Path))
    }

    pub(super) fn question(&self) -> Question {
        let Goal { target, best_metric, cost_per_hour } = self.goal;
        Question { target, best_metric, cost_per_hour }
    }

    fn classes(&self) -> Result<Option<ClassList>> {
        self.data.classes.as_deref().map(ClassList::read).transpose()
    }

    pub(super) fn hardware(&self) -> Result<Hardware> {
        let Machine { device, num_gpus: gpus, cpu_replicas, distribution_strategy: strategy, threads, kernels, dtype } =
            self.machine;
        let is_on_a_gpu = gpus > Some(0) || matches!(device, DeviceChoice::Wgpu | DeviceChoice::Cuda);
        let is_on_the_cpu = gpus == Some(0) || device == DeviceChoice::Cpu || cpu_replicas.is_some();
        ensure!(
            !(is_on_a_gpu && is_on_the_cpu),
            Usage("--device, --num_gpus and --cpu_replicas ask for both the CPU and a GPU; leave one out".into())
        );
        ensure!(
            strategy != Strategy::Off || gpus.max(cpu_replicas) <= Some(1),
            Usage(
                "--distribution_strategy off is one device; leave it out, or lower --num_gpus or --cpu_replicas".into()
            )
        );
        let (is_meant_for_tpus, is_exact) = (self.tpu_script.is_used, self.benchmark.for_benchmark.is_some());
        Ok(Hardware { device, threads, kernels, dtype, is_meant_for_tpus, gpus, cpu_replicas, strategy, is_exact })
    }

    fn overrides(&self) -> Overrides {
        let Self { schedule, training, .. } = self;
        Overrides {
            model: schedule.model,
            phases: schedule.phases.clone().or(self.data.image_size.map(|size| PhaseList(vec![(0.0, size)]))),
            epochs: schedule.train_epochs,
            steps: schedule.train_steps.map(|steps| steps as u64),
            batch_size: schedule.train_batch_size,
            seed: training.seed,
            base_learning_rate: training.base_learning_rate,
            rate_schedule: training.lr_schedule.clone(),
            optimizer: training.optimizer,
            momentum: training.momentum,
            nesterov: (training.nesterov || training.nonesterov).then_some(training.nesterov),
            weight_decay: training.weight_decay,
            label_smoothing: training.label_smoothing,
            batch_norm_decay: training.batch_norm_decay,
            augmentation: training.augmentation,
            is_sample: self.benchmark.for_benchmark.is_some() && schedule.train_steps.is_some(),
        }
    }
}

/// Downloads `hf:` models if need be.
pub fn locate(checkpoint: &Path) -> Result<Location> {
    match checkpoint.to_str().and_then(|text| text.strip_prefix("hf:")) {
        Some(reference) => Location::find(&hub::fetch(reference, &terminal::show_download).map_err(unavailable)?),
        None => Location::find(checkpoint),
    }
}

pub fn for_training(flags: &Flags, ranks: Ranks) -> Result<train::Settings> {
    let classes = flags.classes()?;
    let is_noise = flags.training.use_synthetic_data;
    if is_noise && (flags.data.data_dir.is_some() || flags.data.dataset.is_some()) {
        log::warn!("--use_synthetic_data trains on noise, so the data that is named is not read");
    }
    let source = if is_noise { Some(flags.noise(classes.as_ref())) } else { flags.source()? };
    let (source, recipe) = match (source, flags.recipe()) {
        (Some(source), recipe) => (source, recipe),
        (None, None | Some(RecipeName::Demo)) => {
            log::info!("there is no --data_dir, so this is the demo, on synthetic images");
            (DataSource::Synthetic, Some(RecipeName::Demo))
        }
        (None, Some(recipe)) => bail!(Usage(format!(
            "the recipe {recipe} needs images; give --data_dir, --dataset or --use_synthetic_data"
        ))),
    };
    let small_copies = flags.data.data_dir_small.clone().filter(|_| !is_noise);
    // Now, because the run's clock leaves downloads out.
    for path in [if let DataSource::Path(path) = &source { Some(path) } else { None }, small_copies.as_ref()]
        .into_iter()
        .flatten()
    {
        remote::local(path, true, &terminal::show_progress)?;
    }
    let checkpoints = &flags.checkpoints;
    Ok(train::Settings {
        source,
        small_copies,
        classes,
        class_count: flags.data.num_label_classes,
        val_split: flags.training.val_split,
        recipe,
        overrides: flags.overrides(),
        init: flags
            .training
            .init_checkpoint
            .as_deref()
            .map(locate)
            .transpose()?
            .map(|location| (location, flags.run.weights)),
        train_images: flags.schedule.num_train_images,
        hardware: flags.hardware()?,
        ranks,
        cache_bytes: flags.data.cache_mb << 20,
        log_steps: flags.training.log_steps as u64,
        save_every: match (checkpoints.save_checkpoints_steps, checkpoints.save_checkpoints_secs) {
            (Some(steps), _) => SaveEvery::Steps(steps as u64),
            (_, Some(seconds)) => SaveEvery::Seconds(seconds),
            _ => SaveEvery::Epoch,
        },
        retention: Retention {
            keep: checkpoints.keep_checkpoint_max.filter(|&keep| keep > 0),
            prune_unscored: checkpoints.prune_unscored,
        },
    })
}

pub fn for_evaluation(flags: &Flags, descriptive_flags: Vec<String>) -> Result<eval::Settings> {
    let Flags { evaluation, watching, foreign, .. } = flags;
    let told = eval::Told {
        flags: descriptive_flags,
        pattern: foreign.checkpoint_pattern.clone(),
        weight_set: flags.run.weights,
        recipe: flags.recipe(),
        schedule: flags.overrides(),
        steps_per_epoch: foreign.steps_per_epoch.map(|steps| steps as u64),
        train_images: flags.schedule.num_train_images.map(|images| images as u64),
        class_count: flags.data.num_label_classes,
        start_time: foreign.start_time,
        interpolation: foreign.interpolation,
        crop_pct: foreign.crop_pct,
        mean: foreign.mean,
        std: foreign.std,
        ignore_saved_preprocessing: foreign.ignore_saved_preprocessing,
    };
    Ok(eval::Settings {
        classes: flags.classes()?,
        source: flags.source()?,
        small_copies: flags.data.data_dir_small.clone(),
        image_size: flags.data.image_size,
        boundary: evaluation.phase_boundary,
        tta: evaluation.tta.unwrap_or_default(),
        told,
        command: foreign.eval_command.clone(),
        command_timeout_secs: foreign.eval_command_timeout,
        skip_bad_images: evaluation.skip_bad_images,
        batch_size: evaluation.eval_batch_size,
        batches: evaluation.eval_steps,
        cache_bytes: flags.data.cache_mb << 20,
        hardware: flags.hardware()?,
        evaluation: evaluation.eval_name.clone().unwrap_or_default(),
        clock: evaluation.clock,
        save_predictions: evaluation.save_predictions,
        slices: evaluation.slices.clone(),
        question: flags.question(),
        stop_at_target: evaluation.stop_at_target,
        keeps_exports: !evaluation.skip_export,
        policy: Policy {
            settle_secs: watching.settle_secs,
            latest_only: watching.latest_only || watching.throttle_secs > 0.0,
            throttle_secs: watching.throttle_secs,
        },
        once: watching.once,
        shared: watching.shared.then_some(watching.claim_secs),
        supervised: watching.supervised,
        start_delay_secs: watching.start_delay_secs,
        timeout_secs: watching.eval_timeout,
        poll_secs: watching.poll_interval,
        notify_path: flags.run.model_dir.clone().filter(|path| watching.watch == Watch::Notify && !is_url(path)),
    })
}
