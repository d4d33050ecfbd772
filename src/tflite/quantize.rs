//! A float graph in eight-bit integers, by LiteRT's scheme: activations by their range, and
//! convolutions' weights symmetrically by channel.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{Graph, Interpreter, Kind, Operator, Quantization, Tensor, Values};
use crate::compute::on_this_thread;

/// A range is the mean of the extremes of groups of this many images, so that one outlier does not coarsen it.
const GROUP: usize = 16;
/// Keeps a dead tensor's scale near enough to its neighbours' for fixed-point arithmetic.
const NARROWEST_RANGE: f32 = 0.1;
const SMALLEST_SCALE: f32 = 1e-7;
const LARGEST_BIAS: f32 = (1 << 30) as f32;

/// Each tensor's low and high end, zero included.
fn ranges(graph: &Graph, images: &[Vec<f32>]) -> Result<Vec<[f32; 2]>> {
    let (interpreter, count) = (Interpreter::new(graph.clone())?, graph.tensors.len());
    let of_group = |group: &[Vec<f32>]| {
        let mut ranges = vec![[0.0f32; 2]; count];
        for image in group {
            let mut observe = |index: usize, values: &[f32]| {
                ranges[index] =
                    values.iter().fold(ranges[index], |[low, high], &value| [low.min(value), high.max(value)]);
            };
            on_this_thread(|| interpreter.run(image.clone(), &mut observe))?;
        }
        Ok(ranges)
    };
    let groups: Vec<_> = images.par_chunks(GROUP).map(of_group).collect::<Result<_>>()?;
    let mean = |index: usize| {
        [0, 1].map(|end| groups.iter().map(|ranges| ranges[index][end]).sum::<f32>() / groups.len() as f32)
    };
    Ok((0..count).map(mean).collect())
}

fn grid([low, high]: [f32; 2]) -> Quantization {
    let scale = (high - low).max(NARROWEST_RANGE) / 255.0;
    Quantization { scales: vec![scale], zero: (-128.0 - low / scale).round() as i8 }
}

fn floats(tensor: &Tensor) -> &[f32] {
    if let Values::F32(values) = &tensor.values { values } else { &[] }
}

/// `parts` is the number of scales.
fn quantize_layer([weights, bias]: [&mut Tensor; 2], input_scale: f32, parts: usize) {
    let largest = |values: &[f32]| values.iter().fold(0.0f32, |most, value| most.max(value.abs()));
    let [by_weights, by_bias] = [&*weights, &*bias].map(|tensor| floats(tensor).chunks(tensor.values.len() / parts));
    let scale = |(weights, bias)| {
        (largest(weights) / 127.0).max(largest(bias) / input_scale / LARGEST_BIAS).max(SMALLEST_SCALE)
    };
    let scales: Vec<f32> = by_weights.clone().zip(by_bias.clone()).map(scale).collect();
    let bias_scales: Vec<f32> = scales.iter().map(|scale| scale * input_scale).collect();
    let steps = |parts: std::slice::Chunks<f32>, scales: &[f32]| {
        Vec::from_iter(
            parts
                .zip(scales)
                .flat_map(|(values, scale)| values.iter().map(move |value| (value / scale).round() as i32)),
        )
    };
    let (of_weights, of_bias) = (steps(by_weights, &scales), steps(by_bias, &bias_scales));
    (weights.values, weights.quantization) =
        (Values::I8(of_weights.into_iter().map(|step| step as i8).collect()), Some(Quantization { scales, zero: 0 }));
    (bias.values, bias.quantization) = (Values::I32(of_bias), Some(Quantization { scales: bias_scales, zero: 0 }));
}

/// Its input and output stay floats. `images` are normalised, and of the graph's size.
pub fn quantize(mut graph: Graph, images: &[Vec<f32>]) -> Result<Graph> {
    ensure!(!images.is_empty(), "no training image can be read to calibrate on; check --data_dir");
    let ranges = ranges(&graph, images)?;
    ensure!(
        ranges.as_flattened().iter().all(|end| end.is_finite()),
        "its activations are not finite; choose an earlier checkpoint"
    );
    let Graph { tensors, operators, input, output, .. } = &mut graph;
    let ends = [*input, *output].map(|index| tensors[index].clone());
    for (tensor, range) in tensors.iter_mut().zip(ranges).filter(|(tensor, _)| !tensor.is_constant()) {
        (tensor.values, tensor.quantization) = (Values::I8(Vec::new()), Some(grid(range)));
    }
    for Operator { kind, inputs, output } in &*operators {
        let from = tensors[inputs[0]].quantization.clone();
        match kind {
            // These only move values, so they cannot change their grid.
            Kind::MaxPool { .. } | Kind::Pad | Kind::Max => tensors[*output].quantization = from,
            Kind::Conv { .. } | Kind::Dense => {
                let parts = if *kind == Kind::Dense { 1 } else { tensors[inputs[1]].shape[0] };
                quantize_layer(
                    tensors.get_disjoint_mut([inputs[1], inputs[2]])?,
                    from.map_or(1.0, |grid| grid.scales[0]),
                    parts,
                );
            }
            _ => {}
        }
    }
    let [first, last] = [tensors.len(), tensors.len() + 1];
    operators.insert(0, Operator { kind: Kind::Quantize, inputs: vec![first], output: *input });
    operators.push(Operator { kind: Kind::Dequantize, inputs: vec![*output], output: last });
    [*input, *output].into_iter().for_each(|index| tensors[index].name += ".int8");
    tensors.extend(ends);
    Ok(Graph { input: first, output: last, ..graph })
}
