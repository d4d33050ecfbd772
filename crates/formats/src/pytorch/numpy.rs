//! NumPy's scalars and arrays in a pickle. Metrics from NumPy or scikit-learn are such, and so are many lists of classes.

use std::borrow::Cow;

use half::f16;
use serde_json::Value;

use crate::pickle::{Id, Object, Pickle};

/// A longer array of numbers is data, such as predictions, and no setting.
const MAX_NUMBERS: usize = 16;
/// Longer arrays of text name files, and not classes.
const MAX_TEXTS: usize = 100_000;

pub enum Array<'a> {
    Values(Value),
    /// Its elements are Python's own objects.
    Objects(&'a [Id]),
}

/// A `dtype`.
#[derive(Clone, Copy)]
struct Type {
    /// NumPy's letter for it.
    kind: u8,
    /// In bytes.
    size: usize,
    is_big_endian: bool,
}

/// What `numpy.core.multiarray.scalar` makes of these arguments.
pub fn scalar(pickle: &Pickle, dtype: Id, data: Id) -> Option<Value> {
    let kind = Type::at(pickle, dtype)?;
    kind.value(bytes(pickle, data)?.get(..kind.size)?)
}

/// An array with at most one axis. One that holds a single number becomes that number.
pub fn array<'a>(pickle: &'a Pickle, shape: Id, dtype: Id, data: Id) -> Option<Array<'a>> {
    let len = match *pickle.items(shape) {
        [] => None,
        [len] => Some(pickle.unsigned(len)?),
        _ => return None,
    };
    let kind = Type::at(pickle, dtype)?;
    let is_text = b"US".contains(&kind.kind);
    match len {
        _ if kind.kind == b'O' => Some(pickle.items(data)).filter(|items| items.len() <= MAX_TEXTS).map(Array::Objects),
        Some(len) if (is_text && len <= MAX_TEXTS) || (2..=MAX_NUMBERS).contains(&len) => {
            let bytes = bytes(pickle, data).unwrap_or_default();
            let elements = bytes.chunks_exact(kind.size).take(len);
            Some(Array::Values(elements.map(|element| kind.value(element)).collect()))
        }
        None | Some(1) => Some(Array::Values(scalar(pickle, dtype, data).into())),
        Some(_) => None,
    }
}

/// The size of an array's data in the pickle, and so the work of reading it.
pub fn stored_len(pickle: &Pickle, data: Id) -> usize {
    pickle.name(encoded(pickle, data).unwrap_or(data)).map_or(0, <[u8]>::len)
}

/// `torch.save` uses a protocol that has no bytes. It writes them as a call that encodes this text in Latin-1.
fn encoded(pickle: &Pickle, data: Id) -> Option<Id> {
    let Object::Instance { call: Some([_encode, arguments]), .. } = pickle.objects[data] else { return None };
    pickle.items(arguments).first().copied()
}

fn bytes<'a>(pickle: &Pickle<'a>, data: Id) -> Option<Cow<'a, [u8]>> {
    let Some(text) = encoded(pickle, data) else { return pickle.name(data).map(Cow::from) };
    str::from_utf8(pickle.name(text)?).ok()?.chars().map(|character| u8::try_from(character).ok()).collect()
}

impl Type {
    fn at(pickle: &Pickle, id: Id) -> Option<Self> {
        let Object::Instance { call: Some([_, arguments]), state: Some(state), .. } = pickle.objects[id] else {
            return None;
        };
        let (&kind, digits) = pickle.name(*pickle.items(arguments).first()?)?.split_first()?;
        let count: usize = str::from_utf8(digits).ok()?.parse().ok().filter(|&count| count > 0)?;
        let size = count.checked_mul(if kind == b'U' { size_of::<char>() } else { 1 })?;
        Some(Self { kind, size, is_big_endian: pickle.name(*pickle.items(state).get(1)?)? == b">" })
    }

    fn unsigned(self, bytes: &[u8]) -> u64 {
        let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        if self.is_big_endian { bytes.iter().fold(0, append) } else { bytes.iter().rfold(0, append) }
    }

    /// Text is padded with zeros to the length of the longest.
    fn value(self, bytes: &[u8]) -> Option<Value> {
        let bits = || self.unsigned(bytes);
        Some(match (self.kind, self.size) {
            (b'f', 8) => f64::from_bits(bits()).into(),
            (b'f', 4) => f64::from(f32::from_bits(bits() as u32)).into(),
            (b'f', 2) => f16::from_bits(bits() as u16).to_f64().into(),
            (b'i', 1..=8) => signed(bits(), self.size).into(),
            (b'u', 1..=8) => bits().into(),
            (b'b', 1) => (bits() != 0).into(),
            (b'S', _) => String::from_utf8_lossy(bytes).trim_end_matches('\0').into(),
            (b'U', _) => {
                let codes = bytes.chunks_exact(size_of::<char>()).map(|code| self.unsigned(code) as u32);
                codes.map(char::from_u32).collect::<Option<String>>()?.trim_end_matches('\0').into()
            }
            _ => return None,
        })
    }
}

/// The integer whose two's complement is the lowest `size` bytes of `bits`.
fn signed(bits: u64, size: usize) -> i64 {
    let unused = 64 - 8 * size;
    (bits << unused) as i64 >> unused
}
