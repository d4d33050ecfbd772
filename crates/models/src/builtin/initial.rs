//! The weights that training starts from.

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use super::architecture::{Architecture, Initialization, Shortcut, Unit};
use super::weights::{Role, TensorSpec, Weights};

impl Weights {
    /// Drawn on the host, so that a seed gives the same start on every device.
    pub fn initial(architecture: Architecture, seed: u64) -> Self {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let mut parameters = draw(&architecture.parameters(), architecture.initialization, &mut random);
        let statistics = draw(&architecture.statistics(), architecture.initialization, &mut random);
        let (units, _classifier) = parameters.as_chunks_mut::<3>();
        if architecture.initialization == Initialization::FanOutZeroGamma {
            for block in architecture.blocks.iter().filter(|block| block.shortcut != Shortcut::Absent) {
                let [_, gamma, _] = &mut units[block.last_unit()];
                gamma.fill(0.0);
            }
        }
        if architecture.initialization == Initialization::Whitened {
            for ([kernel, ..], unit) in units.iter_mut().zip(&architecture.units).skip(1) {
                make_near_identity(kernel, unit);
            }
        }
        Self { architecture, parameters, statistics }
    }
}

fn draw(slots: &[TensorSpec], initialization: Initialization, random: &mut Pcg64Mcg) -> Vec<Vec<f32>> {
    let values = |slot: &TensorSpec| match slot.role {
        Role::Gamma | Role::Variance => vec![1.0; slot.len()],
        Role::Beta | Role::Bias | Role::Mean => vec![0.0; slot.len()],
        Role::Kernel => draw_normal(slot.len(), he_deviation(slot, initialization), random),
        Role::Classifier => draw_normal(slot.len(), 0.01, random),
    };
    slots.iter().map(values).collect()
}

fn draw_normal(len: usize, deviation: f32, random: &mut Pcg64Mcg) -> Vec<f32> {
    (0..len).map(|_| deviation * random.sample::<f32, _>(StandardNormal)).collect()
}

/// `sqrt(2 / fan)`. A kernel's fan-in is its length over its outputs, and its fan-out is its length over its inputs.
fn he_deviation(kernel: &TensorSpec, initialization: Initialization) -> f32 {
    let outputs = kernel.shape[0];
    let inputs = kernel.shape[1];
    let channels = if initialization == Initialization::FanOutZeroGamma { inputs } else { outputs };
    (2.0 * channels as f32 / kernel.len() as f32).sqrt()
}

/// Makes the first outputs of a random kernel copy its inputs, and gives the rest less weight.
fn make_near_identity(kernel: &mut [f32], unit: &Unit) {
    let first_centre_row = unit.window.size.pow(2) / 2 * unit.inputs;
    for (row, weights) in kernel.chunks_mut(unit.outputs).enumerate() {
        for (output, weight) in weights.iter_mut().enumerate() {
            if output < unit.inputs {
                *weight = f32::from(row == first_centre_row + output);
            } else {
                *weight /= 6f32.sqrt();
            }
        }
    }
}
