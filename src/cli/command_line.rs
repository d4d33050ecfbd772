//! Parsing a command line together with its `--config` file.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Command, FromArgMatches};
use dawnwatch_storage::bucket::check_address;

use super::config_file::{self, Entries};
use super::given_flags::{GivenFlag, GivenFlags, Value};
use super::modes::{self, Mode};
use super::status::Usage;

/// A command line before it is parsed.
pub struct Input {
    /// The mode comes first.
    pub words: Vec<OsString>,
    /// What `--config` holds, if that has been read already.
    pub config: Option<Entries>,
}

pub struct CommandLine {
    pub mode: Mode,
    pub typed: GivenFlags,
    /// This mode's flags that `--config` sets and the command line does not override.
    pub from_file: GivenFlags,
}

/// This process's arguments. People copy `--mean R G B` from timm's scripts, so those three become one word.
pub fn words() -> Vec<OsString> {
    let mut words: Vec<OsString> = Vec::new();
    for word in std::env::args_os().skip(1) {
        let is_number = word.to_str().is_some_and(|word| word.trim_end_matches(',').parse::<f64>().is_ok());
        match &mut words[..] {
            // A script's own arguments stay as they are.
            [mode, ..] if mode == "run" => words.push(word),
            [.., flag, value] if is_number && (flag == "--mean" || flag == "--std") => {
                value.extend([OsStr::new(" "), &word])
            }
            _ => words.push(word),
        }
    }
    words
}

impl CommandLine {
    /// Help comes back as a [`clap::Error`].
    pub fn parse(Input { mut words, config }: Input) -> Result<Self> {
        let (mut typed, mut from_file) = <(GivenFlags, GivenFlags)>::default();
        // Errors wait for the second pass, since the file may give a flag that a typed one requires.
        let first_pass = modes::command().ignore_errors(true).try_get_matches_from(&words)?;
        let mode = first_pass.subcommand_name().and_then(modes::named);
        if let Some((mode, (_, matches))) = mode.zip(first_pass.subcommand()) {
            typed = GivenFlags::typed(mode, matches);
            let file = read_config(typed.text_of("config").map(Path::new), config).map_err(Usage::from_error)?;
            // A file is often shared between the trainer and the evaluator.
            from_file = file.filtered(|flag| is_taken_from_a_file(mode, &flag.name)).not_overridden_by(&typed);
            check_addresses(&from_file.overlaid_with(&typed))?;
            words.splice(1..1, from_file.to_arguments());
        }
        let matches = modes::command().try_get_matches_from(words).map_err(|error| with_tip(error, mode))?;
        Ok(Self { mode: Mode::from_arg_matches(&matches)?, typed, from_file })
    }

    /// From the file and the command line together.
    pub fn flags(&self) -> GivenFlags {
        self.from_file.overlaid_with(&self.typed)
    }
}

/// The `average` that a file gives the evaluator must not turn every export into a soup.
fn is_taken_from_a_file(mode: &Command, name: &str) -> bool {
    modes::flag_of(mode, name).is_some() && (mode.get_name(), name) != ("export", "average")
}

fn read_config(path: Option<&Path>, already_read: Option<Entries>) -> Result<GivenFlags> {
    let entries = already_read.map_or_else(|| config_file::read(path), Ok)?;
    config_file::flags(&entries).with_context(|| format!("--config {}", path.unwrap_or(Path::new("")).display()))
}

/// An address may hold a password, so it is checked before anything can show it or write it down.
fn check_addresses(flags: &GivenFlags) -> Result<(), Usage> {
    for GivenFlag { name, value } in flags.iter() {
        if let Value::Text(text) = value {
            check_address(Path::new(text)).map_err(|error| Usage(format!("--{name}: {error}")))?;
        }
    }
    Ok(())
}

/// Replaces clap's guess at an unexpected word, where we know better.
fn with_tip(mut error: clap::Error, mode: Option<&Command>) -> clap::Error {
    // It would repeat the guess, and spell out every group of flags.
    error.remove(ContextKind::Usage);
    if error.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(word)) = error.get(ContextKind::InvalidArg)
        && let Some(tip) = mode.and_then(|mode| tip_for(word, mode))
    {
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn tip_for(word: &str, mode: &Command) -> Option<String> {
    let this = mode.get_name();
    if word.parse::<f64>().is_ok_and(f64::is_sign_negative) {
        return Some("no flag takes a negative number".into());
    }
    let Some(name) = word.strip_prefix("--") else {
        let is_second_path = !word.starts_with('-') && mode.get_positionals().next().is_some();
        return is_second_path.then(|| format!("{this} takes one model directory; give the images with --data_dir"));
    };
    if this == "benchmark" && name.ends_with("target") {
        return Some("a benchmark does not check --target; give --min_top_1 or --min_top_5".into());
    }
    let others: Vec<_> =
        modes::all().filter(|other| modes::flag_of(other, name).is_some()).map(Command::get_name).collect();
    Some(match modes::nearest_flag([mode], name) {
        _ if !others.is_empty() => format!("{this} does not use {word}; leave it out. It is for {}", others.join(", ")),
        Some(flag) => format!("did you mean --{flag}?"),
        None => "--help lists the flags, and CHANGELOG.md those that were renamed".into(),
    })
}
