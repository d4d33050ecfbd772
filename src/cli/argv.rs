//! The words of a command line, in abseil's spellings, and the `--config` file that they name.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::path::Path;

use anyhow::{Result, bail};
use clap::{Arg, ValueEnum};
use dawnwatch_storage::bucket::check_address;

use super::flags::values;
use super::given_flags::{GivenFlag, GivenFlags, Value};
use super::status::Usage;
use super::{Mode, config_file, parser};

const COLOUR_FLAGS: [&str; 2] = ["mean", "std"];

/// What was asked for, before any mode is chosen.
#[derive(Default)]
pub struct Argv {
    /// What `--config` sets and the command line does not override.
    pub from_file: GivenFlags,
    pub typed: GivenFlags,
    /// Paths, `--help` and mistakes, which are left to clap.
    pub others: Vec<OsString>,
}

impl Argv {
    pub fn read(words: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut read = Self::split(words)?;
        if let Some(path) = read.typed.text_of("config").filter(|path| !path.is_empty()) {
            let file = config_file::read(Path::new(path)).map_err(Usage::from_error)?;
            read.from_file = file.not_overridden_by(&read.typed);
        }
        // An address may hold a password, so it is checked before anything can show it or write it down.
        for GivenFlag { name, value } in read.flags().iter() {
            if let Value::Text(text) = value {
                check_address(Path::new(text)).map_err(|error| Usage(format!("--{name}: {error}")))?;
            }
        }
        Ok(read)
    }

    fn split(words: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut split = Self::default();
        let mut words = words.peekable();
        while let Some(word) = words.next() {
            let Some((flag, value)) = read_flag(&word, &mut words)? else {
                split.others.push(word);
                continue;
            };
            if !parser::may_repeat(flag) {
                split.typed.remove(flag.get_id().as_str());
            }
            split.typed.push(GivenFlag::new(flag, value));
        }
        Ok(split)
    }

    /// From the file and the command line together.
    pub fn flags(&self) -> GivenFlags {
        self.from_file.overlaid_with(&self.typed)
    }

    /// The mode that `--mode` names. A bad name is refused later, with the other bad values.
    pub fn mode(&self) -> Option<Mode> {
        Mode::from_str(self.flags().text_of("mode")?.to_str()?, true).ok()
    }
}

/// The flag that `word` begins, if any. Its value may be the next word.
fn read_flag(
    word: &OsStr,
    rest: &mut Peekable<impl Iterator<Item = OsString>>,
) -> Result<Option<(&'static Arg, Value)>> {
    let Some(body) = word.to_str().and_then(without_dashes) else { return Ok(None) };
    if let Some((name, text)) = body.split_once('=') {
        let Some(flag) = parser::find(name) else { return Ok(None) };
        return Ok(Some((flag, attached_value(flag, text)?)));
    }
    if let Some(switch) = negated_switch(body) {
        return Ok(Some((switch, Value::Switch(false))));
    }
    let Some(flag) = parser::find(body) else { return Ok(None) };
    Ok(Some((flag, following_value(flag, rest)?)))
}

fn without_dashes(word: &str) -> Option<&str> {
    word.strip_prefix("--").or(word.strip_prefix('-'))
}

/// The switch that `noX`, `no_X` or `no-X` turns off.
fn negated_switch(name: &str) -> Option<&'static Arg> {
    let name = name.strip_prefix("no")?.trim_start_matches(['_', '-']);
    parser::find(name).filter(|flag| parser::is_switch(flag))
}

fn attached_value(flag: &Arg, text: &str) -> Result<Value> {
    if !parser::is_switch(flag) {
        return Ok(Value::Text(text.into()));
    }
    match values::switch(text) {
        Some(is_on) => Ok(Value::Switch(is_on)),
        None => bail!(Usage(format!("--{} is true or false, not `{text}`", flag.get_id()))),
    }
}

fn following_value(flag: &Arg, rest: &mut Peekable<impl Iterator<Item = OsString>>) -> Result<Value> {
    if parser::is_switch(flag) {
        let stated = rest.next_if(|next| next.eq_ignore_ascii_case("true") || next.eq_ignore_ascii_case("false"));
        return Ok(Value::Switch(stated.is_none_or(|word| word.eq_ignore_ascii_case("true"))));
    }
    match rest.next_if(|next| !next.as_encoded_bytes().starts_with(b"--")) {
        Some(mut text) => {
            // timm's scripts take a colour as three words, and people copy that.
            let is_number =
                |word: &OsString| word.to_str().is_some_and(|word| word.trim_end_matches(',').parse::<f64>().is_ok());
            while let Some(next) =
                rest.next_if(|next| COLOUR_FLAGS.contains(&flag.get_id().as_str()) && is_number(next))
            {
                text.extend([OsStr::new(" "), &next]);
            }
            Ok(Value::Text(text))
        }
        None => bail!(Usage(format!("--{} needs a value after it", flag.get_id()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::train::TrainArgs;

    fn args(line: &str) -> TrainArgs {
        Argv::read(line.split(' ').map(OsString::from)).unwrap().flags().parse().unwrap()
    }

    #[test]
    fn every_spelling_gives_the_same_flag() {
        for line in ["--model_dir D", "--model-dir=D", "-model_dir D", "--model_dir E --model_dir=D"] {
            assert_eq!(args(line).model_dir.path, Some("D".into()), "{line}");
        }
        for (line, on) in [
            ("--use_fast_lr", true),
            ("--use_fast_lr=True", true),
            ("--use_fast_lr=false", false),
            ("--use_fast_lr false", false),
            ("--use_fast_lr --nouse_fast_lr", false),
            ("--no-use-fast-lr --use-fast-lr", true),
        ] {
            assert_eq!(args(line).run.schedule.use_fast_lr, on, "{line}");
        }
        assert!(args("--nesterov --nesterov=0").training.nonesterov);
        assert_eq!(args("--train_batch_size 8 --batch-size 16").run.schedule.train_batch_size, Some(16));
    }
}
