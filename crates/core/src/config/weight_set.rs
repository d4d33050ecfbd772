//! `--weights`.

use serde::{Deserialize, Serialize};

/// A checkpoint may hold the trained weights, their moving average, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum WeightSet {
    Raw,
    Ema,
}

impl std::fmt::Display for WeightSet {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Raw => "raw",
            Self::Ema => "EMA",
        })
    }
}
