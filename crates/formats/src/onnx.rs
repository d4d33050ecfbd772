//! The outline of an ONNX model: what has to be known of it besides how to run it.

use std::collections::{BTreeSet, HashMap};

use prost::Message;

use crate::FormatError;

/// Operators that pass on the values of their first input, or some of them.
const PASSING_ON: [&str; 9] =
    ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Transpose", "Gather", "Slice"];

#[derive(Message)]
pub struct Property {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

/// The weights and most other fields are skipped.
#[derive(Message)]
pub struct Outline {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    operator_sets: Vec<Named>,
    #[prost(message, repeated, tag = "14")]
    metadata: Vec<Property>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    weights: Vec<Tensor>,
    #[prost(message, repeated, tag = "12")]
    outputs: Vec<Named>,
}

#[derive(Message)]
struct Node {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    outputs: Vec<String>,
    #[prost(string, tag = "4")]
    operator: String,
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(message, optional, tag = "5")]
    tensor: Option<Tensor>,
}

#[derive(Message)]
struct Tensor {
    #[prost(message, repeated, tag = "13")]
    external_data: Vec<Property>,
}

#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

impl Outline {
    pub fn read(bytes: &[u8]) -> Result<Self, FormatError> {
        let outline = Self::decode(bytes)
            .map_err(|error| FormatError::Damaged(format!("it is cut short, or not an ONNX model ({error})")))?;
        // The operator sets follow the graph, so a file that is cut between two fields lacks them.
        if outline.operator_sets.is_empty() || outline.graph.as_ref().is_none_or(|graph| graph.outputs.is_empty()) {
            return Err(FormatError::damaged("it is cut short, or has no output"));
        }
        Ok(outline)
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.iter().find(|property| property.key == key).map(|property| &*property.value)
    }

    /// The files that hold its weights, as it names them. They are meant to be in its own folder.
    pub fn external_files(&self) -> BTreeSet<&str> {
        let Some(graph) = &self.graph else { return BTreeSet::new() };
        let attributes = graph.nodes.iter().flat_map(|node| &node.attributes);
        let tensors = graph.weights.iter().chain(attributes.filter_map(|attribute| attribute.tensor.as_ref()));
        let properties = tensors.flat_map(|tensor| &tensor.external_data);
        properties.filter(|property| property.key == "location").map(|property| &*property.value).collect()
    }

    /// The operator that computes the values of the first output, such as `Softmax`.
    pub fn last_operator(&self) -> Option<&str> {
        let graph = self.graph.as_ref()?;
        let mut makers: HashMap<&String, &Node> =
            graph.nodes.iter().flat_map(|node| node.outputs.iter().map(move |output| (output, node))).collect();
        let mut node = makers.remove(&graph.outputs.first()?.name)?;
        while PASSING_ON.contains(&&*node.operator) {
            node = makers.remove(node.inputs.first()?)?;
        }
        Some(&node.operator)
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    /// A chain of these operators, with weights in `net.data`.
    fn model(operators: &[&str]) -> Vec<u8> {
        let node = |(index, operator): (usize, &&str)| Node {
            inputs: vec![index.to_string()],
            outputs: vec![(index + 1).to_string()],
            operator: operator.to_string(),
            attributes: Vec::new(),
        };
        let graph = Graph {
            nodes: operators.iter().enumerate().map(node).collect(),
            weights: vec![Tensor {
                external_data: vec![Property { key: "location".into(), value: "net.data".into() }],
            }],
            outputs: vec![Named { name: operators.len().to_string() }],
        };
        Outline { graph: Some(graph), operator_sets: vec![Named::default()], metadata: Vec::new() }.encode_to_vec()
    }

    #[test]
    fn a_change_of_shape_does_not_hide_the_last_operator() {
        let outline = Outline::read(&model(&["Gemm", "Sigmoid", "Squeeze", "Identity"])).unwrap();
        assert_eq!((outline.last_operator(), outline.external_files()), (Some("Sigmoid"), ["net.data"].into()));
    }

    #[test]
    fn no_beginning_of_a_file_passes_for_a_whole_one() {
        let whole = model(&["Gemm"]);
        assert!((0..whole.len()).all(|len| Outline::read(&whole[..len]).is_err()));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn damage_is_an_error_or_leaves_no_more_files(bytes in damaged(model(&["Gemm", "Identity", "Identity"]))) {
            if let Ok(outline) = Outline::read(&bytes) {
                prop_assert!(outline.external_files().len() <= 1);
                prop_assert_ne!(outline.last_operator(), Some("Identity"));
            }
        }
    }
}
