//! A large linear layer by one level of Strassen's algorithm, in Winograd's form: seven products of half the size
//! in place of eight. The weights' sums are made once, so the packed weights are 1.75 times as large.
//!
//! Each two rows are taken as one. Its four quarters are then the blocks `11`, `12`, `21` and `22`, of the input `A`
//! and of the output `C` alike. So a row's rounding, and its overflow, reach its neighbour, which must therefore be
//! of the same image. An image with an odd number of rows gets a spare one.

use std::ops::Range;

use pulp::Simd;

use super::function::{Function, apply_in_place};
use super::geometry::{Convolution, items_in};
use super::product::{Addend, Left, Reach, Right, Tasks};
use super::tile::Rows;
use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix};
use crate::scratch::{staggered, with_scratch};
use crate::shape::len_of;
use crate::simd;

/// With fewer rows, reading the larger weights costs what is saved.
const FEWEST_ROWS: usize = 256;
/// With fewer inputs or outputs, so do the additions.
const FEWEST_CHANNELS: usize = 192;
/// An image with a spare row is computed by itself, so it must have about as many.
const FEWEST_ODD_ROWS: usize = 129;

pub struct Strassen {
    image_rows: usize,
    /// Half of the layer's.
    inputs: usize,
    outputs: usize,
    /// In the order in which they are used.
    weights: [Right; 7],
    /// Of the outputs' second half, for the one block that no product finishes.
    last_bias: Vec<f32>,
    reach: Reach,
}

impl Strassen {
    pub fn pays(conv: &Convolution, images: usize) -> bool {
        let is_large = |channels: usize| channels >= FEWEST_CHANNELS && channels.is_multiple_of(2 * simd::lanes());
        let image_rows = len_of(conv.pixels);
        conv.is_linear()
            && is_large(conv.inputs)
            && is_large(conv.outputs)
            && images * image_rows >= FEWEST_ROWS
            && (image_rows.is_multiple_of(2) || image_rows >= FEWEST_ODD_ROWS)
    }

    /// Each half of the inputs and of the outputs is whole vectors.
    pub fn pack(weights: Matrix, bias: &[f32], image_rows: usize) -> Self {
        let inputs = weights.rows() / 2;
        let outputs = weights.columns() / 2;
        let (first_bias, last_bias) = bias.split_at(outputs);
        let mut sum = Buffer::new(inputs * outputs);
        // `signs` are those of the blocks 11, 12, 21 and 22.
        let mut pack = |signs: [f32; 4], bias: &[f32]| {
            vectorized!(|_| for (row, sum) in sum.chunks_mut(outputs).enumerate() {
                let (b11, b12) = weights.row(row).split_at(outputs);
                let (b21, b22) = weights.row(inputs + row).split_at(outputs);
                for ((((sum, b11), b12), b21), b22) in sum.iter_mut().zip(b11).zip(b12).zip(b21).zip(b22) {
                    *sum = (signs[0] * b11 + signs[1] * b12) + (signs[2] * b21 + signs[3] * b22);
                }
            });
            Right::pack(Matrix::dense(&sum, inputs, outputs), bias, Precision::F32)
        };
        let weights = [
            pack([1.0, 0.0, 0.0, 0.0], &[]),
            pack([1.0, -1.0, 0.0, 1.0], &[]),
            pack([0.0, -1.0, 0.0, 1.0], &[]),
            pack([-1.0, 1.0, 0.0, 0.0], &[]),
            pack([0.0, 0.0, 1.0, 0.0], first_bias),
            pack([0.0, 0.0, 0.0, 1.0], last_bias),
            pack([-1.0, 1.0, 1.0, -1.0], first_bias),
        ];
        Self { image_rows, inputs, outputs, weights, last_bias: last_bias.to_vec(), reach: Reach::whole(inputs) }
    }

    pub fn run(&self, input: &[f32], residual: Option<&[f32]>, function: Function) -> Buffer {
        let rows = items_in(input, 2 * self.inputs);
        assert!(
            residual.is_none_or(|values| values.len() == rows * 2 * self.outputs),
            "the residual has the wrong length"
        );
        let (input_width, output_width) = (2 * self.inputs, 2 * self.outputs);
        // An image's spare row of output lies on the next image's first, which is computed afterwards.
        let part_rows = if self.image_rows.is_multiple_of(2) { rows } else { self.image_rows };
        let mut output = Buffer::new((rows + 1) * output_width);
        for (part, input) in input.chunks(part_rows * input_width).enumerate() {
            let (start, len) = (part * part_rows * output_width, part_rows * output_width);
            let output = &mut output[start..][..part_rows.next_multiple_of(2) * output_width];
            self.run_pairs(input, residual.map(|values| &values[start..][..len]), output, function);
        }
        output.truncated(rows * output_width)
    }

    /// Only the output has the spare row, if there is one.
    fn run_pairs(&self, input: &[f32], residual: Option<&[f32]>, output: &mut [f32], function: Function) {
        let shared = SharedMatrix::new(output, 4 * self.outputs);
        Tasks::new(shared.rows(), &self.reach, &self.weights[0]).for_each(&|pairs, panels| {
            let columns = self.weights[0].columns(&panels);
            let quarters = [0, 1, 2, 3]
                .map(|quarter| quarter * self.outputs + columns.start..quarter * self.outputs + columns.end);
            let residual = residual.map(|values| &values[pairs.start * 4 * self.outputs + columns.start..]);
            // SAFETY: the quarters do not overlap, and two tasks have different rows or different columns of each.
            let blocks = quarters.map(|quarter| unsafe { shared.block(pairs.clone(), quarter) });
            let input = &input[pairs.start * 4 * self.inputs..input.len().min(pairs.end * 4 * self.inputs)];
            self.run_task(input, panels, blocks, residual, function);
        });
    }

    fn run_task(
        &self,
        input: &[f32],
        panels: Range<usize>,
        blocks: [MatrixMut; 4],
        residual: Option<&[f32]>,
        function: Function,
    ) {
        let (rows, whole_rows) = (blocks[0].rows(), input.len() / (4 * self.inputs));
        let stride = staggered(self.inputs);
        with_scratch(4 * rows * stride, |sums| {
            self.add_inputs(input, sums, stride);
            let a = |quarter: usize, rows: usize| {
                Left::new(&input[quarter * self.inputs..], Rows::even(rows, 4 * self.inputs), &self.reach)
            };
            let s = |index: usize| Left::new(&sums[index * rows * stride..], Rows::even(rows, stride), &self.reach);
            let multiply = |index: usize, left: Left, output: &mut MatrixMut, addend: Addend, function: Function| {
                self.weights[index].multiply(left, panels.clone(), output, addend, function);
            };
            let [mut c11, mut c12, mut c21, mut c22] = blocks;
            // The blocks of the output hold the partial sums that several of them need.
            multiply(0, a(0, rows), &mut c11, Addend::Nothing, Function::Identity);
            multiply(1, s(1), &mut c12, Addend::Block(&c11), Function::Identity);
            multiply(2, s(2), &mut c21, Addend::Block(&c12), Function::Identity);
            multiply(3, s(0), &mut c22, Addend::Nothing, Function::Identity);
            let bias = &self.last_bias[self.weights[0].columns(&panels)];
            for row in 0..rows {
                let mut outputs = [&mut c11, &mut c12, &mut c21, &mut c22].map(|block| block.row_mut(row));
                vectorized!(|simd| {
                    let [_, c12, c21, c22] = &mut outputs;
                    for (((c12, c21), c22), bias) in c12.iter_mut().zip(&**c21).zip(&mut **c22).zip(bias) {
                        *c12 += *c22;
                        *c22 += c21 + bias;
                    }
                    for (quarter, output) in outputs.iter_mut().enumerate() {
                        let start = (4 * row + quarter) * self.outputs;
                        if let Some(residual) = residual.and_then(|values| values.get(start..start + output.len())) {
                            simd::add(simd, output, residual);
                        }
                    }
                });
                apply_in_place(function, outputs[3]);
            }
            multiply(4, a(1, rows), &mut c11, Addend::Output, function);
            multiply(5, s(3), &mut c12, Addend::Output, function);
            if whole_rows > 0 {
                multiply(6, a(3, whole_rows), &mut c21.first_rows(whole_rows), Addend::Output, function);
            }
        });
    }

    /// The four sums of the input's blocks, one matrix after another. A spare row repeats its neighbour.
    fn add_inputs(&self, input: &[f32], sums: &mut [f32], stride: usize) {
        let (first, second) = sums.split_at_mut(sums.len() / 2);
        let [(s1, s2), (s3, s4)] = [first, second].map(|half| half.split_at_mut(half.len() / 2));
        #[inline(always)]
        fn with<S: Simd>(simd: S, rows: [&[f32]; 2], sums: [&mut [f32]; 4]) {
            let len = rows[0].len() / 2 / S::F32_LANES;
            let [upper, lower] = [&S::as_simd_f32s(rows[0]).0[..2 * len], &S::as_simd_f32s(rows[1]).0[..2 * len]];
            let [s1, s2, s3, s4] = sums;
            let [s1, s2] = [&mut S::as_mut_simd_f32s(s1).0[..len], &mut S::as_mut_simd_f32s(s2).0[..len]];
            let [s3, s4] = [&mut S::as_mut_simd_f32s(s3).0[..len], &mut S::as_mut_simd_f32s(s4).0[..len]];
            for at in 0..len {
                let [a11, a12, a21, a22] = [upper[at], upper[len + at], lower[at], lower[len + at]];
                s1[at] = simd.add_f32s(a21, a22);
                s2[at] = simd.sub_f32s(s1[at], a11);
                s3[at] = simd.sub_f32s(a11, a21);
                s4[at] = simd.sub_f32s(a12, s2[at]);
            }
        }
        vectorized!(|simd| for (row, pair) in input.chunks(4 * self.inputs).enumerate() {
            let (at, rows) = (row * stride, [&pair[..2 * self.inputs], &pair[pair.len() - 2 * self.inputs..]]);
            with(simd, rows, [&mut s1[at..], &mut s2[at..], &mut s3[at..], &mut s4[at..]]);
        });
    }
}
