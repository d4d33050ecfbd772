//! `dawnwatch export`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::Normalization;
use dawnwatch_core::run::names;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_data::{DataSet, FolderRule, Purpose, Request};
use dawnwatch_eval::single::{Exportable, SingleCheckpoint};
use dawnwatch_models::checkpoint::native::Metadata;
use dawnwatch_models::checkpoint::sidecar::CONFIG;
use dawnwatch_models::checkpoint::{Location, WEIGHTS_IN_A_FOLDER};
use dawnwatch_models::export;
use dawnwatch_models::export::best_and_final::{ExportKind, METRICS, has_our_config};
use dawnwatch_report::{Criteria, ReadOptions, Run, best};
use dawnwatch_runs::flags::{self, DataSettings};
use dawnwatch_storage as storage;
use dawnwatch_train::size_thread_pool;

use super::flags::{Format, OutputFlags};
use super::given_flags::GivenFlags;
use super::modes::ExportArgs;
use super::output_file::write_file;
use super::status::{SUCCESS, Usage};
use super::{harness_child, settings, terminal};
use crate::benchmark::ChildReport;

/// The most pixel values that calibration holds in memory.
const MAX_CALIBRATION_FLOATS: usize = 1 << 29;

pub fn run(args: &ExportArgs, given: &GivenFlags) -> Result<u8> {
    let format = choose_format(args)?;
    let location = match (&args.source.checkpoint, args.source.model_dir.path()) {
        (Some(checkpoint), _) => settings::locate(checkpoint)?,
        (None, Some(model_dir)) => choose_checkpoint(args, model_dir)?,
        (None, None) => bail!(Usage("there is nothing to export; give --model_dir or --checkpoint".into())),
    };
    // The checkpoint is opened as an evaluator with these flags would open it.
    let mut settings = settings::for_evaluation(&given.parse()?, Vec::new())?;
    settings.run.purpose = flags::Purpose::Export;
    size_thread_pool(settings.hardware.threads);
    let Exportable { weights, metadata, run } = SingleCheckpoint::open(&location, &settings)?.into_exportable()?;

    let (file, folder) = choose_destination(args, format, &metadata);
    let is_the_source = storage::is_same_file(&file, Path::new(&location.path()));
    ensure!(!is_the_source, "{} is the checkpoint itself; choose another --output", file.display());
    if let Some(folder) = &folder {
        check_folder(folder, format, &metadata)?;
    }

    let images = match args.quantization.quantize {
        Some(_) => {
            Some(calibration_images(&settings.run.data, run.as_ref(), &metadata, args.quantization.calibration_images)?)
        }
        None => None,
    };
    write_file(&file, &export::encode(format, weights, &metadata, images.as_deref())?)?;
    if let Some(folder) = &folder {
        write_file(&folder.join(CONFIG), export::config(&metadata).as_bytes())?;
    }
    log::info!("its input: {} pixels, {}", metadata.image_size, metadata.preprocessing);
    if metadata.preprocessing.normalization == Normalization::PerImage && format == export::Format::Safetensors {
        log::info!("timm's transforms cannot standardise each image, so do that yourself");
    }
    terminal::print(&format!("{}\n", file.display()));
    harness_child::print_report(args.child, ChildReport::default(), None);
    Ok(SUCCESS)
}

/// The format in the extension of `--output`, if that names a file rather than a folder.
fn format_of_output_file(flags: &OutputFlags) -> Option<Format> {
    flags.path.as_deref().filter(|path| !path.is_dir()).and_then(Format::of)
}

fn choose_format(args: &ExportArgs) -> Result<export::Format> {
    let asked = args.output.format();
    let is_quantized = args.quantization.quantize.is_some();
    let format = match asked {
        Some(Format::Tflite) => export::Format::Tflite,
        None if is_quantized => export::Format::Tflite,
        _ if is_quantized => bail!(Usage("--quantize is for --format tflite".into())),
        Some(Format::Safetensors) | None => export::Format::Safetensors,
        Some(Format::Onnx) => export::Format::Onnx,
        Some(_) => {
            bail!(Usage("that --format is for `dawnwatch report`; an export is safetensors, onnx or tflite".into()))
        }
    };
    let of_file = format_of_output_file(&args.output);
    ensure!(of_file.is_none() || of_file == asked, Usage("--output has the extension of another --format".into()));
    Ok(format)
}

/// The checkpoint of `--step`, or the best that is still there, or the last.
fn choose_checkpoint(args: &ExportArgs, model_dir: &Path) -> Result<Location> {
    let storage = storage::open(model_dir)?;
    let place = model_dir.display();
    let present = names::checkpoints_among(storage.list("")?.unwrap_or_default());
    let is_our_run = RunFile::read_if_ours(&*storage)?.is_some();
    let last = match present.last_key_value() {
        Some((&last, _)) if is_our_run => last,
        _ => bail!("{place} has no checkpoints from our trainer; check --model_dir, or name a file with --checkpoint"),
    };
    let options = ReadOptions { evaluation: args.eval_name.evaluation(), clock: Default::default(), images: None };
    let criteria = Criteria { best_metric: args.best.metric, ..Criteria::default() };
    let run = Run::read(&storage::open(model_dir)?, &options, &criteria)?;
    let (metric, points) = (criteria.best_metric(run.problem()), run.points);

    if args.step.is_none()
        && let Some(step) = best(&points, metric).and_then(|point| point.step)
        && !present.contains_key(&step)
    {
        if ExportKind::Best.step(&*storage, &options.evaluation)? == Some(step) {
            log::info!("exporting step {step}, the best by {metric}");
            return Location::find(&model_dir.join(ExportKind::Best.folder(&options.evaluation)));
        }
        log::warn!("the best checkpoint, of step {step}, is gone, so the choice is among the others");
    }
    let still_there = points.iter().filter(|point| point.step.is_some_and(|step| present.contains_key(&step)));
    let best_step = best(still_there, metric).and_then(|point| point.step);
    let (step, reason) = match (args.step, best_step) {
        (Some(step), _) => (step, "as asked".to_owned()),
        (None, Some(step)) => (step, format!("the best by {metric}")),
        (None, None) => (last, "the last, since none is scored".to_owned()),
    };
    ensure!(present.contains_key(&step), "{place} has no checkpoint of --step {step}; its last is of step {last}");
    log::info!("exporting step {step}, {reason}");
    Ok(Location { storage, name: names::checkpoint(step) })
}

/// The file, and the folder that also gets a `config.json` unless `--output` names the file.
fn choose_destination(args: &ExportArgs, format: export::Format, metadata: &Metadata) -> (PathBuf, Option<PathBuf>) {
    let usual = match args.source.model_dir.path() {
        Some(model_dir) => model_dir.join(format!("export/step-{}", metadata.step)),
        None => PathBuf::from("export"),
    };
    let output = args.output.path.clone().or(args.output_dir.clone()).unwrap_or(usual);
    if format_of_output_file(&args.output).is_some() {
        (output, None)
    } else {
        (output.join(format.file_name()), Some(output))
    }
}

/// A folder's `config.json` must go on describing every model in it.
fn check_folder(path: &Path, format: export::Format, metadata: &Metadata) -> Result<()> {
    let place = path.display();
    let folder = storage::open(path)?;
    let has = |name: &str| matches!(folder.stat(name), Ok(Some(_)));
    ensure!(!has(METRICS), "{place} is the evaluator's; choose another --output");
    let Ok(Some(config)) = folder.read(CONFIG, u64::MAX) else { return Ok(()) };
    ensure!(has_our_config(&*folder, ""), "{place} has a {CONFIG} that is not ours; choose another --output");
    if let Some(other) = WEIGHTS_IN_A_FOLDER.into_iter().find(|&name| name != format.file_name() && has(name))
        && config != export::config(metadata).as_bytes()
    {
        bail!("{place} has the {other} of another model; remove that, or choose another --output");
    }
    Ok(())
}

fn calibration_images(
    settings: &DataSettings,
    run: Option<&RunFile>,
    metadata: &Metadata,
    count: usize,
) -> Result<Vec<Vec<f32>>> {
    let config = run.map(|run| &run.config);
    let source = settings.source.as_ref().or(config.map(|config| &config.data.source));
    let source = source.with_context(|| Usage("--quantize calibrates on training images; give --data_dir".into()))?;
    let request = Request {
        source,
        purpose: Purpose::Training,
        classes: None,
        folder_rule: FolderRule::default(),
        may_split_labels: run.is_none(),
        class_count: None,
        val_split: config.and_then(|config| config.data.val_split),
        seed: config.map_or(0, |config| config.seed),
        memory_bytes: settings.cache_bytes,
    };
    let DataSet { train, validation, description, .. } =
        DataSet::open(&request).context("cannot calibrate (check --data_dir)")?;
    if train.is_none() {
        log::warn!(
            "{description} has no training images, so it calibrates on validation images, and flatters their score a little"
        );
    }
    let images = train.or(validation).context("there are no images; check --data_dir")?;
    let size = metadata.image_size;
    let count = count.min(MAX_CALIBRATION_FLOATS / size.rgb_len());
    let sample = images.sample(count, &metadata.preprocessing, size)?;
    log::info!("calibrating on {} images of {description}", sample.len());
    Ok(sample)
}
