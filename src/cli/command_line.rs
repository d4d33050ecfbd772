//! The words of a command line, checked for one mode.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{ArgMatches, FromArgMatches};

use super::argv::Argv;
use super::flags::{ChildFlags, CommandFlags, ReportedRunFlags, TpuScriptFlags};
use super::given_flags::GivenFlags;
use super::status::Usage;
use super::{Mode, Program, help};

pub struct CommandLine {
    pub mode: Mode,
    pub words: Argv,
    pub config: Option<PathBuf>,
    pub child: ChildFlags,
    matches: ArgMatches,
}

impl CommandLine {
    /// Checks every flag's value, even where the mode does not use the flag. Help comes back as a [`clap::Error`].
    pub fn parse(program: Program, mode: Mode, words: Argv) -> Result<Self> {
        let mut arguments = words.flags().to_arguments();
        arguments.extend_from_slice(&words.others);
        let parser = help::parser_with_help(program, mode, help::Length::asked_by(&words.others));
        let matches = parser.try_get_matches_from(arguments)?;

        if mode != Mode::Report
            && let Some(path) = ReportedRunFlags::from_arg_matches(&matches)?.paths.first()
        {
            bail!(Usage(format!(
                "unexpected argument '{}': only --mode report takes paths; did you mean --model_dir?",
                path.display()
            )));
        }
        let config = CommandFlags::from_arg_matches(&matches)?.config;
        let child = ChildFlags::from_arg_matches(&matches)?;
        Ok(Self { mode, words, config, child, matches })
    }

    /// A mode's own struct of arguments.
    pub fn args<ModeArgs: FromArgMatches>(&self) -> Result<ModeArgs> {
        Ok(ModeArgs::from_arg_matches(&self.matches)?)
    }

    pub fn flags(&self) -> GivenFlags {
        self.words.flags()
    }

    pub fn warn_of_unused_flags(&self) {
        // The command that started this one has spoken for both.
        if self.child.supervised || self.child.is_in_a_benchmark() {
            return;
        }
        let given = self.flags();
        let used = self.mode.flags();
        let unused = if self.config.is_some() {
            // A file is often shared between the trainer and the evaluator.
            given.only::<TpuScriptFlags>()
        } else {
            given.filtered(|flag| !used.contains(&flag.name))
        };
        let names = unused.names().join(", ");
        if unused.has_any_of::<TpuScriptFlags>() {
            log::info!("ignoring flags that concern only TPUs, TensorFlow or another mode: {names}");
        } else if !names.is_empty() {
            log::warn!("this mode does not use {names}");
        }
    }
}
