//! From the catalogue and the flags to the benchmarks to run. Flags override an entry's.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command, CommandFactory, FromArgMatches, ValueEnum};
use dawnwatch_storage as storage;

use super::arguments::{Invocation, Setting, Value, find, overlaid, text_of};
use super::benchmark_flags::{Benchmark, OF_THE_HARNESS};
use super::flags::{BENCHMARK, Flags, Machine, SCHEDULE};
use super::{Mode, Usage, config_file};
use crate::benchmark::catalogue::{Catalogue, Entry};
use crate::benchmark::{Bounds, Case, ExecutionMode};
use crate::config::{DeviceChoice, text};

/// Model Garden's.
const PERFORMANCE_STEPS: usize = 110;
const PERFORMANCE_LOG_STEPS: usize = 10;
/// What describes a whole run, and so says nothing of a performance benchmark.
const OF_A_WHOLE_RUN: [&str; 5] =
    ["train_steps", "train_epochs", "log_steps", "save_checkpoints_steps", "save_checkpoints_secs"];
const DATA: [&str; 2] = ["data_dir", "dataset"];
const HARDWARE: [&str; 2] = ["device", "num_gpus"];
const BOUNDS: [&str; 3] = ["min_top_1", "max_top_1", "min_top_5"];

fn has(settings: &[Setting], names: &[&str]) -> bool {
    settings.iter().any(|setting| names.contains(&&*setting.name))
}

fn without(settings: &[Setting], names: &[&str]) -> Vec<Setting> {
    settings.iter().filter(|setting| !names.contains(&&*setting.name)).cloned().collect()
}

fn stated_mode(settings: &[Setting]) -> Option<ExecutionMode> {
    ExecutionMode::from_str(text_of(settings, "execution_mode")?.to_str()?, true).ok()
}

/// How many it asks for, if it says.
fn gpus(machine: &Machine) -> Option<usize> {
    if machine.device == DeviceChoice::Cpu { Some(0) } else { machine.num_gpus }
}

fn usage(error: anyhow::Error) -> Usage {
    Usage(format!("{error:#}"))
}

struct Builder<'a> {
    invocation: &'a Invocation,
    command: Command,
}

pub fn chosen(invocation: &Invocation) -> Result<Vec<Case>> {
    let (asked, command) = (&invocation.flags.benchmark, Flags::command().no_binary_name(true));
    let (builder, mut catalogue) = (Builder { invocation, command }, Catalogue::built_in());
    for path in &asked.catalogue {
        let table = text::read(path).and_then(|text| config_file::table(&text));
        let added = table.and_then(|table| catalogue.add(table));
        let checked = added.and_then(|added| added.iter().try_for_each(|entry| builder.own_settings(entry).map(drop)));
        checked.with_context(|| format!("--catalogue {}", path.display())).map_err(usage)?;
    }
    ensure!(
        !has(&invocation.settings[invocation.from_file..], &["target"]),
        Usage("a benchmark does not check --target; give --min_top_1 or --min_top_5".into())
    );
    let described = Entry { name: described_name(&invocation.flags), ..Entry::default() };
    let entries = match &asked.benchmark_methods[..] {
        [] if asked.list => catalogue.entries.values().collect(),
        [] if asked.root_data_dir.is_some() || !asked.catalogue.is_empty() => {
            bail!(Usage("--root_data_dir and --catalogue need --benchmark_methods; --list shows them".into()))
        }
        [] => vec![&described],
        requests => catalogue.select(requests).context("--benchmark_methods").map_err(usage)?,
    };
    let build = |entry: &Entry| builder.case(entry).with_context(|| format!("the benchmark {}", entry.name));
    let cases: Vec<_> = entries.into_iter().map(build).collect::<Result<_>>()?;
    ensure!(
        !has(&invocation.settings, &BOUNDS) || cases.iter().any(|case| case.evaluates),
        Usage("a performance benchmark has no accuracy to bound; give --execution_mode accuracy".into())
    );
    Ok(cases)
}

fn described_name(flags: &Flags) -> String {
    let stem =
        flags.run.config.as_deref().and_then(|path| path.file_stem()).map(|stem| stem.to_string_lossy().into_owned());
    let subject = stem.or(flags.recipe().map(|recipe| recipe.to_string())).unwrap_or("custom".into());
    let subject: String = subject.chars().take(20).map(|c| if c.is_alphanumeric() { c } else { '_' }).collect();
    let data = if flags.training.use_synthetic_data { "_synthetic" } else { "" };
    flags.benchmark.benchmark_name.clone().unwrap_or(format!("{subject}_{}{data}", flags.benchmark.execution_mode))
}

impl Builder<'_> {
    fn own_settings(&self, entry: &Entry) -> Result<Vec<Setting>> {
        let mut settings = Vec::new();
        for table in &entry.layers {
            let layer = config_file::settings(table, &self.command).with_context(|| entry.name.clone())?;
            let is_misplaced =
                |setting: &&Setting| OF_THE_HARNESS.contains(&&*setting.name) || !self.is_for(setting, |_| true);
            if let Some(setting) = layer.iter().find(is_misplaced) {
                bail!("{}: a benchmark cannot set `{}`; remove it", entry.name, setting.name);
            }
            settings = overlaid(settings, &layer);
        }
        ensure!(
            !has(&settings, &BOUNDS) || has(&settings, &["execution_mode", "noskip_eval"]),
            "{}: nothing would check its bounds; add `execution_mode = \"accuracy\"`",
            entry.name
        );
        Ok(settings)
    }

    fn is_for(&self, setting: &Setting, is_wanted: impl Fn(&Arg) -> bool) -> bool {
        find(&self.command, &setting.name).is_some_and(|flag| Mode::Benchmark.uses(flag) && is_wanted(flag))
    }

    fn arguments(&self, settings: &[Setting], is_wanted: impl Fn(&Arg) -> bool) -> Vec<OsString> {
        settings
            .iter()
            .filter(|setting| self.is_for(setting, &is_wanted))
            .filter_map(|setting| setting.spelled(&self.command))
            .collect()
    }

    fn parse(&self, settings: &[Setting]) -> Result<Flags> {
        let matches = self.command.clone().try_get_matches_from(self.arguments(settings, |_| true))?;
        Ok(Flags::from_arg_matches(&matches)?)
    }

    /// The entry's settings under `--config`'s, under the command line's. `Some` says why it is not to run.
    fn merged(&self, entry: &Entry) -> Result<(Vec<Setting>, Option<String>)> {
        let Invocation { settings: given, from_file, flags, .. } = self.invocation;
        let (mut own, (file, line)) = (self.own_settings(entry)?, given.split_at(*from_file));
        let mut file = file.to_vec();
        if stated_mode(given).or(stated_mode(&own)).unwrap_or_default() == ExecutionMode::Performance {
            if stated_mode(&own).unwrap_or_default() != ExecutionMode::Performance {
                own = without(&own, &OF_A_WHOLE_RUN);
            }
            if stated_mode(&file).is_none() {
                file = without(&file, &OF_A_WHOLE_RUN);
            }
        }
        let Flags { benchmark: theirs, machine, .. } = self.parse(&own)?;
        // A bound that is given displaces the entry's other one, if that is then in its way.
        let crosses = |min: Option<f64>, max: Option<f64>| min.zip(max).is_some_and(|(min, max)| min > max);
        if crosses(flags.benchmark.min_top_1, theirs.max_top_1) || crosses(theirs.min_top_1, flags.benchmark.max_top_1)
        {
            own = without(&own, &BOUNDS[..2]);
        }
        let hardware: Vec<_> = own.iter().filter(|setting| HARDWARE.contains(&&*setting.name)).cloned().collect();
        let mut settings = without(&overlaid(overlaid(own, &file), line), &OF_THE_HARNESS);
        settings.retain(|setting| self.is_for(setting, |_| true));
        // An entry's name tells its hardware, so flags may choose a GPU's backend, but nothing else.
        let (its, asked) = (gpus(&machine), gpus(&flags.machine));
        let wants_a_gpu = matches!(flags.machine.device, DeviceChoice::Wgpu | DeviceChoice::Cuda);
        let is_contradicted =
            its.is_some_and(|its| asked.is_some_and(|asked| asked != its) || (its == 0 && wants_a_gpu));
        if is_contradicted || its == Some(0) {
            settings = without(&settings, &HARDWARE);
            settings.extend(hardware);
        }
        Ok((
            settings,
            is_contradicted.then(|| "--device or --num_gpus asks for other hardware than its own".to_owned()),
        ))
    }

    /// Points the settings at the entry's data; `Some` says why there is none.
    fn find_data(&self, entry: &Entry, settings: &mut Vec<Setting>) -> Result<Option<String>> {
        let Some(usual) = entry.data_folders.first().filter(|_| !has(&self.invocation.settings, &DATA)) else {
            return Ok(None);
        };
        let Some(root) = &self.invocation.flags.benchmark.root_data_dir else {
            return Ok((!has(settings, &DATA))
                .then(|| format!("it needs data; give --root_data_dir a folder that holds {usual}/")));
        };
        let folders = storage::open(root)?.list("")?;
        let folders = folders.with_context(|| format!("{} does not exist; check --root_data_dir", root.display()))?;
        let is_it = |name: &str| entry.data_folders.iter().any(|wanted| wanted.eq_ignore_ascii_case(name));
        let Some(found) = folders.into_iter().map(|folder| folder.name).filter(|name| is_it(name)).min() else {
            return Ok(Some(format!(
                "{} has no folder {usual}/; --root_data_dir is the folder above the data sets",
                root.display()
            )));
        };
        *settings = overlaid(without(settings, &["dataset_mirror"]), &[Setting::text("data_dir", root.join(found))]);
        Ok(None)
    }

    fn case(&self, entry: &Entry) -> Result<Case> {
        let (mut settings, contradiction) = self.merged(entry)?;
        let flags = self.parse(&settings)?;
        let (mode, steps) = (flags.benchmark.execution_mode, flags.schedule.train_steps.unwrap_or(PERFORMANCE_STEPS));
        let mut supply = |rivals: &[&str], value: usize| {
            if !has(&settings, rivals) {
                settings.push(Setting::text(rivals[0], value.to_string()));
            }
        };
        if let Some(images) = entry.batch_per_device {
            supply(&["train_batch_size"], images.saturating_mul(flags.machine.num_gpus.unwrap_or(1).max(1)));
        }
        if mode == ExecutionMode::Performance {
            supply(&["train_steps", "train_epochs"], steps);
            supply(&["log_steps"], PERFORMANCE_LOG_STEPS.min(steps / 2).max(1));
        }
        let lacks = if flags.training.use_synthetic_data {
            settings = without(&settings, &["data_dir", "data_dir_small", "dataset", "dataset_mirror"]);
            None
        } else {
            self.find_data(entry, &mut settings)?
        };
        let flags = self.parse(&settings)?;
        let Benchmark { min_top_1, max_top_1, min_top_5, noskip_eval, .. } = flags.benchmark;
        let evaluates = mode != ExecutionMode::Performance || noskip_eval;
        check(&flags)?;

        let is_plain = |flag: &Arg| flag.get_help_heading() != Some(BENCHMARK) && flag.get_id() != "checkpoint";
        let trainer = if evaluates { Mode::TrainAndEval } else { Mode::Train };
        // The checkpoint describes the run, and a mirror image would be a second image to time.
        let is_for_scoring =
            |flag: &Arg| Mode::Eval.uses(flag) && flag.get_help_heading() != Some(SCHEDULE) && flag.get_id() != "tta";
        let mut training = self.arguments(&settings, |flag| is_plain(flag) && trainer.uses(flag));
        if !evaluates && !has(&settings, &OF_A_WHOLE_RUN[3..]) {
            training.push(format!("--save_checkpoints_steps={}", super::flags::MAX_STEPS).into());
        }
        let shown = |Setting { name, value }: &Setting| match value {
            Value::Text(text) => (name.clone(), text.to_string_lossy().into_owned()),
            Value::Switch(is_on) => (name.clone(), is_on.to_string()),
        };
        // `--weights` is then for `--init_checkpoint`, and what is trained here has only one set.
        let of_the_model =
            if flags.foreign.checkpoint.is_some() { settings.clone() } else { without(&settings, &["weights"]) };
        Ok(Case {
            name: entry.name.clone(),
            mode,
            bounds: Bounds { min_top_1, max_top_1, min_top_5 },
            evaluates,
            seed: flags.training.seed,
            log_steps: flags.training.log_steps as u64,
            lacks: contradiction.or(lacks),
            flags: settings.iter().map(shown).collect(),
            training,
            scoring: self.arguments(&of_the_model, |flag| is_plain(flag) && is_for_scoring(flag)),
            exporting: self.arguments(&of_the_model, |flag| is_plain(flag) && Mode::Export.uses(flag)),
            checkpoint: flags.foreign.checkpoint,
            python: flags.benchmark.python,
        })
    }
}

fn check(flags: &Flags) -> Result<()> {
    flags.hardware()?;
    let Benchmark { execution_mode: mode, min_top_1, max_top_1, skip_eval, .. } = flags.benchmark;
    let is_too_short = flags.schedule.train_steps.is_some_and(|steps| steps < 2 * flags.training.log_steps);
    let refusal = match mode {
        _ if min_top_1.zip(max_top_1).is_some_and(|(min, max)| min > max) => "--min_top_1 is above --max_top_1",
        ExecutionMode::Performance if is_too_short => {
            "--train_steps must be at least twice --log_steps, since the first are not timed"
        }
        ExecutionMode::Performance | ExecutionMode::Accuracy if flags.foreign.checkpoint.is_some() => {
            "--checkpoint is for --execution_mode inference or tflite_accuracy"
        }
        _ if flags.foreign.checkpoint.is_some() && flags.training.use_synthetic_data => {
            "--checkpoint needs real images for its accuracy; leave out --use_synthetic_data"
        }
        _ if flags.output.quantize.is_some() && mode != ExecutionMode::TfliteAccuracy => {
            "--quantize is for --execution_mode tflite_accuracy"
        }
        _ if skip_eval && mode != ExecutionMode::Performance => {
            "--skip_eval leaves no accuracy to measure; it is for --execution_mode performance"
        }
        _ => return Ok(()),
    };
    bail!(Usage(refusal.into()))
}
