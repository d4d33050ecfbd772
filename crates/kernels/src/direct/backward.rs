//! The gradients of a direct convolution's input and weights.

use std::ops::Range;

use super::products::{Products, rows_in_budget};
use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::gemm::{self, ROW_MULTIPLE, TRANSPOSED_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks, even_block};
use crate::patches::PatchBlock;
use crate::scratch::{staggered, with_scratch};
use crate::shape::len_of;
use crate::tasks::{BackwardPass, InputGradient, WeightBlock, batch_parts, sum_parts};
use crate::{rounded, simd};

/// The whole pass. Returns the weights' gradient.
pub fn backward(pass: BackwardPass, precision: Precision) -> Buffer {
    let products @ Products { shape, pixels, .. } = Products::new(pass.shape, precision);
    let most_parts = pixels.div_ceil(4 * BLOCK_PIXELS);
    let part_pixels = pixels.div_ceil(batch_parts(weight_blocks(products).len(), most_parts));
    // Each part of the batch gets a whole gradient of its own.
    let mut parts = Buffer::new(len_of([pixels.div_ceil(part_pixels), shape.weight_len()]));
    backward_in_parts(products, pass, part_pixels, &mut parts, WriteMode::Replace);
    sum_parts(parts, shape.weight_len())
}

/// The whole pass, with the weights' gradient written or added to `sums`.
pub fn backward_into(pass: BackwardPass, precision: Precision, sums: &mut [f32], mode: WriteMode) {
    let products = Products::new(pass.shape, precision);
    backward_in_parts(products, pass, products.pixels, sums, mode);
}

fn backward_in_parts(products: Products, pass: BackwardPass, part_pixels: usize, parts: &mut [f32], mode: WriteMode) {
    let Products { shape, pixels, depth, .. } = products;
    let BackwardPass { input, gradient, .. } = pass;
    let weight_blocks = weight_blocks(products);
    let shared = SharedMatrix::new(parts, shape.outputs);
    parallel::for_each(pixels.div_ceil(part_pixels) * weight_blocks.len(), &|task| {
        let part = task / weight_blocks.len();
        let weights = &weight_blocks[task % weight_blocks.len()];
        let rows = part * depth + weights.rows.start..part * depth + weights.rows.end;
        // SAFETY: two tasks have different parts, or blocks of the weights that do not overlap.
        let target = unsafe { shared.block(rows, products.channels(weights.group, weights.columns.clone())) };
        let operands = [input, gradient];
        weight_block_gradient(products, operands, block(part, part_pixels, pixels), weights, target, mode);
    });
    if let Some(wanted) = pass.input_gradient {
        input_gradient(products, gradient, wanted);
    }
}

fn input_gradient(products: Products, gradient: &[f32], wanted: InputGradient) {
    let Products { shape, depth, outputs, .. } = products;
    let InputGradient { weights, values, mode } = wanted;
    let columns = Panels::new(depth).columns();
    let packed_len = len_of([shape.groups, products.packed(outputs), columns]);
    assert_eq!(weights.len(), packed_len, "the packed weights have the wrong length");
    if products.patches.is_the_input() && shape.groups == 1 && columns == shape.inputs {
        pointwise_input_gradient(products, gradient, weights, values, mode);
    } else {
        scattered_input_gradient(products, gradient, weights, values, mode);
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
        let right = &packed[columns.start * products.packed(outputs)..];
        // SAFETY: two tasks have different rows or different columns.
        let target = unsafe { result.block(rows, columns.clone()) };
        products.multiply(left, right, panels.only(columns), target, mode);
    });
}

/// Computes the gradient of the patch matrix a block at a time, and adds each patch to its pixels.
fn scattered_input_gradient(products: Products, gradient: &[f32], packed: &[f32], result: &mut [f32], mode: WriteMode) {
    let Products { shape, patches, pixels, depth, outputs, .. } = products;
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
                    let right = &packed[group * products.packed(outputs) * panels.columns()..];
                    let sums = MatrixMut::new(scratch, rows.len(), panels.columns(), stride);
                    products.multiply(left, right, panels, sums, WriteMode::Replace);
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

fn weight_blocks(products: Products) -> Vec<WeightBlock> {
    let Products { shape, depth, outputs, .. } = products;
    // Each block copies its operands, so a thread that works alone takes few large ones.
    let larger = if parallel::threads() == 1 { 4 } else { 1 };
    let block_depth = depth.div_ceil(depth.div_ceil(larger * BLOCK_DEPTH)).next_multiple_of(2 * ROW_MULTIPLE);
    WeightBlock::all(shape.groups, [depth, outputs], [block_depth, larger * BLOCK_OUTPUTS])
}

/// The gradient that some pixels give one block of the weights.
fn weight_block_gradient(
    products: Products,
    [input, gradient]: [&[f32]; 2],
    pixels: Range<usize>,
    weights: &WeightBlock,
    mut target: MatrixMut,
    mut mode: WriteMode,
) {
    let WeightBlock { group, rows, columns } = weights;
    let gradient = Matrix::dense(gradient, products.pixels, products.shape.outputs);
    let panels = Panels::new(columns.len());
    let stride = staggered(rows.len());
    let block_pixels = pixels.len().div_ceil(pixels.len().div_ceil(BLOCK_PIXELS));
    with_scratch(block_pixels * stride + (block_pixels + rows.len()) * panels.columns(), |scratch| {
        let (gathered, scratch) = scratch.split_at_mut(block_pixels * stride);
        let (packed, padded) = scratch.split_at_mut(block_pixels * panels.columns());
        for pixels in blocks(pixels, block_pixels) {
            let block = PatchBlock { group: *group, rows: pixels.clone(), columns: rows.clone(), stride };
            products.patches.gather(&block, input, gathered);
            let left = Matrix::new(gathered, pixels.len(), rows.len().next_multiple_of(TRANSPOSED_MULTIPLE), stride);
            let right = gradient.block(pixels.clone(), products.channels(*group, columns.clone()));
            if panels.columns() == columns.len() {
                multiply_transposed(products.precision, left, right, packed, target.reborrow(), mode);
            } else {
                // The last vector is partly padding, which the target has no room for.
                let sums = MatrixMut::dense(padded, rows.len(), panels.columns());
                multiply_transposed(products.precision, left, right, packed, sums, WriteMode::Replace);
                target.write(Matrix::new(padded, rows.len(), columns.len(), panels.columns()), mode);
            }
            mode = WriteMode::Add;
        }
    });
}

/// `output = leftᵀ · right`. `packed` is room for `right` in whole panels.
fn multiply_transposed(
    precision: Precision,
    left: Matrix,
    right: Matrix,
    packed: &mut [f32],
    output: MatrixMut,
    mode: WriteMode,
) {
    if precision == Precision::Bf16 {
        return rounded::multiply_transposed_in_bf16(left, right, output, mode);
    }
    let panels = Panels::new(right.columns());
    pack_rows(right, panels, packed);
    gemm::multiply_transposed(left, PanelMatrix::packed(packed, left.rows(), panels), output, mode, precision);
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
