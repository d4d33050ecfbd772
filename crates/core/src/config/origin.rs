//! Where a value came from. Scores store this, so the serialised names must not change.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "origin", content = "place", rename_all = "snake_case")]
pub enum Origin {
    Flag,
    /// The run recorded it, in this place.
    Recorded(String),
    /// Nothing records it, but it reproduces the accuracy that the trainer measured.
    Matched,
    /// Nothing confirms it.
    Assumed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sourced<T> {
    pub value: T,
    pub origin: Origin,
}

impl<T> Sourced<T> {
    pub fn flag(value: T) -> Self {
        Self { value, origin: Origin::Flag }
    }

    pub fn recorded(value: T, place: &str) -> Self {
        Self { value, origin: Origin::Recorded(place.to_owned()) }
    }

    pub fn assumed(value: T) -> Self {
        Self { value, origin: Origin::Assumed }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Sourced<U> {
        Sourced { value: change(self.value), origin: self.origin }
    }
}
