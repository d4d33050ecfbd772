//! What is exported: a network with its weights, and what a user of it has to know.

use std::sync::Arc;

use dawnwatch_core::config::{ImageSize, ModelSpec, Preprocessing};
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::units::{Step, WallTime};
use serde::Serialize;

use crate::builtin::Weights;
use crate::checkpoint::NetworkRecipe;
use crate::checkpoint::binding::{BoundWeights, Slot};

pub struct Export {
    pub network: Network,
    pub about: About,
}

pub enum Network {
    Builtin { weights: Weights, spec: ModelSpec },
    Described(Box<Described>),
}

/// A network that Python has built.
pub struct Described {
    pub name: String,
    /// `None` if only its description is at hand.
    pub recipe: Option<NetworkRecipe>,
    /// Whether it takes only one size.
    pub is_built_for_a_size: bool,
    pub slots: Vec<Slot>,
    pub weights: BoundWeights,
    /// ONNX without the weights. `None` if only PyTorch can run it.
    pub graph: Option<Arc<[u8]>>,
}

#[derive(Clone)]
pub struct About {
    pub run_id: String,
    pub step: Step,
    pub epoch: f64,
    pub image_size: ImageSize,
    pub saved_at: WallTime,
    pub train_seconds: f64,
    pub classes: Vec<String>,
    /// `None` if the trainer prepared its images itself.
    pub preprocessing: Option<Preprocessing>,
    /// How the trainer's own transform prints, if that is known.
    pub transform: Option<String>,
    /// The parts of the size and the preprocessing that had to be assumed.
    pub assumed: Vec<Topic>,
    /// Empty unless the weights are a mean.
    pub mean_of: Vec<Ingredient>,
}

#[derive(Clone, Serialize)]
pub struct Ingredient {
    /// The name of its folder, in a mean over several runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    pub step: Step,
}

impl Network {
    pub fn weight_bytes(&self) -> usize {
        size_of::<f32>()
            * match self {
                Self::Builtin { weights, .. } => weights.architecture.parameter_count(),
                Self::Described(described) => described.slots.iter().map(Slot::count).sum(),
            }
    }
}
