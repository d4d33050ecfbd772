//! Convolution: choosing an algorithm, and the passes that both share.

use super::buffer::Buffer;
use super::finish::Finish;
use super::parallel::{self, Disjoint};
use super::{direct, winograd};
use crate::shape::ConvShape;

pub use super::finish::Epilogue;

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
    pub fn for_training(shape: &ConvShape) -> Self {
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

    /// Rearranges weights for [`Self::forward`].
    pub fn pack(self, shape: &ConvShape, weights: &[f32]) -> Buffer {
        assert_eq!(weights.len(), shape.weight_len());
        match self {
            Self::Direct => direct::pack(shape, weights),
            Self::Winograd2 => winograd::pack::<2>(shape, weights),
            Self::Winograd3 => winograd::pack::<3>(shape, weights),
            Self::Winograd4 => winograd::pack::<4>(shape, weights),
        }
    }

    pub fn forward(self, shape: &ConvShape, input: &[f32], packed: &[f32], epilogue: Epilogue) -> Buffer {
        let mut output = Buffer::new(shape.output_len());
        self.run(Forward { shape, input, packed, epilogue, wants_moments: false }, &mut output);
        output
    }

    /// The convolution, and its channels' sums followed by their sums of squares.
    pub fn forward_with_moments(self, shape: &ConvShape, input: &[f32], packed: &[f32]) -> (Buffer, Vec<f64>) {
        let (mut output, epilogue) = (Buffer::new(shape.output_len()), Epilogue::default());
        let moments = self.run(Forward { shape, input, packed, epilogue, wants_moments: true }, &mut output);
        (output, moments)
    }

    fn run(self, pass: Forward, output: &mut [f32]) -> Vec<f64> {
        let Forward { shape, epilogue, .. } = pass;
        assert_eq!((pass.input.len(), output.len()), (shape.input_len(), shape.output_len()));
        assert!(epilogue.bias.is_none_or(|bias| bias.len() == shape.outputs));
        assert!(epilogue.residual.is_none_or(|residual| residual.len() == shape.output_len()));
        match self {
            Self::Direct => direct::forward(&pass, output),
            Self::Winograd2 => winograd::forward::<2>(&pass, output),
            Self::Winograd3 => winograd::forward::<3>(&pass, output),
            Self::Winograd4 => winograd::forward::<4>(&pass, output),
        }
    }

    /// Added to `earlier`, if the input has a gradient from elsewhere.
    pub fn input_gradient(
        self,
        shape: &ConvShape,
        gradient: &[f32],
        weights: &[f32],
        earlier: Option<Buffer>,
    ) -> Buffer {
        let accumulate = earlier.is_some();
        let mut result = earlier.unwrap_or_else(|| Buffer::new(shape.input_len()));
        assert_eq!(
            [gradient.len(), weights.len(), result.len()],
            [shape.output_len(), shape.weight_len(), shape.input_len()]
        );
        if self == Self::Direct {
            direct::input_gradient(shape, gradient, weights, (&mut result, accumulate));
            return result;
        }
        let shape = &ConvShape { inputs: shape.outputs, outputs: shape.inputs, ..*shape };
        let (packed, epilogue) =
            (&self.pack(shape, &mirrored(shape, weights)), Epilogue { accumulate, ..Epilogue::default() });
        self.run(Forward { shape, input: gradient, packed, epilogue, wants_moments: false }, &mut result);
        result
    }

    pub fn weight_gradient(self, shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
        assert_eq!((input.len(), gradient.len()), (shape.input_len(), shape.output_len()));
        match self {
            Self::Direct => direct::weight_gradient(shape, input, gradient),
            Self::Winograd2 => winograd::weight_gradient::<2>(shape, input, gradient),
            Self::Winograd3 => winograd::weight_gradient::<3>(shape, input, gradient),
            Self::Winograd4 => winograd::weight_gradient::<4>(shape, input, gradient),
        }
    }
}

/// The weights of `reversed`, the convolution that carries gradients back: turned by 180°, with
/// inputs and outputs exchanged.
fn mirrored(reversed: &ConvShape, weights: &[f32]) -> Buffer {
    let (inputs, outputs) = (reversed.outputs, reversed.inputs);
    let mut result = Buffer::new(weights.len());
    parallel::for_each_chunk(&mut result, inputs * outputs, |tap, target| {
        let source = &weights[weights.len() - (tap + 1) * target.len()..];
        transpose(inputs, outputs, (source, outputs), (target, inputs));
    });
    result
}

/// `target[column, row] = source[row, column]`; each matrix comes with its row stride.
pub(super) fn transpose(
    rows: usize,
    columns: usize,
    (source, source_stride): (&[f32], usize),
    (target, target_stride): (&mut [f32], usize),
) {
    for rows in parallel::blocks(0..rows, 8) {
        for column in 0..columns {
            let line = &mut target[column * target_stride..][rows.clone()];
            for (value, row) in line.iter_mut().zip(rows.clone()) {
                *value = source[row * source_stride + column];
            }
        }
    }
}

/// One forward pass, its lengths checked against its shape.
#[derive(Clone, Copy)]
pub(super) struct Forward<'a> {
    pub shape: &'a ConvShape,
    pub input: &'a [f32],
    pub packed: &'a [f32],
    epilogue: Epilogue<'a>,
    wants_moments: bool,
}

impl Forward<'_> {
    /// Runs tasks that each write their own part of the output, and totals their moments.
    pub fn run_tasks(
        &self,
        output: &mut [f32],
        tasks: usize,
        task: &(dyn Fn(usize, *mut f32, Finish) + Sync),
    ) -> Vec<f64> {
        let width = if self.wants_moments { 2 * self.shape.outputs } else { 0 };
        // Padded so that neighbouring tasks share no cache line.
        let stride = width.next_multiple_of(32);
        let mut partial = Buffer::new(tasks * stride);
        let (shared_output, shared_partial) = (Disjoint::new(output), Disjoint::new(&mut partial));
        parallel::for_each(tasks, &|index| {
            // SAFETY: each task has its own row of moments.
            let moments = unsafe { shared_partial.slice(index * stride..index * stride + width) };
            moments.fill(0.0);
            task(index, shared_output.start(), Finish::new(&self.epilogue, shared_output.start(), moments));
        });
        let mut moments = vec![0.0; width];
        for row in partial.chunks(stride.max(1)) {
            for (total, &value) in moments.iter_mut().zip(row) {
                *total += f64::from(value);
            }
        }
        moments
    }
}

/// Into how many parts to cut the batch for a weight gradient that already makes `slices` tasks.
pub(super) fn batch_parts(slices: usize, most: usize) -> usize {
    match parallel::threads() {
        1 => 1,
        // Several tasks a thread, so that a thread that shares its core holds nobody up.
        threads => (4 * threads).div_ceil(slices).min(most).max(1),
    }
}

/// Adds up the consecutive `len`-float parts of `parts`, in order.
pub(super) fn sum_parts(parts: Buffer, len: usize) -> Buffer {
    const CHUNK: usize = 16384;
    if parts.len() == len {
        return parts;
    }
    let mut total = Buffer::new(len);
    parallel::for_each_chunk(&mut total, CHUNK, |index, total| {
        total.fill(0.0);
        for part in parts.chunks(len) {
            for (total, value) in total.iter_mut().zip(&part[index * CHUNK..]) {
                *total += value;
            }
        }
    });
    total
}
