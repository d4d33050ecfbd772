//! The tensors between a graph's nodes, and other shapes for their values.

use burn::tensor::Tensor;

pub type Rows = Tensor<2>;

/// The same values as any number of matrices.
pub fn matrices(values: Rows, rows: usize, columns: usize) -> Tensor<3> {
    values.reshape([-1, rows as i64, columns as i64])
}

/// The same values in rows of this width.
pub fn in_rows(values: Rows, width: usize) -> Rows {
    values.reshape([-1, width as i64])
}
