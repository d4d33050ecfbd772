//! The far side of `python/dawnwatch/_watcher`: from what a script's processes report, to runs for the evaluator.
//!
//! | Module | Job |
//! |---|---|
//! | `messages` | what Python sends |
//! | `intake` | stores the images and pickles among that. `dawnwatch.Run` uses it too. |
//! | `connection` | one process's conversation |
//! | `session` | all that one command starts |
//! | `joining` | the ranks' shares of a pass, as one |
//! | `snapshots` | which snapshot has a pass's images |
//! | `evaluations` | which table a pass belongs to |
//! | `places`, `run_folder`, `marks` | which folder a training belongs to, and where a resumed one goes on |
//! | `training` | one run's passes, as they are placed |
//! | `shelf`, `retention` | one evaluation's checkpoints, and which are kept |
//! | `notices` | what the log says, once |

mod connection;
mod evaluations;
mod intake;
mod joining;
mod marks;
mod messages;
mod notices;
mod places;
mod retention;
mod run_folder;
mod session;
mod shelf;
mod snapshots;
#[cfg(test)]
mod tests;
mod training;

pub use connection::listen;
pub use intake::serve_run;
pub use places::Places;
pub use session::{Session, Settings, Table};
