//! The logits and labels of a trainer's own validation pass, as a safetensors file.

use std::collections::HashMap;

use anyhow::Result;
use dawnwatch_formats::FormatError;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const VERSION: (&str, &str) = ("format_version", "1");

#[derive(Debug, PartialEq)]
pub struct TrainerLogits {
    pub labels: Vec<usize>,
    pub classes: usize,
    /// `[images, classes]`.
    pub logits: Vec<f32>,
}

impl TrainerLogits {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let labels: Vec<i64> = self.labels.iter().map(|&label| label as i64).collect();
        let shape = vec![labels.len(), self.classes];
        let tensors = [
            ("labels", TensorView::new(Dtype::I64, vec![labels.len()], bytemuck::cast_slice(&labels))?),
            ("logits", TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(&self.logits))?),
        ];
        Ok(safetensors::serialize(tensors, Some(HashMap::from([(VERSION.0.into(), VERSION.1.into())])))?)
    }

    pub fn read(bytes: &[u8]) -> Result<Self, FormatError> {
        let damaged = |error| FormatError::Damaged(format!("its logits are damaged ({error})"));
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        if header.metadata().as_ref().and_then(|fields| fields.get(VERSION.0)).is_none_or(|it| it != VERSION.1) {
            return Err(FormatError::unsuitable("its logits have a later format version; upgrade dawnwatch"));
        }
        let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?;
        let (labels, logits) = (tensors.tensor("labels").map_err(damaged)?, tensors.tensor("logits").map_err(damaged)?);
        let misfit = || FormatError::Damaged("its logits do not fit their labels".into());
        let classes = match (labels.dtype(), labels.shape(), logits.dtype(), logits.shape()) {
            (Dtype::I64, &[images], Dtype::F32, &[rows, classes]) if rows == images && rows > 0 => classes,
            _ => return Err(misfit()),
        };
        let labels = bytemuck::pod_collect_to_vec::<u8, i64>(labels.data()).into_iter();
        let labels = labels.map(|label| usize::try_from(label).ok().filter(|&label| label < classes));
        let labels = labels.collect::<Option<_>>().ok_or_else(misfit)?;
        Ok(Self { labels, classes, logits: bytemuck::pod_collect_to_vec(logits.data()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_read_back_and_a_label_without_a_logit_is_damage() {
        let mut pass = TrainerLogits { labels: vec![1, 0], classes: 2, logits: vec![0.5, -1.0, 2.0, 3.0] };
        let bytes = pass.to_bytes().unwrap();
        assert_eq!(TrainerLogits::read(&bytes).unwrap(), pass);
        assert!((0..bytes.len()).all(|len| TrainerLogits::read(&bytes[..len]).is_err()));
        pass.labels[0] = 2;
        assert!(matches!(TrainerLogits::read(&pass.to_bytes().unwrap()), Err(FormatError::Damaged(_))));
    }
}
