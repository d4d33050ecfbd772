//! LevelDB's sorted table, in which a checkpoint's `.index` is stored.

use std::borrow::Cow;

use super::checksum::has_checksum;

const FOOTER_LEN: usize = 48;
const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
/// A block is followed by the kind of its compression and by a checksum.
const BLOCK_TRAILER_LEN: usize = 5;
pub const UNCOMPRESSED: u8 = 0;
pub const SNAPPY: u8 = 1;
/// The limit on all that a table unpacks to. Compression and shared key prefixes can multiply a file's size.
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

/// A key and its value.
pub type Pair = (Vec<u8>, Vec<u8>);

fn varint(bytes: &mut &[u8]) -> Result<usize, TableError> {
    prost::decode_length_delimiter(bytes).or(Err(TableError::Malformed))
}

struct TableReader<'a> {
    file: &'a [u8],
    /// What is left of [`MAX_UNPACKED`].
    budget: usize,
}

impl<'a> TableReader<'a> {
    fn spend(&mut self, bytes: usize) -> Result<(), TableError> {
        self.budget = self.budget.checked_sub(bytes).ok_or(TableError::TooLarge)?;
        Ok(())
    }

    /// The block whose offset and size `handle` begins with.
    fn block(&mut self, mut handle: &[u8]) -> Result<Cow<'a, [u8]>, TableError> {
        let offset = varint(&mut handle)?;
        let size = varint(&mut handle)?;
        let stored = self.file.get(offset..).and_then(|rest| rest.get(..size.checked_add(BLOCK_TRAILER_LEN)?));
        let (checked, checksum) = stored.and_then(<[u8]>::split_last_chunk).ok_or(TableError::Malformed)?;
        self.spend(size)?;
        if !has_checksum(checked, u32::from_le_bytes(*checksum)) {
            return Err(TableError::Checksum);
        }
        match checked.split_last() {
            Some((&UNCOMPRESSED, content)) => Ok(content.into()),
            Some((&SNAPPY, compressed)) => {
                let len = snap::raw::decompress_len(compressed).or(Err(TableError::Malformed))?;
                self.spend(len)?;
                let content = snap::raw::Decoder::new().decompress_vec(compressed).or(Err(TableError::Malformed))?;
                Ok(content.into())
            }
            _ => Err(TableError::Malformed),
        }
    }

    fn pairs(&mut self, handle: &[u8]) -> Result<Vec<Pair>, TableError> {
        let block = self.block(handle)?;
        // A block ends with offsets for seeking, of four bytes each, and then their count.
        let (body, restart_count) = block.split_last_chunk().ok_or(TableError::Malformed)?;
        let restarts_len = 4 * u64::from(u32::from_le_bytes(*restart_count));
        let entries_len = (body.len() as u64).checked_sub(restarts_len).ok_or(TableError::Malformed)?;
        let mut rest = &body[..entries_len as usize];
        let mut pairs = Vec::new();
        let mut key = Vec::new();
        while !rest.is_empty() {
            // Each key begins with a part of the one before it.
            let prefix_len = varint(&mut rest)?;
            let suffix_len = varint(&mut rest)?;
            let value_len = varint(&mut rest)?;
            let prefix = key.get(..prefix_len).ok_or(TableError::Malformed)?;
            let suffix = rest.split_off(..suffix_len).ok_or(TableError::Malformed)?;
            let value = rest.split_off(..value_len).ok_or(TableError::Malformed)?;
            key = [prefix, suffix].concat();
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
    let _meta_index_offset = varint(&mut handles)?;
    let _meta_index_size = varint(&mut handles)?;
    let mut reader = TableReader { file, budget: MAX_UNPACKED };
    let mut pairs = Vec::new();
    // The values of the index block are the handles of the data blocks.
    for (_, handle) in reader.pairs(handles)? {
        pairs.extend(reader.pairs(&handle)?);
    }
    Ok(pairs)
}

/// A table of one data block.
#[cfg(test)]
pub fn write(pairs: &[Pair], compression: u8) -> Vec<u8> {
    let varints = |numbers: &[usize]| {
        let mut bytes = Vec::new();
        for &number in numbers {
            prost::encode_length_delimiter(number, &mut bytes).unwrap();
        }
        bytes
    };
    let block = |pairs: &[Pair]| {
        let entry = |(key, value): &Pair| [&varints(&[0, key.len(), value.len()])[..], key, value].concat();
        let mut bytes: Vec<u8> = pairs.iter().flat_map(entry).chain([0, 0, 0, 0, 1, 0, 0, 0]).collect();
        if compression == SNAPPY {
            bytes = snap::raw::Encoder::new().compress_vec(&bytes).unwrap();
        }
        bytes.push(compression);
        [&bytes[..], &super::masked_crc(&bytes).to_le_bytes()].concat()
    };
    let data = block(pairs);
    let index = block(&[(b"~".into(), varints(&[0, data.len() - BLOCK_TRAILER_LEN]))]);
    let mut footer = varints(&[0, 0, data.len(), index.len() - BLOCK_TRAILER_LEN]);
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
        let mut file = write(&pairs(), SNAPPY);
        assert_eq!(read(&file), Ok(pairs()));
        assert_eq!(read(&file[..file.len() - 1]), Err(TableError::Footer));
        assert_eq!(read(&file[file.len() - FOOTER_LEN..]), Err(TableError::Malformed));
        file[3] ^= 1;
        assert_eq!(read(&file), Err(TableError::Checksum));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn damage_is_never_read_as_other_pairs(file in prop_oneof![damaged(write(&pairs(), UNCOMPRESSED)), damaged(write(&pairs(), SNAPPY))]) {
            prop_assert!(read(&file).map_or(true, |read| read == pairs()));
        }
    }
}
