//! Reports: time to accuracy, comparisons of runs, the page and the workbook.
//!
//! A [`Run`] is read from a model directory or a results file. A [`Report`] names, groups and ranks some, and has the
//! verdict on them. `text`, `json`, `page`, `workbook` and `dawnbench` each render one format.

pub mod audit_page;
mod average;
mod axis;
mod caveats;
mod chart;
mod comparison;
mod criteria;
mod curve;
pub mod dawnbench;
mod details;
mod directory;
pub mod flips_page;
mod health;
mod human_time;
pub mod json;
mod naming;
mod optimism;
pub mod page;
mod phrases;
mod pictures;
mod point;
pub mod private_page;
mod reading;
mod report;
mod results_file;
mod run;
mod run_label;
pub mod seal;
mod seeds;
mod shareable;
mod source;
mod state;
pub mod text;
mod unfinished;
mod verdict;
pub mod workbook;

pub use criteria::{Criteria, ReadOptions};
pub use curve::Curve;
pub use details::Details;
pub use health::{Death, Health};
pub use optimism::Readings;
pub use pictures::Pictures;
pub use point::{Point, best};
pub use report::Report;
pub use run::Run;
pub use state::{RunState, TrainerStatus};
