//! Convolutions, products, pools and normalisations.

use burn::tensor::ops::{AvgPoolOptions, ConvOptions, MaxPoolOptions};
use burn::tensor::{FloatDType, Tensor, activation, module};
use dawnwatch_graph::{AttentionShape, Convolution, HeadPlace, Layer, Pooling, ProductShape, Sliding};

use super::functions;
use super::movement::{self, Rows, in_rows, matrices};
use crate::compute::device::Compute;

fn channels_first(values: Rows, image: [usize; 3]) -> Tensor<4> {
    let [height, width, channels] = image.map(|extent| extent as i64);
    values.reshape([-1, height, width, channels]).permute([0, 3, 1, 2])
}

/// With a row for each pixel.
fn channels_last(images: Tensor<4>) -> Rows {
    images.permute([0, 2, 3, 1]).flatten(0, 2)
}

pub fn gated(input: Rows, gate: Rows, conv: &Convolution) -> Rows {
    (matrices(input, conv.pixels[0] * conv.pixels[1], conv.inputs) * matrices(gate, 1, conv.inputs)).flatten(1, 2)
}

pub fn layer(
    compute: &Compute,
    layer: &Layer,
    input: Rows,
    [weights, bias]: [Rows; 2],
    residual: Option<Rows>,
) -> Rows {
    let Convolution { pixels: [height, width], inputs, outputs, groups, window } = layer.conv;
    let sums = if layer.conv.is_linear() && height * width == 1 {
        // A classifier costs nothing, and its rounding would show in the logits.
        in_rows(input, inputs).matmul(in_rows(weights, outputs))
    } else if layer.conv.is_linear() {
        compute.narrowed(in_rows(input, inputs)).matmul(compute.narrowed(in_rows(weights, outputs)))
    } else {
        let images = compute.narrowed(channels_first(input, [height, width, inputs]));
        let kernel = weights.reshape([window.size[0], window.size[1], inputs / groups, outputs]).permute([3, 2, 0, 1]);
        let options = ConvOptions::new_with_padding(window.stride, window.padding, window.dilation, groups);
        channels_last(module::conv2d(images, compute.narrowed(kernel), None, options))
    };
    let sums = sums.cast(FloatDType::F32) + bias;
    functions::apply(
        layer.function,
        residual.into_iter().fold(sums, |sums, residual| sums + in_rows(residual, outputs)),
    )
}

pub fn pool(pooling: Pooling, input: Rows, image: [usize; 3], window: &Sliding) -> Rows {
    let [vertical, horizontal] = window.padding;
    let border = if pooling == Pooling::Max { f32::MIN } else { 0.0 };
    let padded = movement::pad(input, &image, &[vertical, horizontal], border);
    let [height, width, channels] = image;
    let images =
        channels_first(padded, [vertical.0 + height + vertical.1, horizontal.0 + width + horizontal.1, channels]);
    channels_last(match pooling {
        Pooling::Max => {
            let options = MaxPoolOptions::new(window.size).with_stride(window.stride).with_dilation(window.dilation);
            module::max_pool2d(images, options)
        }
        Pooling::Sum => {
            let area = (window.size[0] * window.size[1]) as f32;
            module::avg_pool2d(images, AvgPoolOptions::new(window.size).with_stride(window.stride)) * area
        }
    })
}

pub fn multiply(compute: &Compute, left: Rows, right: Rows, shape: ProductShape) -> Rows {
    let left = compute.narrowed(matrices(left, shape.rows, shape.depth));
    let right = compute.narrowed(matrices(right, shape.depth, shape.columns));
    left.matmul(right).cast(FloatDType::F32).flatten(1, 2)
}

pub fn softmax(input: Rows, width: usize) -> Rows {
    activation::softmax(in_rows(input, width), 1)
}

pub fn layer_norm(input: Rows, scale: Rows, bias: Rows, epsilon: f32) -> Rows {
    let [_, width] = scale.dims();
    module::layer_norm(in_rows(input, width), scale.reshape([width]), Some(bias.reshape([width])), epsilon.into())
}

pub fn attention(compute: &Compute, shape: &AttentionShape, operands: [Rows; 3], bias: Option<Rows>) -> Rows {
    let (ProductShape { rows, depth, columns }, heads, items) = (shape.scores, shape.heads, operands[0].dims()[0]);
    let mut operands = operands.into_iter().zip(shape.places).zip(shape.sizes());
    let mut next_with_axes = |order: [usize; 4]| {
        let ((operand, HeadPlace { first, row_len }), [rows, width]) = operands.next().expect("there are three");
        let own = in_rows(operand, row_len).narrow(1, first, heads * width);
        let sets = own.dims()[0] / rows;
        let by_head = own.reshape([sets, rows, heads, width]).permute(order);
        by_head.reshape([items, sets / items * heads * rows * width])
    };
    let [queries, keys, values] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(&mut next_with_axes);
    let mut scores = multiply(compute, queries * shape.scale, keys, ProductShape { rows, depth, columns });
    if let Some(bias) = bias {
        let len = bias.dims()[1];
        scores = in_rows(scores, len)
            + bias.reshape([len / (rows * columns), columns, rows]).swap_dims(1, 2).reshape([1, len]);
    }
    let width = shape.value_width;
    let by_head = in_rows(
        multiply(compute, softmax(scores, columns), values, ProductShape { rows, depth: columns, columns: width }),
        heads * rows * width,
    );
    let sets = by_head.dims()[0];
    by_head.reshape([sets, heads, rows, width]).swap_dims(1, 2).reshape([sets, rows * heads * width])
}
