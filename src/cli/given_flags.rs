//! Flags as they were given, before their values are parsed. In this form they can be merged and passed on.

use std::ffi::{OsStr, OsString};

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command};

use super::flags::MODEL_DIR;
use super::modes;

/// Pairs of flags that say one thing in two ways. Either overrides the other in a lower layer, such as `--config`.
const ALTERNATIVES: [[&str; 2]; 8] = [
    ["model_dir", "checkpoint"],
    ["data_dir", "dataset"],
    ["recipe", "use_fast_lr"],
    ["train_epochs", "train_steps"],
    ["save_checkpoints_steps", "save_checkpoints_secs"],
    ["nesterov", "nonesterov"],
    ["skip_eval", "noskip_eval"],
    ["benchmark_methods", "benchmark_name"],
];

pub fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

pub fn may_repeat(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

fn parser_of<Group: Args>() -> Command {
    Group::augment_args(Command::new(modes::PROGRAM).no_binary_name(true))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Switch(bool),
    Text(OsString),
}

#[derive(Clone, Debug, PartialEq)]
pub struct GivenFlag {
    pub name: String,
    pub value: Value,
}

impl GivenFlag {
    pub fn text(name: &str, text: impl Into<OsString>) -> Self {
        Self { name: name.to_owned(), value: Value::Text(text.into()) }
    }

    pub fn switch(name: &str, is_on: bool) -> Self {
        Self { name: name.to_owned(), value: Value::Switch(is_on) }
    }

    /// As clap reads it. A switch that is off needs no argument, unless it has a `--no` twin.
    pub fn to_argument(&self) -> Option<OsString> {
        match &self.value {
            Value::Text(text) => {
                let mut argument = OsString::from(format!("--{}=", self.name));
                argument.push(text);
                Some(argument)
            }
            Value::Switch(true) => Some(format!("--{}", self.name).into()),
            Value::Switch(false) => {
                modes::find_flag(&format!("no{}", self.name)).map(|(_, twin)| format!("--{}", twin.get_id()).into())
            }
        }
    }

    fn overrides(&self, lower: &Self) -> bool {
        let is_their_pair = |pair: &[&str; 2]| pair.contains(&&*self.name) && pair.contains(&&*lower.name);
        let is_off = self.value == Value::Switch(false);
        self.name == lower.name || (!is_off && ALTERNATIVES.iter().any(is_their_pair))
    }
}

#[derive(Clone, Debug, Default)]
pub struct GivenFlags(Vec<GivenFlag>);

impl GivenFlags {
    /// The flags that clap has found on the command line.
    pub fn typed(mode: &Command, matches: &ArgMatches) -> Self {
        let mut typed = Self::default();
        for flag in mode.get_arguments() {
            let id = flag.get_id().as_str();
            let name = if id == MODEL_DIR { Some("model_dir") } else { flag.get_long() };
            let is_typed = matches.value_source(id) == Some(ValueSource::CommandLine);
            let Some(name) = name.filter(|_| is_typed) else { continue };
            if is_switch(flag) {
                let turned_off = name.strip_prefix("no").filter(|twin| modes::flag_of(mode, twin).is_some());
                typed.push(GivenFlag::switch(turned_off.unwrap_or(name), turned_off.is_none()));
            } else {
                typed.0.extend(matches.get_raw(id).into_iter().flatten().map(|text| GivenFlag::text(name, text)));
            }
        }
        typed
    }

    pub fn iter(&self) -> impl Iterator<Item = &GivenFlag> {
        self.0.iter()
    }

    pub fn push(&mut self, flag: GivenFlag) {
        self.0.push(flag);
    }

    pub fn append(&mut self, others: &Self) {
        self.0.extend_from_slice(&others.0);
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|flag| flag.name != name);
    }

    pub fn has(&self, name: &str) -> bool {
        self.iter().any(|flag| flag.name == name)
    }

    pub fn has_any_of<Group: Args>(&self) -> bool {
        !self.only::<Group>().0.is_empty()
    }

    pub fn text_of(&self, name: &str) -> Option<&OsStr> {
        self.iter().find_map(|flag| match &flag.value {
            Value::Text(text) if flag.name == name => Some(text.as_os_str()),
            _ => None,
        })
    }

    pub fn filtered(&self, is_kept: impl Fn(&GivenFlag) -> bool) -> Self {
        Self(self.iter().filter(|flag| is_kept(flag)).cloned().collect())
    }

    pub fn only<Group: Args>(&self) -> Self {
        let group = parser_of::<Group>();
        self.filtered(|flag| modes::flag_of(&group, &flag.name).is_some())
    }

    pub fn without<Group: Args>(&self) -> Self {
        let group = parser_of::<Group>();
        self.filtered(|flag| modes::flag_of(&group, &flag.name).is_none())
    }

    pub fn except(&self, names: &[&str]) -> Self {
        self.filtered(|flag| !names.contains(&flag.name.as_str()))
    }

    pub fn not_overridden_by(&self, upper: &Self) -> Self {
        self.filtered(|flag| !upper.iter().any(|other| other.overrides(flag)))
    }

    /// Both layers together, where `upper` wins.
    pub fn overlaid_with(&self, upper: &Self) -> Self {
        let mut merged = self.not_overridden_by(upper);
        merged.append(upper);
        merged
    }

    /// Each as `--name`, for a message.
    pub fn names(&self) -> Vec<String> {
        self.iter().map(|flag| format!("--{}", flag.name)).collect()
    }

    pub fn to_arguments(&self) -> Vec<OsString> {
        self.iter().filter_map(GivenFlag::to_argument).collect()
    }

    /// The values of the group's flags. Any others are left out.
    pub fn parse<Group: Args>(&self) -> Result<Group> {
        let matches = parser_of::<Group>().try_get_matches_from(self.only::<Group>().to_arguments())?;
        Ok(Group::from_arg_matches(&matches)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alternative_is_a_flag() {
        for name in ALTERNATIVES.as_flattened() {
            assert!(modes::find_flag(name).is_some_and(|(_, flag)| flag.get_id() == name), "{name}");
        }
    }
}
