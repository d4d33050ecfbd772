//! TFRecord framing: a length and its checksum, then a payload and its checksum.

use super::checksum::{has_checksum, masked_crc};

pub const HEADER_LEN: usize = 12;
pub const FOOTER_LEN: usize = 4;
const MAX_PAYLOAD: u64 = 256 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error("the file ends in the middle of a record")]
    Truncated,
    #[error("a record's length fails its checksum")]
    BadLength,
    #[error("a record of {0} bytes is over the limit of 256 MiB")]
    TooLarge(u64),
    #[error("a record fails its checksum")]
    BadPayload,
}

/// The whole length, framing included, of the record that `bytes` begins.
pub fn record_len(bytes: &[u8]) -> Result<usize, RecordError> {
    let (length, rest) = bytes.split_first_chunk::<8>().ok_or(RecordError::Truncated)?;
    let checksum = rest.first_chunk().ok_or(RecordError::Truncated)?;
    if !has_checksum(length, u32::from_le_bytes(*checksum)) {
        return Err(RecordError::BadLength);
    }
    let payload_len = u64::from_le_bytes(*length);
    if payload_len > MAX_PAYLOAD {
        return Err(RecordError::TooLarge(payload_len));
    }
    Ok(HEADER_LEN + payload_len as usize + FOOTER_LEN)
}

/// The checked payload of the record that `bytes` begins.
pub fn payload(bytes: &[u8]) -> Result<&[u8], RecordError> {
    let body = bytes.get(HEADER_LEN..record_len(bytes)?).ok_or(RecordError::Truncated)?;
    let (payload, checksum) = body.split_last_chunk().ok_or(RecordError::Truncated)?;
    if has_checksum(payload, u32::from_le_bytes(*checksum)) { Ok(payload) } else { Err(RecordError::BadPayload) }
}

/// The record that holds `payload`.
pub fn frame(payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u64).to_le_bytes();
    [&length[..], &masked_crc(&length).to_le_bytes(), payload, &masked_crc(payload).to_le_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_malformation_has_its_own_error() {
        let good = frame(b"abc");
        assert_eq!(payload(&good), Ok(&b"abc"[..]));
        assert_eq!(payload(&good[..11]), Err(RecordError::Truncated));
        assert_eq!(payload(&good[..18]), Err(RecordError::Truncated));
        let flipped = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
        assert_eq!(payload(&flipped(0)), Err(RecordError::BadLength));
        assert_eq!(payload(&flipped(13)), Err(RecordError::BadPayload));
        let huge = u64::MAX.to_le_bytes();
        let header = [&huge[..], &masked_crc(&huge).to_le_bytes()].concat();
        assert_eq!(payload(&header), Err(RecordError::TooLarge(u64::MAX)));
    }
}
