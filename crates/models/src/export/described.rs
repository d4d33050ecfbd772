//! The files of a network that Python has built: its own state dict, and its graph with the weights put back.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use dawnwatch_formats::onnx::{ExternalFile, Model, Property};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::model::Described;
use crate::checkpoint::NetworkRecipe;
use crate::checkpoint::embedded::ONNX_KEY;

impl Described {
    pub(super) fn state_dict(&self) -> Result<Vec<u8>> {
        // For these, a slot's further names are only what other versions call it. Otherwise they are tied weights.
        let has_aliases = matches!(self.recipe, Some(NetworkRecipe::HuggingFace { .. } | NetworkRecipe::Keras { .. }));
        let mut views = BTreeMap::new();
        for (slot, values) in self.slots.iter().zip(&self.weights.values) {
            for name in slot.names.iter().take(if has_aliases { 1 } else { usize::MAX }) {
                views.insert(name, TensorView::new(Dtype::F32, slot.shape.clone(), bytemuck::cast_slice(values))?);
            }
        }
        for (name, tensor) in &self.weights.unbound {
            views.insert(name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes)?);
        }
        Ok(safetensors::serialize(views, Some([("format".to_owned(), "pt".to_owned())].into()))?)
    }

    pub(super) fn into_onnx(self, config: String) -> Result<Vec<u8>> {
        let graph = self.graph.with_context(|| format!("{} has no graph; use --format safetensors", self.name))?;
        let mut model = Model::read(graph.to_vec())?;
        let file_name = model.external_files().first().map(|&name| name.to_owned()).unwrap_or_default();
        model.take_in(&[(file_name, ExternalFile::of_tensors(self.weights.values))].into())?;
        let is_squashed = matches!(model.last_operator(), Some("Softmax" | "Sigmoid"));
        name_output(&mut model, if is_squashed { "probabilities" } else { "logits" });
        model.metadata = vec![Property { key: ONNX_KEY.into(), value: config }];
        Ok(model.to_bytes())
    }
}

/// PyTorch's exporters number it, or call it after its operator.
fn name_output(model: &mut Model, name: &str) {
    let graph = &mut model.graph;
    let is_taken = graph.nodes.iter().flat_map(|node| node.inputs.iter().chain(&node.outputs)).any(|it| it == name);
    if !is_taken {
        let earlier = std::mem::replace(&mut graph.outputs[0].name, name.to_owned());
        graph.add_node("Identity", vec![earlier], Vec::new(), name.to_owned());
    }
}
