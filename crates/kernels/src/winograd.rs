//! 3×3 convolution by Winograd's algorithm, in tiles of `M`×`M` output pixels.
//!
//! A block of tiles is transformed into one matrix for each of a tile's `(M + 2)²` positions,
//! multiplied, and transformed back before it leaves the cache. Those matrices are called planes.

use std::ops::Range;

use crate::bf16::{self, Precision};
use crate::buffer::Buffer;
use crate::epilogue::{Destination, Epilogue};
use crate::gemm::{self, ROW_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks, even_block};
use crate::planes::{PairedChannels, PairedTiles, PlaneLayout, Unrounded, row_len};
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, Window, len_of};
use crate::simd;
use crate::tasks::{BackwardPass, sum_parts};
use crate::tiles::{Grid, MAX_CHANNELS, positions, transform_planes};
use crate::transforms::{Input, OutputGradient, Reversed, Weights, WeightsGradient};

/// The most tiles that a backward pass transforms at once.
const BACKWARD_TILES: usize = 4 * ROW_MULTIPLE;
/// Weights for one pair of channels.
const TAPS: usize = 9;

pub const WINDOW: Window = Window { size: 3, stride: 1, padding: [(1, 1); 2] };

pub fn applies(shape: &ConvShape) -> bool {
    shape.window == WINDOW
        && shape.groups == 1
        && shape.inputs.max(shape.outputs) <= MAX_CHANNELS
        && shape.inputs.is_multiple_of(16)
        && shape.outputs.is_multiple_of(16)
}

pub fn assert_applies(shape: &ConvShape) {
    assert!(applies(shape), "Winograd's algorithm does not apply to {shape:?}");
}

/// Whether the weights stay in cache from one block of tiles to the next.
fn has_small_weights(shape: &ConvShape) -> bool {
    shape.inputs * shape.outputs <= 64 * 64
}

/// Weights as `[position, panel, input, width]`. In bf16, two inputs share a row, as in [`PairedChannels`].
pub fn pack<const M: usize>(shape: &ConvShape, weights: &[f32], precision: Precision) -> Buffer {
    const ROWS_PER_TASK: usize = 64;
    assert_applies(shape);
    let ConvShape { inputs, outputs, .. } = *shape;
    let panels = Panels::new(outputs);
    let width = panels.width();
    let (depth, lanes) = (row_len(inputs, precision), simd::lanes());
    let plane = staggered(depth * outputs);
    let mut packed = Buffer::new(positions(M) * plane);
    let shared = SharedMatrix::new(&mut packed, plane);
    let taps = |input, panel| Matrix::new(&weights[input * outputs + panel * width..], TAPS, width, inputs * outputs);
    parallel::for_each(depth.div_ceil(ROWS_PER_TASK), &|task| {
        with_scratch(2 * positions(M) * width, |unrounded| {
            for panel in 0..panels.count() {
                for row in block(task, ROWS_PER_TASK, depth) {
                    let start = (panel * depth + row) * width;
                    // SAFETY: each panel and row has its own columns, and two tasks have different rows.
                    let to = unsafe { shared.block(0..positions(M), start..start + width) };
                    if precision == Precision::F32 {
                        transform_planes::<Weights<M>>(taps(row, panel), to);
                        continue;
                    }
                    let first = row + row / lanes * lanes;
                    if first + lanes >= inputs {
                        unrounded.fill(0.0);
                    }
                    for (half, input) in (first..inputs).step_by(lanes).take(2).enumerate() {
                        let every_other_row =
                            MatrixMut::new(&mut unrounded[half * width..], positions(M), width, 2 * width);
                        transform_planes::<Weights<M>>(taps(input, panel), every_other_row);
                    }
                    bf16::pair_rows(Matrix::dense(unrounded, 2 * positions(M), width), to);
                }
            }
        });
    });
    packed
}

/// The same for the convolution that gives the input's gradient: turned by 180°, with inputs and outputs exchanged.
pub fn pack_reversed<const M: usize>(shape: &ConvShape, weights: &[f32], precision: Precision) -> Buffer {
    assert_applies(shape);
    let tap_len = shape.inputs * shape.outputs;
    let mut mirrored = Buffer::new(weights.len());
    parallel::for_each_chunk(&mut mirrored, tap_len, |tap, target| {
        let opposite_tap = &weights[weights.len() - (tap + 1) * tap_len..];
        Matrix::dense(opposite_tap, shape.inputs, shape.outputs).transpose_into(target, shape.inputs);
    });
    pack::<M>(&ConvShape { inputs: shape.outputs, outputs: shape.inputs, ..*shape }, &mirrored, precision)
}

/// The floats from one position's `[depth, columns]` packed weights to the next. Panics unless `packed` has them all.
fn weight_plane<const M: usize>(packed: &[f32], size: [usize; 2]) -> usize {
    let plane = staggered(len_of(size));
    assert_eq!(packed.len(), positions(M) * plane, "the packed weights have the wrong length");
    plane
}

pub fn forward<const M: usize>(
    shape: &ConvShape,
    input: &[f32],
    packed: &[f32],
    precision: Precision,
    epilogue: Epilogue,
    output: &mut [f32],
) {
    assert_applies(shape);
    let ConvShape { inputs, outputs, .. } = *shape;
    let depth = row_len(inputs, precision);
    let weight_plane = weight_plane::<M>(packed, [depth, outputs]);
    let grid = Grid::<M>::new(shape);
    let input = Matrix::dense(input, grid.pixels(), inputs);
    let output = Destination::new(SharedMatrix::new(output, outputs), epilogue, WriteMode::Replace);
    let panels = Panels::new(outputs);
    // Few enough tiles to stay in cache, but enough to be worth reading weights that do not.
    let wanted_tiles = if has_small_weights(shape) { ROW_MULTIPLE } else { 3 * ROW_MULTIPLE };
    let block_tiles = even_block(grid.tiles(), wanted_tiles, panels.tile_rows());
    // Several blocks to a task where one would be too little work to hand to a thread.
    let task_tiles = block_tiles * (2048 / (inputs * outputs)).max(1);
    let tile_runs = grid.tiles().div_ceil(task_tiles);
    let column_runs = panels.split_for_threads(tile_runs);
    parallel::for_each(tile_runs * column_runs.len(), &|task| {
        let columns = &column_runs[task % column_runs.len()];
        let own_panels = panels.only(columns);
        let input_layout = PlaneLayout::new(block_tiles, depth);
        let output_layout = PlaneLayout::new(block_tiles, columns.len());
        let headroom = output_layout.headroom_before(input_layout, positions(M));
        with_scratch(headroom + positions(M) * input_layout.plane, |scratch| {
            for tiles in blocks(block(task / column_runs.len(), task_tiles, grid.tiles()), block_tiles) {
                let planes = &mut scratch[headroom..];
                match precision {
                    Precision::F32 => grid.transform::<Input<M>>(input, tiles.clone(), Unrounded(planes, input_layout)),
                    Precision::Bf16 => {
                        grid.transform::<Input<M>>(input, tiles.clone(), PairedChannels(planes, input_layout))
                    }
                }
                for position in 0..positions(M) {
                    let (used, unused) = scratch.split_at_mut(headroom + position * input_layout.plane);
                    gemm::multiply(
                        input_layout.matrix(unused, 0, [tiles.len(), depth]),
                        PanelMatrix::packed(
                            &packed[position * weight_plane + columns.start * depth..],
                            depth,
                            own_panels,
                        ),
                        output_layout.matrix_mut(used, position, [tiles.len(), columns.len()]),
                        WriteMode::Replace,
                        precision,
                    );
                }
                // SAFETY: two tasks have different tiles or different columns.
                unsafe { grid.write_output(scratch, output_layout, tiles, columns.clone(), &output) }
            }
        });
    });
}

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

    /// The pass over some tiles and some whole panels of the inputs. `sums` gets one position's `[input, output]`
    /// matrix in each plane.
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
        with_scratch(positions(M) * (layouts.input.plane + layouts.gradient.plane), |scratch| {
            let (input_planes, gradient_planes) = scratch.split_at_mut(positions(M) * layouts.input.plane);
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
                let rows = precision.packed(tiles.len());
                for position in 0..positions(M) {
                    let gradient = layouts.gradient.matrix(gradient_planes, position, [tiles.len(), depth]);
                    let by_tiles = layouts.gradient_by_tiles.map_or(gradient, |(offset, layout)| {
                        layout.matrix(&input_planes[offset..], position, [rows, outputs])
                    });
                    let input = layouts.input.matrix(input_planes, position, [rows, inputs.len()]);
                    let sums = MatrixMut::dense(&mut sums[position * sums_plane..], inputs.len(), outputs);
                    gemm::multiply_transposed(
                        input,
                        PanelMatrix::unpacked(by_tiles, output_panels),
                        sums,
                        mode,
                        precision,
                    );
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

/// The floats that hold the weights' gradient in Winograd's domain.
pub fn sums_len<const M: usize>(inputs: usize, outputs: usize) -> usize {
    len_of([positions(M), staggered(len_of([inputs, outputs]))])
}

/// The whole pass on this thread, with the weights' gradient left in Winograd's domain.
pub fn backward_into<const M: usize>(pass: BackwardPass, precision: Precision, sums: &mut [f32], mode: WriteMode) {
    let backward = Backward::<M>::new(pass, precision);
    // SAFETY: there is no other task.
    unsafe { backward.run(0..backward.grid.tiles(), 0..backward.shape.inputs, sums, mode) }
}

/// Turns sums into the weights' gradient. `taps` has a row for each tap, with a part of its `[input, output]` matrix.
pub fn sums_to_taps<const M: usize>(sums: &[f32], taps: MatrixMut) {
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
