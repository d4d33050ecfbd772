//! Averaging the weights of one network, batch norm's statistics included.

use rayon::prelude::*;

use super::model::Model;

impl Model {
    /// Every float that a checkpoint gives the network. `None` for a file that is a whole graph, or is not read.
    pub fn tensors(&self) -> Option<Vec<&[f32]>> {
        match self {
            Self::Network { weights, .. } => {
                Some(weights.parameters.iter().chain(&weights.statistics).map(Vec::as_slice).collect())
            }
            Self::Described { weights, .. } => Some(weights.values.iter().map(Vec::as_slice).collect()),
            Self::Onnx(_) | Self::Tflite(_) | Self::Validated(_) | Self::LeftToCommand => None,
        }
    }

    /// A described network may mask with infinities.
    pub fn has_sound_weights(&self) -> bool {
        let may_mask = matches!(self, Self::Described { .. });
        self.tensors().into_iter().flatten().flatten().all(|value| value.is_finite() || (may_mask && !value.is_nan()))
    }

    fn tensors_mut(&mut self) -> Vec<&mut Vec<f32>> {
        match self {
            Self::Network { weights, .. } => weights.parameters.iter_mut().chain(&mut weights.statistics).collect(),
            Self::Described { weights, .. } => weights.values.iter_mut().collect(),
            Self::Onnx(_) | Self::Tflite(_) | Self::Validated(_) | Self::LeftToCommand => Vec::new(),
        }
    }

    /// `None` unless it [has weights](Self::tensors).
    pub fn copy(&self) -> Option<Self> {
        match self {
            Self::Network { weights, spec } => Some(Self::Network { weights: weights.clone(), spec: spec.clone() }),
            Self::Described { network, weights } => {
                Some(Self::Described { network: network.clone(), weights: weights.clone() })
            }
            Self::Onnx(_) | Self::Tflite(_) | Self::Validated(_) | Self::LeftToCommand => None,
        }
    }

    pub fn has_tensors_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Network { weights: a, .. }, Self::Network { weights: b, .. }) => a.architecture == b.architecture,
            (Self::Described { network: a, .. }, Self::Described { network: b, .. }) => {
                a.slots().slots == b.slots().slots && a.slots().integers == b.slots().integers
            }
            _ => false,
        }
    }
}

/// All that is no float, such as a counter, is the first model's.
pub struct Mean {
    pub model: Model,
    count: usize,
}

impl Mean {
    pub fn of(model: Model) -> Self {
        Self { model, count: 1 }
    }

    pub fn copy(&self) -> Option<Self> {
        Some(Self { model: self.model.copy()?, count: self.count })
    }

    /// Says whether it has, which it cannot with another network.
    #[must_use]
    pub fn add(&mut self, other: &Model) -> bool {
        let Some(others) = other.tensors().filter(|_| self.model.has_tensors_like(other)) else { return false };
        self.count += 1;
        let count = self.count as f32;
        self.model.tensors_mut().into_par_iter().zip(others).for_each(|(means, values)| {
            for (mean, &value) in means.iter_mut().zip(values) {
                // A mask's infinities stay as they are.
                *mean += if value == *mean { 0.0 } else { (value - *mean) / count };
            }
        });
        true
    }
}
