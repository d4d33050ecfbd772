//! The logits and labels of a trainer's own validation pass, as a safetensors file.

use std::collections::HashMap;

use anyhow::Result;
use dawnwatch_formats::FormatError;
use dawnwatch_metrics::{Label, Problem};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const VERSION: (&str, &str) = ("format_version", "1");

#[derive(Debug, PartialEq)]
pub struct TrainerLogits {
    /// They are stored as numbers, or in a multi-label run as a row of 0 and 1 for each image.
    pub labels: Vec<Label>,
    pub classes: usize,
    /// `[images, classes]`.
    pub logits: Vec<f32>,
}

impl TrainerLogits {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let shape = vec![self.labels.len(), self.classes];
        let (mut numbers, mut marks) = (Vec::<i64>::new(), Vec::new());
        let labels = if Problem::of(&self.labels).is_single_label() {
            numbers.extend(self.labels.iter().flat_map(Label::classes).map(|&class| class as i64));
            TensorView::new(Dtype::I64, vec![self.labels.len()], bytemuck::cast_slice(&numbers))?
        } else {
            marks.resize(self.logits.len(), 0);
            for (label, row) in self.labels.iter().zip(marks.chunks_mut(self.classes)) {
                label.classes().iter().for_each(|&class| row[class] = 1);
            }
            TensorView::new(Dtype::U8, shape.clone(), &marks)?
        };
        let tensors =
            [("labels", labels), ("logits", TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(&self.logits))?)];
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
        let (Dtype::F32, &[images @ (1..), classes @ (1..)]) = (logits.dtype(), logits.shape()) else {
            return Err(misfit());
        };
        let labels = match labels.dtype() {
            Dtype::I64 if labels.shape() == [images] => {
                let class = |number| usize::try_from(number).ok().filter(|&class| class < classes).map(Label::One);
                let numbers = bytemuck::pod_collect_to_vec::<u8, i64>(labels.data());
                numbers.into_iter().map(class).collect::<Option<_>>().ok_or_else(misfit)?
            }
            Dtype::U8 if labels.shape() == logits.shape() => {
                let marked = |row: &[u8]| Label::Several((0..classes).filter(|&class| row[class] != 0).collect());
                labels.data().chunks(classes).map(marked).collect()
            }
            _ => return Err(misfit()),
        };
        Ok(Self { labels, classes, logits: bytemuck::pod_collect_to_vec(logits.data()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_are_read_back_and_a_label_without_a_logit_is_damage() {
        let mut pass =
            TrainerLogits { labels: [1, 0].map(Label::One).into(), classes: 2, logits: vec![0.5, -1.0, 2.0, 3.0] };
        let bytes = pass.to_bytes().unwrap();
        assert_eq!(TrainerLogits::read(&bytes).unwrap(), pass);
        assert!((0..bytes.len()).all(|len| TrainerLogits::read(&bytes[..len]).is_err()));
        pass.labels = [vec![0, 1], vec![]].map(Label::Several).into();
        assert_eq!(TrainerLogits::read(&pass.to_bytes().unwrap()).unwrap(), pass);
        pass.labels = [2, 0].map(Label::One).into();
        assert!(matches!(TrainerLogits::read(&pass.to_bytes().unwrap()), Err(FormatError::Damaged(_))));
    }
}
