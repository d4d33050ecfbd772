//! What a score of another trainer's checkpoint rests on, and where each part of that came from.
//!
//! Unlike the conditions, this never keeps two scores out of one table. Its serialised names are a stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{Origin, Sourced};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    pub trainer: String,
    pub statements: Vec<Statement>,
    /// False if hours count from the first checkpoint, and so leave out the time before it.
    pub is_start_known: bool,
    /// The epochs from one checkpoint to the next, if the trainer is known to save at such intervals.
    pub save_interval: Option<f64>,
    pub counting: Counting,
    /// Whether the trainer's own numbers have confirmed the statements, beyond what chance explains.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_matched: bool,
}

/// How numbers that a run does not explain are read. It is stored, since the files that showed it may be deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counting {
    /// Whether the first epoch is number 0.
    pub epochs_from_zero: bool,
    /// Whether the number in a name such as `net_500.pt` is a step. Otherwise it is an epoch.
    pub names_hold_steps: bool,
    /// Whether checkpoints are numbered by when they were saved, because the first told neither its step nor its epoch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_time: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub topic: Topic,
    /// For people.
    pub value: String,
    #[serde(flatten)]
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Network,
    Weights,
    Size,
    Crop,
    Interpolation,
    Normalization,
    Data,
    Classes,
    Epochs,
    Clock,
}

impl Topic {
    pub fn name(self) -> &'static str {
        self.name_and_flag().0
    }

    /// What sets it.
    pub fn flag(self) -> &'static str {
        self.name_and_flag().1
    }

    fn name_and_flag(self) -> (&'static str, &'static str) {
        match self {
            Self::Network => ("network", "--network"),
            Self::Weights => ("weights", "--weights"),
            Self::Size => ("size", "--image_size or --phases"),
            Self::Crop => ("crop", "--crop_pct"),
            Self::Interpolation => ("interpolation", "--interpolation"),
            Self::Normalization => ("normalisation", "--mean or --std"),
            Self::Data => ("data", "--data_dir"),
            Self::Classes => ("classes", "--classes"),
            Self::Epochs => ("epochs", "--steps_per_epoch or --checkpoint_pattern"),
            Self::Clock => ("clock", "--start_time"),
        }
    }

    pub fn affects_accuracy(self) -> bool {
        !matches!(self, Self::Epochs | Self::Clock)
    }
}

impl Statement {
    pub fn new(topic: Topic, sourced: Sourced<impl ToString>) -> Self {
        Self { topic, value: sourced.value.to_string(), origin: sourced.origin }
    }

    /// The value, with where it came from.
    pub fn explained(&self) -> String {
        let Self { topic, value, origin } = self;
        match origin {
            Origin::Flag => format!("{value} (from {})", topic.flag()),
            Origin::Recorded(place) => format!("{value} (from {place})"),
            Origin::Matched => format!("{value} (reproduces the trainer's accuracy)"),
            Origin::Assumed => format!("{value} (assumed; set it with {})", topic.flag()),
        }
    }

    /// An assumption is a warning, so that it shows however quiet the log is.
    pub fn log(&self) {
        let level = if self.origin == Origin::Assumed { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{self}");
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.topic.name(), self.explained())
    }
}

impl Basis {
    pub fn log(&self) {
        log::info!("trainer: {}", self.trainer);
        for statement in &self.statements {
            statement.log();
        }
    }

    pub fn statement(&self, topic: Topic) -> Option<&Statement> {
        self.statements.iter().find(|statement| statement.topic == topic)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Renaming a field or a variant would make stored scores unreadable.
    #[test]
    fn the_stored_form_stays_readable() {
        let stored = r#"{"trainer": "timm", "is_start_known": true, "save_interval": 1.0,
            "counting": {"epochs_from_zero": false, "names_hold_steps": false},
            "statements": [{"topic": "size", "value": "64 pixels", "origin": "recorded", "place": "args.yaml"},
                           {"topic": "crop", "value": "whole", "origin": "assumed"}]}"#;
        let basis: Basis = serde_json::from_str(stored).unwrap();
        let lines: Vec<_> = basis.statements.iter().map(Statement::to_string).collect();
        assert_eq!(lines, ["size: 64 pixels (from args.yaml)", "crop: whole (assumed; set it with --crop_pct)"]);
    }
}
