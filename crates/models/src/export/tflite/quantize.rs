//! Converting a float graph to int8 by LiteRT's scheme: activations by their range, and
//! convolutions' weights symmetrically by channel.

use std::sync::Arc;

use anyhow::{Result, ensure};
use dawnwatch_formats::tflite::{Graph, Operator, OperatorKind, Quantization, Tensor, Values};
use dawnwatch_graph::tflite::{Imported, import};
use dawnwatch_graph::{Network, Plan, Precision};
use dawnwatch_kernels::on_this_thread;
use rayon::prelude::*;

/// A range is the mean of the extremes of groups of this many images, so that one outlier does not coarsen it.
const GROUP: usize = 16;
/// Keeps a dead tensor's scale near enough to its neighbours' for fixed-point arithmetic.
const NARROWEST_RANGE: f32 = 0.1;
const SMALLEST_SCALE: f32 = 1e-7;
const LARGEST_BIAS: f32 = (1 << 30) as f32;

/// Its input and output stay floats. `images` are normalised, and of the graph's size.
pub fn quantize(mut graph: Graph, images: &[Vec<f32>]) -> Result<Graph> {
    ensure!(!images.is_empty(), "no training image can be read to calibrate on; check --data_dir");
    let ranges = calibrate(&graph, images)?;
    ensure!(
        ranges.iter().all(|range| range.low.is_finite() && range.high.is_finite()),
        "its activations are not finite; choose an earlier checkpoint"
    );
    let float_input = graph.tensors[graph.input].clone();
    let float_output = graph.tensors[graph.output].clone();
    for (tensor, range) in graph.tensors.iter_mut().zip(ranges) {
        if !tensor.is_constant() {
            tensor.values = Values::I8(Vec::new());
            tensor.quantization = Some(range.quantization());
        }
    }
    for operator in &graph.operators {
        quantize_operator(operator, &mut graph.tensors)?;
    }
    add_float_ends(&mut graph, float_input, float_output);
    Ok(graph)
}

/// The values that an activation takes. It always includes zero.
#[derive(Clone, Copy, Default)]
struct Range {
    low: f32,
    high: f32,
}

impl Range {
    fn including(self, value: f32) -> Self {
        Self { low: self.low.min(value), high: self.high.max(value) }
    }

    fn quantization(self) -> Quantization {
        let scale = (self.high - self.low).max(NARROWEST_RANGE) / 255.0;
        Quantization { scales: vec![scale], zero_point: (-128.0 - self.low / scale).round() as i8 }
    }
}

/// Each tensor's range on these images.
fn calibrate(graph: &Graph, images: &[Vec<f32>]) -> Result<Vec<Range>> {
    let Imported { graph, weights, nodes, .. } = import(graph)?;
    let node_count = graph.nodes().len();
    // Without the passes, which would merge the tensors that are to be measured.
    let network = Network::new(Arc::new(Plan::new(graph, 1)?), weights, Precision::F32);
    let extremes_of = |group: &[Vec<f32>]| {
        let mut ranges = vec![Range::default(); node_count];
        let mut observe = |node: usize, values: &[f32]| {
            ranges[node] = values.iter().copied().fold(ranges[node], Range::including);
        };
        for image in group {
            on_this_thread(|| network.run_observed(image, &mut observe));
        }
        ranges
    };
    let groups: Vec<Vec<Range>> = images.par_chunks(GROUP).map(extremes_of).collect();
    let mean_range = |node: usize| Range {
        low: groups.iter().map(|ranges| ranges[node].low).sum::<f32>() / groups.len() as f32,
        high: groups.iter().map(|ranges| ranges[node].high).sum::<f32>() / groups.len() as f32,
    };
    Ok(nodes.into_iter().map(|node| node.map(mean_range).unwrap_or_default()).collect())
}

fn quantize_operator(operator: &Operator, tensors: &mut [Tensor]) -> Result<()> {
    let input_quantization = tensors[operator.inputs[0]].quantization.clone();
    match operator.kind {
        // These only move values, so they cannot change their scale.
        OperatorKind::MaxPool { .. } | OperatorKind::Pad | OperatorKind::Max => {
            tensors[operator.output].quantization = input_quantization;
        }
        OperatorKind::Conv { .. } | OperatorKind::Dense => {
            let [weights, bias] = tensors.get_disjoint_mut([operator.inputs[1], operator.inputs[2]])?;
            let input_scale = input_quantization.map_or(1.0, |quantization| quantization.scales[0]);
            let scale_count = if operator.kind == OperatorKind::Dense { 1 } else { weights.shape[0] };
            quantize_layer(weights, bias, input_scale, scale_count);
        }
        _ => {}
    }
    Ok(())
}

fn quantize_layer(weights: &mut Tensor, bias: &mut Tensor, input_scale: f32, scale_count: usize) {
    let weight_parts = floats(weights).chunks(weights.values.len() / scale_count);
    let bias_parts = floats(bias).chunks(bias.values.len() / scale_count);
    let mut weight_scales = Vec::new();
    for (weight_part, bias_part) in weight_parts.zip(bias_parts) {
        let for_weights = largest_magnitude(weight_part) / 127.0;
        // The bias's scale follows from this one, and must leave it within 32 bits.
        let for_bias = largest_magnitude(bias_part) / input_scale / LARGEST_BIAS;
        weight_scales.push(for_weights.max(for_bias).max(SMALLEST_SCALE));
    }
    let bias_scales: Vec<f32> = weight_scales.iter().map(|scale| scale * input_scale).collect();

    let integer_weights = to_integers(floats(weights), &weight_scales);
    weights.values = Values::I8(integer_weights.into_iter().map(|weight| weight as i8).collect());
    weights.quantization = Some(Quantization { scales: weight_scales, zero_point: 0 });
    bias.values = Values::I32(to_integers(floats(bias), &bias_scales));
    bias.quantization = Some(Quantization { scales: bias_scales, zero_point: 0 });
}

fn floats(tensor: &Tensor) -> &[f32] {
    if let Values::F32(values) = &tensor.values { values } else { &[] }
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0f32, |largest, value| largest.max(value.abs()))
}

/// Each scale is for an equal part of the values.
fn to_integers(values: &[f32], scales: &[f32]) -> Vec<i32> {
    let parts = values.chunks(values.len() / scales.len()).zip(scales);
    parts.flat_map(|(part, scale)| part.iter().map(move |value| (value / scale).round() as i32)).collect()
}

/// Puts a conversion from floats before the graph, and one to floats after it.
fn add_float_ends(graph: &mut Graph, float_input: Tensor, float_output: Tensor) {
    let int8_input = graph.input;
    let int8_output = graph.output;
    graph.tensors[int8_input].name += ".int8";
    graph.tensors[int8_output].name += ".int8";

    graph.input = graph.tensors.len();
    graph.tensors.push(float_input);
    graph.operators.insert(0, Operator { kind: OperatorKind::Quantize, inputs: vec![graph.input], output: int8_input });

    graph.output = graph.tensors.len();
    graph.tensors.push(float_output);
    graph.operators.push(Operator { kind: OperatorKind::Dequantize, inputs: vec![int8_output], output: graph.output });
}
