//! The checksum of records, tables and variables.

/// CRC-32C, masked as TensorFlow and LevelDB store it.
pub fn masked_crc(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

/// A fuzzer cannot find checksums, so for it they all hold.
pub fn has_checksum(bytes: &[u8], stored: u32) -> bool {
    masked_crc(bytes) == stored || cfg!(fuzzing)
}
