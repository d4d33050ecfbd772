//! A convolution or a linear layer whose weights are packed once, with all that is fused into it.

use std::ops::Range;

use super::depthwise::{Depthwise, Expansion};
use super::elementwise::{Arithmetic, combine};
use super::function::{Function, apply_in_place};
use super::geometry::{Convolution, items_in};
use super::movement::pad;
use super::product::{Addend, Left, Reach, Right, Tasks};
use super::strassen::Strassen;
use super::tile::Rows;
use crate::bf16::{Precision, paired_columns};
use crate::buffer::Buffer;
use crate::conv::Algorithm;
use crate::epilogue::Epilogue;
use crate::matrix::{Matrix, SharedMatrix};
use crate::parallel;
use crate::scratch::with_scratch;
use crate::shape::len_of;

/// A convolution and its bias, and the function of their sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub conv: Convolution,
    pub function: Function,
}

/// What a layer reads, for any number of images.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub input: &'a [f32],
    /// Squeeze-and-excitation: a factor for each input channel of each image.
    pub gate: Option<&'a [f32]>,
    /// Added before the function.
    pub residual: Option<&'a [f32]>,
}

pub struct PackedLayer {
    layer: Layer,
    method: Method,
}

enum Method {
    Products(Products),
    Winograd { algorithm: Algorithm, weights: Buffer, bias: Vec<f32> },
    Strassen(Box<Strassen>),
    Depthwise(Depthwise),
}

/// One product for each group.
struct Products {
    /// With the input as the products read it: already padded, and perhaps in pairs.
    conv: Convolution,
    groups: Vec<Right>,
    reach: Reach,
    precision: Precision,
}

impl PackedLayer {
    /// `usual_images` only chooses the algorithm. Winograd's and the depthwise one stay in f32, where they are faster.
    pub fn new(layer: Layer, weights: &[f32], bias: &[f32], usual_images: usize, precision: Precision) -> Self {
        let conv = &layer.conv;
        let divides = conv.inputs.is_multiple_of(conv.groups) && conv.outputs.is_multiple_of(conv.groups);
        assert!(divides && conv.input_len() > 0 && conv.output_len() > 0, "it is no convolution: {conv:?}");
        assert_eq!(weights.len(), len_of([conv.depth(), conv.outputs]), "the weights have the wrong length");
        assert_eq!(bias.len(), conv.outputs, "the bias has the wrong length");
        let square =
            conv.as_square(usual_images).and_then(|shape| Some((Algorithm::winograd_for_scoring(&shape)?, shape)));
        let method = match square {
            _ if conv.is_depthwise() => Method::Depthwise(Depthwise::pack(conv, weights, bias)),
            Some((algorithm, shape)) => {
                Method::Winograd { algorithm, weights: algorithm.pack(&shape, weights), bias: bias.to_vec() }
            }
            _ if precision == Precision::F32 && Strassen::pays(conv, usual_images) => {
                let weights = Matrix::dense(weights, conv.inputs, conv.outputs);
                Method::Strassen(Box::new(Strassen::pack(weights, bias, len_of(conv.pixels))))
            }
            _ => Method::Products(Products::pack(conv, weights, bias, precision)),
        };
        Self { layer, method }
    }

    /// A linear layer that computes each row by itself. [`Self::run_with_depthwise`] needs such a one.
    pub fn row_by_row(layer: Layer, weights: &[f32], bias: &[f32], precision: Precision) -> Self {
        assert!(layer.conv.is_linear(), "the layer is not linear");
        Self { layer, method: Method::Products(Products::pack(&layer.conv, weights, bias, precision)) }
    }

    pub fn run(&self, operands: Operands) -> Buffer {
        let Layer { conv, function } = self.layer;
        let Operands { input, gate, residual } = operands;
        let images = items_in(input, conv.input_len());
        let gates_rows =
            conv.is_linear() && matches!(&self.method, Method::Products(it) if it.precision == Precision::F32);
        if let Some(gate) = gate.filter(|_| !gates_rows) {
            let shapes = [&[images, len_of(conv.pixels), conv.inputs][..], &[images, 1, conv.inputs]];
            let gated = combine(Arithmetic::Multiply, [input, gate], shapes);
            return self.run(Operands { input: &gated, gate: None, residual });
        }
        match &self.method {
            Method::Products(products) => products.run(&self.layer, operands),
            Method::Strassen(strassen) => strassen.run(input, residual, function),
            Method::Winograd { algorithm, weights, bias } => {
                let shape = conv.as_square(images).expect("Winograd's window is square");
                let relu = function == Function::Relu;
                let output =
                    algorithm.forward_with(&shape, input, weights, Epilogue { bias: Some(bias), residual, relu });
                if relu { output } else { applied(function, output) }
            }
            Method::Depthwise(depthwise) => match residual {
                None => depthwise.run(input, None, function),
                Some(residual) => {
                    let sums = depthwise.run(input, None, Function::Identity);
                    applied(function, combine(Arithmetic::Add, [&sums, residual], [&[sums.len()]; 2]))
                }
            },
        }
    }

    /// This expansion and then a depthwise layer. What lies between them never leaves the cache.
    pub fn run_with_depthwise(&self, next: &Self, input: &[f32]) -> Buffer {
        let (Method::Products(products), Method::Depthwise(depthwise)) = (&self.method, &next.method) else {
            panic!("the layers are of the wrong kinds")
        };
        let conv = &self.layer.conv;
        assert!(conv.is_linear() && conv.outputs == next.layer.conv.inputs, "the layers do not fit together");
        let prepared = products.prepared(conv, input);
        let expansion = Expansion {
            weights: &products.groups[0],
            reach: &products.reach,
            inputs: products.conv.inputs,
            function: self.layer.function,
        };
        depthwise.run(prepared.as_deref().unwrap_or(input), Some(expansion), next.layer.function)
    }
}

fn applied(function: Function, mut values: Buffer) -> Buffer {
    apply_in_place(function, &mut values);
    values
}

impl Products {
    fn pack(original: &Convolution, weights: &[f32], bias: &[f32], precision: Precision) -> Self {
        let Convolution { outputs, groups, window, .. } = *original;
        let precision = if (original.inputs / groups).is_multiple_of(2) { precision } else { Precision::F32 };
        let mut conv = Convolution { inputs: original.inputs / precision.packing(), ..*original };
        for axis in 0..2 {
            conv.pixels[axis] += window.padding[axis].0 + window.padding[axis].1;
            conv.window.padding[axis] = (0, 0);
        }
        // Without groups or gaps, each row of the window is one run.
        let taps_in_run = if groups == 1 && window.dilation[1] == 1 { window.size[1] } else { 1 };
        let mut offsets = Vec::new();
        for y in 0..window.size[0] {
            for x in (0..window.size[1]).step_by(taps_in_run) {
                offsets.push((y * window.dilation[0] * conv.pixels[1] + x * window.dilation[1]) * conv.inputs);
            }
        }
        let reach = Reach::new(offsets, taps_in_run * conv.inputs / groups);
        let weights = Matrix::dense(weights, original.depth(), outputs);
        let pack = |columns: Range<usize>| {
            Right::pack(weights.block(0..weights.rows(), columns.clone()), &bias[columns], precision)
        };
        Self { conv, groups: parallel::blocks(0..outputs, outputs / groups).map(pack).collect(), reach, precision }
    }

    /// `None` if the products can read the input as it is.
    fn prepared(&self, original: &Convolution, input: &[f32]) -> Option<Buffer> {
        let pairs = (self.precision == Precision::Bf16).then(|| paired_columns(Matrix::dense(input, 1, input.len())));
        let [vertical, horizontal] = original.window.padding;
        if [vertical, horizontal] == [(0, 0); 2] {
            return pairs;
        }
        let shape = [original.pixels[0], original.pixels[1], self.conv.inputs];
        Some(pad(pairs.as_deref().unwrap_or(input), &shape, &[vertical, horizontal, (0, 0)], 0.0))
    }

    fn run(&self, layer: &Layer, operands: Operands) -> Buffer {
        let Convolution { inputs, outputs, groups, .. } = self.conv;
        let prepared = self.prepared(&layer.conv, operands.input);
        let input = prepared.as_deref().unwrap_or(operands.input);
        let rows = items_in(input, self.conv.input_len()) * len_of(self.conv.output_pixels());
        let mut output = Buffer::new(len_of([rows, outputs]));
        assert!(
            operands.residual.is_none_or(|values| values.len() == output.len()),
            "the residual has the wrong length"
        );
        let residual = operands.residual.map(|values| Matrix::dense(values, rows, outputs));

        let shared = SharedMatrix::new(&mut output, outputs);
        Tasks::new(rows, &self.reach, &self.groups[0]).for_each(&|rows, panels| {
            self.with_rows(input, operands.gate, rows.clone(), |values, starts| {
                for (group, weights) in self.groups.iter().enumerate() {
                    let left = Left::new(&values[group * (inputs / groups)..], starts, &self.reach);
                    let columns = weights.columns(&panels);
                    let first = group * (outputs / groups);
                    let channels = first + columns.start..first + columns.end;
                    let addend = residual.map_or(Addend::Nothing, |residual| {
                        Addend::Residual(residual.block(rows.clone(), channels.clone()))
                    });
                    // SAFETY: two tasks have different rows, or different columns of each group.
                    let mut target = unsafe { shared.block(rows.clone(), channels) };
                    weights.multiply(left, panels.clone(), &mut target, addend, layer.function);
                }
            });
        });
        output
    }

    /// Lends the values that hold the patches of some output pixels, and where each patch starts.
    fn with_rows(&self, input: &[f32], gate: Option<&[f32]>, rows: Range<usize>, work: impl FnOnce(&[f32], Rows)) {
        let inputs = self.conv.inputs;
        let even = Rows::even(rows.len(), inputs);
        if let Some(gate) = gate {
            let image_rows = len_of(self.conv.pixels);
            return with_scratch(rows.len() * inputs, |gated| {
                vectorized!(|simd| for (row, target) in rows.zip(gated.chunks_mut(inputs)) {
                    let factors = &gate[row / image_rows * inputs..][..inputs];
                    crate::simd::multiply(simd, target, &input[row * inputs..][..inputs], factors);
                });
                work(gated, even);
            });
        }
        if self.conv.is_linear() {
            return work(&input[rows.start * inputs..], even);
        }
        let [height, width] = self.conv.pixels;
        let [output_height, output_width] = self.conv.output_pixels();
        let [down, across] = self.conv.window.stride;
        let mut starts = Vec::with_capacity(rows.len());
        for line in rows.start / output_width..rows.end.div_ceil(output_width) {
            let first = line * output_width;
            let line_start = (line / output_height * height + line % output_height * down) * width;
            let columns = rows.start.saturating_sub(first)..output_width.min(rows.end - first);
            starts.extend(columns.map(|x| (line_start + x * across) * inputs));
        }
        work(input, Rows::listed(&starts));
    }
}
