//! The titles in the help that several groups share. They decide nothing else.

pub const BENCHMARKS: &str = "Benchmarks";
pub const DATA: &str = "Data";
pub const SCHEDULE: &str = "Schedule";
pub const TRAINING: &str = "Training";
pub const CHECKPOINTS: &str = "Checkpoints";
pub const EVALUATION: &str = "Evaluation";
pub const GOAL: &str = "Target";
pub const OTHER_TRAINERS: &str = "Other trainers' checkpoints";
pub const HARDWARE: &str = "Hardware";
