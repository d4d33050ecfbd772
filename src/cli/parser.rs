//! One clap parser for the flags of all modes. Every mode accepts every flag, and reads only its own.

use std::sync::LazyLock;

use clap::{Arg, ArgAction, Command, ValueEnum};

use super::Mode;
use super::flags::{ChildFlags, FlagSet, TpuScriptFlags, heading};

static PARSER: LazyLock<Command> = LazyLock::new(|| {
    let flags = flags_in_help_order().into_iter().enumerate().map(|(index, flag)| flag.display_order(index));
    Command::new(env!("CARGO_PKG_NAME"))
        .version(env!("CARGO_PKG_VERSION"))
        .no_binary_name(true)
        .max_term_width(110)
        .args(flags)
});

fn flags_in_help_order() -> Vec<Arg> {
    let mut sets: Vec<FlagSet> = Mode::value_variants().iter().map(|mode| mode.flags()).collect();
    sets.push(FlagSet::of::<ChildFlags>().and::<TpuScriptFlags>());

    let mut flags: Vec<Arg> = Vec::new();
    for flag in sets.iter().flat_map(FlagSet::iter) {
        if flags.iter().all(|earlier| earlier.get_id() != flag.get_id()) {
            flags.push(flag.clone());
        }
    }
    flags.sort_by_key(|flag| heading::IN_ORDER.iter().position(|&title| flag.get_help_heading() == Some(title)));
    flags
}

pub fn command() -> Command {
    PARSER.clone()
}

pub fn flags() -> impl Iterator<Item = &'static Arg> {
    PARSER.get_arguments()
}

/// The flag with this name or alias, whether its words are joined by `_` or `-`.
pub fn find(name: &str) -> Option<&'static Arg> {
    let name = name.replace('-', "_");
    let has_alias = |flag: &Arg| flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&name.as_str()));
    flags().find(|flag| flag.get_long() == Some(&name) || has_alias(flag))
}

pub fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

pub fn may_repeat(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        command().debug_assert();
    }

    #[test]
    fn no_mode_holds_a_flag_twice() {
        for mode in Mode::value_variants() {
            let flags = mode.flags();
            for flag in flags.iter() {
                let count = flags.iter().filter(|other| other.get_id() == flag.get_id()).count();
                assert_eq!(count, 1, "{} in {mode:?}", flag.get_id());
            }
        }
    }
}
