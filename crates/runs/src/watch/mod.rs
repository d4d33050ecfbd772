//! Finding another trainer's checkpoints as they come, and holding them until they are scored.

pub mod discovery;
pub mod events;
pub mod files;
pub mod hold;
pub mod markers;
pub mod numbering;
pub mod tracker;
