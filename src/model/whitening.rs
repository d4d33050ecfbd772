//! A stem that separates the independent directions of 3×3 patches.

use super::architecture::Initialization;
use super::weights::Weights;

/// Values in a patch.
const LEN: usize = 27;
/// Keeps a direction in which the data never varies from being scaled without limit.
const VARIANCE_FLOOR: f64 = 5e-4;

type Matrix = [[f64; LEN]; LEN];

fn covariance(images: &[Vec<f32>], size: usize) -> Matrix {
    let (mut products, mut sums, mut count) = ([[0.0; LEN]; LEN], [0.0; LEN], 0.0f64);
    let corners = || (0..size - 2).flat_map(|y| (0..size - 2).map(move |x| 3 * (y * size + x)));
    for image in images {
        for corner in corners() {
            let patch: [f64; LEN] = std::array::from_fn(|at| image[corner + at / 9 * 3 * size + at % 9].into());
            for ((row, sum), value) in products.iter_mut().zip(&mut sums).zip(patch) {
                *sum += value;
                row.iter_mut().zip(patch).for_each(|(product, other)| *product += value * other);
            }
            count += 1.0;
        }
    }
    let count = count.max(1.0);
    std::array::from_fn(|row| {
        std::array::from_fn(|column| (products[row][column] - sums[row] * sums[column] / count) / count)
    })
}

fn rotate(rows: &mut Matrix, (p, q): (usize, usize), (sin, cos): (f64, f64)) {
    let (a, b) = (rows[p], rows[q]);
    rows[p] = std::array::from_fn(|at| cos * a[at] - sin * b[at]);
    rows[q] = std::array::from_fn(|at| sin * a[at] + cos * b[at]);
}

/// A symmetric matrix's eigenvalues and vectors, largest first, by Jacobi's rotations.
fn eigenvectors(mut matrix: Matrix) -> Vec<(f64, [f64; LEN])> {
    const SWEEPS: usize = 12;
    let mut vectors: Matrix = std::array::from_fn(|row| std::array::from_fn(|column| f64::from(row == column)));
    for (p, q) in (0..SWEEPS).flat_map(|_| (0..LEN).flat_map(|p| (p + 1..LEN).map(move |q| (p, q)))) {
        if matrix[p][q] != 0.0 {
            let turn = (0.5 * (2.0 * matrix[p][q] / (matrix[q][q] - matrix[p][p])).atan()).sin_cos();
            rotate(&mut vectors, (p, q), turn);
            rotate(&mut matrix, (p, q), turn);
            matrix = std::array::from_fn(|row| std::array::from_fn(|column| matrix[column][row]));
            rotate(&mut matrix, (p, q), turn);
        }
    }
    let mut pairs: Vec<_> = vectors.into_iter().enumerate().map(|(at, vector)| (matrix[at][at], vector)).collect();
    pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
    pairs
}

impl Weights {
    pub fn needs_whitening(&self) -> bool {
        self.architecture.initialization == Initialization::Whitened
    }

    /// Sets the stem to the strongest directions in `images`, each `[size, size, 3]`. Every
    /// direction comes with both signs, so that the ReLU loses nothing.
    pub fn whiten(&mut self, images: &[Vec<f32>], size: usize) {
        let (directions, outputs) = (eigenvectors(covariance(images, size)), self.architecture.units[0].outputs);
        for (at, row) in self.parameters[0].chunks_mut(outputs).enumerate() {
            for (pair, (variance, direction)) in row.chunks_mut(2).zip(&directions) {
                let weight = (direction[at] / (variance.max(0.0) + VARIANCE_FLOOR).sqrt()) as f32;
                pair.copy_from_slice(&[weight, -weight]);
            }
        }
    }
}
