//! `--mode export`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage as storage;

use super::flags::Flags;
use super::output_flags::Format;
use super::{SUCCESS, Usage, is_same_file, settings, terminal, write_file};
use crate::checkpoint::native::Metadata;
use crate::checkpoint::sidecar::{CONFIG, Sidecar};
use crate::checkpoint::{Location, WEIGHTS_IN_A_FOLDER};
use crate::compute::Compute;
use crate::config::Normalization;
use crate::data::{DataSet, Purpose, Request};
use crate::export::kept::{Kept, METRICS};
use crate::report::{Question, Reading, Run, best};
use crate::run::names;
use crate::run::run_file::RunFile;
use crate::{eval, export};

/// The checkpoint of `--step`, or the best that is still there, or the last.
fn choose(flags: &Flags, model_dir: &Path) -> Result<Location> {
    let (storage, place) = (storage::open(model_dir)?, model_dir.display());
    let present = names::checkpoints_among(storage.list("")?.unwrap_or_default());
    let (Some((&last, _)), Some(_)) = (present.last_key_value(), RunFile::read_if_ours(&*storage)?) else {
        bail!("{place} has no checkpoints from our trainer; check --model_dir, or name a file with --checkpoint");
    };
    let reading = Reading {
        evaluation: flags.evaluation.eval_name.clone().unwrap_or_default(),
        clock: Default::default(),
        images: None,
    };
    let (metric, points) = (flags.goal.best_metric, Run::read(model_dir, &reading, &Question::default())?.points);
    let overall = best(&points, metric).and_then(|point| point.step).filter(|_| flags.output.step.is_none());
    if let Some(step) = overall.filter(|step| !present.contains_key(step)) {
        if Kept::Best.step(&*storage, &reading.evaluation)? == Some(step) {
            log::info!("exporting step {step}, the best by {metric}");
            return Location::find(&model_dir.join(Kept::Best.folder(&reading.evaluation)));
        }
        log::warn!("the best checkpoint, of step {step}, is gone, so the choice is among the others");
    }
    let at_hand = points.iter().filter(|point| point.step.is_some_and(|step| present.contains_key(&step)));
    let (step, reason) = match (flags.output.step, best(at_hand, metric).and_then(|point| point.step)) {
        (Some(step), _) => (step, "as asked".to_owned()),
        (None, Some(step)) => (step, format!("the best by {metric}")),
        (None, None) => (last, "the last, since none is scored".to_owned()),
    };
    ensure!(present.contains_key(&step), "{place} has no checkpoint of --step {step}; its last is of step {last}");
    log::info!("exporting step {step}, {reason}");
    Ok(Location { storage, name: names::checkpoint(step) })
}

fn calibration(
    settings: &eval::Settings,
    run: Option<&RunFile>,
    metadata: &Metadata,
    count: usize,
) -> Result<Vec<Vec<f32>>> {
    const MAX_FLOATS: usize = 1 << 29;
    let config = run.map(|run| &run.config);
    let source = settings.source.as_ref().or(config.map(|config| &config.data.source));
    let source = source.with_context(|| Usage("--quantize calibrates on training images; give --data_dir".into()))?;
    let (val_split, seed) = (config.and_then(|config| config.data.val_split), config.map_or(0, |config| config.seed));
    let request = Request {
        source,
        purpose: Purpose::Training,
        classes: None,
        class_count: None,
        val_split,
        seed,
        memory_bytes: settings.cache_bytes,
    };
    let DataSet { train, validation, description, .. } =
        DataSet::open(&request).context("cannot calibrate (check --data_dir)")?;
    if train.is_none() {
        log::warn!(
            "{description} has no training images, so it calibrates on validation images, and flatters their score a little"
        );
    }
    let (images, size) = (train.or(validation).context("there are no images; check --data_dir")?, metadata.image_size);
    let sample = images.sample(count.min(MAX_FLOATS / (3 * size * size)), &metadata.preprocessing, size)?;
    log::info!("calibrating on {} images of {description}", sample.len());
    Ok(sample)
}

/// A folder's `config.json` must go on describing every model in it.
fn check_folder(folder: &Path, format: export::Format, metadata: &Metadata) -> Result<()> {
    let (place, folder) = (folder.display(), storage::open(folder)?);
    let has = |name: &str| matches!(folder.stat(name), Ok(Some(_)));
    ensure!(!has(METRICS), "{place} is the evaluator's; choose another --output");
    let Ok(Some(found)) = folder.read(CONFIG, u64::MAX) else { return Ok(()) };
    let is_ours = Sidecar::read(&*folder, "", true).is_ok_and(|sidecar| sidecar.run_id.is_some());
    ensure!(is_ours, "{place} has a {CONFIG} that is not ours; choose another --output");
    let mut others = WEIGHTS_IN_A_FOLDER.into_iter().filter(|&name| name != format.file_name() && has(name));
    if let Some(other) = others.next().filter(|_| found != export::config(metadata).as_bytes()) {
        bail!("{place} has the {other} of another model; remove that, or choose another --output");
    }
    Ok(())
}

pub fn run(flags: &Flags) -> Result<u8> {
    let is_quantized = flags.output.quantize.is_some();
    let format = match flags.output.format() {
        Some(Format::Tflite) => export::Format::Tflite,
        None if is_quantized => export::Format::Tflite,
        _ if is_quantized => bail!(Usage("--quantize is for --format tflite".into())),
        Some(Format::Safetensors) | None => export::Format::Safetensors,
        Some(Format::Onnx) => export::Format::Onnx,
        Some(_) => bail!(Usage("that --format is for --mode report; an export is safetensors, onnx or tflite".into())),
    };
    let named = flags.output.output.as_deref().filter(|path| !path.is_dir()).and_then(Format::of);
    ensure!(
        named.is_none() || named == flags.output.format(),
        Usage("--output has the extension of another --format".into())
    );
    let location = match (&flags.foreign.checkpoint, &flags.run.model_dir) {
        (Some(checkpoint), _) => settings::locate(checkpoint)?,
        (None, Some(model_dir)) => choose(flags, model_dir)?,
        (None, None) => bail!(Usage("there is nothing to export; give --model_dir or --checkpoint".into())),
    };
    let settings = settings::for_evaluation(flags, Vec::new())?;
    Compute::size_thread_pool(settings.hardware.threads);
    let (weights, metadata, run) = eval::single::for_export(&location, &settings)?;

    let usual = || match &flags.run.model_dir {
        Some(model_dir) => model_dir.join(format!("export/step-{}", metadata.step)),
        None => PathBuf::from("export"),
    };
    let output = flags.output.output.clone().or(flags.evaluation.output_dir.clone()).unwrap_or_else(usual);
    let file = if named.is_some() { output.clone() } else { output.join(format.file_name()) };
    let is_the_source = is_same_file(&file, Path::new(&location.path()));
    ensure!(!is_the_source, "{} is the checkpoint itself; choose another --output", file.display());
    if named.is_none() {
        check_folder(&output, format, &metadata)?;
    }

    let images = is_quantized
        .then(|| calibration(&settings, run.as_ref(), &metadata, flags.output.calibration_images))
        .transpose()?;
    write_file(&file, &export::encode(format, weights, &metadata, images.as_deref())?)?;
    if named.is_none() {
        write_file(&output.join(CONFIG), export::config(&metadata).as_bytes())?;
    }
    log::info!("its input: {} pixels, {}", metadata.image_size, metadata.preprocessing);
    if metadata.preprocessing.normalization == Normalization::PerImage && format == export::Format::Safetensors {
        log::info!("timm's transforms cannot standardise each image, so do that yourself");
    }
    terminal::print(&format!("{}\n", file.display()));
    Ok(SUCCESS)
}
