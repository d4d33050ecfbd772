//! Checkpoint formats, each giving named tensors and metadata.

pub mod native;

/// The largest checkpoint that is read.
pub const MAX_BYTES: u64 = 8 << 30;
