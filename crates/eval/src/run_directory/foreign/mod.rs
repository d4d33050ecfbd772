//! A directory that another trainer writes. What the run records, and else flags and assumptions, stand in for `run.json`.
//!
//! | Job | Modules |
//! |---|---|
//! | put the parts together, and follow the run | `opening`, `run` |
//! | find checkpoints, and keep them until they are scored | `discovery`, `numbering`, `tracker`, `hold` |
//! | choose the network, the size, the preprocessing and the labels | `model_config`, `network`, `view`, `calibration`, `labelling` |
//! | tell epochs and hours | `timeline`, `hours`, `start`, `events` |
//! | go on from scores that are stored already | `earlier` |

mod calibration;
mod discovery;
mod earlier;
mod events;
mod hold;
mod hours;
mod labelling;
mod model_config;
mod network;
mod numbering;
mod opening;
mod run;
mod start;
mod timeline;
mod tracker;
mod view;

pub use earlier::Earlier;
pub use model_config::ModelConfig;
pub use opening::detect;
