//! Training: check a [`Plan`], take over a model directory, and run the steps.
//!
//! The loop is in `steps`. Every rank runs it, and the first rank also does what is in `leader`.

mod all_reduce;
mod compute;
mod follower;
mod handshake;
mod leader;
mod loss_scale;
mod memory;
mod meter;
mod model_dir;
mod network;
mod optimizer;
mod plan;
mod pretrained;
pub mod ranks;
mod replica;
mod replicas;
mod resume;
mod retention;
mod saver;
mod set_aside;
mod settings;
mod state;
mod steps;
mod stop_request;
mod trainer;

pub use compute::{scoring_device, size_thread_pool};
pub use follower::follow;
pub use plan::Plan;
pub use retention::Retention;
pub use settings::{SaveEvery, Settings};
pub use steps::Outcome;
pub use trainer::Trainer;
