//! What `torch.save` writes, in its zip format or the one before PyTorch 1.6.
//!
//! Nested dictionaries and modules are flattened: `{"model": {"fc.bias": …}}` gives `model.fc.bias`.

use std::collections::HashMap;
use std::io::Cursor;

use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::{Element, FormatError, StoredTensor, StoredTensors};

/// The first pickle of the older format holds this number.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_NESTING: usize = 32;
const MAX_NAME_LEN: usize = 512;
/// Shared references let a small pickle stand for an enormous tree.
const MAX_VISITS: usize = 1_000_000;
const MAX_AXES: usize = 8;
/// A whole module keeps its tensors under these, which are no part of their names.
const CONTAINERS: [&[u8]; 3] = [b"_modules", b"_parameters", b"_buffers"];

type Storages<'a> = HashMap<Vec<u8>, &'a [u8]>;

pub fn read(bytes: &[u8]) -> Result<StoredTensors<'_>, FormatError> {
    let (pickle, storages) = match bytes {
        [b'P', b'K', ..] => unzip(bytes)?,
        _ if bytes.windows(LEGACY_MAGIC.len()).take(12).any(|window| window == LEGACY_MAGIC) => legacy(bytes)?,
        _ => {
            return Err(FormatError::damaged("it is cut short, or neither a safetensors file nor one from torch.save"));
        }
    };
    let mut walk = Walk { pickle: &pickle, storages, tensors: StoredTensors::new(), ancestors: Vec::new(), visits: 0 };
    walk.visit(pickle.root, "")?;
    Ok(walk.tensors)
}

fn unzip(bytes: &[u8]) -> Result<(Pickle<'_>, Storages<'_>), FormatError> {
    let broken = |error| FormatError::Damaged(format!("it is cut short, or its zip archive is damaged ({error})"));
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(broken)?;
    let (mut pickle, mut storages, mut room) = (None, Storages::new(), bytes.len());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(broken)?;
        let name = entry.name().map_err(broken)?.into_owned();
        let inner = name.split_once('/').map_or("", |(_archive, inner)| inner);
        if inner == "constants.pkl" {
            return Err(FormatError::Unsuitable(
                "it is TorchScript; save the model's state_dict(), or use --eval_command".into(),
            ));
        } else if !(inner == "data.pkl" || inner == "byteorder" || inner.starts_with("data/")) {
            continue;
        } else if entry.compression() != CompressionMethod::Stored {
            return Err(FormatError::Unsuitable("its archive has been compressed; load it and save it again".into()));
        }
        let content = entry.data_start().and_then(|start| bytes.get(start as usize..)?.get(..entry.size() as usize));
        let content = content.filter(|content| content.len() <= room);
        let content = content.ok_or_else(|| FormatError::Damaged(format!("its part {name} lies outside the file")))?;
        room -= content.len();
        let mut checksum = flate2::Crc::new();
        checksum.update(content);
        // PyTorch can be told to write zeros instead of checksums.
        if ![0, checksum.sum()].contains(&entry.crc32()) && !cfg!(fuzzing) {
            return Err(FormatError::Damaged(format!("its part {name} fails its checksum")));
        }
        match inner.strip_prefix("data/") {
            Some(key) => _ = storages.insert(key.into(), content),
            None if inner == "data.pkl" => pickle = Some(content),
            None if content == b"big" => {
                return Err(FormatError::Unsuitable("it was written on a big-endian machine".into()));
            }
            None => {}
        }
    }
    let mut pickle =
        pickle.ok_or_else(|| FormatError::Unsuitable("it is a zip archive, but not one from torch.save".into()))?;
    Ok((Pickle::parse(&mut pickle).map_err(FormatError::damaged)?, storages))
}

/// Three pickles of preamble, the content, the storages' keys, and then each storage after its length.
fn legacy(mut rest: &[u8]) -> Result<(Pickle<'_>, Storages<'_>), FormatError> {
    let mut next = || Pickle::parse(&mut rest).map_err(FormatError::damaged);
    (0..3).try_for_each(|_| next().map(drop))?;
    let (pickle, keys) = (next()?, next()?);
    let described =
        (0..pickle.objects.len()).filter_map(|id| storage(&pickle, id)).filter(|(key, _)| key.len() <= MAX_NAME_LEN);
    let sizes: HashMap<_, _> = described.map(|(key, class)| (key, element_of(class).1)).collect();
    let storages = keys.items(keys.root).iter().map(|&key| {
        let (key, count) = (keys.name(key)?, u64::from_le_bytes(*rest.split_off(..8)?.first_chunk()?));
        let len = usize::try_from(count).ok()?.checked_mul(*sizes.get(key)?)?;
        Some((key.to_vec(), rest.split_off(..len)?))
    });
    let storages =
        storages.collect::<Option<_>>().ok_or_else(|| FormatError::damaged("its tensors' data is cut short"))?;
    Ok((pickle, storages))
}

/// A storage's key and class, if `id` refers to one.
fn storage<'a>(pickle: &Pickle<'a>, id: Id) -> Option<(&'a [u8], &'a [u8])> {
    let Object::Persistent(description) = pickle.objects[id] else { return None };
    let &[kind, class, key, ..] = pickle.items(description) else { return None };
    (pickle.name(kind)? == b"storage").then_some((pickle.name(key)?, pickle.name(class)?))
}

/// With its size in bytes.
fn element_of(storage_class: &[u8]) -> (Element, usize) {
    match storage_class {
        b"DoubleStorage" => (Element::F64, 8),
        b"FloatStorage" => (Element::F32, 4),
        b"HalfStorage" => (Element::F16, 2),
        b"BFloat16Storage" => (Element::Bf16, 2),
        b"ComplexDoubleStorage" => (Element::Other, 16),
        b"LongStorage" | b"ComplexFloatStorage" => (Element::Other, 8),
        b"IntStorage" | b"QInt32Storage" => (Element::Other, 4),
        b"ShortStorage" => (Element::Other, 2),
        _ => (Element::Other, 1),
    }
}

struct Walk<'a, 'b> {
    pickle: &'b Pickle<'a>,
    storages: Storages<'a>,
    tensors: StoredTensors<'a>,
    ancestors: Vec<Id>,
    visits: usize,
}

impl<'a> Walk<'a, '_> {
    fn visit(&mut self, id: Id, name: &str) -> Result<(), FormatError> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Err(FormatError::Unsuitable(format!("it has more than the limit of {MAX_VISITS} entries")));
        } else if self.ancestors.len() >= MAX_NESTING || self.ancestors.contains(&id) {
            return Ok(());
        }
        let pickle = self.pickle;
        let Object::Instance { call, keys_and_values, state } = &pickle.objects[id] else { return Ok(()) };
        let call = call.and_then(|[callable, arguments]| Some((pickle.name(callable)?, pickle.items(arguments))));
        self.ancestors.push(id);
        match call {
            Some((b"_rebuild_parameter" | b"_rebuild_parameter_with_state", &[data, ..])) => self.visit(data, name)?,
            Some((b"_rebuild_tensor" | b"_rebuild_tensor_v2" | b"_rebuild_tensor_v3", arguments)) => {
                self.add(name, arguments)?
            }
            Some((b"_rebuild_from_type_v2", &[_, _, arguments, ..])) if pickle.items(arguments).len() > 3 => {
                self.add(name, pickle.items(arguments))?;
            }
            // Python 2 gave an ordered dictionary its items as a list of pairs.
            Some((b"OrderedDict", &[pairs])) => {
                pickle.items(pairs).iter().try_for_each(|&pair| self.entry(pickle.items(pair), name))?;
            }
            _ => {
                keys_and_values.chunks(2).try_for_each(|pair| self.entry(pair, name))?;
                state.map_or(Ok(()), |state| self.visit(state, name))?;
            }
        }
        self.ancestors.pop();
        Ok(())
    }

    fn entry(&mut self, pair: &[Id], parent: &str) -> Result<(), FormatError> {
        let key =
            pair.first().and_then(|&key| self.pickle.name(key)).filter(|key| parent.len() + key.len() < MAX_NAME_LEN);
        match (key, pair.get(1)) {
            (Some(key), Some(&value)) if CONTAINERS.contains(&key) => self.visit(value, parent),
            (Some(key), Some(&value)) => {
                let separator = if parent.is_empty() { "" } else { "." };
                self.visit(value, &format!("{parent}{separator}{}", String::from_utf8_lossy(key)))
            }
            _ => {
                self.visits += 1;
                Ok(())
            }
        }
    }

    fn add(&mut self, name: &str, arguments: &[Id]) -> Result<(), FormatError> {
        let tensor =
            self.tensor(arguments).ok_or_else(|| FormatError::Damaged(format!("the tensor {name} has no data")))?;
        self.tensors.insert(name.to_owned(), tensor);
        Ok(())
    }

    fn tensor(&self, arguments: &[Id]) -> Option<StoredTensor<'a>> {
        let (pickle, &[source, offset, shape, strides]) = (self.pickle, arguments.first_chunk()?);
        let counts =
            |id| pickle.items(id).iter().take(MAX_AXES).map(|&item| pickle.count(item)).collect::<Option<Vec<_>>>();
        let (key, class) = storage(pickle, source).filter(|(key, _)| key.len() <= MAX_NAME_LEN)?;
        let ((element, size), shape) = (element_of(class), counts(shape)?);
        let bytes = self.storages.get(key)?.get(pickle.count(offset)?.checked_mul(size)?..)?;
        let strides = counts(strides).filter(|strides| strides.len() == shape.len())?;
        Some(StoredTensor { shape, strides: Some(strides), element, bytes: bytes.into() })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    /// `{"model": {"w": tensor}}`, where the tensor is the transpose of a 2×2 matrix of f16.
    const PICKLE: &[u8] = b"\x80\x02}U\x05model}U\x01wctorch._utils\n_rebuild_tensor_v2\n(\
        (U\x07storagectorch\nHalfStorage\nU\x010U\x03cpuK\x04tQK\x00K\x02K\x02\x86K\x01K\x02\x86\x89tRss.";
    const DATA: &[u8] = b"\x00\x3c\x00\x40\x00\x42\x00\x44";

    fn zipped(pickle: &[u8]) -> Vec<u8> {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (name, content) in [("a/data.pkl", pickle), ("a/data/0", DATA)] {
            archive
                .start_file(name, zip::write::SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored))
                .unwrap();
            archive.write_all(content).unwrap();
        }
        archive.finish().unwrap().into_inner()
    }

    fn in_older_format() -> Vec<u8> {
        [b"\x80\x02", LEGACY_MAGIC, b".N.N.", PICKLE, b"]U\x010a.", &4u64.to_le_bytes(), DATA].concat()
    }

    fn values(file: &[u8]) -> Option<Vec<f32>> {
        read(file).ok()?.get("model.w")?.values().ok()
    }

    #[test]
    fn both_formats_give_the_tensor_under_its_dotted_name() {
        for file in [zipped(PICKLE), in_older_format()] {
            assert_eq!(values(&file), Some(vec![1.0, 3.0, 2.0, 4.0]));
        }
    }

    #[test]
    fn cycles_end_and_shared_references_are_limited() {
        assert_eq!(read(&zipped(b"}q\x00U\x01ah\x00s.")), Ok(StoredTensors::new()));
        let doubling = [b"}q\x00", &b"}U\x01ah\x00sU\x01bh\x00sq\x00".repeat(30)[..], b"."].concat();
        assert!(matches!(read(&zipped(&doubling)), Err(FormatError::Unsuitable(_))));
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn damage_gives_no_more_than_the_data_holds(
            file in prop_oneof![damaged(zipped(PICKLE)), damaged(in_older_format()), damaged(PICKLE.into()).prop_map(|pickle| zipped(&pickle))],
        ) {
            prop_assert!(values(&file).is_none_or(|values| values.len() <= 4));
        }
    }
}
