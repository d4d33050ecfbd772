//! Convolution: choosing an algorithm, and its two passes.

use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::epilogue::Epilogue;
use crate::matrix::{MatrixMut, WriteMode};
use crate::shape::ConvShape;
use crate::tasks::BackwardPass;
use crate::tiles::{TRANSFORM_WORK, positions};
use crate::{direct, simd, winograd};

/// With fewer inputs or outputs, rounding the operands takes longer than bf16 saves.
const FEWEST_BF16_CHANNELS: usize = 32;

/// A way to compute a convolution. Each pass panics if a slice does not have the length that the
/// shape gives it, or if the algorithm does not apply to the shape.
///
/// In bf16, Winograd's algorithm rounds three times as much as the direct product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct(Precision),
    /// Winograd's F(2×2, 3×3): 16 multiplications instead of 36.
    Winograd2(Precision),
    /// Winograd's F(3×3, 3×3): 25 multiplications instead of 81.
    Winograd3(Precision),
    /// Winograd's F(4×4, 3×3): 36 multiplications instead of 144.
    Winograd4(Precision),
    /// Winograd's F(6×6, 3×3): 64 multiplications instead of 324. It rounds too much for bf16.
    Winograd6,
    /// Winograd's F(8×8, 3×3): 100 multiplications instead of 576. It rounds too much for bf16.
    Winograd8,
}

/// Evaluates `$direct` with the precision, or `$winograd` with the side of a tile as a constant and the precision.
macro_rules! by_algorithm {
    ($algorithm:expr, |$precision:pat_param| $direct:expr, |$side:ident, $of_winograd:pat_param| $winograd:expr) => {
        match $algorithm {
            Algorithm::Direct($precision) => $direct,
            Algorithm::Winograd2($of_winograd) => by_algorithm!(@side $side, 2, $winograd),
            Algorithm::Winograd3($of_winograd) => by_algorithm!(@side $side, 3, $winograd),
            Algorithm::Winograd4($of_winograd) => by_algorithm!(@side $side, 4, $winograd),
            Algorithm::Winograd6 => by_algorithm!(@in_f32 $of_winograd, $side, 6, $winograd),
            Algorithm::Winograd8 => by_algorithm!(@in_f32 $of_winograd, $side, 8, $winograd),
        }
    };
    (@in_f32 $precision:pat_param, $side:ident, $value:literal, $body:expr) => {{
        let $precision = Precision::F32;
        by_algorithm!(@side $side, $value, $body)
    }};
    (@side $side:ident, $value:literal, $body:expr) => {{
        const $side: usize = $value;
        $body
    }};
}

impl Algorithm {
    pub(crate) const LARGE_TILES: [Self; 2] = [Self::Winograd6, Self::Winograd8];

    /// The cheapest algorithm for a shape whose weights change with every call.
    pub(crate) fn for_training(shape: &ConvShape, precision: Precision) -> Self {
        let precision = worthwhile(shape, precision);
        let small = Self::with_small_tiles(precision);
        let cheapest = if precision == Precision::F32 && takes_large_tiles(shape) {
            Self::cheapest_of(small.into_iter().chain(Self::LARGE_TILES), shape, 40)
        } else {
            Self::cheapest_of(small, shape, 40)
        };
        cheapest.unwrap_or(Self::Direct(precision))
    }

    /// The cheapest of Winograd's algorithms for a shape whose weights are packed once, if one beats the direct way.
    pub(crate) fn winograd_for_scoring(shape: &ConvShape, precision: Precision) -> Option<Self> {
        Self::cheapest_of(Self::with_small_tiles(worthwhile(shape, precision)), shape, 10)
    }

    pub(crate) fn with_small_tiles(precision: Precision) -> [Self; 3] {
        [Self::Winograd2(precision), Self::Winograd3(precision), Self::Winograd4(precision)]
    }

    /// Of some of Winograd's algorithms, unless the direct way is cheaper. `weight_cost` is what moving a packed weight
    /// costs, in multiplications by it.
    fn cheapest_of(candidates: impl IntoIterator<Item = Self>, shape: &ConvShape, weight_cost: usize) -> Option<Self> {
        if !winograd::applies(shape) {
            return None;
        }
        let cost = |algorithm: &Self| {
            by_algorithm!(*algorithm, |_| 9, |M, _| positions(M)) * (algorithm.rows(shape) + weight_cost)
        };
        let cheapest = candidates.into_iter().min_by_key(cost)?;
        (cost(&cheapest) < cost(&Self::Direct(Precision::F32))).then_some(cheapest)
    }

    pub(crate) fn is_winograd(self) -> bool {
        !matches!(self, Self::Direct(_))
    }

    /// The rows of the left-hand matrices: pixels, or tiles.
    pub(crate) fn rows(self, shape: &ConvShape) -> usize {
        by_algorithm!(self, |_| shape.output_pixels(), |M, _| shape.batch
            * shape.height.div_ceil(M)
            * shape.width.div_ceil(M))
    }

    /// About how many vector multiplications take as long as a forward pass.
    pub(crate) fn work(self, shape: &ConvShape) -> usize {
        let for_a_row = by_algorithm!(self, |precision| shape.weight_len() / precision.packing(), |M, precision| {
            positions(M) * shape.inputs * shape.outputs / precision.packing()
                + TRANSFORM_WORK * (shape.inputs + shape.outputs)
        });
        self.rows(shape).saturating_mul(for_a_row) / simd::lanes()
    }

    /// Rearranges weights for [`Self::forward`]. The result serves for any batch and image size.
    pub fn pack(self, shape: &ConvShape, weights: &[f32]) -> Buffer {
        assert_weights(shape, weights);
        by_algorithm!(self, |precision| direct::pack(shape, weights, precision), |M, precision| winograd::pack::<M>(
            shape, weights, precision
        ))
    }

    /// The same for the input's gradient.
    pub fn pack_reversed(self, shape: &ConvShape, weights: &[f32]) -> Buffer {
        assert_weights(shape, weights);
        by_algorithm!(self, |precision| direct::pack_reversed(shape, weights, precision), |M, precision| {
            winograd::pack_reversed::<M>(shape, weights, precision)
        })
    }

    pub fn forward(self, shape: &ConvShape, input: &[f32], packed_weights: &[f32]) -> Buffer {
        self.forward_with(shape, input, packed_weights, Epilogue::default())
    }

    /// Only Winograd's algorithm takes an epilogue, since scoring has its own direct product.
    pub(crate) fn forward_with(self, shape: &ConvShape, input: &[f32], packed: &[f32], epilogue: Epilogue) -> Buffer {
        assert_input(shape, input);
        let mut output = Buffer::new(shape.output_len());
        self.forward_into(shape, input, packed, epilogue, &mut output);
        output
    }

    pub(crate) fn forward_into(
        self,
        shape: &ConvShape,
        input: &[f32],
        packed: &[f32],
        epilogue: Epilogue,
        output: &mut [f32],
    ) {
        assert_input(shape, input);
        assert_eq!(output.len(), shape.output_len(), "the output has the wrong length");
        by_algorithm!(
            self,
            |precision| {
                assert!(epilogue == Epilogue::default(), "the direct product has no epilogue");
                direct::forward(shape, input, packed, precision, output)
            },
            |M, precision| winograd::forward::<M>(shape, input, packed, precision, epilogue, output)
        )
    }

    /// Returns the gradient of the weights.
    pub fn backward(self, pass: BackwardPass) -> Buffer {
        pass.assert_valid();
        by_algorithm!(self, |precision| direct::backward(pass, precision), |M, precision| winograd::backward::<M>(
            pass, precision
        ))
    }
}

/// Large tiles have costlier transforms, and more weights for each thread to read and to sum. Narrow layers and small
/// batches lose by them, and the widest layers would need gigabytes.
fn takes_large_tiles(shape: &ConvShape) -> bool {
    // The pool's size, since a task that keeps to its own thread must choose as its caller did.
    let tiles_per_thread = Algorithm::Winograd8.rows(shape) / rayon::current_num_threads();
    (32 * 64..=512 * 512).contains(&(shape.inputs * shape.outputs)) && tiles_per_thread >= 240
}

fn worthwhile(shape: &ConvShape, precision: Precision) -> Precision {
    if shape.inputs.min(shape.outputs) / shape.groups < FEWEST_BF16_CHANNELS { Precision::F32 } else { precision }
}

fn assert_weights(shape: &ConvShape, weights: &[f32]) {
    shape.assert_valid();
    assert_eq!(weights.len(), shape.weight_len(), "the weights have the wrong length");
}

fn assert_input(shape: &ConvShape, input: &[f32]) {
    shape.assert_valid();
    assert_eq!(input.len(), shape.input_len(), "the input has the wrong length");
}

/// The weights' gradient over several backward passes on one thread, in whatever form the algorithm adds it up.
pub struct WeightSums {
    algorithm: Algorithm,
    weight_dims: [usize; 4],
    sums: Buffer,
    mode: WriteMode,
}

impl WeightSums {
    pub fn new(algorithm: Algorithm, shape: &ConvShape) -> Self {
        let len = by_algorithm!(algorithm, |_| shape.weight_len(), |M, _| winograd::sums_len::<M>(
            shape.inputs,
            shape.outputs
        ));
        Self { algorithm, weight_dims: shape.weight_dims(), sums: Buffer::new(len), mode: WriteMode::Replace }
    }

    pub fn add(&mut self, pass: BackwardPass) {
        pass.assert_valid();
        assert_eq!(pass.shape.weight_dims(), self.weight_dims, "the weights have the wrong shape");
        let mode = std::mem::replace(&mut self.mode, WriteMode::Add);
        let sums = &mut self.sums;
        by_algorithm!(self.algorithm, |precision| direct::backward_into(pass, precision, sums, mode), |M, precision| {
            winograd::backward_into::<M>(pass, precision, sums, mode)
        })
    }

    /// Panics unless a pass has been added.
    pub fn into_gradient(self) -> Buffer {
        assert_eq!(self.mode, WriteMode::Add, "there are no sums");
        let [height, width, inputs, outputs] = self.weight_dims;
        by_algorithm!(self.algorithm, |_| self.sums, |M, _| {
            let mut gradient = Buffer::new(height * width * inputs * outputs);
            winograd::sums_to_taps::<M>(&self.sums, MatrixMut::dense(&mut gradient, height * width, inputs * outputs));
            gradient
        })
    }
}
