//! Plain types, and the files that a model directory stores.

pub mod config;
pub mod log_subject;
pub mod migrations;
pub mod panics;
pub mod progress;
pub mod run;
pub mod table;
pub mod units;
