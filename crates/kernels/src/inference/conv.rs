//! A convolution or a linear layer whose weights are packed once, with all that is fused into it.

use super::depthwise::Depthwise;
use super::direct::Products;
use super::elementwise::{Arithmetic, combine};
use super::function::{Function, apply_in_place};
use super::geometry::items_in;
use super::grouped::GroupedWinograd;
use super::layer::{Layer, Operands, Rounded};
use super::strassen::Strassen;
use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::conv::Algorithm;
use crate::epilogue::Epilogue;
use crate::matrix::Matrix;
use crate::shape::len_of;

pub struct PackedLayer {
    layer: Layer,
    method: Method,
}

enum Method {
    Products(Products),
    Winograd { algorithm: Algorithm, weights: Buffer, bias: Vec<f32> },
    GroupedWinograd(GroupedWinograd),
    Strassen(Box<Strassen>),
    Depthwise(Depthwise),
}

impl PackedLayer {
    /// `usual_images` only chooses the algorithm. A depthwise layer stays in f32, where it is faster.
    pub fn new(layer: Layer, weights: &[f32], bias: &[f32], usual_images: usize, precision: Precision) -> Self {
        let conv = &layer.conv;
        let divides = conv.inputs.is_multiple_of(conv.groups) && conv.outputs.is_multiple_of(conv.groups);
        assert!(divides && conv.input_len() > 0 && conv.output_len() > 0, "it is no convolution: {conv:?}");
        assert_eq!(weights.len(), len_of([conv.depth(), conv.outputs]), "the weights have the wrong length");
        assert_eq!(bias.len(), conv.outputs, "the bias has the wrong length");
        let square = conv
            .as_square(usual_images)
            .and_then(|shape| Some((Algorithm::winograd_for_scoring(&shape, precision)?, shape)));
        let method = match square {
            _ if conv.is_depthwise() => Method::Depthwise(Depthwise::pack(conv, weights, bias)),
            Some((algorithm, shape)) => {
                Method::Winograd { algorithm, weights: algorithm.pack(&shape, weights), bias: bias.to_vec() }
            }
            _ if precision == Precision::F32 && GroupedWinograd::pays(conv) => {
                Method::GroupedWinograd(GroupedWinograd::pack(conv, weights, bias))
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
        // Winograd's algorithm can only apply a ReLU by itself.
        let (relu, rest) = if function == Function::Relu { (true, Function::Identity) } else { (false, function) };
        match &self.method {
            Method::Products(products) => products.run(&self.layer, operands, Rounded::default()),
            Method::Strassen(strassen) => strassen.run(input, residual, function),
            Method::Winograd { algorithm, weights, bias } => {
                let shape = conv.as_square(images).expect("Winograd's window is square");
                applied(
                    rest,
                    algorithm.forward_with(&shape, input, weights, Epilogue { bias: Some(bias), residual, relu }),
                )
            }
            Method::GroupedWinograd(grouped) => applied(rest, grouped.run(input, residual, relu)),
            Method::Depthwise(depthwise) => match residual {
                None => depthwise.run(input, None, function),
                Some(residual) => {
                    let sums = depthwise.run(input, None, Function::Identity);
                    applied(function, combine(Arithmetic::Add, [&sums, residual], [&[sums.len()]; 2]))
                }
            },
        }
    }

    /// Which of its ends [`Self::run_rounded`] can have in bf16.
    pub fn can_round(&self) -> Rounded {
        if let Method::Products(products) = &self.method { products.can_round() } else { Rounded::default() }
    }

    /// Panics unless it [can](Self::can_round). A rounded input can have no gate, and a rounded output no residual.
    pub fn run_rounded(&self, operands: Operands, rounded: Rounded) -> Buffer {
        match &self.method {
            _ if rounded == Rounded::default() => self.run(operands),
            Method::Products(products) if operands.gate.is_none() => products.run(&self.layer, operands, rounded),
            _ => panic!("the layer cannot be rounded"),
        }
    }

    /// This expansion and then a depthwise layer. What lies between them never leaves the cache.
    pub fn run_with_depthwise(&self, next: &Self, input: &[f32]) -> Buffer {
        let (Method::Products(products), Method::Depthwise(depthwise)) = (&self.method, &next.method) else {
            panic!("the layers are of the wrong kinds")
        };
        let conv = &self.layer.conv;
        assert!(conv.is_linear() && conv.outputs == next.layer.conv.inputs, "the layers do not fit together");
        let prepared = products.prepared(conv, input, false);
        let expansion = products.as_expansion(self.layer.function);
        depthwise.run(prepared.as_deref().unwrap_or(input), Some(expansion), next.layer.function)
    }
}

fn applied(function: Function, mut values: Buffer) -> Buffer {
    apply_in_place(function, &mut values);
    values
}
