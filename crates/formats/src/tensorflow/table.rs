//! LevelDB's sorted table, in which a checkpoint's `.index` is stored.

use std::borrow::Cow;

use super::has_checksum;

const FOOTER_LEN: usize = 48;
const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
/// Of all that a table unpacks to; compression and shared key prefixes can multiply a file's size.
const MAX_UNPACKED: usize = 64 << 20;
/// What holding an entry costs beyond its bytes.
const ENTRY_OVERHEAD: usize = 64;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TableError {
    #[error("its index is cut short, or is not TensorFlow's")]
    Footer,
    #[error("a block of its index fails its checksum")]
    Checksum,
    #[error("a block of its index is malformed")]
    Malformed,
    #[error("its index unpacks to more than the limit of 64 MiB")]
    TooLarge,
}

pub type Pair = (Vec<u8>, Vec<u8>);

fn varint(bytes: &mut &[u8]) -> Result<usize, TableError> {
    prost::decode_length_delimiter(bytes).or(Err(TableError::Malformed))
}

struct Reader<'a> {
    file: &'a [u8],
    room: usize,
}

impl<'a> Reader<'a> {
    fn spend(&mut self, bytes: usize) -> Result<(), TableError> {
        self.room = self.room.checked_sub(bytes).ok_or(TableError::TooLarge)?;
        Ok(())
    }

    /// The block whose offset and size `handle` begins with.
    fn block(&mut self, mut handle: &[u8]) -> Result<Cow<'a, [u8]>, TableError> {
        let (offset, size) = (varint(&mut handle)?, varint(&mut handle)?);
        let stored = self.file.get(offset..).and_then(|rest| rest.get(..size.checked_add(5)?));
        let (typed, checksum) = stored.and_then(<[u8]>::split_last_chunk).ok_or(TableError::Malformed)?;
        self.spend(size)?;
        if !has_checksum(typed, u32::from_le_bytes(*checksum)) {
            return Err(TableError::Checksum);
        }
        match typed.split_last() {
            Some((0, raw)) => Ok(raw.into()),
            Some((1, packed)) => {
                self.spend(snap::raw::decompress_len(packed).or(Err(TableError::Malformed))?)?;
                Ok(snap::raw::Decoder::new().decompress_vec(packed).or(Err(TableError::Malformed))?.into())
            }
            _ => Err(TableError::Malformed),
        }
    }

    fn pairs(&mut self, handle: &[u8]) -> Result<Vec<Pair>, TableError> {
        let block = self.block(handle)?;
        let (body, restarts) = block.split_last_chunk().ok_or(TableError::Malformed)?;
        let end = (body.len() as u64).checked_sub(4 * u64::from(u32::from_le_bytes(*restarts)));
        let mut rest = &body[..end.ok_or(TableError::Malformed)? as usize];
        let (mut pairs, mut key) = (Vec::new(), Vec::new());
        while !rest.is_empty() {
            let (shared, own, value_len) = (varint(&mut rest)?, varint(&mut rest)?, varint(&mut rest)?);
            let (Some(own), Some(value)) = (rest.split_off(..own), rest.split_off(..value_len)) else {
                return Err(TableError::Malformed);
            };
            key = [key.get(..shared).ok_or(TableError::Malformed)?, own].concat();
            self.spend(key.len() + ENTRY_OVERHEAD)?;
            pairs.push((key.clone(), value.to_vec()));
        }
        Ok(pairs)
    }
}

/// Every key and value.
pub fn read(file: &[u8]) -> Result<Vec<Pair>, TableError> {
    let footer = file.last_chunk::<FOOTER_LEN>().filter(|footer| footer.ends_with(&MAGIC.to_le_bytes()));
    let mut handles = &footer.ok_or(TableError::Footer)?[..];
    let _meta_index = (varint(&mut handles)?, varint(&mut handles)?);
    let (mut reader, mut pairs) = (Reader { file, room: MAX_UNPACKED }, Vec::new());
    for (_, handle) in reader.pairs(handles)? {
        pairs.extend(reader.pairs(&handle)?);
    }
    Ok(pairs)
}

/// A table of one data block.
#[cfg(test)]
pub fn write(pairs: &[Pair], compressed: bool) -> Vec<u8> {
    let varints = |numbers: &[usize]| {
        let mut bytes = Vec::new();
        numbers.iter().for_each(|&number| prost::encode_length_delimiter(number, &mut bytes).unwrap());
        bytes
    };
    let block = |pairs: &[Pair]| {
        let entry = |(key, value): &Pair| [&varints(&[0, key.len(), value.len()])[..], key, value].concat();
        let mut bytes: Vec<u8> = pairs.iter().flat_map(entry).chain([0, 0, 0, 0, 1, 0, 0, 0]).collect();
        if compressed {
            bytes = snap::raw::Encoder::new().compress_vec(&bytes).unwrap();
        }
        bytes.push(compressed.into());
        [&bytes[..], &super::masked_crc(&bytes).to_le_bytes()].concat()
    };
    let data = block(pairs);
    let index = block(&[(b"~".into(), varints(&[0, data.len() - 5]))]);
    let mut footer = varints(&[0, 0, data.len(), index.len() - 5]);
    footer.resize(FOOTER_LEN - 8, 0);
    [data, index, footer, MAGIC.to_le_bytes().into()].concat()
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn pairs() -> Vec<Pair> {
        vec![(b"".into(), b"header".into()), (b"conv2d/kernel".into(), vec![7; 40])]
    }

    #[test]
    fn each_malformation_has_its_own_error() {
        let mut file = write(&pairs(), true);
        assert_eq!(read(&file), Ok(pairs()));
        assert_eq!(read(&file[..file.len() - 1]), Err(TableError::Footer));
        assert_eq!(read(&file[file.len() - FOOTER_LEN..]), Err(TableError::Malformed));
        file[3] ^= 1;
        assert_eq!(read(&file), Err(TableError::Checksum));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn damage_is_never_read_as_other_pairs(file in prop_oneof![damaged(write(&pairs(), false)), damaged(write(&pairs(), true))]) {
            prop_assert!(read(&file).map_or(true, |read| read == pairs()));
        }
    }
}
