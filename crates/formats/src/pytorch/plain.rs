//! What a checkpoint holds besides its weights: epochs, accuracies, and the trainer's arguments.
//!
//! Only the pickle and single numbers are read from a zipped file, so this is quick however large the weights are.

use std::io::{self, Read, Seek};

use serde_json::{Map, Value};
use zip::ZipArchive;

use super::archive::{Archive, StorageRef, broken, is_legacy, next_pickle};
use super::numpy::{self, Array};
use crate::error::FormatError;
use crate::pickle::{Id, Object, Pickle, signed_integer};
use crate::tensor::StoredTensor;

const MAX_NESTING: usize = 16;
/// Shared references let a small pickle stand for an enormous tree.
const MAX_VALUES: usize = 1_000_000;
const MAX_TEXT_LEN: usize = 4096;
const MAX_TOTAL_TEXT_LEN: usize = 64 << 20;
const MAX_PICKLE_BYTES: u64 = 256 << 20;
/// A single number that lies further into its storage than this is left unread.
const MAX_NUMBER_OFFSET: usize = 4096;

/// The file's content as JSON, or `Null` if it is not from `torch.save`. An object becomes its attributes, and a
/// tensor becomes a number if it holds only one. Other tensors, and entries whose key is not `is_wanted`, are `Null`.
///
/// A file from `torch.save` that is not whole yet is `Damaged`.
pub fn read_plain_data(mut file: impl Read + Seek, is_wanted: impl Fn(&str) -> bool) -> Result<Value, FormatError> {
    let mut bytes = read_up_to(&mut file, 32).map_err(FormatError::damaged)?;
    if is_legacy(&bytes) {
        file.read_to_end(&mut bytes).map_err(FormatError::damaged)?;
        let archive = Archive::read(&bytes)?;
        let mut read_storage = |key: &[u8], len: usize| Some(archive.storages.get(key)?.get(..len)?.to_vec());
        return convert(&archive.pickle, &is_wanted, &mut read_storage);
    }
    if !bytes.starts_with(b"PK") {
        let is_too_short_to_tell = bytes.len() < 32;
        return if is_too_short_to_tell { Err(FormatError::damaged("it is cut short")) } else { Ok(Value::Null) };
    }
    let mut zip = ZipArchive::new(file).map_err(broken)?;
    let top_folder = zip.file_names().flatten().find_map(|name| Some(name.strip_suffix("/data.pkl")?.to_owned()));
    let Some(top_folder) = top_folder else { return Ok(Value::Null) };
    let mut read_part = |name: &str, len: u64| {
        let index = zip.index_for_name(&format!("{top_folder}/{name}"))?;
        read_up_to(zip.by_index_raw(index).ok()?, len).ok()
    };
    let pickle_bytes = read_part("data.pkl", MAX_PICKLE_BYTES).unwrap_or_default();
    let mut read_storage =
        |key: &[u8], len: usize| read_part(&format!("data/{}", str::from_utf8(key).ok()?), len as u64);
    convert(&next_pickle(&mut &pickle_bytes[..])?, &is_wanted, &mut read_storage)
}

/// As [`read_plain_data`], for what `pickle.dump` writes.
pub fn read_plain_pickle(mut bytes: &[u8]) -> Result<Value, FormatError> {
    convert(&next_pickle(&mut bytes)?, &|_| true, &mut |_, _| None)
}

fn read_up_to(reader: impl Read, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(len).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Gives the first bytes of the storage that has this key.
type ReadStorage<'a> = dyn FnMut(&[u8], usize) -> Option<Vec<u8>> + 'a;

fn convert(
    pickle: &Pickle,
    is_wanted: &dyn Fn(&str) -> bool,
    read_storage: &mut ReadStorage,
) -> Result<Value, FormatError> {
    let mut converter = Converter { pickle, is_wanted, read_storage, ancestors: Vec::new(), values: 0, text_len: 0 };
    let value = converter.value(pickle.root);
    if converter.is_over_limit() {
        return Err(FormatError::Unsuitable(format!("it has more than the limit of {MAX_VALUES} entries")));
    }
    Ok(value)
}

struct Converter<'a, 'b> {
    pickle: &'a Pickle<'a>,
    is_wanted: &'a dyn Fn(&str) -> bool,
    read_storage: &'a mut ReadStorage<'b>,
    /// The objects that are being converted, so that a cycle is noticed.
    ancestors: Vec<Id>,
    values: usize,
    text_len: usize,
}

impl Converter<'_, '_> {
    fn is_over_limit(&self) -> bool {
        self.values > MAX_VALUES || self.text_len > MAX_TOTAL_TEXT_LEN
    }

    fn value(&mut self, id: Id) -> Value {
        self.values += 1;
        if self.is_over_limit() || self.ancestors.len() >= MAX_NESTING || self.ancestors.contains(&id) {
            return Value::Null;
        }
        self.ancestors.push(id);
        let value = match &self.pickle.objects[id] {
            Object::Integer(number) => (*number).into(),
            Object::Float(number) => (*number).into(),
            Object::Bool(is_true) => (*is_true).into(),
            Object::Text(text) | Object::Global(text) if text.len() <= MAX_TEXT_LEN => {
                self.text_len += text.len();
                String::from_utf8_lossy(text).into()
            }
            Object::Sequence(items) => items.iter().map(|&item| self.value(item)).collect(),
            Object::Instance { call, state: Some(state), keys_and_values } if keys_and_values.is_empty() => {
                match (call.and_then(|[callable, _]| self.pickle.name(callable)), self.pickle.items(*state)) {
                    (Some(b"_reconstruct"), &[_version, shape, dtype, _order, data]) => self.array(shape, dtype, data),
                    _ => self.value(*state),
                }
            }
            Object::Instance { call: Some([callable, arguments]), keys_and_values, .. }
                if keys_and_values.is_empty() =>
            {
                self.result_of_call(*callable, *arguments).unwrap_or_default()
            }
            Object::Instance { keys_and_values, .. } => self.dictionary(keys_and_values),
            _ => Value::Null,
        };
        self.ancestors.pop();
        value
    }

    fn dictionary(&mut self, keys_and_values: &[Id]) -> Value {
        let mut entries = Map::new();
        for &[key, value] in keys_and_values.as_chunks().0 {
            let key = match self.value(key) {
                Value::String(text) => text,
                Value::Number(number) => number.to_string(),
                _ => continue,
            };
            let value = if (self.is_wanted)(&key) { self.value(value) } else { Value::Null };
            entries.insert(key, value);
        }
        entries.into()
    }

    fn result_of_call(&mut self, callable: Id, arguments: Id) -> Option<Value> {
        let pickle = self.pickle;
        match (pickle.name(callable)?, pickle.items(arguments)) {
            (b"_rebuild_tensor_v2", arguments) => self.single_number(arguments),
            // A subclass of tensors, as fastai's metrics are.
            (b"_rebuild_from_type_v2", &[_, _, arguments, ..]) => self.single_number(pickle.items(arguments)),
            (b"scalar", &[dtype, data]) => {
                self.text_len += numpy::stored_len(pickle, data);
                numpy::scalar(pickle, dtype, data)
            }
            (b"_frombuffer", &[data, dtype, shape, ..]) => Some(self.array(shape, dtype, data)),
            // The order of its items means nothing.
            (b"set" | b"frozenset", _) => None,
            (b"PosixPath" | b"WindowsPath", _) => {
                let parts = self.value(arguments);
                let path: Option<std::path::PathBuf> = parts.as_array()?.iter().map(Value::as_str).collect();
                Some(path?.to_string_lossy().into())
            }
            // A member of an enumeration is made from its value.
            (_, &[only]) => Some(self.value(only)),
            _ => None,
        }
    }

    fn array(&mut self, shape: Id, dtype: Id, data: Id) -> Value {
        match numpy::array(self.pickle, shape, dtype, data) {
            Some(Array::Values(values)) => {
                self.values += values.as_array().map_or(0, Vec::len);
                self.text_len += numpy::stored_len(self.pickle, data);
                values
            }
            Some(Array::Objects(items)) => items.iter().map(|&item| self.value(item)).collect(),
            None => Value::Null,
        }
    }

    /// `arguments` are those of PyTorch's `_rebuild_tensor`.
    fn single_number(&mut self, arguments: &[Id]) -> Option<Value> {
        let pickle = self.pickle;
        let &[storage, offset, shape] = arguments.first_chunk()?;
        let is_single = match *pickle.items(shape) {
            [] => true,
            [len] => pickle.unsigned(len) == Some(1),
            _ => false,
        };
        let offset = pickle.unsigned(offset).filter(|&offset| is_single && offset <= MAX_NUMBER_OFFSET)?;
        let storage = StorageRef::at(pickle, storage)?;
        let size = storage.element.size().or(storage.is_integer.then_some(storage.element_size))?;
        let bytes = (self.read_storage)(storage.key, (offset + 1) * size)?;
        let bytes = bytes.get(offset * size..)?.get(..size)?;
        if storage.is_integer {
            return if let Object::Integer(number) = signed_integer(bytes) { Some(number.into()) } else { None };
        }
        let tensor = StoredTensor { shape: Vec::new(), strides: None, element: storage.element, bytes: bytes.into() };
        Some(f64::from(*tensor.values().ok()?.first()?).into())
    }
}
