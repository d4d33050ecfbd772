//! `--weights`.

use serde::{Deserialize, Serialize};

use super::choice::Choice;

/// A checkpoint may hold the trained weights, their moving average, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightSet {
    Raw,
    Ema,
}

impl Choice for WeightSet {
    const ALL: &[Self] = &[Self::Raw, Self::Ema];

    fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Ema => "ema",
        }
    }
}

impl std::fmt::Display for WeightSet {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Raw => "raw",
            Self::Ema => "EMA",
        })
    }
}
