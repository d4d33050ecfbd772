//! A tensor as a file stores it.

use std::borrow::Cow;

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F64,
    F32,
    F16,
    Bf16,
    /// Integers, and floats of eight bits or fewer.
    Other,
}

impl Element {
    pub fn size(self) -> Option<usize> {
        match self {
            Self::F64 => Some(8),
            Self::F32 => Some(4),
            Self::F16 | Self::Bf16 => Some(2),
            Self::Other => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredTensor<'a> {
    pub shape: Vec<usize>,
    /// In elements, one for each axis; `None` if the elements lie in order.
    pub strides: Option<Vec<usize>>,
    pub element: Element,
    /// Little-endian, from the first element on.
    pub bytes: Cow<'a, [u8]>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TensorError {
    #[error("is not of type f32, f16, bf16 or f64")]
    Type,
    #[error("is larger than its data")]
    Extent,
}

fn in_order(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().fold(1usize, |len, &extent| len.saturating_mul(extent))).collect()
}

impl StoredTensor<'_> {
    /// The same elements with their axes in another order.
    pub fn permuted(self, axes: &[usize]) -> Self {
        if axes.len() != self.shape.len() {
            return self;
        }
        let strides = self.strides.clone().unwrap_or_else(|| in_order(&self.shape));
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: pick(&self.shape), strides: Some(pick(&strides)), ..self }
    }

    /// In row-major order. There are never more values than `bytes` holds.
    pub fn values(&self) -> Result<Vec<f32>, TensorError> {
        let size = self.element.size().ok_or(TensorError::Type)?;
        let available = self.bytes.len() / size;
        let len = self.shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent));
        let len = len.filter(|&len| len <= available).ok_or(TensorError::Extent)?;
        let Some(strides) = self.strides.as_ref().filter(|strides| len > 1 && **strides != in_order(&self.shape))
        else {
            return Ok(self.widened(len));
        };
        let axes = || self.shape.iter().zip(strides);
        let last =
            axes().try_fold(0usize, |last, (extent, stride)| last.checked_add((extent - 1).checked_mul(*stride)?));
        let stored = self.widened(last.filter(|&last| last < available).ok_or(TensorError::Extent)? + 1);
        let offsets = axes().fold(vec![0], |outer: Vec<usize>, (&extent, &stride)| {
            outer.into_iter().flat_map(|start| (0..extent).map(move |index| start + index * stride)).collect()
        });
        Ok(offsets.into_iter().map(|offset| stored[offset]).collect())
    }

    /// The first `count` elements as they lie.
    fn widened(&self, count: usize) -> Vec<f32> {
        fn each<const N: usize>(bytes: &[u8], count: usize, convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0[..count].iter().map(|&element| convert(element)).collect()
        }
        match self.element {
            Element::F64 => each(&self.bytes, count, |bytes| f64::from_le_bytes(bytes) as f32),
            Element::F16 => each(&self.bytes, count, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Element::Bf16 => each(&self.bytes, count, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Element::F32 | Element::Other => each(&self.bytes, count, f32::from_le_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
