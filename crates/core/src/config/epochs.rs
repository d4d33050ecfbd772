//! Epochs, which may be fractional, as steps and as text.

use crate::units::Step;

/// The step in which an epoch, perhaps fractional, begins.
pub fn step_at(epoch: f64, steps_per_epoch: f64) -> Step {
    // 0.29 × 100 is just under 29 in binary.
    Step((epoch * steps_per_epoch + 1e-7).floor() as u64)
}

/// A number to at most four decimals, without trailing zeros.
pub fn format_epoch(epoch: f64) -> String {
    format!("{epoch:.4}").trim_end_matches('0').trim_end_matches('.').to_owned()
}
