//! Matrix products of f32 operands, which are first rounded if the precision asks for it.

use crate::bf16::{self, Precision};
use crate::buffer::Buffer;
use crate::gemm;
use crate::matrix::{Matrix, MatrixMut, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::scratch::staggered;

/// `output = left · right`, where `right` has been packed into `panels` in this precision.
#[inline(always)]
pub fn multiply(left: Matrix, right: &[f32], panels: Panels, output: MatrixMut, mode: WriteMode, precision: Precision) {
    let depth = precision.packed(left.columns());
    let pairs = (precision == Precision::Bf16).then(|| bf16::paired_columns(left));
    let left = pairs.as_ref().map_or(left, |pairs| Matrix::dense(pairs, left.rows(), depth));
    gemm::multiply(left, PanelMatrix::packed(right, depth, panels), output, mode, precision);
}

/// `output = leftᵀ · right` in bf16. The sizes are those of [`gemm::multiply_transposed`], but `right` need not fill its
/// last vector.
pub fn multiply_transposed_in_bf16(left: Matrix, right: Matrix, output: MatrixMut, mode: WriteMode) {
    let depth = Precision::Bf16.packed(left.rows());
    let stride = staggered(left.columns());
    let panels = Panels::new(right.columns());
    let mut pairs = Buffer::new(depth * (stride + panels.columns()));
    let (lefts, rights) = pairs.split_at_mut(depth * stride);
    // The padding of `left` may be unwritten, so it is not rounded.
    let unpadded = left.block(0..left.rows(), 0..output.rows());
    bf16::pair_rows(unpadded, MatrixMut::new(lefts, depth, unpadded.columns(), stride));
    if panels.columns() != right.columns() {
        rights.fill(0.0);
    }
    let width = panels.width();
    for (panel, columns) in rights.chunks_mut(depth * width).zip(crate::parallel::blocks(0..right.columns(), width)) {
        let target = MatrixMut::new(panel, depth, columns.len(), width);
        bf16::pair_rows(right.block(0..right.rows(), columns), target);
    }
    let left = Matrix::new(lefts, depth, left.columns(), stride);
    gemm::multiply_transposed(left, PanelMatrix::packed(rights, depth, panels), output, mode, Precision::Bf16);
}
