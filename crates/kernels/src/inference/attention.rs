//! Products of two activations: plain ones, and attention, which keeps only a few rows of its scores at a time.

use super::function::Function;
use super::geometry::items_in;
use super::product::{Addend, Left, Reach, Right};
use super::rows::exponentiate;
use super::tile::Rows;
use crate::bf16::{Precision, paired_columns};
use crate::buffer::Buffer;
use crate::gemm::ROW_MULTIPLE;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{self, blocks};
use crate::scratch::{staggered, with_scratch};
use crate::shape::len_of;
use crate::simd;

/// The queries whose scores exist at one time.
const QUERY_BLOCK: usize = 2 * ROW_MULTIPLE;

/// `[rows, depth] · [depth, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProductShape {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// One head: `softmax(scale · queries · keys + bias) · values`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    /// Of the queries times the keys, which are transposed already.
    pub scores: ProductShape,
    pub value_width: usize,
    /// Positive.
    pub scale: f32,
}

/// The `index`th of the `[depth, columns]` matrices in `values`.
fn packed(values: &[f32], index: usize, depth: usize, columns: usize, precision: Precision) -> Right {
    Right::pack(Matrix::dense(&values[index * depth * columns..], depth, columns), &[], precision)
}

/// `left` has rows of `depth` numbers, `stride` apart.
fn multiply(left: &[f32], [depth, stride]: [usize; 2], reach: &Reach, right: &Right, mut output: MatrixMut) {
    let pairs =
        (right.precision() == Precision::Bf16).then(|| paired_columns(Matrix::new(left, output.rows(), depth, stride)));
    let (left, stride) = pairs.as_deref().map_or((left, stride), |pairs| (pairs, depth.div_ceil(2)));
    let left = Left::new(left, Rows::even(output.rows(), stride), reach);
    right.multiply(left, 0..right.panels().len(), &mut output, Addend::Nothing, Function::Identity);
}

/// Each matrix of `left` times its own of `right`.
pub fn multiply_matrices(shape: ProductShape, left: &[f32], right: &[f32]) -> Buffer {
    let ProductShape { rows, depth, columns } = shape;
    let count = items_in(left, len_of([rows, depth]));
    assert_eq!(right.len(), len_of([count, depth, columns]), "the right matrices have the wrong length");
    let reach = Reach::whole(depth);
    let mut output = Buffer::new(len_of([count, rows, columns]));
    parallel::for_each_chunk(&mut output, rows * columns, |index, output| {
        let right = packed(right, index, depth, columns, Precision::F32);
        for block in blocks(0..rows, 4 * ROW_MULTIPLE) {
            let target = MatrixMut::dense(&mut output[block.start * columns..], block.len(), columns);
            multiply(&left[(index * rows + block.start) * depth..], [depth; 2], &reach, &right, target);
        }
    });
    output
}

/// The operands have one matrix for each head. `bias` may have fewer, which then repeat.
pub fn attention(
    shape: AttentionShape,
    [queries, keys, values]: [&[f32]; 3],
    bias: Option<&[f32]>,
    precision: Precision,
) -> Buffer {
    let AttentionShape { scores: ProductShape { rows, depth, columns }, value_width, scale } = shape;
    let heads = items_in(queries, len_of([rows, depth]));
    assert_eq!(keys.len(), len_of([heads, depth, columns]), "the keys have the wrong length");
    assert_eq!(values.len(), len_of([heads, columns, value_width]), "the values have the wrong length");
    let bias = bias.map(|bias| (bias, items_in(bias, len_of([rows, columns]))));
    let query_reach = Reach::whole(precision.packed(depth));
    let score_reach = Reach::whole(precision.packed(columns));
    let padded_columns = columns.next_multiple_of(simd::lanes());
    let stride = staggered(columns);
    let mut output = Buffer::new(len_of([heads, rows, value_width]));
    parallel::for_each_chunk(&mut output, rows * value_width, |head, output| {
        let keys = packed(keys, head, depth, columns, precision);
        let values = packed(values, head, columns, value_width, precision);
        with_scratch(QUERY_BLOCK * stride, |scores| {
            for block in blocks(0..rows, QUERY_BLOCK) {
                let queries = &queries[(head * rows + block.start) * depth..];
                multiply(
                    queries,
                    [depth; 2],
                    &query_reach,
                    &keys,
                    MatrixMut::new(scores, block.len(), padded_columns, stride),
                );
                let mut sums = [0.0; QUERY_BLOCK];
                vectorized!(|simd| for ((row, scores), sum) in
                    block.clone().zip(scores.chunks_mut(stride)).zip(&mut sums)
                {
                    let scores = &mut scores[..padded_columns];
                    scores[columns..].fill(f32::NEG_INFINITY);
                    if let Some((bias, count)) = bias {
                        for (score, bias) in
                            scores[..columns].iter_mut().zip(&bias[(head % count * rows + row) * columns..])
                        {
                            *score = *score * scale + bias;
                        }
                    }
                    *sum = exponentiate(simd, scores, if bias.is_some() { 1.0 } else { scale });
                });
                let output = &mut output[block.start * value_width..block.end * value_width];
                multiply(
                    scores,
                    [columns, stride],
                    &score_reach,
                    &values,
                    MatrixMut::dense(output, block.len(), value_width),
                );
                // The output has fewer numbers to divide than the scores have.
                vectorized!(|_| for (row, sum) in output.chunks_mut(value_width).zip(sums) {
                    let factor = 1.0 / sum;
                    for value in row {
                        *value *= factor;
                    }
                });
            }
        });
    });
    output
}
