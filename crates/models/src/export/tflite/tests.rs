use dawnwatch_formats::tflite::{Graph, OperatorKind, Values};
use dawnwatch_graph::tflite::import;
use dawnwatch_graph::{Network, Plan, Precision, passes};
use dawnwatch_testing::{damaged, seeded};
use proptest::prelude::*;

use super::quantize;

fn graph() -> Graph {
    let mut graph = Graph { config: Some("{}".into()), ..Graph::default() };
    let mut tensor = |shape: &[usize], values| graph.add_tensor("t".into(), shape, values);
    let floats = |len: usize| Values::F32((0..len).map(|at| (at as f32).sin()).collect());
    let input = tensor(&[1, 4, 4, 3], floats(0));
    let padding = tensor(&[4, 2], Values::I32(vec![0, 0, 1, 1, 1, 1, 0, 0]));
    let kernel = tensor(&[3, 3, 3, 3], floats(81));
    let bias = tensor(&[3], floats(3));
    let axes = tensor(&[2], Values::I32(vec![1, 2]));
    let weights = tensor(&[2, 3], floats(6));
    let offsets = tensor(&[2], floats(2));
    let mut add = |kind, inputs: &[usize], shape: &[usize]| graph.add_operator(kind, inputs, "o".into(), shape);
    let padded = add(OperatorKind::Pad, &[input, padding], &[1, 6, 6, 3]);
    let convolved =
        add(OperatorKind::Conv { stride: 1, same: false, relu: false }, &[padded, kernel, bias], &[1, 4, 4, 3]);
    let joined = add(OperatorKind::Add { relu: true }, &[convolved, input], &[1, 4, 4, 3]);
    let pooled = add(OperatorKind::MaxPool { size: 3, stride: 2, same: true }, &[joined], &[1, 2, 2, 3]);
    let features = add(OperatorKind::Mean, &[pooled, axes], &[1, 3]);
    graph.output = add(OperatorKind::Dense, &[features, weights, offsets], &[1, 2]);
    graph
}

fn image() -> Vec<f32> {
    (0..48u8).map(|at| f32::from(at).cos()).collect()
}

fn quantized() -> Graph {
    quantize(graph(), &[image()]).unwrap()
}

#[test]
fn what_is_written_is_read() {
    for graph in [graph(), quantized()] {
        assert_eq!(Graph::read(&graph.to_bytes()).unwrap(), graph);
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_damaged_file_is_refused_or_runs(bytes in damaged(quantized().to_bytes())) {
        let imported = Graph::read(&bytes).ok().and_then(|graph| import(&graph).ok());
        if let Some(imported) = imported.filter(|imported| imported.size == [4; 2]) {
            let classes = imported.graph[imported.graph.output].len;
            let plan = Plan::new(passes::optimize(&imported.graph), 1).unwrap();
            prop_assert_eq!(Network::new(plan.into(), imported.weights, Precision::F32).run(&image()).len(), classes);
        }
    }
}
