//! A tensor as a file stores it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use half::{bf16, f16};
use safetensors::Dtype;

/// A checkpoint's tensors, by name.
pub type StoredTensors<'a> = BTreeMap<String, StoredTensor<'a>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F64,
    F32,
    F16,
    Bf16,
    /// Whole numbers and truth values.
    Whole(Dtype),
    /// Quantised and complex numbers, and floats of eight bits or fewer.
    Other,
}

impl Element {
    pub fn is_float(self) -> bool {
        self.size().is_some()
    }

    /// Of a float, in bytes.
    pub fn size(self) -> Option<usize> {
        match self {
            Self::F64 => Some(8),
            Self::F32 => Some(4),
            Self::F16 | Self::Bf16 => Some(2),
            Self::Whole(_) | Self::Other => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredTensor<'a> {
    pub shape: Vec<usize>,
    /// In elements, one for each axis; `None` if the elements are in row-major order.
    pub strides: Option<Vec<usize>>,
    pub element: Element,
    /// Little-endian, from the first element on.
    pub bytes: Cow<'a, [u8]>,
}

/// In row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct PlainTensor {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    pub bytes: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TensorError {
    #[error("is not of type f32, f16, bf16 or f64")]
    Type,
    #[error("is larger than its data")]
    Extent,
}

fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    let product = |extents: &[usize]| extents.iter().fold(1usize, |len, &extent| len.saturating_mul(extent));
    (0..shape.len()).map(|axis| product(&shape[axis + 1..])).collect()
}

/// Where the last element is stored. `None` if that overflows.
fn last_offset(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let mut offset = 0usize;
    for (extent, &stride) in shape.iter().zip(strides) {
        offset = offset.checked_add((extent - 1).checked_mul(stride)?)?;
    }
    Some(offset)
}

/// Where each element is stored, in row-major order.
fn offsets(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    let mut offsets = vec![0];
    for (&extent, &stride) in shape.iter().zip(strides) {
        offsets = offsets.into_iter().flat_map(|start| (0..extent).map(move |index| start + index * stride)).collect();
    }
    offsets
}

impl StoredTensor<'_> {
    /// The same elements with their axes in another order. A tensor with another number of axes is left as it is.
    pub fn permuted(self, axes: &[usize]) -> Self {
        if axes.len() != self.shape.len() {
            return self;
        }
        let strides = self.strides.clone().unwrap_or_else(|| row_major_strides(&self.shape));
        let reorder = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: reorder(&self.shape), strides: Some(reorder(&strides)), ..self }
    }

    /// In row-major order. There are never more values than `bytes` holds.
    pub fn values(&self) -> Result<Vec<f32>, TensorError> {
        let element_size = self.element.size().ok_or(TensorError::Type)?;
        let available = self.bytes.len() / element_size;
        let len = self.shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent));
        let len = len.filter(|&len| len <= available).ok_or(TensorError::Extent)?;
        let strides = match &self.strides {
            Some(strides) if len > 1 && *strides != row_major_strides(&self.shape) => strides,
            _ => return Ok(self.stored_values(len)),
        };
        let last = last_offset(&self.shape, strides).filter(|&last| last < available).ok_or(TensorError::Extent)?;
        let stored = self.stored_values(last + 1);
        Ok(offsets(&self.shape, strides).into_iter().map(|offset| stored[offset]).collect())
    }

    /// A copy that needs no file, with its floats as f32. `None` if it cannot be read.
    pub fn to_plain(&self) -> Option<PlainTensor> {
        let shape = self.shape.clone();
        let Element::Whole(dtype) = self.element else {
            let bytes = bytemuck::cast_slice(&self.values().ok()?).to_vec();
            return Some(PlainTensor { shape, dtype: Dtype::F32, bytes });
        };
        let size = dtype.bitsize() / 8;
        let len = shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent))?;
        let strides = self.strides.clone().unwrap_or_else(|| row_major_strides(&shape));
        let available = self.bytes.len() / size;
        if len > available || (len > 0 && last_offset(&shape, &strides)? >= available) {
            return None;
        }
        let places = if len > 0 { offsets(&shape, &strides) } else { Vec::new() };
        let bytes = places.into_iter().flat_map(|place| &self.bytes[place * size..][..size]).copied().collect();
        Some(PlainTensor { shape, dtype, bytes })
    }

    /// The first `count` elements, in the order in which they are stored.
    fn stored_values(&self, count: usize) -> Vec<f32> {
        fn each<const N: usize>(bytes: &[u8], count: usize, convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0[..count].iter().map(|&element| convert(element)).collect()
        }
        match self.element {
            Element::F64 => each(&self.bytes, count, |bytes| f64::from_le_bytes(bytes) as f32),
            Element::F16 => each(&self.bytes, count, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Element::Bf16 => each(&self.bytes, count, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Element::F32 | Element::Whole(_) | Element::Other => each(&self.bytes, count, f32::from_le_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_are_copied_in_order() {
        let (element, bytes) = (Element::Whole(Dtype::I16), [1i16, 2, 3, 4].map(i16::to_le_bytes).concat());
        let tensor = StoredTensor { shape: vec![2, 2], strides: Some(vec![1, 2]), element, bytes: bytes.into() };
        assert_eq!(tensor.to_plain().unwrap().bytes, [1i16, 3, 2, 4].map(i16::to_le_bytes).concat());
        assert_eq!(StoredTensor { strides: Some(vec![2, 2]), ..tensor }.to_plain(), None);
    }

    #[test]
    fn strides_are_followed_and_checked() {
        let bytes = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(|value| bf16::from_f32(value).to_le_bytes()).concat();
        let tensor = StoredTensor { shape: vec![2, 3], strides: None, element: Element::Bf16, bytes: bytes.into() };
        assert_eq!(tensor.clone().permuted(&[1, 0]).values().unwrap(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
        assert_eq!(StoredTensor { strides: Some(vec![4, 1]), ..tensor.clone() }.values(), Err(TensorError::Extent));
        let repeated = StoredTensor { shape: vec![1 << 30, 3], strides: Some(vec![0, 1]), ..tensor.clone() };
        assert_eq!(repeated.values(), Err(TensorError::Extent));
        assert_eq!(StoredTensor { element: Element::Other, ..tensor }.values(), Err(TensorError::Type));
    }
}
