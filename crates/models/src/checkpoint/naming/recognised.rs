//! What recognising a network takes and gives, and why it may fail.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::config::{Layout, WeightSet};

/// Each tensor's shape, by its name.
pub type Shapes = BTreeMap<String, Vec<usize>>;

pub const OTHER_NETWORKS: &str = "To score another network, name it with --network, as in timm:NAME or \
    FILE.py:CLASS_OR_FUNCTION, or give it as ONNX or to --eval_command. Only ResNets are exported or trained";
/// Each of PyTorch's fake quantisers has a tensor whose name ends so.
pub const QUANTIZER: &str = ".fake_quant_enabled";

/// A network, and what its checkpoint calls each tensor.
pub struct RecognisedNetwork {
    pub layout: Layout,
    pub classes: usize,
    pub weight_set: WeightSet,
    /// For each of [`Layout::places`]: kernel, gamma, beta, mean and variance.
    pub units: Vec<[String; 5]>,
    /// Weights and bias.
    pub classifier: [String; 2],
}

impl RecognisedNetwork {
    /// Fails if any of `names` is not one of the network's.
    pub(super) fn check_no_extras<'a>(&self, mut names: impl Iterator<Item = &'a String>) -> Result<(), String> {
        let known: BTreeSet<_> = self.units.iter().flatten().chain(&self.classifier).collect();
        match names.find(|name| !known.contains(name)) {
            Some(extra) => Err(format!("the tensor {extra} is not part of a ResNet. {OTHER_NETWORKS}")),
            None => Ok(()),
        }
    }
}

/// The cause to report for a tensor that the network needs.
pub fn missing(name: &str) -> String {
    format!("the tensor {name} is missing")
}

/// The cause to report for a tensor of quantisation-aware training that the network lacks.
pub fn fake_quantized(name: &str) -> String {
    format!(
        "it was trained with fake quantisation (it has {name}), whose settings a checkpoint does not hold. Give --network \
         FILE.py:FUNCTION, with a function that returns the model after prepare_qat"
    )
}

/// The cause to report when a checkpoint lacks the weights that `--weights` asks for.
pub fn no_such_weights(wanted: WeightSet) -> String {
    match wanted {
        WeightSet::Ema => "it has no EMA weights; leave out --weights ema".into(),
        WeightSet::Raw => "it has only EMA weights; use --weights ema".into(),
    }
}
