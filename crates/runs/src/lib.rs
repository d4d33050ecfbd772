//! What a directory holds.

pub mod checkpoint_names;
pub mod search;
pub mod trainers;
