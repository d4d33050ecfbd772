//! Reports: time to accuracy, comparisons of runs, the page and the workbook.
//!
//! A [`Run`] is read from a model directory or a results file. `text`, `json`, `page`, `workbook` and `dawnbench` each
//! render runs in one format.

mod axis;
mod caveats;
mod chart;
mod comparison;
mod criteria;
mod curve;
pub mod dawnbench;
mod details;
mod directory;
mod human_time;
pub mod json;
pub mod page;
mod phrases;
mod point;
pub mod private_page;
mod reading;
mod results_file;
mod run;
mod run_label;
pub mod seal;
mod seeds;
mod shareable;
mod state;
pub mod text;
pub mod workbook;

pub use criteria::{Criteria, ReadOptions};
pub use curve::Curve;
pub use details::Details;
pub use point::{Point, best};
pub use run::Run;
pub use state::{RunState, TrainerStatus};
