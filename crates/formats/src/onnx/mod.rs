//! ONNX models, read and written. A model that is read shares the file's bytes, and copies no weights.

pub mod element;
mod limits;
mod proto;
mod values;

use std::collections::{BTreeSet, HashMap};

use prost::Message;
pub use prost::bytes::Bytes;
pub use proto::{Attribute, Axis, Graph, Model, Node, Property, Tensor, ValueInfo};
pub use values::{ExternalFile, ExternalFiles, Values};

use crate::error::FormatError;

/// Operators that pass on the values of their first input, or some of them.
const PASSING_ON: [&str; 9] =
    ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Transpose", "Gather", "Slice"];

/// Whether a domain is that of ONNX's own operators.
pub fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

impl Model {
    pub fn read(bytes: impl Into<Bytes>) -> Result<Self, FormatError> {
        let bytes = bytes.into();
        limits::check(&bytes)?;
        let model = Self::decode(bytes)
            .map_err(|error| FormatError::Damaged(format!("it is cut short, or not an ONNX model ({error})")))?;
        // The operator sets follow the graph, so a file that is cut between two fields lacks them.
        if model.operator_sets.is_empty() || model.graph.outputs.is_empty() {
            return Err(FormatError::damaged("it is cut short, or has no output"));
        }
        Ok(model)
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.iter().find(|property| property.key == key).map(|property| &*property.value)
    }

    /// The version of ONNX's own operators.
    pub fn operator_set(&self) -> i64 {
        self.operator_sets.iter().find(|set| is_standard(&set.domain)).map_or(0, |set| set.version)
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let attributes = self.graph.nodes.iter().flat_map(|node| &node.attributes);
        self.graph.initializers.iter().chain(attributes.filter_map(|attribute| attribute.tensor.as_deref()))
    }

    /// The files that hold its weights, as it names them. They are meant to be in its own folder.
    pub fn external_files(&self) -> BTreeSet<&str> {
        self.tensors().filter_map(|tensor| tensor.external("location")).collect()
    }

    /// Finds a tensor whose data is missing, as it is while an external file is being written.
    pub fn check_tensors(&self, files: &ExternalFiles) -> Result<(), FormatError> {
        self.tensors().try_for_each(|tensor| tensor.values(files).map(drop))
    }

    /// Moves the weights of external files into the model itself.
    pub fn take_in(&mut self, files: &ExternalFiles) -> Result<(), FormatError> {
        self.graph.initializers.iter_mut().try_for_each(|tensor| tensor.take_in(files))
    }

    /// The operator that computes the values of the first output, such as `Softmax`.
    pub fn last_operator(&self) -> Option<&str> {
        let graph = &self.graph;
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

    /// A chain of these operators, with two weights in `net.data`.
    fn model(operators: &[&str]) -> Vec<u8> {
        let output = ValueInfo::floats(&operators.len().to_string(), Vec::new());
        let mut graph = Graph::new("test", ValueInfo::floats("0", Vec::new()), output);
        for (index, operator) in operators.iter().enumerate() {
            graph.add_node(operator, vec![index.to_string()], Vec::new(), (index + 1).to_string());
        }
        let property = |(key, value): (&str, &str)| Property { key: key.into(), value: value.into() };
        let external_data = [("location", "net.data"), ("offset", "1")].map(property).into();
        graph.initializers.push(Tensor { shape: vec![2], element: element::F32, external_data, ..Tensor::default() });
        Model::new(graph, 7, 13).to_bytes()
    }

    #[test]
    fn a_change_of_shape_does_not_hide_the_last_operator() {
        let model = Model::read(model(&["Gemm", "Sigmoid", "Squeeze", "Identity"])).unwrap();
        assert_eq!((model.last_operator(), model.external_files()), (Some("Sigmoid"), ["net.data"].into()));
    }

    #[test]
    fn no_beginning_of_a_file_passes_for_a_whole_one() {
        let whole = model(&["Gemm"]);
        assert!((0..whole.len()).all(|len| Model::read(whole[..len].to_vec()).is_err()));
    }

    #[test]
    fn external_weights_need_not_be_aligned_but_must_be_whole() {
        let model = Model::read(model(&["Gemm"])).unwrap();
        let content = [&[0][..], &1.5f32.to_le_bytes(), &(-2.0f32).to_le_bytes()].concat();
        let files =
            |len: usize| ExternalFiles::from([("net.data".into(), ExternalFile::whole(content[..len].to_vec()))]);
        assert_eq!(*model.graph.initializers[0].values(&files(9)).unwrap().unwrap().floats(), [1.5, -2.0]);
        assert!(matches!(model.check_tensors(&files(8)), Err(FormatError::Damaged(_))));
    }

    #[test]
    fn millions_of_empty_nodes_are_refused_before_they_take_memory() {
        let nodes = [0x0a, 0].repeat(5_000_000);
        let mut bytes = vec![0x3a];
        prost::encode_length_delimiter(nodes.len(), &mut bytes).unwrap();
        bytes.extend(nodes);
        assert!(matches!(Model::read(bytes), Err(FormatError::Unsuitable(cause)) if cause.contains("over the limit")));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn damage_is_an_error_or_leaves_no_more_files(bytes in damaged(model(&["Gemm", "Identity", "Identity"]))) {
            if let Ok(model) = Model::read(bytes) {
                prop_assert!(model.external_files().len() <= 1);
                prop_assert_ne!(model.last_operator(), Some("Identity"));
            }
        }
    }
}
