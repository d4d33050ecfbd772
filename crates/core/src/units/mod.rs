//! The two quantities that every part of a run is labelled with.

mod step;
mod wall_time;

pub use step::Step;
pub use wall_time::WallTime;
