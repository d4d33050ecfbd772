//! What `torch.save` writes, in its zip format or the one before PyTorch 1.6.
//!
//! Nested dictionaries and modules are flattened: `{"model": {"fc.bias": …}}` gives `model.fc.bias`.

mod archive;
mod numpy;
mod plain;

use crate::error::FormatError;
use crate::pickle::{Id, Object};
use crate::tensor::{StoredTensor, StoredTensors};
use archive::{Archive, StorageRef};
pub use plain::{read_plain_data, read_plain_pickle};

const MAX_NESTING: usize = 32;
const MAX_NAME_LEN: usize = 512;
/// Shared references let a small pickle stand for an enormous tree.
const MAX_VISITS: usize = 1_000_000;
const MAX_AXES: usize = 8;
/// A pickled module keeps its tensors under these keys, which are not part of their names.
const CONTAINERS: [&[u8]; 3] = [b"_modules", b"_parameters", b"_buffers"];

pub fn read(bytes: &[u8]) -> Result<StoredTensors<'_>, FormatError> {
    let archive = Archive::read(bytes)?;
    let mut collector =
        TensorCollector { archive: &archive, tensors: StoredTensors::new(), ancestors: Vec::new(), visits: 0 };
    collector.visit(archive.pickle.root, "")?;
    Ok(collector.tensors)
}

/// Walks the pickle's objects, and keeps each tensor under its dotted name.
struct TensorCollector<'a, 'b> {
    archive: &'b Archive<'a>,
    tensors: StoredTensors<'a>,
    /// The objects that are being visited, so that a cycle is noticed.
    ancestors: Vec<Id>,
    visits: usize,
}

impl<'a> TensorCollector<'a, '_> {
    fn visit(&mut self, id: Id, name: &str) -> Result<(), FormatError> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Err(FormatError::Unsuitable(format!("it has more than the limit of {MAX_VISITS} entries")));
        }
        if self.ancestors.len() >= MAX_NESTING || self.ancestors.contains(&id) {
            return Ok(());
        }
        let pickle = &self.archive.pickle;
        let Object::Instance { call, keys_and_values, state } = &pickle.objects[id] else { return Ok(()) };
        let call = call.and_then(|[callable, arguments]| Some((pickle.name(callable)?, pickle.items(arguments))));
        self.ancestors.push(id);
        match call {
            Some((b"_rebuild_parameter" | b"_rebuild_parameter_with_state", &[data, ..])) => self.visit(data, name)?,
            Some((b"_rebuild_tensor" | b"_rebuild_tensor_v2" | b"_rebuild_tensor_v3", arguments)) => {
                self.add_tensor(name, arguments)?;
            }
            Some((b"_rebuild_from_type_v2", &[_, _, arguments, ..])) if pickle.items(arguments).len() > 3 => {
                self.add_tensor(name, pickle.items(arguments))?;
            }
            // Python 2 gave an ordered dictionary its items as a list of pairs.
            Some((b"OrderedDict", &[pairs])) => {
                for &pair in pickle.items(pairs) {
                    self.visit_entry(pickle.items(pair), name)?;
                }
            }
            _ => {
                for pair in keys_and_values.chunks(2) {
                    self.visit_entry(pair, name)?;
                }
                if let Some(state) = *state {
                    self.visit(state, name)?;
                }
            }
        }
        self.ancestors.pop();
        Ok(())
    }

    /// `pair` is a dictionary's key and value.
    fn visit_entry(&mut self, pair: &[Id], parent: &str) -> Result<(), FormatError> {
        if let &[key, value, ..] = pair
            && let Some(key) = self.archive.pickle.name(key)
            && parent.len() + key.len() < MAX_NAME_LEN
        {
            if CONTAINERS.contains(&key) {
                return self.visit(value, parent);
            }
            let separator = if parent.is_empty() { "" } else { "." };
            return self.visit(value, &format!("{parent}{separator}{}", String::from_utf8_lossy(key)));
        }
        // A skipped entry takes time too, so it counts towards the limit.
        self.visits += 1;
        Ok(())
    }

    fn add_tensor(&mut self, name: &str, arguments: &[Id]) -> Result<(), FormatError> {
        let Some(tensor) = self.tensor(arguments) else {
            return Err(FormatError::Damaged(format!("the tensor {name} has no data")));
        };
        self.tensors.insert(name.to_owned(), tensor);
        Ok(())
    }

    /// `arguments` are those of PyTorch's `_rebuild_tensor`.
    fn tensor(&self, arguments: &[Id]) -> Option<StoredTensor<'a>> {
        let pickle = &self.archive.pickle;
        let per_axis = |id| -> Option<Vec<usize>> {
            pickle.items(id).iter().take(MAX_AXES).map(|&item| pickle.unsigned(item)).collect()
        };
        let &[storage, offset, shape, strides] = arguments.first_chunk()?;
        let storage = StorageRef::at(pickle, storage)?;
        let shape = per_axis(shape)?;
        let strides = per_axis(strides).filter(|strides| strides.len() == shape.len())?;
        let start = pickle.unsigned(offset)?.checked_mul(storage.element_size)?;
        let bytes = self.archive.storages.get(storage.key)?.get(start..)?;
        Some(StoredTensor { shape, strides: Some(strides), element: storage.element, bytes: bytes.into() })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;
    use zip::CompressionMethod;

    use super::archive::LEGACY_MAGIC;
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

    fn in_older_format(pickle: &[u8]) -> Vec<u8> {
        [b"\x80\x02", LEGACY_MAGIC, b".N.N.", pickle, b"]U\x010a.", &4u64.to_le_bytes(), DATA].concat()
    }

    fn values(file: &[u8]) -> Option<Vec<f32>> {
        read(file).ok()?.get("model.w")?.values().ok()
    }

    #[test]
    fn both_formats_give_the_tensor_under_its_dotted_name() {
        for file in [zipped(PICKLE), in_older_format(PICKLE)] {
            assert_eq!(values(&file), Some(vec![1.0, 3.0, 2.0, 4.0]));
        }
    }

    /// `{"epoch": 3, "args": Namespace(lr=0.5, ema=True, mean=[1]), "best": tensor(2.0), "model": {"w": tensor}}`.
    fn with_plain_data() -> Vec<u8> {
        let entries =
            b"\x80\x02}(U\x05epochK\x03U\x04argscargparse\nNamespace\n)\x81}(U\x02lrG?\xe0\x00\x00\x00\x00\x00\x00\
            U\x03ema\x88U\x04mean]K\x01aubU\x04bestctorch._utils\n_rebuild_tensor_v2\n(\
            (U\x07storagectorch\nHalfStorage\nU\x010U\x03cpuK\x04tQK\x01))\x89tRu";
        [entries, &PICKLE[3..]].concat()
    }

    #[test]
    fn plain_data_is_read_from_both_formats() {
        let expected =
            serde_json::json!({"epoch": 3, "args": {"lr": 0.5, "ema": true, "mean": [1]}, "best": 2.0, "model": null});
        for file in [zipped(&with_plain_data()), in_older_format(&with_plain_data())] {
            assert_eq!(read_plain_data(Cursor::new(&file), |key| key != "model"), Ok(expected.clone()));
            let cut_short = read_plain_data(Cursor::new(&file[..file.len() - 1]), |_| true);
            assert!(matches!(cut_short, Err(FormatError::Damaged(_))));
        }
    }

    /// `[numpy.int16(-2), numpy.array(["a", "é"])]`.
    const NUMPY: &[u8] = b"\x80\x03(cnumpy\nscalar\ncnumpy\ndtype\nU\x02i2\x85R(K\x03U\x01<tbC\x02\xfe\xff\x86R\
        cnumpy\n_reconstruct\n)R(K\x01K\x02\x85cnumpy\ndtype\nU\x02U1\x85R(K\x03U\x01<tb\x89C\x08a\0\0\0\xe9\0\0\0tbl.";

    #[test]
    fn numpys_values_are_plain_data() {
        assert_eq!(read_plain_pickle(NUMPY), Ok(serde_json::json!([-2, ["a", "é"]])));
    }

    #[test]
    fn cycles_end_and_shared_references_are_limited() {
        assert_eq!(read(&zipped(b"}q\x00U\x01ah\x00s.")), Ok(StoredTensors::new()));
        let doubling = [b"}q\x00", &b"}U\x01ah\x00sU\x01bh\x00sq\x00".repeat(30)[..], b"."].concat();
        assert!(matches!(read(&zipped(&doubling)), Err(FormatError::Unsuitable(_))));
        let quadrupling = [b"]q\x00", &b"(h\x00h\x00h\x00h\x00tq\x00".repeat(15)[..], b"."].concat();
        assert!(matches!(read_plain_pickle(&quadrupling), Err(FormatError::Unsuitable(_))));
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn damage_gives_no_more_than_the_data_holds(
            file in prop_oneof![damaged(zipped(PICKLE)), damaged(in_older_format(PICKLE)), damaged(PICKLE.into()).prop_map(|pickle| zipped(&pickle))],
        ) {
            prop_assert!(values(&file).is_none_or(|values| values.len() <= 4));
        }

        #[test]
        fn damage_gives_no_more_of_numpys_values_than_the_pickle_holds(pickle in damaged(NUMPY.into())) {
            let data = read_plain_pickle(&pickle).unwrap_or_default();
            prop_assert!(data[1].as_array().is_none_or(|items| items.len() <= pickle.len()));
        }

        #[test]
        fn damage_gives_no_more_plain_data_than_the_pickle_holds(pickle in damaged(with_plain_data())) {
            let data = read_plain_data(Cursor::new(zipped(&pickle)), |_| true).unwrap_or_default();
            prop_assert!(data.as_object().is_none_or(|entries| entries.len() <= pickle.len()));
        }
    }
}
