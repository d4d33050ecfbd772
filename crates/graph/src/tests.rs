use std::collections::BTreeSet;
use std::sync::Arc;

use dawnwatch_formats::onnx::{Attribute, Axis, ExternalFiles, Graph as OnnxGraph, Model, ValueInfo};
use dawnwatch_testing::{assert_near, damaged, random_onnx, seeded};
use proptest::prelude::*;

use crate::onnx::{ImageInput, ImportError, Imported, import};
use crate::passes::{self, optimize};
use crate::*;

fn imported(bytes: Vec<u8>, size: [usize; 2]) -> Result<Imported, ImportError> {
    let model = Model::read(bytes).unwrap();
    import(&model, &ExternalFiles::new(), &ImageInput::of(&model).unwrap(), [size[0], size[1], 3], [0.3, 0.6, 0.1])
}

fn outputs(graph: &Graph, weights: &Weights, most_items: usize, pixels: &[f32]) -> Vec<f32> {
    let plan = Arc::new(Plan::new(graph.clone(), most_items).unwrap());
    Network::new(plan, weights.clone(), Precision::F32).run(pixels)
}

/// The operations that depend on the pixels.
fn steps(graph: &Graph) -> Vec<(Op, usize)> {
    let plan = Plan::new(graph.clone(), 1).unwrap();
    plan.steps().iter().map(|step| (graph[step.node].op.clone(), graph[step.node].len)).collect()
}

/// A model of 8-pixel images, whose last node is its output.
fn model(batch: Axis, build: impl FnOnce(&mut OnnxGraph)) -> Vec<u8> {
    let axes = vec![batch, Axis::with_extent(3), Axis::with_extent(8), Axis::with_extent(8)];
    let mut graph = OnnxGraph::new("test", ValueInfo::floats("x", axes), ValueInfo::floats("y", Vec::new()));
    build(&mut graph);
    graph.outputs[0].name = graph.nodes.last().unwrap().outputs[0].clone();
    Model::new(graph, 8, 18).to_bytes()
}

/// Adds `operator` of the last result and of these whole numbers.
fn then(graph: &mut OnnxGraph, operator: &str, integers: &[&[i64]], attributes: Vec<Attribute>) {
    let number = graph.nodes.len();
    let mut inputs = vec![graph.nodes.last().map_or("x".into(), |node| node.outputs[0].clone())];
    for (index, values) in integers.iter().enumerate() {
        inputs.push(graph.add_integers(format!("{number}.{index}"), values));
    }
    graph.add_node(operator, inputs, attributes, number.to_string());
}

fn any_view(len: usize) -> impl Strategy<Value = View> {
    any::<[usize; 6]>().prop_map(move |choices| {
        let divisor = |of: usize, choice: usize| {
            let divisors: Vec<usize> = (1..=of).filter(|&divisor| of.is_multiple_of(divisor)).collect();
            divisors[choice % divisors.len()]
        };
        let first = divisor(len, choices[0]);
        let second = divisor(len / first, choices[1]);
        let shape = [first, second, len / first / second];
        let axis = choices[2] % 3;
        let start = choices[3] % shape[axis];
        match choices[4] % 5 {
            0 => View::slice(&shape, axis, start, 1 + choices[5] % (shape[axis] - start), 1),
            1 => View::slice(&shape, axis, start, start / 2 + 1, -2),
            2 => View::broadcast(&[first, 1, len / first], &[first, 3, len / first]),
            _ => View::transposition(&shape, &[[0, 2, 1], [1, 0, 2], [2, 0, 1], [1, 2, 0]][choices[5] % 4]),
        }
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn two_views_as_one_visit_the_same_places(
        (first, second) in any_view(360).prop_flat_map(|first| (Just(first.clone()), any_view(first.count()))),
    ) {
        let places: Vec<usize> = first.offsets().collect();
        let expected: Vec<usize> = second.offsets().map(|offset| places[offset]).collect();
        if let Some(both) = first.then(&second) {
            prop_assert_eq!(both.offsets().collect::<Vec<_>>(), expected);
        }
        let (stored, back) = first.in_storage_order();
        let stored: Vec<usize> = stored.offsets().collect();
        prop_assert_eq!(back.offsets().map(|offset| stored[offset]).collect::<Vec<_>>(), places);
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn each_pass_keeps_the_outputs_alone_and_after_the_others(seed: u64) {
        let model = random_onnx(seed);
        let Imported { graph: naive, weights, .. } = imported(model.bytes, model.size).unwrap();
        let expected = outputs(&naive, &weights, 1, &model.pixels);
        let mut graph = naive.clone();
        for pass in passes::ALL {
            assert_near(pass.name, &outputs(&(pass.run)(&naive), &weights, 2, &model.pixels), &expected, 1e-4);
            graph = (pass.run)(&graph);
            assert_near(pass.name, &outputs(&graph, &weights, 8, &model.pixels), &expected, 1e-4);
        }
    }

    #[test]
    fn a_pass_that_is_cut_anywhere_gives_the_same_bits(seed: u64, most_items in 1..9usize, is_bf16: bool) {
        let model = random_onnx(seed);
        let Imported { graph, weights, .. } = imported(model.bytes, model.size).unwrap();
        let plan = Arc::new(Plan::new(optimize(&graph), most_items).unwrap());
        let network = Network::new(plan.clone(), weights, if is_bf16 { Precision::Bf16 } else { Precision::F32 });
        let whole = network.run(&model.pixels);
        for cut in plan.cuts() {
            prop_assert_eq!(&network.run_from(&cut, &network.run_to(&cut, &model.pixels)), &whole);
        }
    }

    #[test]
    fn what_a_changed_weight_changes_has_another_digest(seed: u64, changed: prop::sample::Index) {
        let model = random_onnx(seed);
        let Imported { graph, mut weights, .. } = imported(model.bytes, model.size).unwrap();
        let plan = Arc::new(Plan::new(optimize(&graph), 8).unwrap());
        let before = Network::new(plan.clone(), weights.clone(), Precision::F32);
        let changed = changed.index(weights.len());
        weights[changed] = Arc::new(Vec::from_iter(weights[changed].values().iter().map(|value| value * 1.5)));
        let after = Network::new(plan.clone(), weights, Precision::F32);
        let alike = before.digests().into_iter().zip(after.digests()).take_while(|(a, b)| a == b).count();
        if let Some(cut) = plan.cuts().take(alike).last() {
            prop_assert_eq!(after.run_from(&cut, &before.run_to(&cut, &model.pixels)), after.run(&model.pixels));
        }
    }

    #[test]
    fn an_image_that_overflows_leaves_its_neighbours_as_they_were(seed: u64) {
        let mut model = random_onnx(seed);
        let Imported { graph, weights, .. } = imported(model.bytes, model.size).unwrap();
        let graph = optimize(&graph);
        let neighbours = |pixels: &[f32]| {
            outputs(&graph, &weights, 8, pixels).chunks(graph[graph.output].len).step_by(2).collect::<Vec<_>>().concat()
        };
        let before = neighbours(&model.pixels);
        model.pixels.chunks_mut(graph[Graph::INPUT].len).nth(1).unwrap().fill(f32::INFINITY);
        prop_assert_eq!(neighbours(&model.pixels), before);
    }

    #[test]
    fn bf16_stays_near_f32(seed: u64) {
        let model = random_onnx(seed);
        let Imported { graph, weights, .. } = imported(model.bytes, model.size).unwrap();
        let expected = outputs(&graph, &weights, 1, &model.pixels);
        let network = Network::new(Arc::new(Plan::new(optimize(&graph), 8).unwrap()), weights, Precision::Bf16);
        assert_near("bf16", &network.run(&model.pixels), &expected, 5e-2);
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    /// Most of a file is weights, so the damage goes to its nodes, which come first.
    #[test]
    fn a_damaged_file_is_refused_or_runs((seed, start) in (0..20u64).prop_flat_map(|seed| {
        let model = Model::read(random_onnx(seed).bytes).unwrap();
        let nodes = Model::new(OnnxGraph { nodes: model.graph.nodes, ..OnnxGraph::default() }, 8, 18).to_bytes().len();
        (Just(seed), damaged(random_onnx(seed).bytes[..nodes].to_vec()))
    }), numbers in proptest::collection::vec((any::<usize>(), prop_oneof![-3..9i64, any::<i64>()]), 0..3)) {
        let mut original = random_onnx(seed);
        original.bytes[..start.len()].copy_from_slice(&start);
        let Ok(mut model) = Model::read(original.bytes) else { return Ok(()) };
        let mut lists: Vec<_> = model.graph.initializers.iter_mut().filter(|tensor| tensor.element == 7).collect();
        for (place, number) in numbers {
            let count = lists.len().max(1);
            let Some(tensor) = lists.get_mut(place % count) else { continue };
            let mut bytes = tensor.bytes.to_vec();
            let at = place / count % (bytes.len() / 8) * 8;
            bytes[at..at + 8].copy_from_slice(&number.to_le_bytes());
            tensor.bytes = bytes.into();
        }
        let Ok(input) = ImageInput::of(&model) else { return Ok(()) };
        if let Ok(found) = import(&model, &ExternalFiles::new(), &input, [original.size[0], original.size[1], 3], [0.3, 0.6, 0.1]) {
            let expected = 3 * found.output_shape.iter().product::<usize>();
            prop_assert_eq!(outputs(&optimize(&found.graph), &found.weights, 8, &original.pixels).len(), expected);
        }
    }
}

#[test]
fn every_pass_finds_something_to_do() {
    let mut idle: BTreeSet<&str> = passes::ALL.iter().map(|pass| pass.name).collect();
    for model in (0..40).map(random_onnx) {
        let mut graph = imported(model.bytes, model.size).unwrap().graph;
        for pass in passes::ALL {
            let before = steps(&graph);
            graph = (pass.run)(&graph);
            if steps(&graph) != before {
                idle.remove(pass.name);
            }
        }
    }
    assert_eq!(idle, BTreeSet::new());
}

#[test]
fn other_weights_give_the_same_graph() {
    let original = random_onnx(1);
    let mut model = Model::read(original.bytes.clone()).unwrap();
    for tensor in model.graph.initializers.iter_mut().filter(|tensor| tensor.element == 1 && tensor.shape.len() > 1) {
        tensor.bytes = vec![0; tensor.bytes.len()].into();
    }
    let [first, second] = [original.bytes, model.to_bytes()].map(|bytes| imported(bytes, original.size).unwrap());
    assert_eq!(first.graph, second.graph);
    let [first, second] = [first, second].map(|found| outputs(&found.graph, &found.weights, 1, &original.pixels));
    assert_ne!(first, second);
}

#[test]
fn a_fixed_batch_is_dropped_only_where_that_is_safe() {
    let images_for = |shapes: &[&[i64]]| {
        let build = |graph: &mut OnnxGraph| {
            for shape in shapes {
                then(graph, "Reshape", &[shape], Vec::new());
                then(graph, "Softmax", &[], Vec::new());
            }
        };
        imported(model(Axis::with_extent(4), build), [8; 2]).unwrap().images
    };
    assert_eq!(images_for(&[&[4, 192]]), 1);
    assert_eq!(images_for(&[&[-1, 3, 64], &[4, -1]]), 1);
    // With one image these would cut it into other parts than they do with four.
    assert_eq!(images_for(&[&[12, -1], &[4, -1]]), 4);
    assert_eq!(images_for(&[&[-1, 4, 48], &[4, -1]]), 4);
}

#[test]
fn an_operator_that_the_graph_lacks_is_named() {
    let bytes = model(Axis::named("batch"), |graph| then(graph, "LRN", &[], Vec::new()));
    assert_eq!(
        imported(bytes, [8; 2]).err(),
        Some(ImportError::Unsupported("the operator LRN (it is not supported)".into()))
    );
}

#[test]
fn an_operator_that_only_a_later_output_needs_does_not_matter() {
    let mut model = Model::read(model(Axis::named("batch"), |graph| then(graph, "Flatten", &[], Vec::new()))).unwrap();
    then(&mut model.graph, "ArgMax", &[], Vec::new());
    model.graph.outputs.push(ValueInfo::floats("1", Vec::new()));
    assert_eq!(imported(model.to_bytes(), [8; 2]).unwrap().output_shape, [1, 192]);
}

#[track_caller]
fn assert_too_large(operator: &str, integers: &[&[i64]], attributes: Vec<Attribute>) {
    let bytes = model(Axis::named("batch"), |graph| then(graph, operator, integers, attributes));
    let planned = imported(bytes, [8; 2]).and_then(|found| Ok(Plan::new(found.graph, 1)?));
    assert!(matches!(planned, Err(ImportError::TooLarge(TooLarge(cause))) if cause.contains("over the limit")));
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_computed() {
    let large = 1 << 40;
    assert_too_large("Expand", &[&[large, 1, 1, 1]], Vec::new());
    assert_too_large("Tile", &[&[1, large, large, large]], Vec::new());
    assert_too_large("Pad", &[&[0, 0, i64::MAX, 0, 0, 0, i64::MAX, 0]], Vec::new());
    assert_too_large("Reshape", &[&[-1; 40]], Vec::new());
    let window = vec![Attribute::ints("kernel_shape", &[20_000; 2]), Attribute::ints("pads", &[10_500; 4])];
    assert_too_large("MaxPool", &[], window);
    let wide = vec![Attribute::ints("dilations", &[1 << 20; 2]), Attribute::ints("pads", &[1 << 19; 4])];
    assert_too_large("MaxPool", &[], [wide, vec![Attribute::ints("kernel_shape", &[2; 2])]].concat());
}

#[test]
fn a_small_output_does_not_hide_a_huge_work_space() {
    let long = 1 << 29;
    let window = Sliding { stride: [1, long], padding: [(0, 0), (0, long)], ..Sliding::POINT };
    let conv = Convolution { pixels: [1, 1], inputs: 2, outputs: 2, groups: 2, window };
    for is_constant in [false, true] {
        let mut graph = Graph::new(2);
        let ones = graph.filled(1.0, 2);
        let inputs = [if is_constant { ones } else { Graph::INPUT }, ones, ones];
        let layer = graph.add(Op::layer(conv), &inputs);
        graph.output = graph.combine_rows(Arithmetic::Add, layer, Graph::INPUT);
        assert!(Plan::new(graph, 1).is_err());
    }
}

#[test]
fn an_epsilon_or_a_threshold_is_not_taken_for_a_relu() {
    let optimized = |build: fn(&mut Graph, Id) -> Id, number: f32, x: f32| {
        let mut graph = Graph::new(1);
        let number = graph.filled(number, 1);
        graph.output = build(&mut graph, number);
        outputs(&optimize(&graph), &Vec::new(), 1, &[x])[0]
    };
    assert_eq!(
        optimized(|graph, epsilon| graph.combine_rows(Arithmetic::Max, Graph::INPUT, epsilon), 1e-12, 0.0),
        1e-12
    );
    let above = |graph: &mut Graph, threshold| {
        let is_above = graph.combine_rows(Arithmetic::Greater, Graph::INPUT, threshold);
        graph.combine_rows(Arithmetic::Mask, is_above, Graph::INPUT)
    };
    assert_eq!([0.05, 0.2].map(|x| optimized(above, 0.1, x)), [0.0, 0.2]);
}

#[test]
fn a_scale_gives_the_size_that_it_does_in_f32() {
    let mut model = Model::read(model(Axis::named("batch"), |graph| {
        let scales = graph.add_constant("scales".into(), &[4], &[1.0, 1.0, 0.7, 0.9]);
        graph.add_node("Resize", vec!["x".into(), String::new(), scales], Vec::new(), "resized".into());
    }))
    .unwrap();
    model.graph.inputs = vec![ValueInfo::floats("x", [1, 3, 320, 320].map(Axis::with_extent).into())];
    assert_eq!(imported(model.to_bytes(), [320; 2]).unwrap().output_shape, [1, 3, 224, 288]);
}
