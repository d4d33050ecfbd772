//! What goes into a training step, and what comes out.

use burn::tensor::{Gradients, Tensor};
use dawnwatch_kernels::{Parameters, UnitShape};

/// A unit's part in a training step.
pub struct TrainingUnit {
    pub shape: UnitShape,
    /// The kernel is flat, in the order of [`dawnwatch_kernels::ConvShape`].
    pub parameters: Parameters<Tensor<1>>,
    /// Units that do not learn must come first.
    pub learns: bool,
}

/// Of what a unit's batch norm is given, over the batch.
pub struct Statistics {
    pub mean: Tensor<1>,
    /// Biased.
    pub variance: Tensor<1>,
}

pub struct StepResult {
    /// In the order of the units' indices.
    pub statistics: Vec<Statistics>,
    /// For the head's own parameters.
    pub head_gradients: Gradients,
}
