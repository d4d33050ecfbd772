//! Convolution: choosing an algorithm, and its three passes.

use crate::buffer::Buffer;
use crate::epilogue::Epilogue;
use crate::matrix::{Matrix, WriteMode};
use crate::shape::ConvShape;
use crate::tasks::ForwardPass;
use crate::{direct, parallel, winograd};

/// A way to compute a convolution. Each pass panics if a slice does not have the length that the
/// shape gives it, or if the algorithm does not apply to the shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct,
    /// Winograd's F(2×2, 3×3): 16 multiplications instead of 36.
    Winograd2,
    /// Winograd's F(3×3, 3×3): 25 multiplications instead of 81.
    Winograd3,
    /// Winograd's F(4×4, 3×3): 36 multiplications instead of 144.
    Winograd4,
}

impl Algorithm {
    /// The cheapest algorithm for a shape whose weights change with every call.
    pub(crate) fn for_training(shape: &ConvShape) -> Self {
        Self::cheapest(shape, 40)
    }

    /// The cheapest algorithm for a shape whose weights are packed once.
    pub fn for_scoring(shape: &ConvShape) -> Self {
        Self::cheapest(shape, 10)
    }

    /// `weight_cost` is what moving a packed weight costs, in multiplications by it.
    fn cheapest(shape: &ConvShape, weight_cost: usize) -> Self {
        if !winograd::applies(shape) {
            return Self::Direct;
        }
        let cost = |tile: usize, products: usize| {
            let tiles = shape.batch * shape.height.div_ceil(tile) * shape.width.div_ceil(tile);
            products * (tiles + weight_cost)
        };
        let costs = [
            (cost(1, 9), Self::Direct),
            (cost(2, 16), Self::Winograd2),
            (cost(3, 25), Self::Winograd3),
            (cost(4, 36), Self::Winograd4),
        ];
        costs.into_iter().min_by_key(|(cost, _)| *cost).map_or(Self::Direct, |(_, best)| best)
    }

    /// Rearranges weights for [`Self::forward`]. The result serves for any batch and image size.
    pub fn pack(self, shape: &ConvShape, weights: &[f32]) -> Buffer {
        shape.assert_valid();
        assert_eq!(weights.len(), shape.weight_len(), "the weights have the wrong length");
        match self {
            Self::Direct => direct::pack(shape, weights),
            Self::Winograd2 => winograd::pack::<2>(shape, weights),
            Self::Winograd3 => winograd::pack::<3>(shape, weights),
            Self::Winograd4 => winograd::pack::<4>(shape, weights),
        }
    }

    pub fn forward(self, shape: &ConvShape, input: &[f32], packed_weights: &[f32], epilogue: Epilogue) -> Buffer {
        let pass = ForwardPass { epilogue, ..ForwardPass::new(shape, input, packed_weights) };
        let mut output = Buffer::new(shape.output_len());
        self.run(&pass, &mut output);
        output
    }

    /// The convolution, and its channels' sums followed by their sums of squares.
    pub(crate) fn forward_with_moments(
        self,
        shape: &ConvShape,
        input: &[f32],
        packed_weights: &[f32],
    ) -> (Buffer, Vec<f64>) {
        let pass = ForwardPass { wants_moments: true, ..ForwardPass::new(shape, input, packed_weights) };
        let mut output = Buffer::new(shape.output_len());
        let moments = self.run(&pass, &mut output);
        (output, moments)
    }

    fn run(self, pass: &ForwardPass, output: &mut [f32]) -> Vec<f64> {
        match self {
            Self::Direct => direct::forward(pass, output),
            Self::Winograd2 => winograd::forward::<2>(pass, output),
            Self::Winograd3 => winograd::forward::<3>(pass, output),
            Self::Winograd4 => winograd::forward::<4>(pass, output),
        }
    }

    /// The gradient of the input, from that of the output. It is added to `earlier`, if the input
    /// already has a gradient from elsewhere.
    pub fn input_gradient(
        self,
        shape: &ConvShape,
        gradient: &[f32],
        weights: &[f32],
        earlier: Option<Buffer>,
    ) -> Buffer {
        shape.assert_valid();
        assert_eq!(gradient.len(), shape.output_len(), "the gradient has the wrong length");
        assert_eq!(weights.len(), shape.weight_len(), "the weights have the wrong length");
        let mode = if earlier.is_some() { WriteMode::Add } else { WriteMode::Replace };
        let mut result = earlier.unwrap_or_else(|| Buffer::new(shape.input_len()));
        assert_eq!(result.len(), shape.input_len(), "the earlier gradient has the wrong length");
        if self == Self::Direct {
            direct::input_gradient(shape, gradient, weights, &mut result, mode);
            return result;
        }
        winograd::assert_applies(shape);
        // Winograd's shapes keep the image's size, so the gradient is itself such a convolution.
        let reversed = ConvShape { inputs: shape.outputs, outputs: shape.inputs, ..*shape };
        let packed_weights = self.pack(&reversed, &mirrored(shape, weights));
        let pass = ForwardPass { mode, ..ForwardPass::new(&reversed, gradient, &packed_weights) };
        self.run(&pass, &mut result);
        result
    }

    /// The gradient of the weights, from that of the output.
    pub fn weight_gradient(self, shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
        shape.assert_valid();
        assert_eq!(input.len(), shape.input_len(), "the input has the wrong length");
        assert_eq!(gradient.len(), shape.output_len(), "the gradient has the wrong length");
        match self {
            Self::Direct => direct::weight_gradient(shape, input, gradient),
            Self::Winograd2 => winograd::weight_gradient::<2>(shape, input, gradient),
            Self::Winograd3 => winograd::weight_gradient::<3>(shape, input, gradient),
            Self::Winograd4 => winograd::weight_gradient::<4>(shape, input, gradient),
        }
    }
}

/// The weights turned by 180°, with inputs and outputs exchanged.
fn mirrored(shape: &ConvShape, weights: &[f32]) -> Buffer {
    let tap_len = shape.inputs * shape.outputs;
    let mut result = Buffer::new(weights.len());
    parallel::for_each_chunk(&mut result, tap_len, |tap, target| {
        let opposite_tap = &weights[weights.len() - (tap + 1) * tap_len..];
        Matrix::dense(opposite_tap, shape.inputs, shape.outputs).transpose_into(target, shape.inputs);
    });
    result
}
