//! The values of an ONNX tensor, wherever the file keeps them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use half::{bf16, f16};
use prost::bytes::Bytes;

use super::element;
use super::proto::Tensor;
use crate::error::FormatError;

/// A model's external files, by the names that it gives them.
pub type ExternalFiles = BTreeMap<String, ExternalFile>;

/// The content of one, in pieces that no tensor crosses. Each piece is freed when the last tensor in it is dropped.
pub struct ExternalFile {
    /// By their offsets.
    pieces: BTreeMap<usize, Bytes>,
}

struct Floats(Vec<f32>);

impl AsRef<[u8]> for Floats {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl ExternalFile {
    pub fn whole(bytes: Vec<u8>) -> Self {
        Self { pieces: [(0, bytes.into())].into() }
    }

    /// These tensors, one after another.
    pub fn of_tensors(tensors: Vec<Vec<f32>>) -> Self {
        let mut pieces = BTreeMap::new();
        let mut offset = 0;
        for values in tensors {
            let len = size_of_val(&values[..]);
            pieces.insert(offset, Bytes::from_owner(Floats(values)));
            offset += len;
        }
        Self { pieces }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.pieces.values().map(Bytes::len).sum());
        for piece in self.pieces.into_values() {
            bytes.extend_from_slice(&piece);
        }
        bytes
    }

    fn part(&self, start: usize, len: usize) -> Option<Bytes> {
        let (offset, piece) = self.pieces.range(..=start).next_back()?;
        let end = (start - offset).checked_add(len).filter(|&end| end <= piece.len())?;
        Some(piece.slice(start - offset..end))
    }
}

/// A tensor's values, known to be as many as its shape says.
#[derive(Clone)]
pub struct Values {
    pub shape: Vec<usize>,
    pub element: i32,
    /// Little-endian.
    bytes: Bytes,
}

impl Tensor {
    pub(super) fn external(&self, key: &str) -> Option<&str> {
        self.external_data.iter().find(|property| property.key == key).map(|property| &*property.value)
    }

    pub fn is_external(&self) -> bool {
        self.external("location").is_some()
    }

    /// `None` if its element is none of [`element`]'s.
    pub fn values(&self, files: &ExternalFiles) -> Result<Option<Values>, FormatError> {
        let Some(size) = element::size(self.element) else { return Ok(None) };
        let damaged =
            || FormatError::Damaged(format!("it is cut short: the tensor `{}` does not fit its data", self.name));
        let shape: Option<Vec<usize>> = self.shape.iter().map(|&extent| extent.try_into().ok()).collect();
        let shape = shape.ok_or_else(damaged)?;
        let len = shape.iter().try_fold(size, |len, &extent| len.checked_mul(extent)).ok_or_else(damaged)?;
        let bytes = match self.external("location") {
            Some(file) => self.external_bytes(files.get(file), len),
            None => Some(self.own_bytes(size)).filter(|bytes| bytes.len() == len),
        };
        Ok(Some(Values { shape, element: self.element, bytes: bytes.ok_or_else(damaged)? }))
    }

    pub(super) fn take_in(&mut self, files: &ExternalFiles) -> Result<(), FormatError> {
        if self.is_external()
            && let Some(values) = self.values(files)?
        {
            (self.bytes, self.external_data) = (values.bytes, Vec::new());
        }
        Ok(())
    }

    fn external_bytes(&self, file: Option<&ExternalFile>, len: usize) -> Option<Bytes> {
        let start = self.external("offset").unwrap_or("0").parse().ok()?;
        let has_this_len = self.external("length").is_none_or(|stated| stated.parse() == Ok(len));
        file?.part(start, len).filter(|_| has_this_len)
    }

    fn own_bytes(&self, size: usize) -> Bytes {
        match self.element {
            _ if !self.bytes.is_empty() => self.bytes.clone(),
            element::F32 => Bytes::copy_from_slice(bytemuck::cast_slice(&self.floats)),
            element::F64 => Bytes::copy_from_slice(bytemuck::cast_slice(&self.doubles)),
            element::I64 => Bytes::copy_from_slice(bytemuck::cast_slice(&self.integers)),
            _ => self.small_integers.iter().flat_map(|value| value.to_le_bytes().into_iter().take(size)).collect(),
        }
    }
}

impl Values {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Borrowed if they are f32 already, and aligned.
    pub fn floats(&self) -> Cow<'_, [f32]> {
        if self.element != element::F32 {
            return self.numbers().into_iter().map(|number| number as f32).collect();
        }
        bytemuck::try_cast_slice(&self.bytes)
            .map_or_else(|_| bytemuck::pod_collect_to_vec(&self.bytes).into(), Cow::from)
    }

    pub fn numbers(&self) -> Vec<f64> {
        fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().map(|&element| convert(element)).collect()
        }
        match self.element {
            element::F32 => each(&self.bytes, |bytes| f32::from_le_bytes(bytes).into()),
            element::F64 => each(&self.bytes, f64::from_le_bytes),
            element::F16 => each(&self.bytes, |bytes| f16::from_le_bytes(bytes).into()),
            element::BF16 => each(&self.bytes, |bytes| bf16::from_le_bytes(bytes).into()),
            element::I64 => each(&self.bytes, |bytes| i64::from_le_bytes(bytes) as f64),
            element::I32 => each(&self.bytes, |bytes| i32::from_le_bytes(bytes).into()),
            element::I8 => each(&self.bytes, |bytes| i8::from_le_bytes(bytes).into()),
            _ => each(&self.bytes, |[byte]| byte.into()),
        }
    }
}
