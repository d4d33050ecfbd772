//! The benchmark harness. It runs the ordinary commands as processes of their own, and reads what they write.

mod baseline;
mod case;
pub mod catalogue;
mod child_report;
mod harness;
mod machine;
mod measurement;
mod process;
mod resume_marker;
mod sampler;
mod summary;
pub mod table;
mod tflite;
mod throughput;
mod trial;
mod trial_folder;
mod verdict;

pub use baseline::Baseline;
pub use case::{Bounds, Case, ExecutionMode};
pub use child_report::{ChildReport, ChildTask, EXIT_UNSUPPORTED, counts};
pub use harness::Harness;
pub use verdict::{TrialResult, Verdict};
