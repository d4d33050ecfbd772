//! `dawnwatch export`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::Normalization;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::Step;
use dawnwatch_data::{DataSet, FolderRule, Purpose, Request};
use dawnwatch_eval::Settings;
use dawnwatch_eval::single::Exportable;
use dawnwatch_models::checkpoint::sidecar::CONFIG;
use dawnwatch_models::checkpoint::{MAX_BYTES, WEIGHTS_IN_A_FOLDER};
use dawnwatch_models::export::best_and_final::{METRICS, has_our_config};
use dawnwatch_models::export::{self, About};
use dawnwatch_runs::flags::{self, DataSettings};
use dawnwatch_storage as storage;
use dawnwatch_train::size_thread_pool;

use super::export_source::{self, Source};
use super::flags::{Format, OutputFlags};
use super::given_flags::GivenFlags;
use super::modes::ExportArgs;
use super::output_file::write_file;
use super::status::{SUCCESS, Usage};
use super::{harness_child, settings, terminal};
use crate::benchmark::ChildReport;

/// The most pixel values that calibration holds in memory.
const MAX_CALIBRATION_FLOATS: usize = 1 << 29;
/// Nobody means a folder by a name that ends so.
const OTHER_MODEL_FILES: [&str; 7] = ["pt", "pth", "ckpt", "bin", "h5", "keras", "pb"];

pub fn run(args: &ExportArgs, given: &GivenFlags) -> Result<u8> {
    let format = choose_format(args)?;
    // A mistyped name should not wait for `--dataset` to be downloaded.
    if let Some(model_dir) = args.source.model_dir.path().filter(|_| args.source.checkpoint.is_none()) {
        export_source::ensure_folder(model_dir)?;
    }
    // The checkpoint is opened as an evaluator with these flags would open it.
    let mut settings = settings::for_evaluation(&given.parse()?, Vec::new())?;
    settings.run.purpose = flags::Purpose::Export;
    size_thread_pool(settings.hardware.threads);
    let file = match export_source::find(args, &settings)? {
        Source::Weights(exportable) => encode(args, format, *exportable, &settings)?,
        Source::Folder { folder, step, is_mean } => {
            let (name, place) = (format.file_name(), folder.locate(""));
            let read = |name: &str| {
                folder.read(name, MAX_BYTES)?.with_context(|| format!("{place} has no {name}; give another --format"))
            };
            let (model, config) = (read(&name)?, read(CONFIG)?);
            let usual = usual_folder(args, &settings, step, is_mean);
            write(args, format, (usual, &[folder.locate(&name)]), &config, || Ok(model))?
        }
    };
    terminal::print(&format!("{}\n", file.display()));
    harness_child::print_report(args.child, ChildReport::default(), None);
    Ok(SUCCESS)
}

fn encode(args: &ExportArgs, format: export::Format, exportable: Exportable, settings: &Settings) -> Result<PathBuf> {
    let Exportable { export, run, sources } = exportable;
    export.check(format)?;
    let (about, config) = (export.about.clone(), export.config());
    let (usual, data) = (usual_folder(args, settings, about.step, !about.mean_of.is_empty()), &settings.run.data);
    let file = write(args, format, (usual, &sources), config.as_bytes(), || {
        let calibrate = |_| calibration_images(data, run.as_ref(), &about, args.quantization.calibration_images);
        export.encode(format, args.quantization.quantize.map(calibrate).transpose()?.as_deref())
    })?;
    match about.preprocessing {
        Some(preprocessing) => log::info!("its input: {} pixels, {preprocessing}", about.image_size),
        None => {
            log::info!("its input: {} pixels, prepared as your script prepares its validation images", about.image_size)
        }
    }
    let is_per_image = about.preprocessing.is_some_and(|it| it.normalization == Normalization::PerImage);
    if is_per_image && format == export::Format::Safetensors {
        log::info!("timm's transforms cannot standardise each image, so do that yourself");
    }
    Ok(file)
}

/// Where it goes without `--output`. Each evaluation has its own, since their weights of one step may differ.
fn usual_folder(args: &ExportArgs, settings: &Settings, step: Step, is_mean: bool) -> PathBuf {
    let exports = PathBuf::from(settings.outputs.names.exports());
    match args.source.model_dir.path() {
        Some(_) if !args.more.is_empty() => exports.join("soup"),
        Some(model_dir) if args.average => model_dir.join(exports).join("soup"),
        Some(model_dir) => model_dir.join(exports).join(format!("{}-{step}", if is_mean { "average" } else { "step" })),
        None => exports,
    }
}

/// Returns the model's file.
fn write(
    args: &ExportArgs,
    format: export::Format,
    (usual, sources): (PathBuf, &[String]),
    config: &[u8],
    model: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<PathBuf> {
    let (file, folder) = choose_destination(args, format, usual);
    let is_a_source = sources.iter().any(|source| storage::is_same_file(&file, Path::new(source)));
    ensure!(!is_a_source, "{} is the checkpoint itself; choose another --output", file.display());
    if let Some(folder) = &folder {
        check_folder(folder, format, config)?;
    }
    write_file(&file, &model()?)?;
    if let Some(folder) = &folder {
        write_file(&folder.join(CONFIG), config)?;
    }
    Ok(file)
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
    let extension = args.output.path.as_deref().filter(|path| !path.is_dir()).and_then(Path::extension);
    if let Some(other) = extension.filter(|&it| OTHER_MODEL_FILES.iter().any(|other| it.eq_ignore_ascii_case(other))) {
        bail!(Usage(format!(
            "--output cannot be a .{} file; an export is .safetensors, .onnx or .tflite",
            other.display()
        )));
    }
    let of_file = format_of_output_file(&args.output);
    ensure!(of_file.is_none() || of_file == asked, Usage("--output has the extension of another --format".into()));
    Ok(format)
}

/// The file, and the folder that also gets a `config.json` unless `--output` names the file.
fn choose_destination(args: &ExportArgs, format: export::Format, usual: PathBuf) -> (PathBuf, Option<PathBuf>) {
    let output = args.output.path.clone().or(args.output_dir.clone()).unwrap_or(usual);
    if format_of_output_file(&args.output).is_some() {
        (output, None)
    } else {
        (output.join(format.file_name()), Some(output))
    }
}

/// A folder's `config.json` must go on describing every model in it.
fn check_folder(path: &Path, format: export::Format, new_config: &[u8]) -> Result<()> {
    let place = path.display();
    let folder = storage::open(path)?;
    let has = |name: &str| matches!(folder.stat(name), Ok(Some(_)));
    let Ok(Some(config)) = folder.read(CONFIG, u64::MAX) else {
        let taken = [METRICS, &format.file_name()].into_iter().find(|name| has(name)).map(str::to_owned);
        return taken.map_or(Ok(()), |name| bail!("{place} has a {name} that is not ours; choose another --output"));
    };
    ensure!(has_our_config(&*folder, ""), "{place} has a {CONFIG} that is not ours; choose another --output");
    ensure!(!has(METRICS), "{place} is the evaluator's; choose another --output");
    if let Some(other) = WEIGHTS_IN_A_FOLDER.into_iter().find(|&name| name != format.file_name() && has(name))
        && config != new_config
    {
        bail!("{place} has the {other} of another model; remove that, or choose another --output");
    }
    Ok(())
}

fn calibration_images(
    settings: &DataSettings,
    run: Option<&RunFile>,
    about: &About,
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
    let (size, preprocessing) = (about.image_size, about.preprocessing.context("its preprocessing is not known")?);
    let count = count.min(MAX_CALIBRATION_FLOATS / size.rgb_len());
    let sample = images.sample(count, &preprocessing, size)?;
    log::info!("calibrating on {} images of {description}", sample.len());
    Ok(sample)
}
