//! A network's numbers on the host: in the kernels' layout, or named and laid out as in PyTorch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::architecture::Architecture;

#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub type NamedTensors = BTreeMap<String, HostTensor>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Kernel,
    Gamma,
    Beta,
    Classifier,
    Bias,
    Mean,
    Variance,
}

/// A tensor as PyTorch names and shapes it.
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
}

impl TensorSpec {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// From our `[taps, inputs, outputs]` to PyTorch's `[outputs, inputs, taps]`.
    pub fn to_pytorch(&self, values: &[f32]) -> Vec<f32> {
        self.rearranged(values, |result, ours, theirs| result[theirs] = values[ours])
    }

    /// The reverse of [`Self::to_pytorch`].
    fn to_kernel_layout(&self, values: &[f32]) -> Vec<f32> {
        self.rearranged(values, |result, ours, theirs| result[ours] = values[theirs])
    }

    /// Calls `copy` with the result, and each value's index in our layout and in PyTorch's.
    fn rearranged(&self, values: &[f32], copy: impl Fn(&mut [f32], usize, usize)) -> Vec<f32> {
        let [outputs, inputs, ..] = self.shape[..] else { return values.to_vec() };
        let taps = self.len() / (outputs * inputs);
        let mut result = vec![0.0; values.len()];
        // Sixteen outputs at a time keep both sides of the transposition in cache.
        for first in (0..outputs).step_by(16) {
            for input in 0..inputs {
                for tap in 0..taps {
                    for output in first..outputs.min(first + 16) {
                        let theirs = (output * inputs + input) * taps + tap;
                        let ours = (tap * inputs + input) * outputs + output;
                        copy(&mut result, ours, theirs);
                    }
                }
            }
        }
        result
    }
}

impl Architecture {
    /// Each unit's kernel, gamma and beta, then the classifier's weights and bias.
    pub fn parameters(&self) -> Vec<TensorSpec> {
        let mut slots = Vec::new();
        let mut add = |name, shape, role| slots.push(TensorSpec { name, shape, role });
        for unit in &self.units {
            let shape = vec![unit.outputs, unit.inputs / unit.groups, unit.window.size, unit.window.size];
            add(format!("{}.weight", unit.conv_name), shape, Role::Kernel);
            add(format!("{}.weight", unit.norm_name), vec![unit.outputs], Role::Gamma);
            add(format!("{}.bias", unit.norm_name), vec![unit.outputs], Role::Beta);
        }
        add("fc.weight".into(), vec![self.classes, self.features()], Role::Classifier);
        add("fc.bias".into(), vec![self.classes], Role::Bias);
        slots
    }

    /// Each unit's running mean and variance.
    pub fn statistics(&self) -> Vec<TensorSpec> {
        let mut slots = Vec::new();
        for unit in &self.units {
            for (name, role) in [("running_mean", Role::Mean), ("running_var", Role::Variance)] {
                slots.push(TensorSpec { name: format!("{}.{name}", unit.norm_name), shape: vec![unit.outputs], role });
            }
        }
        slots
    }

    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(TensorSpec::len).sum()
    }

    /// All that a checkpoint holds.
    pub fn slots(&self) -> Vec<TensorSpec> {
        self.parameters().into_iter().chain(self.statistics()).collect()
    }

    /// Takes values that come one to a parameter, such as the optimiser's velocities.
    pub fn take_parameters(&self, tensors: &mut NamedTensors) -> Result<Vec<Vec<f32>>> {
        take_slots(&self.parameters(), tensors)
    }
}

/// Removes each slot's tensor, and gives its values in our layout.
fn take_slots(slots: &[TensorSpec], tensors: &mut NamedTensors) -> Result<Vec<Vec<f32>>> {
    let mut found = Vec::new();
    for TensorSpec { name, shape, .. } in slots {
        let tensor = tensors.remove(name).with_context(|| format!("the tensor {name} is missing"))?;
        ensure!(tensor.shape == *shape, "the tensor {name} has shape {:?}, not {shape:?}", tensor.shape);
        found.push(tensor.values);
    }
    Ok(slots.par_iter().zip(found).map(|(slot, values)| slot.to_kernel_layout(&values)).collect())
}

/// In the order of [`Architecture::parameters`] and [`Architecture::statistics`].
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    pub architecture: Architecture,
    pub parameters: Vec<Vec<f32>>,
    pub statistics: Vec<Vec<f32>>,
}

/// [`Weights`] with each batch norm folded into its convolution.
pub struct Folded {
    pub architecture: Architecture,
    /// Each unit's kernel and bias.
    pub units: Vec<[Vec<f32>; 2]>,
    /// `[features, classes]`, and the bias.
    pub classifier: [Vec<f32>; 2],
}

/// One unit's kernel and bias, from its kernel, gamma and beta, and its running mean and variance.
/// The kernel is moved out of `parameters`.
fn fold_unit(parameters: &mut [Vec<f32>; 3], statistics: &[Vec<f32>; 2], epsilon: f32) -> [Vec<f32>; 2] {
    let [kernel, gamma, beta] = parameters;
    let [mean, variance] = statistics;
    let scale: Vec<f32> =
        gamma.iter().zip(variance).map(|(gamma, variance)| gamma / (variance + epsilon).sqrt()).collect();
    for row in kernel.chunks_mut(scale.len()) {
        for (weight, scale) in row.iter_mut().zip(&scale) {
            *weight *= scale;
        }
    }
    let bias = (0..scale.len()).map(|channel| beta[channel] - mean[channel] * scale[channel]).collect();
    [std::mem::take(kernel), bias]
}

impl Weights {
    pub fn folded(self) -> Folded {
        let Self { architecture, mut parameters, statistics } = self;
        let bias = parameters.pop().expect("the classifier's bias comes last");
        let weights = parameters.pop().expect("the classifier's weights come before its bias");
        let (parameters, _) = parameters.as_chunks_mut();
        let (statistics, _) = statistics.as_chunks();
        let units = (parameters.par_iter_mut().zip(statistics))
            .map(|(parameters, statistics)| fold_unit(parameters, statistics, architecture.epsilon))
            .collect();
        Folded { architecture, units, classifier: [weights, bias] }
    }

    /// A tensor that is missing, extra or misshapen is an error that names it.
    pub fn from_named(architecture: Architecture, mut tensors: NamedTensors) -> Result<Self> {
        let parameters = architecture.take_parameters(&mut tensors)?;
        let statistics = take_slots(&architecture.statistics(), &mut tensors)?;
        if let Some(extra) = tensors.keys().find(|name| !name.ends_with(".num_batches_tracked")) {
            bail!("the tensor {extra} is not part of the network");
        }
        Ok(Self { architecture, parameters, statistics })
    }

    /// By its index in [`Architecture::slots`].
    pub fn slot(&self, index: usize) -> &[f32] {
        self.parameters.get(index).unwrap_or_else(|| &self.statistics[index - self.parameters.len()])
    }

    pub fn are_finite(&self) -> bool {
        self.parameters.iter().chain(&self.statistics).flatten().all(|value| value.is_finite())
    }
}
