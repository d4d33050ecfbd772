//! A directory that another trainer writes. Flags, file names and JSON files have to tell what `run.json` would.

mod discovery;
mod events;
mod hours;
mod model_config;
mod run;
mod timeline;

pub use model_config::ModelConfig;
pub use run::detect;
