//! The gradients of the input and of the weights.

use std::ops::Range;

use super::tap_sums;
use super::weights::{TAPS, assert_applies, weight_plane};
use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::epilogue::{Destination, Epilogue};
use crate::gemm::{self, ROW_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks};
use crate::planes::{PairedChannels, PairedTiles, PlaneLayout, Unrounded, row_len};
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, len_of};
use crate::tasks::{BackwardPass, sum_parts};
use crate::tiles::{Grid, positions, transform_planes};
use crate::transforms::{Input, OutputGradient, Reversed, WeightsGradient};

/// The most tiles that a backward pass transforms at once.
const BACKWARD_TILES: usize = 4 * ROW_MULTIPLE;

/// The planes of a backward pass.
struct BackwardLayouts {
    /// Of the input, and then of its gradient.
    input: PlaneLayout,
    /// Of the output's gradient, for the sum over channels.
    gradient: PlaneLayout,
    /// In bf16 the sum over tiles needs other pairs. They lie at this offset in the input's planes, after its own.
    gradient_by_tiles: Option<(usize, PlaneLayout)>,
}

impl BackwardLayouts {
    fn new(tiles: usize, [inputs, outputs]: [usize; 2], precision: Precision) -> Self {
        let mut input = PlaneLayout::new(tiles, inputs);
        let gradient_by_tiles = (precision == Precision::Bf16).then(|| {
            let (offset, own) = (tiles.div_ceil(2) * input.row, PlaneLayout::new(tiles.div_ceil(2), outputs));
            input.plane = input.plane.max(staggered(offset + own.plane));
            (offset, PlaneLayout { plane: input.plane, ..own })
        });
        Self { input, gradient: PlaneLayout::new(tiles, row_len(outputs, precision)), gradient_by_tiles }
    }

    /// One position's input and gradient, for the sum over tiles.
    #[inline(always)]
    fn by_tiles<'a>(
        &self,
        [of_input, of_gradient]: [&'a [f32]; 2],
        position: usize,
        [rows, inputs, outputs]: [usize; 3],
    ) -> [Matrix<'a>; 2] {
        let gradient = match self.gradient_by_tiles {
            Some((offset, layout)) => layout.matrix(&of_input[offset..], position, [rows, outputs]),
            None => self.gradient.matrix(of_gradient, position, [rows, outputs]),
        };
        [self.input.matrix(of_input, position, [rows, inputs]), gradient]
    }
}

/// Both gradients are those of a convolution over the output's gradient, so its tiles are transformed once for the two.
struct Backward<'a, const M: usize> {
    shape: &'a ConvShape,
    precision: Precision,
    grid: Grid<M>,
    input: Matrix<'a>,
    gradient: Matrix<'a>,
    /// The reversed weights, and where the input's gradient goes.
    input_gradient: Option<(&'a [f32], Destination<'a>)>,
}

impl<'a, const M: usize> Backward<'a, M> {
    fn new(pass: BackwardPass<'a>, precision: Precision) -> Self {
        let shape = pass.shape;
        assert_applies(shape);
        let grid = Grid::new(shape);
        let input_gradient = pass.input_gradient.map(|wanted| {
            let matrix = SharedMatrix::new(wanted.values, shape.inputs);
            (wanted.weights, Destination::new(matrix, Epilogue::default(), wanted.mode))
        });
        Self {
            shape,
            precision,
            grid,
            input: Matrix::dense(pass.input, grid.pixels(), shape.inputs),
            gradient: Matrix::dense(pass.gradient, grid.pixels(), shape.outputs),
            input_gradient,
        }
    }

    /// The pass over some tiles and some whole panels of the inputs. `sums` is as [`sums_len`] says.
    ///
    /// # Safety
    /// No other task has these inputs of these tiles.
    unsafe fn run(&self, tiles: Range<usize>, inputs: Range<usize>, sums: &mut [f32], mut mode: WriteMode) {
        let Self { shape, precision, grid, gradient, .. } = *self;
        let outputs = shape.outputs;
        let input = self.input.block(0..grid.pixels(), inputs.clone());
        let input_panels = Panels::new(shape.inputs).only(&inputs);
        let output_panels = Panels::new(outputs);
        let block_tiles = tiles.len().div_ceil(tiles.len().div_ceil(BACKWARD_TILES)).next_multiple_of(2);
        let layouts = BackwardLayouts::new(block_tiles, [inputs.len(), outputs], precision);
        let (sums_plane, depth) = (staggered(inputs.len() * outputs), row_len(outputs, precision));
        let weights =
            self.input_gradient.as_ref().map(|&(packed, _)| (packed, weight_plane::<M>(packed, [depth, shape.inputs])));
        let sums_taps = tap_sums::pays(inputs.len() * outputs);
        let for_taps = if sums_taps { tap_sums::scratch_len::<M>(output_panels) } else { 0 };
        with_scratch(for_taps + positions(M) * (layouts.input.plane + layouts.gradient.plane), |scratch| {
            let (for_taps, planes) = scratch.split_at_mut(for_taps);
            let (input_planes, gradient_planes) = planes.split_at_mut(positions(M) * layouts.input.plane);
            for tiles in blocks(tiles, block_tiles) {
                if let Some((offset, layout)) = layouts.gradient_by_tiles {
                    grid.transform::<OutputGradient<M>>(input, tiles.clone(), PairedTiles(input_planes, layouts.input));
                    let both = (
                        PairedTiles(&mut input_planes[offset..], layout),
                        PairedChannels(gradient_planes, layouts.gradient),
                    );
                    grid.transform::<Input<M>>(gradient, tiles.clone(), both);
                } else {
                    grid.transform::<OutputGradient<M>>(input, tiles.clone(), Unrounded(input_planes, layouts.input));
                    grid.transform::<Input<M>>(gradient, tiles.clone(), Unrounded(gradient_planes, layouts.gradient));
                }
                let size = [precision.packed(tiles.len()), inputs.len(), outputs];
                if sums_taps {
                    let operands = |position| layouts.by_tiles([input_planes, gradient_planes], position, size);
                    tap_sums::add::<M>(operands, sums, mode, precision, for_taps);
                }
                for position in 0..positions(M) {
                    if !sums_taps {
                        let [input, gradient] = layouts.by_tiles([input_planes, gradient_planes], position, size);
                        let sums = MatrixMut::dense(&mut sums[position * sums_plane..], inputs.len(), outputs);
                        gemm::multiply_transposed(
                            input,
                            PanelMatrix::unpacked(gradient, output_panels),
                            sums,
                            mode,
                            precision,
                        );
                    }
                    let gradient = layouts.gradient.matrix(gradient_planes, position, [tiles.len(), depth]);
                    if let Some((packed, plane)) = weights {
                        let weights = PanelMatrix::packed(
                            &packed[position * plane + inputs.start * depth..],
                            depth,
                            input_panels,
                        );
                        // The input's gradient takes the input's place, which is in cache.
                        let products = layouts.input.matrix_mut(input_planes, position, [tiles.len(), inputs.len()]);
                        gemm::multiply(gradient, weights, products, WriteMode::Replace, precision);
                    }
                }
                if let Some((_, target)) = &self.input_gradient {
                    // SAFETY: the caller's promise.
                    unsafe { grid.write_output(input_planes, layouts.input, tiles, inputs.clone(), target) }
                }
                mode = WriteMode::Add;
            }
        });
    }
}

/// The floats that hold the weights' gradient: an `[input, output]` matrix for each position, or in a wide layer for each tap.
pub fn sums_len<const M: usize>(inputs: usize, outputs: usize) -> usize {
    let pairs = len_of([inputs, outputs]);
    if tap_sums::pays(pairs) { len_of([TAPS, pairs]) } else { len_of([positions(M), staggered(pairs)]) }
}

/// The whole pass on this thread, with the weights' gradient left as sums.
pub fn backward_into<const M: usize>(pass: BackwardPass, precision: Precision, sums: &mut [f32], mode: WriteMode) {
    let backward = Backward::<M>::new(pass, precision);
    // SAFETY: there is no other task.
    unsafe { backward.run(0..backward.grid.tiles(), 0..backward.shape.inputs, sums, mode) }
}

/// Turns sums into the weights' gradient. `taps` has a row for each tap, with a part of its `[input, output]` matrix.
pub fn sums_to_taps<const M: usize>(sums: &[f32], mut taps: MatrixMut) {
    if tap_sums::pays(taps.columns()) {
        return taps.write(Matrix::dense(sums, TAPS, taps.columns()), WriteMode::Replace);
    }
    let sums = Matrix::new(sums, positions(M), taps.columns(), staggered(taps.columns()));
    transform_planes::<Reversed<WeightsGradient<M>>>(sums, taps);
}

/// The whole pass on all threads. Returns the weights' gradient.
pub fn backward<const M: usize>(pass: BackwardPass, precision: Precision) -> Buffer {
    /// Inputs for one task. Each transforms the output's gradient again, so they must not be few.
    const RUN_LEN: usize = 128;
    let backward = Backward::<M>::new(pass, precision);
    let ConvShape { inputs, outputs, .. } = *backward.shape;
    let tiles = backward.grid.tiles();
    let runs: Vec<_> = blocks(0..inputs, RUN_LEN).collect();
    let part_tiles = tiles.div_ceil(parallel::threads().div_ceil(runs.len()).min(tiles.div_ceil(ROW_MULTIPLE)));
    let part_count = tiles.div_ceil(part_tiles);
    // Each part of the batch gets a whole gradient of its own.
    let mut parts = Buffer::new(len_of([part_count, TAPS, inputs * outputs]));
    let shared = SharedMatrix::new(&mut parts, inputs * outputs);
    parallel::for_each(part_count * runs.len(), &|task| {
        let part = task / runs.len();
        let run = runs[task % runs.len()].clone();
        let mut sums = Buffer::new(sums_len::<M>(run.len(), outputs));
        // SAFETY: two tasks have different parts or different inputs.
        unsafe {
            backward.run(block(part, part_tiles, tiles), run.clone(), &mut sums, WriteMode::Replace);
            let taps = shared.block(part * TAPS..(part + 1) * TAPS, run.start * outputs..run.end * outputs);
            sums_to_taps::<M>(&sums, taps);
        }
    });
    sum_parts(parts, TAPS * inputs * outputs)
}
