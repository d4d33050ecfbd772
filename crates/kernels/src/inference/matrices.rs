//! Products of two activations.

use super::conv::PackedLayer;
use super::function::Function;
use super::geometry::{Convolution, items_in};
use super::layer::{Layer, Operands};
use super::product::{Addend, Left, Reach, Right};
use super::tile::Rows;
use crate::arena::LINE;
use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::gemm::ROW_MULTIPLE;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::{self, block, blocks};
use crate::shape::len_of;

/// `[rows, depth] · [depth, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProductShape {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// One large product, on all threads. `left` is `[depth, rows]` if it `is_transposed`.
pub fn multiply_large(
    shape: ProductShape,
    left: &[f32],
    is_transposed: bool,
    right: &[f32],
    precision: Precision,
) -> Buffer {
    let ProductShape { rows, depth, columns } = shape;
    assert!(
        left.len() == len_of([rows, depth]) && right.len() == len_of([depth, columns]),
        "a matrix has the wrong length"
    );
    let transposed = is_transposed.then(|| {
        let mut transposed = Buffer::new(left.len());
        parallel::for_each_chunk(&mut transposed, LINE * depth, |index, target| {
            Matrix::dense(left, depth, rows).block(0..depth, block(index, LINE, rows)).transpose_into(target, depth);
        });
        transposed
    });
    let layer = Layer { conv: Convolution::linear(rows, depth, columns), function: Function::Identity };
    let operands = Operands { input: transposed.as_deref().unwrap_or(left), gate: None, residual: None };
    PackedLayer::row_by_row(layer, right, &vec![0.0; columns], precision).run(operands)
}

/// Each matrix of `left` times its own of `right`.
pub fn multiply_matrices(shape: ProductShape, left: &[f32], right: &[f32]) -> Buffer {
    let ProductShape { rows, depth, columns } = shape;
    let count = items_in(left, len_of([rows, depth]));
    assert_eq!(right.len(), len_of([count, depth, columns]), "the right matrices have the wrong length");
    let reach = Reach::whole(depth);
    let mut output = Buffer::new(len_of([count, rows, columns]));
    parallel::for_each_chunk(&mut output, rows * columns, |index, output| {
        let right = Right::pack(Matrix::dense(&right[index * depth * columns..], depth, columns), &[], Precision::F32);
        for block in blocks(0..rows, 4 * ROW_MULTIPLE) {
            let mut target = MatrixMut::dense(&mut output[block.start * columns..], block.len(), columns);
            let left = Left::new(&left[(index * rows + block.start) * depth..], Rows::even(block.len(), depth), &reach);
            right.multiply(left, 0..right.panels().len(), &mut target, Addend::Nothing, Function::Identity);
        }
    });
    output
}
