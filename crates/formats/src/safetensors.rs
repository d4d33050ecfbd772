//! Any safetensors file.

use safetensors::{Dtype, SafeTensors};

use crate::error::FormatError;
use crate::tensor::{Element, StoredTensor, StoredTensors};

pub fn read(bytes: &[u8]) -> Result<StoredTensors<'_>, FormatError> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| FormatError::Damaged(format!("it is cut short, or not a safetensors file ({error})")))?;
    let tensors = file.tensors().into_iter().map(|(name, view)| {
        let element = match view.dtype() {
            Dtype::F64 => Element::F64,
            Dtype::F32 => Element::F32,
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            whole @ (Dtype::I64 | Dtype::I32 | Dtype::I16 | Dtype::I8 | Dtype::U8 | Dtype::BOOL) => {
                Element::Whole(whole)
            }
            _ => Element::Other,
        };
        (name, StoredTensor { shape: view.shape().to_vec(), strides: None, element, bytes: view.data().into() })
    });
    Ok(tensors.collect())
}
