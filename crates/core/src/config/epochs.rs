//! Epochs, which may be fractional, as steps and as text.

use serde::{Deserialize, Deserializer};

use crate::units::Step;

/// The step in which an epoch, perhaps fractional, begins.
pub fn step_at(epoch: f64, steps_per_epoch: f64) -> Step {
    // 0.29 × 100 is just under 29 in binary.
    Step((epoch * steps_per_epoch + 1e-7).floor() as u64)
}

/// The epoch of a checkpoint that does not tell it. No comparison with it holds, and JSON has it as `null`.
pub const UNKNOWN_EPOCH: f64 = f64::NAN;

/// `None` for [`UNKNOWN_EPOCH`].
pub fn known_epoch(epoch: f64) -> Option<f64> {
    (!epoch.is_nan()).then_some(epoch)
}

pub(crate) fn deserialize_epoch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(UNKNOWN_EPOCH))
}

/// A number to at most four decimals, without trailing zeros.
pub fn format_epoch(epoch: f64) -> String {
    match known_epoch(epoch) {
        Some(epoch) => format!("{epoch:.4}").trim_end_matches('0').trim_end_matches('.').to_owned(),
        None => "unknown".to_owned(),
    }
}
