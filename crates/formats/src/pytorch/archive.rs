//! The two containers of `torch.save`. Each holds a pickle, and the storages that its tensors point into.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::Cursor;

use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use crate::error::FormatError;
use crate::pickle::{Id, Object, Pickle};
use crate::tensor::Element;

/// The first pickle of the older format holds this number.
pub const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_KEY_LEN: usize = 512;

pub struct Archive<'a> {
    pub pickle: Pickle<'a>,
    /// Each storage's bytes, by its key.
    pub storages: HashMap<Vec<u8>, &'a [u8]>,
}

impl<'a> Archive<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, FormatError> {
        if bytes.starts_with(b"PK") {
            Self::read_zip(bytes)
        } else if is_legacy(bytes) {
            Self::read_legacy(bytes)
        } else {
            Err(FormatError::damaged("it is cut short, or neither a safetensors file nor one from torch.save"))
        }
    }

    fn read_zip(bytes: &'a [u8]) -> Result<Self, FormatError> {
        let mut zip = ZipArchive::new(Cursor::new(bytes)).map_err(broken)?;
        let mut pickle_bytes = None;
        let mut storages = HashMap::new();
        // Entries may overlap, which would let a small file take very long to check.
        let mut bytes_left = bytes.len();
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index).map_err(broken)?;
            let path = entry.name().map_err(broken)?.into_owned();
            let name = path.split_once('/').map_or("", |(_top_folder, name)| name);
            if name == "constants.pkl" {
                let cause = "it is TorchScript; save the model's state_dict(), or use --eval_command";
                return Err(FormatError::unsuitable(cause));
            }
            if !(name == "data.pkl" || name == "byteorder" || name.starts_with("data/")) {
                continue;
            }
            if entry.compression() != CompressionMethod::Stored {
                return Err(FormatError::unsuitable("its archive has been compressed; load it and save it again"));
            }
            let content = entry
                .data_start()
                .and_then(|start| bytes.get(start as usize..)?.get(..entry.size() as usize))
                .filter(|content| content.len() <= bytes_left)
                .ok_or_else(|| FormatError::Damaged(format!("its part {path} lies outside the file")))?;
            bytes_left -= content.len();
            if !has_checksum(content, entry.crc32()) {
                return Err(FormatError::Damaged(format!("its part {path} fails its checksum")));
            }
            if let Some(key) = name.strip_prefix("data/") {
                storages.insert(key.into(), content);
            } else if name == "data.pkl" {
                pickle_bytes = Some(content);
            } else if content == b"big" {
                return Err(FormatError::unsuitable("it was written on a big-endian machine"));
            }
        }
        let Some(mut pickle_bytes) = pickle_bytes else {
            return Err(FormatError::unsuitable("it is a zip archive, but not one from torch.save"));
        };
        Ok(Self { pickle: next_pickle(&mut pickle_bytes)?, storages })
    }

    /// The file has three pickles of preamble, the content, the storages' keys, and then each storage after its length.
    fn read_legacy(mut rest: &'a [u8]) -> Result<Self, FormatError> {
        for _preamble in 0..3 {
            next_pickle(&mut rest)?;
        }
        let pickle = next_pickle(&mut rest)?;
        let keys = next_pickle(&mut rest)?;
        let storages = legacy_storages(&pickle, &keys, rest);
        let storages = storages.ok_or_else(|| FormatError::damaged("its tensors' data is cut short"))?;
        Ok(Self { pickle, storages })
    }
}

/// Judged by the file's first bytes.
pub fn is_legacy(start: &[u8]) -> bool {
    start.windows(LEGACY_MAGIC.len()).take(12).any(|window| window == LEGACY_MAGIC)
}

pub fn broken(error: impl Display) -> FormatError {
    FormatError::Damaged(format!("it is cut short, or its zip archive is damaged ({error})"))
}

pub fn next_pickle<'a>(bytes: &mut &'a [u8]) -> Result<Pickle<'a>, FormatError> {
    Pickle::parse(bytes).map_err(FormatError::damaged)
}

/// PyTorch can be told to write zeros instead of checksums. A fuzzer cannot find checksums, so for it they all hold.
fn has_checksum(content: &[u8], stored: u32) -> bool {
    let mut checksum = flate2::Crc::new();
    checksum.update(content);
    stored == 0 || stored == checksum.sum() || cfg!(fuzzing)
}

fn legacy_storages<'a>(pickle: &Pickle, keys: &Pickle, mut rest: &'a [u8]) -> Option<HashMap<Vec<u8>, &'a [u8]>> {
    // Lengths are in elements, and only the references in the pickle tell an element's size.
    let element_sizes: HashMap<&[u8], usize> = (0..pickle.objects.len())
        .filter_map(|id| StorageRef::at(pickle, id))
        .map(|storage| (storage.key, storage.element_size))
        .collect();
    let mut storages = HashMap::new();
    for &key in keys.items(keys.root) {
        let key = keys.name(key)?;
        let elements = u64::from_le_bytes(*rest.split_off(..8)?.first_chunk()?);
        let len = usize::try_from(elements).ok()?.checked_mul(*element_sizes.get(key)?)?;
        storages.insert(key.to_vec(), rest.split_off(..len)?);
    }
    Some(storages)
}

/// How the pickle refers to a storage.
pub struct StorageRef<'a> {
    pub key: &'a [u8],
    pub element: Element,
    /// In bytes.
    pub element_size: usize,
    /// Whether its elements are signed integers.
    pub is_integer: bool,
}

impl<'a> StorageRef<'a> {
    /// `None` if the object is something else.
    pub fn at(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        let Object::Persistent(description) = pickle.objects[id] else { return None };
        let &[kind, class, key, ..] = pickle.items(description) else { return None };
        let key = pickle.name(key)?;
        if pickle.name(kind)? != b"storage" || key.len() > MAX_KEY_LEN {
            return None;
        }
        let class = pickle.name(class)?;
        let (element, element_size) = match class {
            b"DoubleStorage" => (Element::F64, 8),
            b"FloatStorage" => (Element::F32, 4),
            b"HalfStorage" => (Element::F16, 2),
            b"BFloat16Storage" => (Element::Bf16, 2),
            b"ComplexDoubleStorage" => (Element::Other, 16),
            b"ComplexFloatStorage" => (Element::Other, 8),
            b"QInt32Storage" => (Element::Other, 4),
            b"LongStorage" => (Element::Whole(Dtype::I64), 8),
            b"IntStorage" => (Element::Whole(Dtype::I32), 4),
            b"ShortStorage" => (Element::Whole(Dtype::I16), 2),
            b"CharStorage" => (Element::Whole(Dtype::I8), 1),
            b"ByteStorage" => (Element::Whole(Dtype::U8), 1),
            b"BoolStorage" => (Element::Whole(Dtype::BOOL), 1),
            _ => (Element::Other, 1),
        };
        let is_integer = matches!(class, b"LongStorage" | b"IntStorage" | b"ShortStorage");
        Some(Self { key, element, element_size, is_integer })
    }
}
