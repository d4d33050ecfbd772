//! Reading a group of flags without taking it.

use std::ops::Deref;

use clap::{ArgMatches, Args, Command, FromArgMatches};

/// A group that a mode reads, although its help leaves the flags out and it warns of them as unused.
/// A struct must not hold the same group both in this way and plainly, since clap gives the plain field the values.
#[derive(Clone)]
pub struct Unlisted<T>(T);

impl<T> Deref for Unlisted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: FromArgMatches> Args for Unlisted<T> {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl<T: FromArgMatches> FromArgMatches for Unlisted<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        T::from_arg_matches(matches).map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.update_from_arg_matches(matches)
    }
}
