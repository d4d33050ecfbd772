//! Finding another trainer's checkpoints as they come, and holding them until they are scored.

pub mod discovery;
pub mod events;
pub mod files;
pub mod held_folder;
pub mod hold;
pub mod identity;
pub mod markers;
pub mod numbering;
pub mod order;
pub mod tracker;
