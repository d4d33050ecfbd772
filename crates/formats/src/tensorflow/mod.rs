//! TensorFlow's checkpoints, records, examples and events, and the checksum that they share.

pub mod bundle;
mod checksum;
pub mod event;
pub mod example;
pub mod record;
mod table;

pub use checksum::{has_checksum, masked_crc};
