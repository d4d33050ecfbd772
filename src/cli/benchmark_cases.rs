//! From the catalogue and the flags to the benchmarks to run. Flags override an entry's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use dawnwatch_core::config::text;
use dawnwatch_storage as storage;

use super::command_line::CommandLine;
use super::flags::values::MAX_STEPS;
use super::flags::{BoundFlags, CaseFlags, DataFlags, DeviceFlags, LengthFlags, SaveIntervalFlags, ScheduleFlags};
use super::given_flags::{GivenFlag, GivenFlags, Value};
use super::modes::{BenchmarkArgs, EvalArgs, ExportArgs, TrainAndEvalArgs, TrainArgs};
use super::status::Usage;
use super::{config_file, settings};
use crate::benchmark::catalogue::{Catalogue, Entry};
use crate::benchmark::{Bounds, Case, ExecutionMode};

/// Model Garden's.
const PERFORMANCE_STEPS: usize = 110;
const PERFORMANCE_LOG_STEPS: usize = 10;

pub fn choose(args: &BenchmarkArgs, line: &CommandLine) -> Result<Vec<Case>> {
    let harness = &args.harness;
    let mut catalogue = Catalogue::built_in();
    for path in &harness.catalogue {
        add_file(&mut catalogue, path)
            .with_context(|| format!("--catalogue {}", path.display()))
            .map_err(Usage::from_error)?;
    }

    let described = Entry { name: described_name(args), ..Entry::default() };
    let entries = if !harness.benchmark_methods.is_empty() {
        catalogue.select(&harness.benchmark_methods).context("--benchmark_methods").map_err(Usage::from_error)?
    } else if harness.list {
        catalogue.entries.values().collect()
    } else if harness.root_data_dir.is_some() || !harness.catalogue.is_empty() {
        bail!(Usage("--root_data_dir and --catalogue need --benchmark_methods; --list shows them".into()));
    } else {
        vec![&described]
    };

    let mut cases = Vec::new();
    for entry in entries {
        cases.push(build_case(entry, args, line).with_context(|| format!("the benchmark {}", entry.name))?);
    }
    ensure!(
        !line.flags().has_any_of::<BoundFlags>() || cases.iter().any(|case| case.evaluates),
        Usage("a performance benchmark has no accuracy to bound; give --execution_mode accuracy".into())
    );
    Ok(cases)
}

/// Checks all the file's entries, even those that are not to run.
fn add_file(catalogue: &mut Catalogue, path: &Path) -> Result<()> {
    let table = config_file::parse_table(&text::read(path)?)?;
    for entry in catalogue.add(table)?.iter() {
        flags_of_entry(entry)?;
    }
    Ok(())
}

/// The name of the benchmark that flags alone describe.
fn described_name(args: &BenchmarkArgs) -> String {
    if let Some(name) = &args.harness.benchmark_name {
        return name.clone();
    }
    let file_stem =
        args.config.path.as_deref().and_then(Path::file_stem).map(|stem| stem.to_string_lossy().into_owned());
    let recipe = args.case.run.schedule.recipe().map(|recipe| recipe.to_string());
    let subject = file_stem.or(recipe).unwrap_or("custom".into());
    let subject: String = subject.chars().take(20).map(|c| if c.is_alphanumeric() { c } else { '_' }).collect();
    let data = if args.case.training.use_synthetic_data { "_synthetic" } else { "" };
    format!("{subject}_{}{data}", args.case.measurement.execution_mode)
}

fn flags_of_entry(entry: &Entry) -> Result<GivenFlags> {
    let mut flags = GivenFlags::default();
    for table in &entry.layers {
        let layer = config_file::flags(&config_file::entries(table)).with_context(|| entry.name.clone())?;
        if let Some(misplaced) = layer.without::<CaseFlags>().iter().next() {
            bail!("{}: a benchmark cannot set `{}`; remove it", entry.name, misplaced.name);
        }
        flags = flags.overlaid_with(&layer);
    }
    ensure!(
        !flags.has_any_of::<BoundFlags>() || flags.has("execution_mode") || flags.has("noskip_eval"),
        "{}: nothing would check its bounds; add `execution_mode = \"accuracy\"`",
        entry.name
    );
    Ok(flags)
}

fn build_case(entry: &Entry, args: &BenchmarkArgs, line: &CommandLine) -> Result<Case> {
    let mut builder = CaseBuilder::merge(entry, &args.case, line)?;
    let merged: CaseFlags = builder.flags.parse()?;
    builder.add_defaults(entry, &merged);
    if merged.training.use_synthetic_data {
        builder.flags = builder.flags.without::<DataFlags>().except(&["data_dir_small"]);
    } else if !line.flags().has_any_of::<DataFlags>() {
        builder.find_data(entry, args.harness.root_data_dir.as_deref())?;
    }
    builder.into_case(entry)
}

/// One benchmark while its flags are worked out.
struct CaseBuilder {
    flags: GivenFlags,
    skip_reason: Option<String>,
}

impl CaseBuilder {
    /// The entry's flags, under those of `--config`, under the command line's. `asked` holds the last two.
    fn merge(entry: &Entry, asked: &CaseFlags, line: &CommandLine) -> Result<Self> {
        let mut of_entry = flags_of_entry(entry)?;
        let mut of_file = line.from_file.clone();
        let entry_mode = stated_mode(&of_entry).unwrap_or_default();
        if stated_mode(&line.flags()).unwrap_or(entry_mode) == ExecutionMode::Performance {
            if entry_mode != ExecutionMode::Performance {
                of_entry = without_whole_run(&of_entry);
            }
            if stated_mode(&of_file).is_none() {
                of_file = without_whole_run(&of_file);
            }
        }

        let own: CaseFlags = of_entry.parse()?;
        let own_bounds = &own.measurement.bounds;
        let asked_bounds = &asked.measurement.bounds;
        // A bound that is given also removes the entry's other one, if no accuracy could meet both.
        if bounds_cross(asked_bounds.min_top_1, own_bounds.max_top_1)
            || bounds_cross(own_bounds.min_top_1, asked_bounds.max_top_1)
        {
            of_entry = of_entry.except(&["min_top_1", "max_top_1"]);
        }

        let flags = of_entry.overlaid_with(&of_file).overlaid_with(&line.typed).only::<CaseFlags>();
        let mut builder = Self { flags, skip_reason: None };

        // An entry's name tells its hardware, so flags may choose a GPU's backend, but nothing else.
        let own_devices = &own.run.hardware.devices;
        let is_contradicted = contradicts(&asked.run.hardware.devices, own_devices);
        if is_contradicted {
            builder.skip("--device or --num_gpus asks for other hardware than its own".into());
        }
        if is_contradicted || own_devices.gpu_count() == Some(0) {
            builder.flags = builder.flags.without::<DeviceFlags>();
            builder.flags.append(&of_entry.only::<DeviceFlags>());
        }
        Ok(builder)
    }

    /// The first reason is kept.
    fn skip(&mut self, reason: String) {
        self.skip_reason.get_or_insert(reason);
    }

    fn add_defaults(&mut self, entry: &Entry, merged: &CaseFlags) {
        if let Some(images) = entry.batch_per_device
            && !self.flags.has("train_batch_size")
        {
            let devices = merged.run.hardware.devices.num_gpus.unwrap_or(1).max(1);
            self.flags.push(GivenFlag::text("train_batch_size", images.saturating_mul(devices).to_string()));
        }
        if merged.measurement.execution_mode != ExecutionMode::Performance {
            return;
        }
        let steps = merged.run.schedule.length.train_steps.unwrap_or(PERFORMANCE_STEPS);
        if !self.flags.has_any_of::<LengthFlags>() {
            self.flags.push(GivenFlag::text("train_steps", steps.to_string()));
        }
        if !self.flags.has("log_steps") {
            let log_steps = (steps / 2).clamp(1, PERFORMANCE_LOG_STEPS);
            self.flags.push(GivenFlag::text("log_steps", log_steps.to_string()));
        }
    }

    /// Points the flags at the entry's folder under `--root_data_dir`.
    fn find_data(&mut self, entry: &Entry, root: Option<&Path>) -> Result<()> {
        let Some(usual) = entry.data_folders.first() else { return Ok(()) };
        let Some(root) = root else {
            if !self.flags.has_any_of::<DataFlags>() {
                self.skip(format!("it needs data; give --root_data_dir a folder that holds {usual}/"));
            }
            return Ok(());
        };
        let place = root.display();
        let folders = storage::open(root)?.list("")?;
        let folders = folders.with_context(|| format!("{place} does not exist; check --root_data_dir"))?;
        let is_wanted = |name: &String| entry.data_folders.iter().any(|wanted| wanted.eq_ignore_ascii_case(name));
        match folders.into_iter().map(|folder| folder.name).filter(is_wanted).min() {
            Some(found) => {
                self.flags = self.flags.without::<DataFlags>();
                self.flags.push(GivenFlag::text("data_dir", root.join(found)));
            }
            None => {
                self.skip(format!("{place} has no folder {usual}/; --root_data_dir is the folder above the data sets"))
            }
        }
        Ok(())
    }

    fn into_case(self, entry: &Entry) -> Result<Case> {
        let parsed: CaseFlags = self.flags.parse()?;
        check(&parsed)?;
        let measurement = &parsed.measurement;
        let bounds = &measurement.bounds;
        let evaluates = measurement.execution_mode != ExecutionMode::Performance || measurement.noskip_eval;
        let training =
            if evaluates { self.flags.only::<TrainAndEvalArgs>() } else { flags_for_training_alone(&self.flags) };

        // The harness names the checkpoint itself.
        let mut of_model = self.flags.except(&["checkpoint"]);
        if measurement.checkpoint.is_none() {
            // `--weights` is then for `--init_checkpoint`, and what is trained here has only one set.
            of_model.remove("weights");
        }
        Ok(Case {
            name: entry.name.clone(),
            mode: measurement.execution_mode,
            bounds: Bounds { min_top_1: bounds.min_top_1, max_top_1: bounds.max_top_1, min_top_5: bounds.min_top_5 },
            evaluates,
            seed: parsed.training.seed,
            log_steps: parsed.training.log_steps as u64,
            skip_reason: self.skip_reason,
            flags: as_text(&self.flags),
            training: training.to_arguments(),
            scoring: scoring_arguments(&of_model),
            exporting: of_model.only::<ExportArgs>().to_arguments(),
            checkpoint: measurement.checkpoint.clone(),
            python: measurement.python.clone(),
        })
    }
}

/// What describes a whole run says nothing of a performance benchmark.
fn without_whole_run(flags: &GivenFlags) -> GivenFlags {
    flags.without::<LengthFlags>().without::<SaveIntervalFlags>().except(&["log_steps"])
}

fn stated_mode(flags: &GivenFlags) -> Option<ExecutionMode> {
    ExecutionMode::from_str(flags.text_of("execution_mode")?.to_str()?, true).ok()
}

fn bounds_cross(min: Option<f64>, max: Option<f64>) -> bool {
    min.zip(max).is_some_and(|(min, max)| min > max)
}

fn contradicts(asked: &DeviceFlags, own: &DeviceFlags) -> bool {
    let Some(own_count) = own.gpu_count() else { return false };
    let is_another_count = asked.gpu_count().is_some_and(|count| count != own_count);
    is_another_count || (own_count == 0 && asked.names_a_gpu_backend())
}

/// With no evaluator to read them, checkpoints are saved as seldom as possible.
fn flags_for_training_alone(flags: &GivenFlags) -> GivenFlags {
    let mut training = flags.only::<TrainArgs>();
    if !training.has_any_of::<SaveIntervalFlags>() {
        training.push(GivenFlag::text("save_checkpoints_steps", MAX_STEPS.to_string()));
    }
    training
}

fn scoring_arguments(flags: &GivenFlags) -> Vec<OsString> {
    // The checkpoint describes the run, and a mirror image would be a second image to time.
    flags.only::<EvalArgs>().without::<ScheduleFlags>().except(&["tta"]).to_arguments()
}

fn as_text(flags: &GivenFlags) -> BTreeMap<String, String> {
    let text = |value: &Value| match value {
        Value::Text(text) => text.to_string_lossy().into_owned(),
        Value::Switch(is_on) => is_on.to_string(),
    };
    flags.iter().map(|flag| (flag.name.clone(), text(&flag.value))).collect()
}

fn check(flags: &CaseFlags) -> Result<()> {
    settings::hardware(&flags.model, &flags.run, &flags.training.replicas, true)?;
    let mode = flags.measurement.execution_mode;
    let bounds = &flags.measurement.bounds;
    let has_checkpoint = flags.measurement.checkpoint.is_some();
    let log_steps = flags.training.log_steps;
    let is_too_short = flags.run.schedule.length.train_steps.is_some_and(|steps| steps < 2 * log_steps);

    let refusal = if bounds_cross(bounds.min_top_1, bounds.max_top_1) {
        "--min_top_1 is above --max_top_1"
    } else if is_too_short && mode == ExecutionMode::Performance {
        "--train_steps must be at least twice --log_steps, since the first are not timed"
    } else if has_checkpoint && matches!(mode, ExecutionMode::Performance | ExecutionMode::Accuracy) {
        "--checkpoint is for --execution_mode inference or tflite_accuracy"
    } else if has_checkpoint && flags.training.use_synthetic_data {
        "--checkpoint needs real images for its accuracy; leave out --use_synthetic_data"
    } else if flags.quantization.quantize.is_some() && mode != ExecutionMode::TfliteAccuracy {
        "--quantize is for --execution_mode tflite_accuracy"
    } else if flags.measurement.skip_eval && mode != ExecutionMode::Performance {
        "--skip_eval leaves no accuracy to measure; it is for --execution_mode performance"
    } else {
        return Ok(());
    };
    bail!(Usage(refusal.into()))
}
