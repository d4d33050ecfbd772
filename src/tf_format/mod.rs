//! The checksums, records and messages that TensorFlow's files share.

pub mod example;
pub mod record;

/// CRC-32C, disguised as TensorFlow and LevelDB store it.
pub fn masked_crc(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}
