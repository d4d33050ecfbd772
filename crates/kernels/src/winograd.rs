//! 3×3 convolution by Winograd's algorithm, in tiles of `M`×`M` output pixels.
//!
//! A block of tiles is transformed into one matrix for each of a tile's `(M + 2)²` positions,
//! multiplied, and transformed back before it leaves the cache. Those matrices are called planes.

use std::ops::Range;

use crate::buffer::Buffer;
use crate::gemm::{self, ROW_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks, even_block};
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, Window, len_of};
use crate::tasks::{ForwardPass, WeightBlock, batch_parts, sum_parts};
use crate::tiles::{Grid, MAX_CHANNELS, positions, transform_planes};
use crate::transforms::{Input, OutputGradient, Weights, WeightsGradient};

/// Weights for one pair of channels.
const TAPS: usize = 9;

pub fn applies(shape: &ConvShape) -> bool {
    shape.window == Window { size: 3, stride: 1, padding: [(1, 1); 2] }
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

/// Weights as `[position, panel, input, width]`.
pub fn pack<const M: usize>(shape: &ConvShape, weights: &[f32]) -> Buffer {
    const INPUTS_PER_TASK: usize = 64;
    assert_applies(shape);
    let ConvShape { inputs, outputs, .. } = *shape;
    let panels = Panels::new(outputs);
    let plane = staggered(inputs * outputs);
    let mut packed = Buffer::new(positions(M) * plane);
    let shared = SharedMatrix::new(&mut packed, plane);
    parallel::for_each(inputs.div_ceil(INPUTS_PER_TASK), &|task| {
        let width = panels.width();
        for panel in 0..panels.count() {
            for input in block(task, INPUTS_PER_TASK, inputs) {
                let from = Matrix::new(&weights[input * outputs + panel * width..], TAPS, width, inputs * outputs);
                let start = (panel * inputs + input) * width;
                // SAFETY: each panel and input has its own columns, and two tasks have different inputs.
                let to = unsafe { shared.block(0..positions(M), start..start + width) };
                transform_planes::<Weights<M>>(from, to);
            }
        }
    });
    packed
}

pub fn forward<const M: usize>(pass: &ForwardPass, output: &mut [f32]) -> Vec<f64> {
    assert_applies(pass.shape);
    let ConvShape { inputs, outputs, .. } = *pass.shape;
    let weight_plane = staggered(inputs * outputs);
    assert_eq!(pass.packed_weights.len(), positions(M) * weight_plane, "the packed weights have the wrong length");
    let grid = Grid::<M>::new(pass.shape);
    let input = Matrix::dense(pass.input, grid.pixels(), inputs);
    let panels = Panels::new(outputs);
    // Few enough tiles to stay in cache, but enough to be worth reading weights that do not.
    let wanted_tiles = if has_small_weights(pass.shape) { ROW_MULTIPLE } else { 3 * ROW_MULTIPLE };
    let block_tiles = even_block(grid.tiles(), wanted_tiles, panels.tile_rows());
    // Several blocks to a task where one would be too little work to hand to a thread.
    let task_tiles = block_tiles * (2048 / (inputs * outputs)).max(1);
    let tile_runs = grid.tiles().div_ceil(task_tiles);
    let column_runs = panels.split_for_threads(tile_runs);
    pass.run_tasks(output, tile_runs * column_runs.len(), &|task, mut output| {
        let columns = &column_runs[task % column_runs.len()];
        let own_panels = panels.only(columns);
        let input_plane = staggered(block_tiles * inputs);
        let output_plane = staggered(block_tiles * columns.len());
        with_scratch(positions(M) * (input_plane + output_plane), |scratch| {
            let (transformed, products) = scratch.split_at_mut(positions(M) * input_plane);
            for tiles in blocks(block(task / column_runs.len(), task_tiles, grid.tiles()), block_tiles) {
                grid.transform::<Input<M>>(input, tiles.clone(), transformed, input_plane);
                let mut prefetchers = [
                    grid.prefetcher(input.start(), inputs, &(tiles.end..tiles.end + block_tiles), 1),
                    grid.prefetcher(output.matrix().start(), outputs, &tiles, 0),
                    grid.prefetcher(output.epilogue().residual(), outputs, &tiles, 0),
                ];
                for position in 0..positions(M) {
                    for prefetcher in &mut prefetchers {
                        prefetcher.fetch_share();
                    }
                    let weights = &pass.packed_weights[position * weight_plane + columns.start * inputs..];
                    gemm::multiply(
                        Matrix::dense(&transformed[position * input_plane..], tiles.len(), inputs),
                        PanelMatrix::packed(weights, inputs, own_panels),
                        MatrixMut::dense(&mut products[position * output_plane..], tiles.len(), columns.len()),
                        WriteMode::Replace,
                    );
                }
                // SAFETY: two tasks have different tiles or different columns.
                unsafe { grid.write_output(products, output_plane, tiles, columns.clone(), &mut output) }
            }
        });
    })
}

pub fn weight_gradient<const M: usize>(shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
    /// Channels a side in one task's block of the weights.
    const BLOCK_SIDE: usize = 128;
    assert_applies(shape);
    let ConvShape { inputs, outputs, .. } = *shape;
    let grid = Grid::<M>::new(shape);
    let input = Matrix::dense(input, grid.pixels(), inputs);
    let gradient = Matrix::dense(gradient, grid.pixels(), outputs);
    let weight_blocks = WeightBlock::all(1, [inputs, outputs], [BLOCK_SIDE; 2]);
    let block_tiles = if has_small_weights(shape) { 32 } else { 64 };
    let part_tiles = grid.tiles().div_ceil(batch_parts(weight_blocks.len(), grid.tiles().div_ceil(2 * block_tiles)));
    let part_count = grid.tiles().div_ceil(part_tiles);
    // Each part of the batch gets a whole gradient of its own.
    let mut parts = Buffer::new(len_of([part_count, TAPS, inputs * outputs]));
    let shared = SharedMatrix::new(&mut parts, inputs * outputs);
    parallel::for_each(part_count * weight_blocks.len(), &|task| {
        let part = task / weight_blocks.len();
        let WeightBlock { rows, columns, .. } = &weight_blocks[task % weight_blocks.len()];
        let input = input.block(0..grid.pixels(), rows.clone());
        let gradient = gradient.block(0..grid.pixels(), columns.clone());
        let tiles = block(part, part_tiles, grid.tiles());
        with_weight_sums(&grid, input, gradient, tiles, block_tiles, |sums| {
            for (index, row) in rows.clone().enumerate() {
                let from = sums.block(0..positions(M), index * columns.len()..(index + 1) * columns.len());
                let start = row * outputs + columns.start;
                // SAFETY: two tasks have different parts, or blocks of the weights that do not overlap.
                let to = unsafe { shared.block(part * TAPS..(part + 1) * TAPS, start..start + columns.len()) };
                transform_planes::<WeightsGradient<M>>(from, to);
            }
        });
    });
    sum_parts(parts, shape.weight_len())
}

/// Sums `inputᵀ · gradient` over some tiles, `block_tiles` at a time, in Winograd's domain.
/// Lends the sums to `use_sums`, with one position's `[input, output]` matrix in each row.
fn with_weight_sums<const M: usize>(
    grid: &Grid<M>,
    input: Matrix,
    gradient: Matrix,
    tiles: Range<usize>,
    block_tiles: usize,
    use_sums: impl FnOnce(Matrix),
) {
    let inputs = input.columns();
    let outputs = gradient.columns();
    let panels = Panels::new(outputs);
    let left_plane = staggered(block_tiles * inputs);
    let right_plane = staggered(block_tiles * outputs);
    let sums_plane = staggered(inputs * outputs);
    with_scratch(positions(M) * (left_plane + right_plane + sums_plane), |scratch| {
        let (left, scratch) = scratch.split_at_mut(positions(M) * left_plane);
        let (right, sums) = scratch.split_at_mut(positions(M) * right_plane);
        let mut mode = WriteMode::Replace;
        for tiles in blocks(tiles, block_tiles) {
            grid.transform::<Input<M>>(input, tiles.clone(), left, left_plane);
            grid.transform::<OutputGradient<M>>(gradient, tiles.clone(), right, right_plane);
            let next = tiles.end..tiles.end + block_tiles;
            let mut prefetchers = [
                grid.prefetcher(input.start(), input.stride(), &next, 1),
                grid.prefetcher(gradient.start(), gradient.stride(), &next, 0),
            ];
            for position in 0..positions(M) {
                for prefetcher in &mut prefetchers {
                    prefetcher.fetch_share();
                }
                gemm::multiply_transposed(
                    Matrix::dense(&left[position * left_plane..], tiles.len(), inputs),
                    PanelMatrix::unpacked(&right[position * right_plane..], tiles.len(), panels),
                    MatrixMut::dense(&mut sums[position * sums_plane..], inputs, outputs),
                    mode,
                );
            }
            mode = WriteMode::Add;
        }
        use_sums(Matrix::new(sums, positions(M), inputs * outputs, sums_plane));
    });
}
