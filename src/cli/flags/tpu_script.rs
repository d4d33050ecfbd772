//! Flags that are read and dropped, so that the command line of tensorflow/tpu's script works unchanged.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

const SWITCHES: [&str; 5] = ["use_tpu", "transpose_input", "skip_host_call", "use_cache", "use_async_checkpointing"];
const WITH_VALUES: [&str; 11] = [
    "tpu",
    "tpu_name",
    "tpu_zone",
    "gcp_project",
    "master",
    "num_cores",
    "data_format",
    "num_parallel_calls",
    "steps_per_eval",
    "profile_every_n_steps",
    "export_dir",
];

#[derive(Clone)]
pub struct TpuScriptFlags {
    pub is_any_given: bool,
}

impl Args for TpuScriptFlags {
    fn augment_args(command: Command) -> Command {
        let switches = SWITCHES.map(|name| Arg::new(name).long(name).action(ArgAction::SetTrue));
        let with_values = WITH_VALUES.map(|name| Arg::new(name).long(name));
        command.args(switches).args(with_values)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TpuScriptFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |name: &&str| matches.value_source(name) == Some(ValueSource::CommandLine);
        Ok(Self { is_any_given: SWITCHES.iter().chain(&WITH_VALUES).any(is_given) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
