//! What a graph's last operators show of its output.

use std::collections::HashMap;

use dawnwatch_formats::onnx::{Model, Node};
use serde::Deserialize;

/// Operators whose weights can give their result any sum.
const LAYERS: [&str; 4] = ["Gemm", "MatMul", "Conv", "BatchNormalization"];
/// Operators that cannot make shares of a layer's result.
const LINEAR: [&str; 15] = [
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Cast",
    "Transpose",
    "Gather",
    "Slice",
    "Add",
    "Sub",
    "Dropout",
    "ReduceMean",
    "GlobalAveragePool",
    "Constant",
];

/// The worker sends the serialised names.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Sigmoid,
    Softmax,
    /// A linear layer or a convolution, with nothing after it that normalises.
    Layer,
    /// Only its values can tell.
    Other,
}

impl Ending {
    pub fn of(model: &Model) -> Self {
        match model.last_operator() {
            Some("Sigmoid") => Self::Sigmoid,
            Some("Softmax") => Self::Softmax,
            _ if ends_in_layers(model) => Self::Layer,
            _ => Self::Other,
        }
    }
}

fn ends_in_layers(model: &Model) -> bool {
    let graph = &model.graph;
    let mut makers: HashMap<&String, &Node> =
        graph.nodes.iter().flat_map(|node| node.outputs.iter().map(move |output| (output, node))).collect();
    let mut pending: Vec<&String> = graph.outputs.first().map(|output| &output.name).into_iter().collect();
    while let Some(value) = pending.pop() {
        let Some(node) = makers.remove(value) else { continue };
        let operator = &*node.operator;
        if LAYERS.contains(&operator) {
            // A product can add up the probabilities of groups of classes.
            let source = node.inputs.first().and_then(|input| makers.get(input));
            if source.is_some_and(|source| source.operator == "Softmax") {
                return false;
            }
        } else if LINEAR.contains(&operator) {
            // Any further inputs of the others are shapes and places.
            pending.extend(node.inputs.iter().take(if matches!(operator, "Add" | "Sub") { 2 } else { 1 }));
        } else {
            return false;
        }
    }
    true
}
