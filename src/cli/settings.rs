//! From a mode's arguments to the trainer's and the evaluator's settings.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use dawnwatch_core::config::{
    DataSource, DeviceChoice, Family, FloatType, Hardware, ImageSize, Noise, Overrides, PhaseList, RecipeName,
    Strategy, Unsupported,
};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::{ClassList, DEFAULT_VAL_SPLIT, remote, snapshot};
use dawnwatch_eval as eval;
use dawnwatch_eval::backlog::Policy;
use dawnwatch_metrics::Metric;
use dawnwatch_models::checkpoint::{Location, hub};
use dawnwatch_runs::flags::{DataSettings, Flags, PreprocessingFlags, Purpose, ScheduleFlags};
use dawnwatch_train as train;
use dawnwatch_train::ranks::Ranks;
use dawnwatch_train::{Retention, SaveEvery};

use super::flags::{DataFlags, ModelFlags, ReplicaFlags, RunFlags, SaveIntervalFlags, Watch};
use super::modes::{EvalArgs, TrainArgs};
use super::status::Usage;
use super::terminal;

/// An epoch's order has to fit in memory.
const MAX_NOISE_IMAGES: usize = 20_000_000;

pub fn for_training(args: &TrainArgs, best_metric: Option<Metric>, ranks: Ranks) -> Result<train::Settings> {
    let TrainArgs { model, run, training, .. } = args;
    let overrides = training_overrides(args)?;
    let classes = read_classes(model)?;
    let source = training_source(args, classes.as_ref())?;
    let recipe = if source == DataSource::Synthetic { Some(RecipeName::Demo) } else { run.schedule.recipe() };
    let small_copies = if training.use_synthetic_data { None } else { run.data_dir_small.clone() };

    // Data in a bucket is copied before the run starts, because the run's clock leaves downloads out.
    let with_training = true;
    if let DataSource::Path(path) = &source {
        remote::local(path, with_training, &terminal::show_progress)?;
    }
    if let Some(path) = &small_copies {
        remote::local(path, with_training, &terminal::show_progress)?;
    }
    let init = training.init_checkpoint.as_deref().map(locate).transpose()?;
    Ok(train::Settings {
        source,
        small_copies,
        classes,
        class_count: run.num_label_classes,
        val_split: training.val_split.or_else(|| default_split_of_earlier_start(args)),
        recipe,
        overrides,
        init,
        init_weight_set: model.weights,
        train_images: run.schedule.num_train_images,
        hardware: hardware(model, run, &training.replicas, args.child.is_in_a_benchmark())?,
        ranks,
        cache_bytes: run.cache_bytes(),
        log_steps: training.log_steps as u64,
        save_every: save_every(&training.saving),
        retention: Retention {
            keep: training.keep_checkpoint_max.filter(|&keep| keep > 0),
            prune_unscored: training.prune_unscored,
            best_metric,
        },
    })
}

/// A run that held images out goes on doing so, even if its data has gained labels for validation since.
fn default_split_of_earlier_start(args: &TrainArgs) -> Option<f64> {
    let storage = dawnwatch_storage::open(args.model_dir.path()?).ok()?;
    RunFile::read(&*storage).ok()??.config.data.val_split.filter(|&share| share == DEFAULT_VAL_SPLIT)
}

pub fn for_evaluation(args: &EvalArgs, superseded_by_run_json: Vec<String>) -> Result<eval::Settings> {
    let evaluation = &args.evaluation;
    let watching = &evaluation.watching;
    Ok(eval::Settings {
        run: run_flags(args, superseded_by_run_json)?,
        scoring: scoring_settings(args),
        hardware: evaluator_hardware(args)?,
        leaves_gpus_alone: leaves_gpus_alone(args),
        outputs: eval::OutputSettings {
            names: evaluation.name.evaluation(),
            clock: evaluation.clock.kind,
            criteria: evaluation.goal.criteria(),
            stop_at_target: evaluation.stop_at_target,
            stop_dead_runs: evaluation.stop_dead_runs,
            averages: evaluation.average,
            write_exports: !evaluation.scoring.skip_export,
            trackers: eval::TrackerSettings {
                kinds: evaluation.tracker.kinds.iter().copied().collect(),
                python: args.network.python(),
                sources: crate::python_sources::TRACKER,
            },
        },
        watch: eval::WatchSettings {
            once: watching.once,
            started_by_trainer: args.child.supervised,
            start_delay: Duration::from_secs_f64(watching.start_delay_secs),
            idle_timeout: watching.eval_timeout.map(Duration::from_secs_f64),
            poll_interval: watching.poll_interval.map(Duration::from_secs_f64),
            takes_notifications: watching.watch == Watch::Notify,
        },
        backlog: Policy {
            settle_time: Duration::from_secs_f64(watching.settle_secs),
            latest_only: watching.latest_only || watching.throttle_secs > 0.0,
            throttle: Duration::from_secs_f64(watching.throttle_secs),
        },
        claim_duration: watching.shared.then(|| Duration::from_secs_f64(watching.claim_secs)),
    })
}

fn run_flags(args: &EvalArgs, superseded_by_run_json: Vec<String>) -> Result<Flags> {
    let EvalArgs { model, run, evaluation, other_trainer, preprocessing, .. } = args;
    let schedule = schedule_overrides(run);
    let snapshots = model.data.data_dir.clone().filter(|folder| snapshot::is_place(folder));
    Ok(Flags {
        purpose: if evaluation.eval_command.is_some() { Purpose::Command } else { Purpose::Scoring },
        weight_set: model.weights,
        image_size: model.image_size,
        boundary: evaluation.phase_boundary,
        pattern: other_trainer.pattern.checkpoint_pattern.clone(),
        start_time: other_trainer.start_time.map(WallTime::from_unix_seconds),
        schedule: ScheduleFlags {
            recipe: run.schedule.recipe(),
            phases: phases(model, run),
            epochs: schedule.epochs,
            last_step: schedule.steps,
            steps_per_epoch: other_trainer.steps_per_epoch.map(|steps| steps as u64),
            train_images: run.schedule.num_train_images.map(|images| images as u64),
            batch_size: schedule.batch_size.map(|images| images as u64),
        },
        preprocessing: PreprocessingFlags {
            interpolation: preprocessing.interpolation,
            crop_pct: preprocessing.crop_pct,
            mean: preprocessing.mean,
            std: preprocessing.std,
            ignore_saved: preprocessing.ignore_saved_preprocessing,
        },
        data: DataSettings {
            classes: read_classes(model)?,
            source: if snapshots.is_some() { None } else { fetch_data(&model.data)? },
            snapshots,
            small_copies: run.data_dir_small.clone(),
            class_count: run.num_label_classes,
            is_all_validation: other_trainer.val_split == Some(1.0),
            cache_bytes: run.cache_bytes(),
        },
        network: args.network.network.clone(),
        wants_pytorch: args.network.engine == eval::Engine::Pytorch,
        tta: evaluation.scoring.tta,
        has_other_dtype: run.hardware.dtype.unwrap_or_default() != FloatType::Fp32,
        eval_name: evaluation.name.evaluation().name().to_owned(),
        stops_at_target: evaluation.stop_at_target,
        command_takes_size: evaluation.eval_command.as_ref().is_some_and(eval::EvalCommand::takes_size),
        rescore: evaluation.rescore,
        clock: evaluation.clock.kind,
        superseded_by_run_json,
    })
}

/// Whether no flag names a GPU for the evaluator, or the CPU. Nothing shows that a card is free, or will stay so: a
/// trainer may start later, or run in another container. A benchmark has the machine to itself.
fn leaves_gpus_alone(args: &EvalArgs) -> bool {
    let devices = &args.run.hardware.devices;
    // From a trainer, or from a file that it shares, `--num_gpus` counts the trainer's own.
    let are_flags_shared = args.child.supervised || args.config.path.is_some();
    let is_counted = devices.num_gpus.is_some_and(|count| count == 0 || !are_flags_shared);
    devices.device.choice == DeviceChoice::Auto && !is_counted && !args.child.is_in_a_benchmark()
}

fn network_settings(args: &EvalArgs) -> eval::NetworkSettings {
    let devices = &args.run.hardware.devices;
    eval::NetworkSettings {
        engine: args.network.engine,
        python: args.network.python(),
        is_python_named: args.network.python.is_some(),
        worker_sources: crate::python_sources::WORKER,
        device: match (devices.device.choice, devices.device.number) {
            _ if devices.gpu_count() == Some(0) || leaves_gpus_alone(args) => "cpu".into(),
            (DeviceChoice::Cuda, Some(number)) => format!("cuda:{number}"),
            (DeviceChoice::Cuda, None) => "cuda".into(),
            // PyTorch may number the GPUs otherwise, and the others were not offered.
            (_, Some(_)) => "cpu".into(),
            (_, None) => "auto".into(),
        },
        timeout: Duration::from_secs_f64(args.evaluation.eval_command_timeout),
        describes_afresh: args.evaluation.rescore,
    }
}

/// With `--engine pytorch` the GPU is PyTorch's, whatever this build supports.
fn evaluator_hardware(args: &EvalArgs) -> Result<Hardware> {
    let asked = hardware(&args.model, &args.run, &ReplicaFlags::default(), args.child.is_in_a_benchmark())?;
    let on_cpu = Hardware { device: DeviceChoice::Cpu, gpus: None, ..asked };
    Ok(if args.network.engine == eval::Engine::Pytorch || leaves_gpus_alone(args) { on_cpu } else { asked })
}

fn scoring_settings(args: &EvalArgs) -> eval::ScoringSettings {
    let evaluation = &args.evaluation;
    eval::ScoringSettings {
        command: evaluation.eval_command.clone(),
        command_timeout: Duration::from_secs_f64(evaluation.eval_command_timeout),
        network: Some(network_settings(args)),
        batch_size: evaluation.scoring.eval_batch_size,
        max_batches: evaluation.eval_steps,
        skip_bad_images: evaluation.scoring.skip_bad_images,
        slices: evaluation.slices.clone(),
        save_predictions: evaluation.save_predictions,
    }
}

pub fn hardware(model: &ModelFlags, run: &RunFlags, replicas: &ReplicaFlags, requires_dtype: bool) -> Result<Hardware> {
    let flags = &run.hardware;
    let gpus = flags.devices.num_gpus;
    let cpu_replicas = replicas.cpu_replicas;
    let strategy = replicas.distribution_strategy;

    let asks_for_a_gpu = gpus > Some(0) || flags.devices.names_a_gpu_backend();
    let asks_for_the_cpu = flags.devices.gpu_count() == Some(0) || cpu_replicas.is_some();
    ensure!(
        !(asks_for_a_gpu && asks_for_the_cpu),
        Usage("--device, --num_gpus and --cpu_replicas ask for both the CPU and a GPU; leave one out".into())
    );
    ensure!(
        strategy != Strategy::Off || gpus.max(cpu_replicas) <= Some(1),
        Usage("--distribution_strategy off is one device; leave it out, or lower --num_gpus or --cpu_replicas".into())
    );
    ensure!(
        flags.devices.device.number.is_none() || gpus <= Some(1),
        Usage("--device names one GPU, and --num_gpus asks for several; leave out the number or --num_gpus".into())
    );
    Ok(Hardware {
        device: flags.devices.device.choice,
        gpu_number: flags.devices.device.number,
        threads: model.threads,
        kernels: flags.kernels,
        dtype: flags.dtype,
        gpus,
        cpu_replicas,
        strategy,
        requires_dtype,
    })
}

/// Downloads `hf:` models if need be.
pub fn locate(checkpoint: &Path) -> Result<Location> {
    let Some(reference) = checkpoint.to_str().and_then(|text| text.strip_prefix("hf:")) else {
        return Location::find(checkpoint);
    };
    let folder = hub::fetch(reference, &terminal::show_download).map_err(mark_if_offline)?;
    Location::find(&folder)
}

/// Downloads `--dataset` if need be.
fn fetch_data(flags: &DataFlags) -> Result<Option<DataSource>> {
    let Some(dataset) = flags.dataset else { return Ok(flags.data_dir.clone().map(DataSource::Path)) };
    let folder = dataset.fetch(flags.dataset_mirror.as_deref(), &terminal::show_download).map_err(mark_if_offline)?;
    Ok(Some(DataSource::Path(folder)))
}

/// A benchmark is skipped if there is no network, but not for a wrong name or a bad file.
fn mark_if_offline(error: anyhow::Error) -> anyhow::Error {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Timeout};

    let is_offline = error.is::<hub::Unreachable>()
        || matches!(
            error.downcast_ref(),
            Some(ConnectProxyFailed(_) | ConnectionFailed | HostNotFound | Io(_) | Timeout(_))
        );
    if is_offline { Unsupported(format!("{error:#}")).into() } else { error }
}

fn read_classes(flags: &ModelFlags) -> Result<Option<ClassList>> {
    flags.classes.as_deref().map(ClassList::read).transpose()
}

/// Noise, the data that is named, or else the demo's.
fn training_source(args: &TrainArgs, classes: Option<&ClassList>) -> Result<DataSource> {
    let data = &args.model.data;
    if args.training.use_synthetic_data {
        if data.data_dir.is_some() || data.dataset.is_some() {
            log::warn!("--use_synthetic_data trains on noise, so the data that is named is not read");
        }
        return Ok(DataSource::Noise(noise(&args.run, classes)));
    }
    if let Some(source) = fetch_data(data)? {
        return Ok(source);
    }
    if let Some(recipe) = args.run.schedule.recipe().filter(|&recipe| recipe != RecipeName::Demo) {
        bail!(Usage(format!("the recipe {recipe} needs images; give --data_dir, --dataset or --use_synthetic_data")));
    }
    log::info!("there is no --data_dir, so this is the demo, on synthetic images");
    Ok(DataSource::Synthetic)
}

/// The recipe's kind of data, unless flags say how many images or classes.
fn noise(run: &RunFlags, classes: Option<&ClassList>) -> Noise {
    let is_for_large_images = run.schedule.model.is_some_and(|model| model.family() == Family::ImageNet);
    let recipe_of_model = if is_for_large_images { RecipeName::Photos } else { RecipeName::Small };
    let usual = run.schedule.recipe().unwrap_or(recipe_of_model).noise();
    let listed_classes = classes.map(|list| list.names.len());
    Noise {
        images: run.schedule.num_train_images.unwrap_or(usual.images).min(MAX_NOISE_IMAGES),
        classes: run.num_label_classes.or(listed_classes).unwrap_or(usual.classes),
        ..usual
    }
}

fn phases(model: &ModelFlags, run: &RunFlags) -> Option<PhaseList<ImageSize>> {
    run.schedule.phases.clone().or(model.image_size.map(|size| PhaseList(vec![(0.0, size)])))
}

fn schedule_overrides(run: &RunFlags) -> Overrides {
    let schedule = &run.schedule;
    Overrides {
        model: schedule.model,
        epochs: schedule.length.train_epochs,
        steps: schedule.length.train_steps.map(|steps| Step(steps as u64)),
        batch_size: schedule.train_batch_size,
        ..Overrides::default()
    }
}

fn training_overrides(args: &TrainArgs) -> Result<Overrides> {
    let training = &args.training;
    let squares = phases(&args.model, &args.run).map(|list| list.squares()).transpose();
    let not_square =
        |size| Usage(format!("training takes only squares, not {size}; give --image_size or --phases one side"));
    Ok(Overrides {
        phases: squares.map_err(not_square)?,
        seed: training.seed,
        base_learning_rate: training.base_learning_rate,
        rate_schedule: training.lr_schedule.clone(),
        optimizer: training.optimizer,
        momentum: training.momentum,
        nesterov: training.nesterov(),
        weight_decay: training.weight_decay,
        label_smoothing: training.label_smoothing,
        batch_norm_decay: training.batch_norm_decay,
        augmentation: training.augmentation,
        is_sample: args.child.is_in_a_benchmark() && args.run.schedule.length.train_steps.is_some(),
        ..schedule_overrides(&args.run)
    })
}

fn save_every(flags: &SaveIntervalFlags) -> SaveEvery {
    match (flags.save_checkpoints_steps, flags.save_checkpoints_secs) {
        (Some(steps), _) => SaveEvery::Steps(steps as u64),
        (None, Some(seconds)) => SaveEvery::Interval(Duration::from_secs_f64(seconds)),
        (None, None) => SaveEvery::Epoch,
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::modes::Mode;

    #[test]
    fn the_evaluator_takes_a_gpu_only_if_one_is_named() {
        for (flags, ours, of_pytorch) in [
            ("", DeviceChoice::Cpu, "cpu"),
            ("--engine pytorch", DeviceChoice::Cpu, "cpu"),
            ("--supervised --num_gpus 4", DeviceChoice::Cpu, "cpu"),
            ("--config shared.toml --num_gpus 4", DeviceChoice::Cpu, "cpu"),
            ("--num_gpus 1", DeviceChoice::Auto, "auto"),
            ("--supervised --device cuda:1", DeviceChoice::Cuda, "cuda:1"),
            ("--engine pytorch --device cuda:1", DeviceChoice::Cpu, "cuda:1"),
        ] {
            let words = ["eval", "--model_dir", "run"].into_iter().chain(flags.split_whitespace());
            let Mode::Eval(args) = Mode::try_parse_from(words).unwrap() else { panic!("another mode") };
            let chosen = (evaluator_hardware(&args).unwrap().device, network_settings(&args).device);
            assert_eq!(chosen, (ours, of_pytorch.to_owned()), "{flags}");
        }
    }
}
