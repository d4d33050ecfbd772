//! From logits and labels to metrics, with their intervals. Nothing here does I/O.
//!
//! | Module | Job |
//! |---|---|
//! | `list` | every metric. **A new one goes there, and nowhere else.** |
//! | `metric`, `target`, `estimates` | a metric as flags, files and reports use it |
//! | `label`, `prediction`, `answers` | what each image is, and what a network said of it |
//! | `sample` | some of those images, and the ways of measuring them |
//! | `counts`, `ranking`, `calibration` | what the metrics are computed from |
//! | `interval` | the jackknife, and the intervals that follow from it |
//! | `difference`, `optimism` | whether one score is better than another, and how far the best of many is flattered |

mod answers;
mod calibration;
mod counts;
mod difference;
mod estimates;
mod interval;
mod label;
mod list;
mod metric;
mod optimism;
mod prediction;
mod ranking;
mod sample;
mod target;
#[cfg(test)]
mod tests;
mod unit;

pub use answers::{Answer, Answers};
pub use calibration::{Bin, Calibration};
pub use difference::Difference;
pub use estimates::Estimates;
pub use interval::Estimate;
pub use label::{Label, Problem, USUAL_THRESHOLD};
pub use metric::Metric;
pub use optimism::{Blocks, optimism};
pub use prediction::{Marking, Prediction, TOP, unmasked};
pub use sample::Sample;
pub use target::Target;
pub use unit::Unit;
