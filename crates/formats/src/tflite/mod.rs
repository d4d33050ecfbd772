//! TFLite models, as far as dawnwatch's exports use the format: [`Graph::read`] and [`Graph::to_bytes`].

mod flatbuffer;
mod graph;
mod read;
mod schema;
mod write;

pub use graph::{Graph, Operator, OperatorKind, Quantization, Tensor, TensorId, Values, unsupported};

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    /// Every kind of operator and of tensor. It need not be able to run.
    fn graph() -> Graph {
        let mut graph = Graph { config: Some("{}".into()), ..Graph::default() };
        graph.input = graph.add_tensor("images".into(), &[1, 4, 4, 2], Values::F32(Vec::new()));
        let weights = graph.add_tensor("weights".into(), &[2, 1, 1, 2], Values::I8(vec![1, 2, 3, 5]));
        graph.tensors[weights].quantization = Some(Quantization { scales: vec![0.5, 2.0], zero_point: 1 });
        let bias = graph.add_tensor("bias".into(), &[2], Values::F32(vec![0.25, -1.0]));
        let axes = graph.add_tensor("axes".into(), &[2], Values::I32(vec![1, 2]));
        for (kind, operands) in [
            (OperatorKind::Quantize, vec![]),
            (OperatorKind::Pad, vec![axes]),
            (OperatorKind::Conv { stride: 2, same: false, relu: true }, vec![weights, bias]),
            (OperatorKind::Add { relu: true }, vec![graph.input]),
            (OperatorKind::MaxPool { size: 3, stride: 2, same: true }, vec![]),
            (OperatorKind::Gelu, vec![]),
            (OperatorKind::Mean, vec![axes]),
            (OperatorKind::Max, vec![axes]),
            (OperatorKind::Dense, vec![weights, bias]),
            (OperatorKind::Dequantize, vec![]),
        ] {
            let inputs = [vec![graph.output], operands].concat();
            graph.output = graph.add_operator(kind, &inputs, "output".into(), &[1, 4, 4, 2]);
        }
        graph
    }

    #[test]
    fn what_is_written_is_read() {
        assert_eq!(Graph::read(&graph().to_bytes()).unwrap(), graph());
    }

    #[test]
    fn each_channel_is_dequantized_with_its_own_scale() {
        assert_eq!(graph().tensors[1].dequantized(), Some(vec![0.0, 0.5, 4.0, 8.0]));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_file_gives_no_more_values_than_it_has_bytes(bytes in damaged(graph().to_bytes())) {
            if let Ok(graph) = Graph::read(&bytes) {
                prop_assert!(graph.tensors.iter().filter_map(Tensor::dequantized).all(|values| values.len() <= bytes.len()));
            }
        }
    }
}
