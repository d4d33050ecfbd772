//! Convolution of any shape: a block of pixels' patches is gathered in cache, then multiplied.

use std::ops::Range;

use crate::buffer::Buffer;
use crate::gemm::{self, ROW_MULTIPLE, TRANSPOSED_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks, even_block};
use crate::patches::{PatchBlock, Patches};
use crate::scratch::{staggered, with_scratch};
use crate::shape::{ConvShape, len_of};
use crate::simd;
use crate::tasks::{ForwardPass, WeightBlock, batch_parts, sum_parts};

/// Floats of a left-hand matrix taken at once: well inside a second-level cache.
const LEFT_BUDGET: usize = 64 * 1024;

/// How many rows of a left-hand matrix with `depth` columns to take at once.
fn rows_in_budget(depth: usize) -> usize {
    (LEFT_BUDGET / depth).clamp(2 * ROW_MULTIPLE, 8 * ROW_MULTIPLE)
}

/// A convolution as one product for each group: `[pixels, depth] · [depth, outputs]`.
#[derive(Clone, Copy)]
struct Products<'a> {
    shape: &'a ConvShape,
    patches: Patches<'a>,
    pixels: usize,
    depth: usize,
    outputs: usize,
}

impl<'a> Products<'a> {
    fn new(shape: &'a ConvShape) -> Self {
        let patches = Patches::new(shape);
        let outputs = shape.outputs / shape.groups;
        Self { shape, patches, pixels: shape.output_pixels(), depth: patches.depth(), outputs }
    }

    /// Some of a group's outputs, counted among those of all groups.
    fn channels(&self, group: usize, columns: Range<usize>) -> Range<usize> {
        group * self.outputs + columns.start..group * self.outputs + columns.end
    }

    /// One group's part of some rows of an output or its gradient.
    fn group_block<'b>(&self, values: &'b [f32], group: usize, rows: Range<usize>) -> Matrix<'b> {
        Matrix::dense(values, self.pixels, self.shape.outputs).block(rows, self.channels(group, 0..self.outputs))
    }
}

/// Packs each group's `[depth, outputs]` matrix into panels, padded with zeros.
pub fn pack(shape: &ConvShape, weights: &[f32]) -> Buffer {
    let products @ Products { depth, outputs, .. } = Products::new(shape);
    let panels = Panels::new(outputs);
    let mut packed = Buffer::new(len_of([shape.groups, depth, panels.columns()]));
    parallel::for_each_chunk(&mut packed, depth * panels.width(), |index, panel| {
        let columns = block(index % panels.count(), panels.width(), outputs);
        let channels = products.channels(index / panels.count(), columns);
        if channels.len() < panels.width() {
            panel.fill(0.0);
        }
        for (line, source) in panel.chunks_mut(panels.width()).zip(weights.chunks(shape.outputs)) {
            line[..channels.len()].copy_from_slice(&source[channels.clone()]);
        }
    });
    packed
}

/// Packs each group's `[outputs, depth]` matrix likewise.
fn pack_transposed(shape: &ConvShape, weights: &[f32]) -> Buffer {
    let products @ Products { depth, outputs, .. } = Products::new(shape);
    let weights = Matrix::dense(weights, depth, shape.outputs);
    let panels = Panels::new(depth);
    let mut packed = Buffer::new(len_of([shape.groups, outputs, panels.columns()]));
    parallel::for_each_chunk(&mut packed, outputs * panels.width(), |index, panel| {
        let rows = block(index % panels.count(), panels.width(), depth);
        if rows.len() < panels.width() {
            panel.fill(0.0);
        }
        let channels = products.channels(index / panels.count(), 0..outputs);
        weights.block(rows, channels).transpose_into(panel, panels.width());
    });
    packed
}

pub fn forward(pass: &ForwardPass, output: &mut [f32]) -> Vec<f64> {
    let products @ Products { shape, patches, pixels, depth, outputs } = Products::new(pass.shape);
    let panels = Panels::new(outputs);
    let packed_len = len_of([shape.groups, depth, panels.columns()]);
    assert_eq!(pass.packed_weights.len(), packed_len, "the packed weights have the wrong length");
    let block_rows = even_block(pixels, rows_in_budget(depth), ROW_MULTIPLE);
    let row_blocks = pixels.div_ceil(block_rows);
    let column_runs = panels.split_for_threads(row_blocks);
    let stride = staggered(depth);
    pass.run_tasks(output, row_blocks * column_runs.len(), &|task, mut output| {
        let rows = block(task / column_runs.len(), block_rows, pixels);
        let columns = &column_runs[task % column_runs.len()];
        let own_panels = panels.only(columns);
        with_scratch(block_rows * (stride + columns.len()), |scratch| {
            let (gathered, padded) = scratch.split_at_mut(block_rows * stride);
            for group in 0..shape.groups {
                let left = if patches.is_the_input() {
                    let start = rows.start * shape.inputs + group * depth;
                    Matrix::new(&pass.input[start..], rows.len(), depth, shape.inputs)
                } else {
                    let block = PatchBlock { group, rows: rows.clone(), columns: 0..depth, stride };
                    patches.gather(&block, pass.input, gathered);
                    Matrix::new(gathered, rows.len(), depth, stride)
                };
                let weights = &pass.packed_weights[(group * panels.columns() + columns.start) * depth..];
                let right = PanelMatrix::packed(weights, depth, own_panels);
                let channels = products.channels(group, columns.start..columns.end.min(outputs));
                // SAFETY: two tasks have different rows, or different columns of each group.
                let target = unsafe { output.block(rows.clone(), channels.clone()) };
                if channels.len() == columns.len() {
                    gemm::multiply_with_epilogue(left, right, target);
                } else {
                    // The last vector is partly padding, which the output has no room for.
                    let sums = MatrixMut::dense(padded, rows.len(), columns.len());
                    gemm::multiply(left, right, sums, WriteMode::Replace);
                    target.write_scalars(Matrix::new(padded, rows.len(), channels.len(), columns.len()));
                }
            }
        });
    })
}

pub fn input_gradient(shape: &ConvShape, gradient: &[f32], weights: &[f32], result: &mut [f32], mode: WriteMode) {
    let products = Products::new(shape);
    let packed = pack_transposed(shape, weights);
    let fills_vectors = Panels::new(products.depth).columns() == shape.inputs;
    if products.patches.is_the_input() && shape.groups == 1 && fills_vectors {
        pointwise_input_gradient(products, gradient, &packed, result, mode);
    } else {
        scattered_input_gradient(products, gradient, &packed, result, mode);
    }
}

/// The gradient of the patch matrix is the result, so the product is written in place.
fn pointwise_input_gradient(products: Products, gradient: &[f32], packed: &[f32], result: &mut [f32], mode: WriteMode) {
    let Products { pixels, depth, outputs, .. } = products;
    let panels = Panels::new(depth);
    let block_rows = even_block(pixels, rows_in_budget(outputs), ROW_MULTIPLE);
    let row_blocks = pixels.div_ceil(block_rows);
    let column_runs = panels.split_for_threads(row_blocks);
    let result = SharedMatrix::new(result, depth);
    parallel::for_each(row_blocks * column_runs.len(), &|task| {
        let rows = block(task / column_runs.len(), block_rows, pixels);
        let columns = &column_runs[task % column_runs.len()];
        let left = products.group_block(gradient, 0, rows.clone());
        let right = PanelMatrix::packed(&packed[columns.start * outputs..], outputs, panels.only(columns));
        // SAFETY: two tasks have different rows or different columns.
        let target = unsafe { result.block(rows, columns.clone()) };
        gemm::multiply(left, right, target, mode);
    });
}

/// Computes the gradient of the patch matrix a block at a time, and adds each patch to its pixels.
fn scattered_input_gradient(products: Products, gradient: &[f32], packed: &[f32], result: &mut [f32], mode: WriteMode) {
    let Products { shape, patches, pixels, depth, outputs } = products;
    let panels = Panels::new(depth);
    let stride = staggered(panels.columns());
    // Patches overlap within an image, so each task takes whole images.
    let image_pixels = pixels / shape.batch;
    let task_images = even_block(shape.batch, rows_in_budget(depth).div_ceil(image_pixels), 1);
    let task_len = task_images * (shape.input_len() / shape.batch);
    parallel::for_each_chunk(result, task_len, |task, target| {
        if mode == WriteMode::Replace {
            target.fill(0.0);
        }
        let task_rows = block(task, task_images * image_pixels, pixels);
        let row_blocks = task_rows.len().div_ceil(rows_in_budget(depth));
        let block_rows = task_rows.len().div_ceil(row_blocks).next_multiple_of(ROW_MULTIPLE);
        with_scratch(block_rows * stride, |scratch| {
            for rows in blocks(task_rows, block_rows) {
                for group in 0..shape.groups {
                    let left = products.group_block(gradient, group, rows.clone());
                    let right = PanelMatrix::packed(&packed[group * outputs * panels.columns()..], outputs, panels);
                    let sums = MatrixMut::new(scratch, rows.len(), panels.columns(), stride);
                    gemm::multiply(left, right, sums, WriteMode::Replace);
                    let block = PatchBlock { group, rows: rows.clone(), columns: 0..depth, stride };
                    patches.scatter(&block, scratch, target, task * task_len);
                }
            }
        });
    });
}

// A task's block of the weights, and the pixels that it takes at once, fit its cache together.
const BLOCK_DEPTH: usize = 288;
const BLOCK_OUTPUTS: usize = 256;
const BLOCK_PIXELS: usize = 128;

pub fn weight_gradient(shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
    let products @ Products { pixels, depth, outputs, .. } = Products::new(shape);
    let block_depth = depth.div_ceil(depth.div_ceil(BLOCK_DEPTH)).next_multiple_of(16);
    let weight_blocks = WeightBlock::all(shape.groups, [depth, outputs], [block_depth, BLOCK_OUTPUTS]);
    let part_pixels = pixels.div_ceil(batch_parts(weight_blocks.len(), pixels.div_ceil(4 * BLOCK_PIXELS)));
    let part_count = pixels.div_ceil(part_pixels);
    // Each part of the batch gets a whole gradient of its own.
    let mut parts = Buffer::new(len_of([part_count, depth, shape.outputs]));
    let shared = SharedMatrix::new(&mut parts, shape.outputs);
    parallel::for_each(part_count * weight_blocks.len(), &|task| {
        let part = task / weight_blocks.len();
        let weights = &weight_blocks[task % weight_blocks.len()];
        let rows = part * depth + weights.rows.start..part * depth + weights.rows.end;
        // SAFETY: two tasks have different parts, or blocks of the weights that do not overlap.
        let target = unsafe { shared.block(rows, products.channels(weights.group, weights.columns.clone())) };
        weight_block_gradient(products, input, gradient, block(part, part_pixels, pixels), weights, target);
    });
    sum_parts(parts, shape.weight_len())
}

/// The gradient that some pixels give one block of the weights.
fn weight_block_gradient(
    products: Products,
    input: &[f32],
    gradient: &[f32],
    pixels: Range<usize>,
    weights: &WeightBlock,
    mut target: MatrixMut,
) {
    let WeightBlock { group, rows, columns } = weights;
    let gradient = Matrix::dense(gradient, products.pixels, products.shape.outputs);
    let panels = Panels::new(columns.len());
    let stride = staggered(rows.len());
    with_scratch(BLOCK_PIXELS * stride + (BLOCK_PIXELS + rows.len()) * panels.columns(), |scratch| {
        let (gathered, scratch) = scratch.split_at_mut(BLOCK_PIXELS * stride);
        let (packed, sums) = scratch.split_at_mut(BLOCK_PIXELS * panels.columns());
        let mut mode = WriteMode::Replace;
        for pixels in blocks(pixels, BLOCK_PIXELS) {
            let block = PatchBlock { group: *group, rows: pixels.clone(), columns: rows.clone(), stride };
            products.patches.gather(&block, input, gathered);
            pack_rows(gradient.block(pixels.clone(), products.channels(*group, columns.clone())), panels, packed);
            let left = Matrix::new(gathered, pixels.len(), rows.len().next_multiple_of(TRANSPOSED_MULTIPLE), stride);
            let right = PanelMatrix::packed(packed, pixels.len(), panels);
            gemm::multiply_transposed(left, right, MatrixMut::dense(sums, rows.len(), panels.columns()), mode);
            mode = WriteMode::Add;
        }
        for (row, sums) in sums.chunks(panels.columns()).enumerate() {
            target.row_mut(row).copy_from_slice(&sums[..columns.len()]);
        }
    });
}

/// Packs a matrix into panels, padded with zeros.
fn pack_rows(source: Matrix, panels: Panels, packed: &mut [f32]) {
    let width = panels.width();
    let panel_len = source.rows() * width;
    if panels.columns() != source.columns() {
        packed.fill(0.0);
    }
    vectorized!(|simd| for row in 0..source.rows() {
        for (panel, values) in source.row(row).chunks(width).enumerate() {
            let start = panel * panel_len + row * width;
            simd::copy(simd, &mut packed[start..start + values.len()], values);
        }
    });
}
