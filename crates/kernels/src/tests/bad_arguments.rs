//! A wrong length or shape panics. Under `.ci/memcheck` these also show that nothing is touched first.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{POINTWISE, THREE_BY_THREE, conv_shape, plain_unit};
use crate::conv::WeightSums;
use crate::epilogue::Epilogue;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::planes::{PlaneLayout, Unrounded};
use crate::pool::{MaxPool, global_pool};
use crate::tiles::{Grid, MAX_CHANNELS, transform_planes};
use crate::transforms::{Input, Weights};
use crate::{
    Algorithm, BackwardPass, Buffer, ConvShape, GlobalPool, InputGradient, LARGE_OUTPUT, Parameters, Precision,
    SgdStep, Tape, Window, gemm, scratch, sgd_update,
};

const DIRECT: [Algorithm; 2] = [Algorithm::Direct(Precision::F32), Algorithm::Direct(Precision::Bf16)];
const WINOGRAD: [Algorithm; 6] = [
    Algorithm::Winograd2(Precision::F32),
    Algorithm::Winograd3(Precision::F32),
    Algorithm::Winograd4(Precision::F32),
    Algorithm::Winograd4(Precision::Bf16),
    Algorithm::Winograd6,
    Algorithm::Winograd8,
];
/// Times an even number, this wraps around to zero.
const HALF_RANGE: usize = usize::MAX / 2 + 1;

#[track_caller]
fn assert_panics<T>(expected: &str, work: impl FnOnce() -> T) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("no panic about {expected:?}") };
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    assert!(message.is_some_and(|message| message.contains(expected)), "{message:?} does not say {expected:?}");
}

/// `work` must take a slice of `len`, and refuse any other.
#[track_caller]
fn assert_needs_len<T>(len: usize, work: impl Fn(&[f32]) -> T) {
    work(&zeros(len));
    for wrong in [0, len - 1, len + 1] {
        assert_panics("wrong length", || work(&zeros(wrong)));
    }
}

fn zeros(len: usize) -> Vec<f32> {
    vec![0.0; len]
}

fn small_shape() -> ConvShape {
    conv_shape([2, 3, 2, 16], 16, THREE_BY_THREE)
}

/// The tensors are the input, the output's gradient, the reversed weights and the input's earlier gradient.
fn backward(algorithm: Algorithm, shape: &ConvShape, tensors: [&[f32]; 4]) -> Buffer {
    let [input, gradient, weights, earlier] = tensors;
    let values = &mut earlier.to_vec();
    let input_gradient = Some(InputGradient { weights, values, mode: WriteMode::Add });
    algorithm.backward(BackwardPass { shape, input, gradient, input_gradient })
}

#[test]
fn a_convolution_refuses_wrong_lengths() {
    let shape = &small_shape();
    let input = &zeros(shape.input_len());
    let weights = &zeros(shape.weight_len());
    let gradient = &zeros(shape.output_len());
    let plain = Epilogue::default();
    for algorithm in DIRECT.into_iter().chain(WINOGRAD) {
        let packed = &algorithm.pack(shape, weights);
        assert_needs_len(weights.len(), |weights| algorithm.pack(shape, weights));
        assert_needs_len(weights.len(), |weights| algorithm.pack_reversed(shape, weights));
        assert_needs_len(input.len(), |input| algorithm.forward(shape, input, packed));
        assert_needs_len(packed.len(), |packed| algorithm.forward(shape, input, packed));
        assert_needs_len(gradient.len(), |output| {
            algorithm.forward_into(shape, input, packed, plain, &mut output.to_vec())
        });
        let good: [&[f32]; 4] = [input, gradient, &algorithm.pack_reversed(shape, weights), input];
        for index in 0..good.len() {
            assert_needs_len(good[index].len(), |tensor| {
                let mut tensors = good;
                tensors[index] = tensor;
                backward(algorithm, shape, tensors)
            });
        }
        assert_panics("wrong shape", || {
            let mut sums = WeightSums::new(algorithm, &ConvShape { outputs: 32, ..*shape });
            sums.add(BackwardPass { shape, input, gradient, input_gradient: None });
        });
    }
    for algorithm in WINOGRAD {
        let packed = &algorithm.pack(shape, weights);
        let finish = |epilogue: Epilogue| algorithm.forward_with(shape, input, packed, epilogue);
        assert_needs_len(shape.outputs, |bias| finish(Epilogue { bias: Some(bias), ..plain }));
        assert_needs_len(gradient.len(), |residual| finish(Epilogue { residual: Some(residual), ..plain }));
    }
}

#[test]
fn a_convolution_refuses_impossible_shapes() {
    let good = small_shape();
    let with_window = |window| ConvShape { window, ..good };
    let cases = [
        ("groups", ConvShape { groups: 0, ..good }),
        ("groups", ConvShape { groups: 3, ..good }),
        ("groups", ConvShape { groups: 2, outputs: 17, ..good }),
        ("empty", ConvShape { batch: 0, ..good }),
        ("empty", ConvShape { outputs: 0, ..good }),
        ("no stride", with_window(Window { stride: 0, ..THREE_BY_THREE })),
        ("no size", with_window(Window { size: 0, ..THREE_BY_THREE })),
        ("does not fit", with_window(Window { size: 5, ..THREE_BY_THREE })),
        ("does not fit", with_window(Window { padding: [(HALF_RANGE + 1, HALF_RANGE + 1); 2], ..THREE_BY_THREE })),
        // Its lengths would wrap around to those of the good shape.
        ("wrong length", ConvShape { batch: HALF_RANGE + good.batch, ..good }),
    ];
    let input = zeros(good.input_len());
    let weights = zeros(good.weight_len());
    let gradient = zeros(good.output_len());
    for algorithm in DIRECT.into_iter().chain(WINOGRAD) {
        let packed = algorithm.pack(&good, &weights);
        for (message, shape) in &cases {
            assert_panics(message, || algorithm.forward(shape, &input, &packed));
            assert_panics(message, || backward(algorithm, shape, [&input, &gradient, &packed, &input]));
        }
    }
}

#[test]
fn an_output_too_large_to_count_is_refused() {
    let window = Window { padding: [(0, u32::MAX as usize); 2], ..POINTWISE };
    let shape = conv_shape([1, 1, 1, 1], 1, window);
    let packed = DIRECT[0].pack(&shape, &[1.0]);
    assert_panics("too large", || DIRECT[0].forward(&shape, &[1.0], &packed));
    assert_panics("overflow", || scratch::with_scratch(usize::MAX, |_| {}));
}

#[test]
fn winograd_refuses_shapes_that_it_does_not_apply_to() {
    let good = small_shape();
    let shapes = [
        ConvShape { inputs: 8, ..good },
        ConvShape { outputs: 17, ..good },
        ConvShape { groups: 2, ..good },
        ConvShape { inputs: MAX_CHANNELS + 16, ..good },
        ConvShape { window: Window { stride: 2, ..THREE_BY_THREE }, ..good },
        ConvShape { window: POINTWISE, ..good },
    ];
    for shape in &shapes {
        let input = zeros(shape.input_len());
        let weights = zeros(shape.weight_len());
        let gradient = zeros(shape.output_len());
        for algorithm in WINOGRAD {
            assert_panics("does not apply", || algorithm.pack(shape, &weights));
            assert_panics("does not apply", || algorithm.forward(shape, &input, &weights));
            assert_panics("does not apply", || algorithm.pack_reversed(shape, &weights));
            assert_panics("does not apply", || backward(algorithm, shape, [&input, &gradient, &weights, &input]));
        }
    }
}

#[test]
fn pooling_and_sgd_refuse_wrong_lengths() {
    let dims = [2, 3, 3, 4];
    let select = |window, input: &[f32], values: &[f32]| {
        MaxPool { input: dims, window }.select(input, None, &mut values.to_vec(), &mut [0; 72])
    };
    assert_needs_len(72, |input| select(THREE_BY_THREE, input, &zeros(72)));
    assert_needs_len(72, |values| select(THREE_BY_THREE, &zeros(72), values));
    assert_panics("does not fit", || select(Window { size: 4, ..POINTWISE }, &zeros(72), &[]));
    assert_needs_len(72, |input| global_pool(GlobalPool::Max, input, dims));
    assert_panics("wrong length", || global_pool(GlobalPool::Average, &zeros(72), [HALF_RANGE + 2, 3, 3, 4]));
    let step = SgdStep { rate: 0.1, momentum: 0.9, nesterov: false, weight_decay: 0.0, relative_to_filters: None };
    assert_needs_len(9, |velocity| sgd_update(&mut zeros(9), &mut velocity.to_vec(), &zeros(9), step));
    assert_needs_len(9, |gradient| sgd_update(&mut zeros(9), &mut zeros(9), gradient, step));
}

#[test]
fn the_tape_refuses_wrong_lengths_and_shapes() {
    let dims = [2, 3, 1, 4];
    let conv = conv_shape(dims, 5, POINTWISE);
    let good = Parameters::<&[f32]> { kernel: &[0.0; 20], gamma: &[0.0; 5], beta: &[0.0; 5] };
    let step = |images: &[f32], dims, parameters: Parameters<&[f32]>, gradient: &[f32]| {
        let (mut tape, images) = Tape::new(images, dims, LARGE_OUTPUT);
        let last = tape.forward(plain_unit(conv, parameters), images, None).activation;
        tape.backward(last, GlobalPool::Average, gradient).count()
    };
    let images = &zeros(24);
    let gradient = &zeros(10);
    assert_needs_len(24, |images| step(images, dims, good, gradient));
    assert_needs_len(20, |kernel| step(images, dims, Parameters { kernel, ..good }, gradient));
    assert_needs_len(5, |gamma| step(images, dims, Parameters { gamma, ..good }, gradient));
    assert_needs_len(5, |beta| step(images, dims, Parameters { beta, ..good }, gradient));
    assert_needs_len(10, |gradient| step(images, dims, good, gradient));
    assert_panics("input has the wrong shape", || step(images, [2, 1, 3, 4], good, gradient));
    assert_panics("residual has the wrong shape", || {
        let (mut tape, images) = Tape::new(images, dims, LARGE_OUTPUT);
        tape.forward(plain_unit(conv, good), images, Some(images));
    });
}

#[test]
fn views_stay_inside_their_slices() {
    let values = zeros(10);
    Matrix::new(&values, 3, 2, 4);
    assert_panics("does not fit", || Matrix::new(&values, 3, 3, 4));
    assert_panics("does not fit", || Matrix::new(&values, 3, 2, HALF_RANGE));
    assert_panics("overlap", || Matrix::new(&values, 2, 3, 2));
    assert_panics("empty", || Matrix::new(&values, 0, 2, 2));
    assert_panics("outside", || Matrix::new(&values, 2, 2, 4).block(0..2, 1..3));
    assert_panics("does not fit", || MatrixMut::dense(&mut zeros(10), 3, 4).rows());
    assert_panics("outside", || MatrixMut::dense(&mut zeros(10), 2, 4).row_mut(2).len());
    assert_panics("do not fit", || PanelMatrix::packed(&zeros(255), 2, Panels::new(128)).depth());
    assert_panics("do not fit", || PanelMatrix::unpacked(Matrix::dense(&zeros(255), 2, 127), Panels::new(128)).depth());
    assert_panics("whole panels", || Panels::new(128).only(&(1..128)));

    let mut output = zeros(10);
    let shared = SharedMatrix::new(&mut output, 5);
    // SAFETY: nothing else uses the matrix.
    assert_panics("outside", || unsafe { shared.block(1..3, 0..5) });
    // SAFETY: likewise.
    assert_panics("outside", || unsafe { shared.block(0..2, 3..6) });
}

#[test]
fn products_and_transforms_refuse_sizes_that_disagree() {
    let values = zeros(4096);
    let matrix = |rows, columns| Matrix::dense(&values, rows, columns);
    let packed = PanelMatrix::packed(&values, 4, Panels::new(128));
    let unpacked = PanelMatrix::unpacked(matrix(4, 128), Panels::new(128));
    let multiply = |left, right, columns| {
        gemm::multiply(left, right, MatrixMut::dense(&mut zeros(4096), 3, columns), WriteMode::Replace, Precision::F32)
    };
    multiply(matrix(3, 4), packed, 128);
    assert_panics("left matrix", || multiply(matrix(2, 4), packed, 128));
    assert_panics("left matrix", || multiply(matrix(3, 3), packed, 128));
    assert_panics("right matrix", || multiply(matrix(3, 4), packed, 64));
    assert_panics("not packed", || multiply(matrix(3, 4), unpacked, 128));
    assert_panics("left matrix", || {
        let without_padding = matrix(4, 3);
        gemm::multiply_transposed(
            without_padding,
            packed,
            MatrixMut::dense(&mut zeros(384), 3, 128),
            WriteMode::Add,
            Precision::F32,
        )
    });

    // Twelve pixels in four tiles, each with sixteen positions.
    let grid = Grid::<2>::new(&small_shape());
    let transform = |source, tiles, len| {
        grid.transform::<Input<2>>(source, tiles, Unrounded(&mut zeros(len), PlaneLayout { plane: 64, row: 16 }))
    };
    transform(matrix(12, 16), 0..4, 1024);
    assert_panics("outside", || transform(matrix(11, 16), 0..4, 1024));
    assert_panics("outside", || transform(matrix(12, 16), 1..5, 1024));
    assert_panics("does not fit", || transform(matrix(12, 16), 0..4, 1023));
    assert_panics("wrong size", || {
        transform_planes::<Weights<2>>(matrix(8, 16), MatrixMut::dense(&mut zeros(256), 16, 16))
    });
    assert_panics("differ", || {
        transform_planes::<Weights<2>>(matrix(9, 32), MatrixMut::dense(&mut zeros(256), 16, 16))
    });
}
