//! Reading the command line in abseil's spellings, over the `--config` file.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, bail};
use clap::{Arg, Command, CommandFactory, FromArgMatches, ValueEnum};
use dawnwatch_storage::bucket::check_address;

use super::flags::{Flags, OTHER_TRAINERS, RIVALS, SCHEDULE, TPU_SCRIPT};
use super::values::switch;
use super::{Mode, Usage, config_file, terminal};

/// A flag under its own name.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub name: String,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Switch(bool),
    Text(OsString),
}

impl Setting {
    pub fn text(name: &str, value: impl Into<OsString>) -> Self {
        Self { name: name.to_owned(), value: Value::Text(value.into()) }
    }

    /// As clap reads it; `None` for a switch that is off, which it is anyway.
    pub fn spelled(&self, command: &Command) -> Option<OsString> {
        let mut spelled = OsString::from(format!("--{}", self.name));
        match &self.value {
            Value::Text(text) => spelled.extend([OsStr::new("="), text]),
            Value::Switch(true) => {}
            Value::Switch(false) => {
                spelled = format!("--{}", find(command, &format!("no{}", self.name))?.get_id()).into()
            }
        }
        Some(spelled)
    }
}

pub struct Invocation {
    pub mode: Mode,
    pub flags: Flags,
    /// From the file and the command line together.
    pub settings: Vec<Setting>,
    /// How many of the first are the file's.
    pub from_file: usize,
}

/// The flag called `name`, however its words are joined.
pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let name = name.replace('-', "_");
    let is_alias = |flag: &Arg| flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name.as_str()));
    command.get_arguments().find(|flag| flag.get_long() == Some(&name) || is_alias(flag))
}

pub fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), clap::ArgAction::SetTrue)
}

pub fn repeats(flag: &Arg) -> bool {
    matches!(flag.get_action(), clap::ArgAction::Append)
}

/// The known flags, and all else for clap to explain.
fn split(command: &Command, words: impl Iterator<Item = OsString>) -> Result<(Vec<Setting>, Vec<OsString>)> {
    let (mut words, mut settings, mut others) = (words.peekable(), Vec::new(), Vec::new());
    while let Some(word) = words.next() {
        let body = word.to_str().and_then(|word| word.strip_prefix("--").or(word.strip_prefix('-'))).unwrap_or("");
        let (name, attached) = body.split_once('=').map_or((body, None), |(name, value)| (name, Some(value)));
        let negated =
            || find(command, name.strip_prefix("no")?.trim_start_matches(['_', '-'])).filter(|f| is_switch(f));
        let (flag, value) = match (negated(), find(command, name), attached) {
            (Some(flag), _, None) => (flag, Value::Switch(false)),
            (_, Some(flag), Some(text)) if is_switch(flag) => {
                let refusal = || Usage(format!("--{} is true or false, not `{text}`", flag.get_id()));
                (flag, Value::Switch(switch(text).ok_or_else(refusal)?))
            }
            (_, Some(flag), None) if is_switch(flag) => {
                let stated = words.next_if(|next| ["true", "false"].iter().any(|word| next.eq_ignore_ascii_case(word)));
                (flag, Value::Switch(stated.is_none_or(|word| word.eq_ignore_ascii_case("true"))))
            }
            (_, Some(flag), Some(text)) => (flag, Value::Text(text.into())),
            (_, Some(flag), None) => {
                let next = words.next_if(|next| !next.as_encoded_bytes().starts_with(b"--"));
                (flag, Value::Text(next.ok_or_else(|| Usage(format!("--{} needs a value after it", flag.get_id())))?))
            }
            (_, None, _) => {
                others.push(word);
                continue;
            }
        };
        settings.retain(|earlier: &Setting| flag.get_id() != earlier.name.as_str() || repeats(flag));
        settings.push(Setting { name: flag.get_id().to_string(), value });
    }
    Ok((settings, others))
}

pub fn text_of<'a>(settings: &'a [Setting], name: &str) -> Option<&'a OsStr> {
    settings.iter().find_map(|setting| match &setting.value {
        Value::Text(text) if setting.name == name => Some(&**text),
        _ => None,
    })
}

fn displaces(given: &Setting, from_file: &Setting) -> bool {
    let are_rivals = |rivals: &&[&str]| rivals.contains(&&*given.name) && rivals.contains(&&*from_file.name);
    given.name == from_file.name || (given.value != Value::Switch(false) && RIVALS.iter().any(are_rivals))
}

/// `upper`, after what it leaves of `lower`.
pub fn overlaid(mut lower: Vec<Setting>, upper: &[Setting]) -> Vec<Setting> {
    lower.retain(|setting| !upper.iter().any(|given| displaces(given, setting)));
    lower.extend_from_slice(upper);
    lower
}

pub fn parse(program: &'static str, default_mode: Mode, words: impl Iterator<Item = OsString>) -> Result<Invocation> {
    let command = Flags::command().name(program).no_binary_name(true);
    let (mut settings, others) = split(&command, words)?;
    let given = settings.len();
    if let Some(path) = text_of(&settings, "config").filter(|path| !path.is_empty()) {
        let lower = config_file::read(Path::new(path), &command).map_err(|error| Usage(format!("{error:#}")))?;
        settings = overlaid(lower, &settings);
    }
    // Before anything can show it or write it down.
    for Setting { name, value } in &settings {
        if let Value::Text(text) = value {
            check_address(Path::new(text)).map_err(|error| Usage(format!("--{name}: {error}")))?;
        }
    }
    let named = text_of(&settings, "mode").and_then(|text| Mode::from_str(text.to_str()?, true).ok());
    let mode = named.unwrap_or(default_mode);
    terminal::speak_as(mode.speaker());

    let spelled: Vec<_> = settings.iter().filter_map(|setting| setting.spelled(&command)).collect();
    let mut shown = command.clone().about(mode.about()).after_help(format!("Example:\n  {}", mode.example()));
    shown = shown.override_usage(format!(
        "{program} {}[FLAGS]",
        if mode == Mode::Report { "--mode report PATH... " } else { "" }
    ));
    shown = shown.mut_args(|flag| if mode.uses(&flag) { flag } else { flag.hide(true) });
    let flags = Flags::from_arg_matches(&shown.try_get_matches_from(spelled.into_iter().chain(others))?)?;
    if let Some(word) = flags.output.paths.first().filter(|_| mode != Mode::Report) {
        bail!(Usage(format!(
            "unexpected argument '{}': only --mode report takes paths; did you mean --model_dir?",
            word.display()
        )));
    }

    let invocation = Invocation { mode, flags, from_file: settings.len() - given, settings };
    invocation.note_unused_flags();
    Ok(invocation)
}

impl Invocation {
    /// The flags given that `is_wanted`.
    fn given(&self, is_wanted: impl Fn(&Arg) -> bool) -> Vec<String> {
        let command = Flags::command();
        let flags = self.settings.iter().filter_map(|given| find(&command, &given.name));
        flags.filter(|flag| is_wanted(flag)).map(|flag| format!("--{}", flag.get_id())).collect()
    }

    fn note_unused_flags(&self) {
        // A file is often shared between the trainer and the evaluator.
        let (is_shared, is_for_tpus) =
            (self.flags.run.config.is_some(), |flag: &Arg| flag.get_help_heading() == Some(TPU_SCRIPT));
        let unused = self.given(|flag| is_for_tpus(flag) || !(self.mode.uses(flag) || is_shared));
        if unused.is_empty() || self.flags.watching.supervised || self.flags.benchmark.for_benchmark.is_some() {
        } else if self.given(is_for_tpus).is_empty() {
            log::warn!("this mode does not use {}", unused.join(", "));
        } else {
            log::info!("ignoring flags that concern only TPUs, TensorFlow or another mode: {}", unused.join(", "));
        }
    }

    /// The flags given that a `run.json` would make needless.
    pub fn descriptive_flags(&self) -> Vec<String> {
        let is_on_purpose = self.flags.run.config.is_none() && !self.flags.watching.supervised;
        self.given(|flag| is_on_purpose && matches!(flag.get_help_heading(), Some(SCHEDULE | OTHER_TRAINERS)))
    }

    /// The arguments of the evaluator that `train_and_eval` starts.
    pub fn for_companion(&self, model_dir: &Path) -> Vec<OsString> {
        let mut dropped = vec!["mode", "model_dir", "config", "once", "weights", "checkpoint", "checkpoint_pattern"];
        // Mixed precision is for training: scores stay comparable in fp32.
        dropped.extend(["dtype", "for_benchmark"]);
        if self.flags.training.use_synthetic_data {
            dropped.extend(["data_dir", "data_dir_small", "dataset", "dataset_mirror"]);
        }
        if self.flags.schedule.phases.is_none() {
            // It is then the size trained at, and a later plain evaluator must find its own rows.
            dropped.push("image_size");
        }
        let supervised = Setting { name: "supervised".into(), value: Value::Switch(true) };
        let own = [Setting::text("mode", "eval"), Setting::text("model_dir", model_dir), supervised];
        let (command, kept) = (Flags::command(), self.settings.iter().filter(|given| !dropped.contains(&&*given.name)));
        kept.chain(&own).filter_map(|setting| setting.spelled(&command)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Flags {
        parse("trainer", Mode::Train, line.split(' ').map(OsString::from)).unwrap().flags
    }

    #[test]
    fn the_flags_are_consistent() {
        Flags::command().debug_assert();
    }

    #[test]
    fn every_spelling_gives_the_same_flag() {
        for line in ["--model_dir D", "--model-dir=D", "-model_dir D", "--model_dir E --model_dir=D"] {
            assert_eq!(flags(line).run.model_dir, Some("D".into()), "{line}");
        }
        for (line, on) in [
            ("--use_fast_lr", true),
            ("--use_fast_lr=True", true),
            ("--use_fast_lr=false", false),
            ("--use_fast_lr false", false),
            ("--use_fast_lr --nouse_fast_lr", false),
            ("--no-use-fast-lr --use-fast-lr", true),
        ] {
            assert_eq!(flags(line).schedule.use_fast_lr, on, "{line}");
        }
        assert!(flags("--nesterov --nesterov=0").training.nonesterov);
        assert_eq!(flags("--train_batch_size 8 --batch-size 16").schedule.train_batch_size, Some(16));
    }
}
