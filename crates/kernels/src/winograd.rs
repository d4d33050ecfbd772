//! 3×3 convolution by Winograd's algorithm, in tiles of `M`×`M` output pixels.
//!
//! A block of tiles is transformed into one matrix for each of a tile's `(M + 2)²` positions,
//! multiplied, and transformed back before it leaves the cache.

use super::buffer::{Buffer, staggered, with_scratch};
use super::conv::{Forward, batch_parts, sum_parts};
use super::finish::Finish;
use super::gemm::{Panels, Product, ROW_MULTIPLE};
use super::parallel::{self, Disjoint, block, blocks, even_block};
use super::simd::Upcoming;
use super::tiles::{Grid, MAX_CHANNELS, positions, transform_run};
use super::transforms::{Input, OutputGradient, Weights, WeightsGradient};
use crate::shape::{ConvShape, Window};

pub fn applies(shape: &ConvShape) -> bool {
    shape.window == Window { size: 3, stride: 1, padding: [(1, 1); 2] }
        && shape.groups == 1
        && shape.inputs.max(shape.outputs) <= MAX_CHANNELS
        && shape.inputs.is_multiple_of(16)
        && shape.outputs.is_multiple_of(16)
}

/// Weights as `[position, panel, input, width]`.
pub fn pack<const M: usize>(shape: &ConvShape, weights: &[f32]) -> Buffer {
    const INPUTS_PER_TASK: usize = 64;
    assert!(applies(shape));
    let (inputs, outputs, panels) = (shape.inputs, shape.outputs, Panels::new(shape.outputs));
    let plane = staggered(inputs * outputs);
    let mut packed = Buffer::new(positions(M) * plane);
    let shared = Disjoint::new(&mut packed);
    parallel::for_each(inputs.div_ceil(INPUTS_PER_TASK), &|task| {
        for panel in 0..panels.count() {
            for input in block(task, INPUTS_PER_TASK, inputs) {
                let from = weights[input * outputs + panel * panels.width..].as_ptr();
                let to = shared.start().wrapping_add((panel * inputs + input) * panels.width);
                // SAFETY: both have a plane for each position, and this task alone has `input`.
                unsafe { transform_run::<Weights<M>>(panels.width, (from, inputs * outputs), (to, plane)) }
            }
        }
    });
    packed
}

/// Tiles transformed at once: few enough to stay in cache, but enough to repay reading weights
/// that do not.
fn block_tiles(inputs: usize, outputs: usize) -> usize {
    if inputs * outputs <= 64 * 64 { ROW_MULTIPLE } else { 3 * ROW_MULTIPLE }
}

pub fn forward<const M: usize>(pass: &Forward, output: &mut [f32]) -> Vec<f64> {
    let ConvShape { inputs, outputs, .. } = *pass.shape;
    assert!(applies(pass.shape));
    let (grid, panels) = (Grid::<M>::new(pass.shape), Panels::new(outputs));
    let row_multiple = panels.tile_rows();
    let size = even_block(grid.count, block_tiles(inputs, outputs), row_multiple);
    // Several blocks to a task where one would be too little work to hand to a thread.
    let task_size = size * (2048 / (inputs * outputs)).max(1);
    let parts = panels.parts(grid.count.div_ceil(task_size));
    pass.run_tasks(output, grid.count.div_ceil(task_size) * parts.len(), &|task, output, finish| {
        let columns = &parts[task % parts.len()];
        let (input_plane, output_plane) = (staggered(size * inputs), staggered(size * columns.len()));
        with_scratch(positions(M) * (input_plane + output_plane), |scratch| {
            let (spread, products) = scratch.split_at_mut(positions(M) * input_plane);
            for tiles in blocks(block(task / parts.len(), task_size, grid.count), size) {
                let part = (tiles.clone(), 0..inputs);
                grid.spread::<Input<M>>((pass.input, inputs), part, (spread, input_plane));
                let mut upcoming = [
                    grid.upcoming(pass.input.as_ptr(), inputs, &(tiles.end..tiles.end + size), 1),
                    grid.upcoming(output, outputs, &tiles, 0),
                    grid.upcoming(finish.residual, outputs, &tiles, 0),
                ];
                for position in 0..positions(M) {
                    upcoming.iter_mut().for_each(Upcoming::fetch_share);
                    let left = (&spread[position * input_plane..], inputs);
                    let right = &pass.packed[position * staggered(inputs * outputs)..];
                    let target = (products[position * output_plane..].as_mut_ptr(), columns.len());
                    let product = Product::packed(tiles.len(), inputs, panels, left, right, target).only(columns);
                    // SAFETY: a plane holds a whole block of tiles.
                    unsafe { product.run(&Finish::NOTHING) }
                }
                let (products, part) = ((products.as_ptr(), output_plane), (tiles, columns.len()));
                let target = (output.wrapping_add(columns.start), outputs, finish.at(columns.start, columns.start));
                // SAFETY: every position was just computed, and tasks have different tiles or channels.
                unsafe { grid.collect(products, part, target) }
            }
        });
    })
}

pub fn weight_gradient<const M: usize>(shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
    /// Channels a side in one task's slice of the weights.
    const SLICE: usize = 128;
    let ConvShape { inputs, outputs, .. } = *shape;
    assert!(applies(shape));
    let grid = Grid::<M>::new(shape);
    let slices: Vec<_> = blocks(0..inputs, SLICE)
        .flat_map(|rows| blocks(0..outputs, SLICE).map(move |columns| (rows.clone(), columns)))
        .collect();
    let size = if inputs * outputs <= 64 * 64 { 32 } else { 64 };
    let part_tiles = grid.count.div_ceil(batch_parts(slices.len(), grid.count.div_ceil(2 * size)));
    let part_count = grid.count.div_ceil(part_tiles);
    let mut parts = Buffer::new(part_count * shape.weight_len());
    let shared = Disjoint::new(&mut parts);
    parallel::for_each(part_count * slices.len(), &|task| {
        let (part, (rows, columns)) = (task / slices.len(), &slices[task % slices.len()]);
        let panels = Panels::new(columns.len());
        let planes = [size * rows.len(), size * columns.len(), rows.len() * columns.len()].map(staggered);
        with_scratch(positions(M) * planes.iter().sum::<usize>(), |scratch| {
            let (left, scratch) = scratch.split_at_mut(positions(M) * planes[0]);
            let (right, sums) = scratch.split_at_mut(positions(M) * planes[1]);
            for (index, tiles) in blocks(block(part, part_tiles, grid.count), size).enumerate() {
                let (of_input, of_output) = ((tiles.clone(), rows.clone()), (tiles.clone(), columns.clone()));
                grid.spread::<Input<M>>((input, inputs), of_input, (left, planes[0]));
                grid.spread::<OutputGradient<M>>((gradient, outputs), of_output, (right, planes[1]));
                let next = tiles.end..tiles.end + size;
                let mut upcoming = [
                    grid.upcoming(input.as_ptr(), inputs, &next, 1),
                    grid.upcoming(gradient.as_ptr(), outputs, &next, 0),
                ];
                for position in 0..positions(M) {
                    upcoming.iter_mut().for_each(Upcoming::fetch_share);
                    let product = Product {
                        rows: rows.len(),
                        depth: tiles.len(),
                        panels,
                        left: left[position * planes[0]..].as_ptr(),
                        left_row_stride: 1,
                        left_depth_stride: rows.len(),
                        right: right[position * planes[1]..].as_ptr(),
                        right_depth_stride: columns.len(),
                        right_panel_stride: panels.width,
                        output: sums[position * planes[2]..].as_mut_ptr(),
                        output_stride: columns.len(),
                        accumulate: index > 0,
                    };
                    // SAFETY: the planes were cut to these sizes, and `right` is the slack of `left`.
                    unsafe { product.run(&Finish::NOTHING) }
                }
            }
            for (index, row) in rows.clone().enumerate() {
                let from = (sums[index * columns.len()..].as_ptr(), planes[2]);
                let start = part * shape.weight_len() + row * outputs + columns.start;
                let to = (shared.start().wrapping_add(start), inputs * outputs);
                // SAFETY: this task alone has this slice of this part, in each of the nine taps.
                unsafe { transform_run::<WeightsGradient<M>>(columns.len(), from, to) }
            }
        });
    });
    sum_parts(parts, shape.weight_len())
}
