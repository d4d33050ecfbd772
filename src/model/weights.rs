//! A network's numbers on the host: in the kernels' layout, or named and laid out as in PyTorch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;
use rayon::prelude::*;

use super::architecture::{Architecture, Initialization, Shortcut, Unit};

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
pub struct Slot {
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
}

impl Slot {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Moves values between PyTorch's `[outputs, inputs, taps]` and our `[taps, inputs, outputs]`.
    pub fn rearranged(&self, values: &[f32], to_pytorch: bool) -> Vec<f32> {
        let [outputs, inputs, ..] = self.shape[..] else { return values.to_vec() };
        let taps = self.len() / (outputs * inputs);
        let mut result = vec![0.0; values.len()];
        // Sixteen outputs at a time keep both sides of the transposition in cache.
        for first in (0..outputs).step_by(16) {
            for (input, tap) in (0..inputs).flat_map(|input| (0..taps).map(move |tap| (input, tap))) {
                for output in first..outputs.min(first + 16) {
                    let theirs = (output * inputs + input) * taps + tap;
                    let ours = (tap * inputs + input) * outputs + output;
                    let (to, from) = if to_pytorch { (theirs, ours) } else { (ours, theirs) };
                    result[to] = values[from];
                }
            }
        }
        result
    }
}

impl Architecture {
    /// Each unit's kernel, gamma and beta, then the classifier's weights and bias.
    pub fn parameters(&self) -> Vec<Slot> {
        let mut slots = Vec::new();
        let mut add = |name, shape, role| slots.push(Slot { name, shape, role });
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
    pub fn statistics(&self) -> Vec<Slot> {
        let slots = self.units.iter().flat_map(|unit| {
            [("running_mean", Role::Mean), ("running_var", Role::Variance)].map(|(name, role)| Slot {
                name: format!("{}.{name}", unit.norm_name),
                shape: vec![unit.outputs],
                role,
            })
        });
        slots.collect()
    }

    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(Slot::len).sum()
    }

    /// All that a checkpoint holds.
    pub fn slots(&self) -> Vec<Slot> {
        self.parameters().into_iter().chain(self.statistics()).collect()
    }

    /// Takes values that come one to a parameter, such as the optimiser's velocities.
    pub fn take_parameters(&self, tensors: &mut NamedTensors) -> Result<Vec<Vec<f32>>> {
        take(&self.parameters(), tensors)
    }
}

fn take(slots: &[Slot], tensors: &mut NamedTensors) -> Result<Vec<Vec<f32>>> {
    let found = slots.iter().map(|slot| {
        let Slot { name, shape, .. } = slot;
        let tensor = tensors.remove(name).with_context(|| format!("the tensor {name} is missing"))?;
        ensure!(tensor.shape == *shape, "the tensor {name} has shape {:?}, not {shape:?}", tensor.shape);
        Ok((slot, tensor))
    });
    let found: Vec<_> = found.collect::<Result<_>>()?;
    Ok(found.into_par_iter().map(|(slot, tensor)| slot.rearranged(&tensor.values, false)).collect())
}

/// Makes the first outputs of a random kernel copy its inputs, and gives the rest less weight.
fn pass_inputs_on(kernel: &mut [f32], Unit { inputs, outputs, window, .. }: &Unit) {
    let centre = window.size.pow(2) / 2 * inputs;
    for (row, weights) in kernel.chunks_mut(*outputs).enumerate() {
        for (output, weight) in weights.iter_mut().enumerate() {
            *weight = if output < *inputs { f32::from(row == centre + output) } else { *weight / 6f32.sqrt() };
        }
    }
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

impl Weights {
    pub fn folded(self) -> Folded {
        let Self { architecture, mut parameters, statistics } = self;
        let (of_units, of_head) = parameters.as_chunks_mut::<3>();
        let units = of_units.par_iter_mut().zip(statistics.as_chunks::<2>().0).map(
            |([kernel, gamma, beta], [mean, variance])| {
                let scale: Vec<f32> = gamma
                    .iter()
                    .zip(variance)
                    .map(|(gamma, variance)| gamma / (variance + architecture.epsilon).sqrt())
                    .collect();
                for row in kernel.chunks_mut(scale.len()) {
                    row.iter_mut().zip(&scale).for_each(|(weight, scale)| *weight *= scale);
                }
                [std::mem::take(kernel), (0..scale.len()).map(|c| beta[c] - mean[c] * scale[c]).collect()]
            },
        );
        Folded {
            units: units.collect(),
            classifier: [0, 1].map(|part| std::mem::take(&mut of_head[part])),
            architecture,
        }
    }

    /// Drawn on the host, so that a seed gives the same start on every device.
    pub fn initial(architecture: Architecture, seed: u64) -> Self {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let by_fan_out = architecture.initialization == Initialization::FanOutZeroGamma;
        let mut draw = |slot: &Slot| {
            let deviation = match slot.role {
                Role::Gamma | Role::Variance => return vec![1.0; slot.len()],
                Role::Beta | Role::Bias | Role::Mean => return vec![0.0; slot.len()],
                Role::Kernel => (2.0 * slot.shape[usize::from(by_fan_out)] as f32 / slot.len() as f32).sqrt(),
                Role::Classifier => 0.01,
            };
            (0..slot.len()).map(|_| deviation * random.sample::<f32, _>(StandardNormal)).collect()
        };
        let mut parameters: Vec<_> = architecture.parameters().iter().map(&mut draw).collect();
        let statistics = architecture.statistics().iter().map(draw).collect();
        if by_fan_out {
            for block in architecture.blocks.iter().filter(|block| block.shortcut != Shortcut::Absent) {
                parameters[3 * (block.main.end - 1) + 1].fill(0.0);
            }
        }
        if architecture.initialization == Initialization::Whitened {
            for (index, unit) in architecture.units.iter().enumerate().skip(1) {
                pass_inputs_on(&mut parameters[3 * index], unit);
            }
        }
        Self { architecture, parameters, statistics }
    }

    /// A tensor that is missing, extra or misshapen is an error that names it.
    pub fn from_named(architecture: Architecture, mut tensors: NamedTensors) -> Result<Self> {
        let parameters = architecture.take_parameters(&mut tensors)?;
        let statistics = take(&architecture.statistics(), &mut tensors)?;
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
