//! What a directory holds, and how it is to be scored.
//!
//! ```text
//! trainers -> evidence -> resolve -> RunSpec
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | [`trainers`] | all that is particular to one trainer, in a module each |
//! | [`evidence`] | reads what the run, its images and its stored scores say |
//! | [`resolve`] | decides everything from the [`flags`] and the evidence, and reads nothing |
//! | [`opening`], [`watch`] | find another trainer's checkpoints, and hold them until they are scored |
//! | [`directory`] | what the evaluator asks of a run from then on |
//! | [`search`] | finds the runs below a folder |
//! | [`liveness`], [`yielding`] | say which runs of a sweep are still training, and which flags apply to each |

mod checkpoint_names;
pub mod directory;
pub mod error;
pub mod evidence;
pub mod flags;
mod hours;
mod layout;
pub mod liveness;
pub mod opening;
mod other_run;
pub mod pattern;
pub mod present;
pub mod record;
pub mod resolve;
pub mod search;
pub mod trainers;
pub mod training_images;
mod unread;
pub mod watch;
pub mod yielding;
