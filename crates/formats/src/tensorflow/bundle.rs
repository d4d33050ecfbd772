//! TensorFlow's checkpoints: an `.index`, and the tensors in `.data-*` shards.

use std::collections::BTreeMap;

use prost::Message;

use super::checksum::has_checksum;
use crate::error::FormatError;
use crate::tensor::{Element, StoredTensor};
use crate::tensorflow::table;

pub const MAX_INDEX_BYTES: u64 = 64 << 20;
const MAX_AXES: usize = 8;

#[derive(Message)]
struct Header {
    #[prost(uint32, tag = "1")]
    shards: u32,
    #[prost(bool, tag = "2")]
    is_big_endian: bool,
}

/// One variable's type and shape, and where its bytes are.
#[derive(Message)]
pub struct Variable {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
    #[prost(uint32, tag = "3")]
    pub shard: u32,
    #[prost(uint64, tag = "4")]
    pub offset: u64,
    #[prost(uint64, tag = "5")]
    pub size: u64,
    #[prost(fixed32, tag = "6")]
    checksum: u32,
    #[prost(bytes = "vec", optional, tag = "7")]
    slices: Option<Vec<u8>>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "2")]
    axes: Vec<Axis>,
}

#[derive(Message)]
struct Axis {
    #[prost(uint64, tag = "1")]
    extent: u64,
}

pub struct Index {
    shards: u32,
    pub variables: BTreeMap<String, Variable>,
}

impl Index {
    pub fn parse(bytes: &[u8]) -> Result<Self, FormatError> {
        let mut pairs = table::read(bytes).map_err(FormatError::damaged)?.into_iter();
        let header = match pairs.next() {
            Some((key, value)) if key.is_empty() => Header::decode(&value[..]).ok(),
            _ => None,
        };
        let header = header.ok_or_else(|| FormatError::damaged("its index has no header"))?;
        if header.is_big_endian {
            return Err(FormatError::unsuitable("it was written on a big-endian machine"));
        }
        let mut variables = BTreeMap::new();
        for (key, value) in pairs {
            // The slices of partitioned variables have keys that begin with a zero byte.
            if key.first() == Some(&0) {
                continue;
            }
            let name = String::from_utf8_lossy(&key).into_owned();
            let variable = Variable::decode(&value[..])
                .ok()
                .filter(|variable| variable.shard < header.shards && variable.shape().len() <= MAX_AXES)
                .ok_or_else(|| FormatError::Damaged(format!("its index has a malformed entry for {name}")))?;
            variables.insert(name, variable);
        }
        Ok(Self { shards: header.shards, variables })
    }

    /// What follows `model.ckpt-N` in the name of a shard.
    pub fn shard_suffix(&self, shard: u32) -> String {
        format!(".data-{shard:05}-of-{:05}", self.shards)
    }
}

impl Variable {
    pub fn shape(&self) -> Vec<usize> {
        self.shape.iter().flat_map(|shape| &shape.axes).map(|axis| axis.extent as usize).collect()
    }

    /// `bytes` is what the shard holds of `size` bytes from `offset`.
    pub fn tensor(&self, name: &str, bytes: Vec<u8>) -> Result<StoredTensor<'static>, FormatError> {
        if self.slices.is_some() {
            return Err(FormatError::Unsuitable(format!("the variable {name} is partitioned, which is not supported")));
        }
        if (bytes.len() as u64) < self.size {
            return Err(FormatError::Damaged(format!("its data file ends before the variable {name} does")));
        }
        if !has_checksum(&bytes, self.checksum) {
            return Err(FormatError::Damaged(format!("the variable {name} fails its checksum")));
        }
        // The numbers of TensorFlow's `DataType`.
        let element = match self.dtype {
            1 => Element::F32,
            2 => Element::F64,
            14 => Element::Bf16,
            19 => Element::F16,
            _ => Element::Other,
        };
        Ok(StoredTensor { shape: self.shape(), strides: None, element, bytes: bytes.into() })
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::tensorflow::masked_crc;

    const DATA: [u8; 4] = [0x00, 0x3c, 0x00, 0xc0];

    fn index(entry: Vec<u8>) -> Result<Index, FormatError> {
        let header = Header { shards: 2, is_big_endian: false }.encode_to_vec();
        Index::parse(&table::write(&[(Vec::new(), header), (b"bias".into(), entry)], table::UNCOMPRESSED))
    }

    fn entry() -> Vec<u8> {
        let shape = Some(Shape { axes: vec![Axis { extent: 2 }] });
        Variable { dtype: 19, shape, shard: 1, offset: 0, size: 4, checksum: masked_crc(&DATA), slices: None }
            .encode_to_vec()
    }

    #[test]
    fn a_variable_is_found_in_its_shard_and_checked() {
        let index = index(entry()).unwrap();
        let read =
            |bytes: &[u8]| index.variables["bias"].tensor("bias", bytes.into()).map_err(|error| error.to_string());
        assert_eq!(index.shard_suffix(index.variables["bias"].shard), ".data-00001-of-00002");
        assert_eq!(read(&DATA).unwrap().values().unwrap(), [1.0, -2.0]);
        assert!(read(&DATA[..3]).unwrap_err().contains("ends before"));
        assert!(read(&[0; 4]).unwrap_err().contains("checksum"));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_entry_gives_no_more_than_the_data_holds(entry in damaged(entry())) {
            let tensor = index(entry).and_then(|index| index.variables["bias"].tensor("bias", DATA.into()));
            prop_assert!(tensor.ok().and_then(|tensor| tensor.values().ok()).is_none_or(|values| values.len() <= 2));
        }
    }
}
