//! A stem that separates the independent directions of 3×3 patches.

use super::architecture::Initialization;
use super::weights::Weights;

/// Values in a patch.
const LEN: usize = 27;
/// Keeps a direction in which the data never varies from being scaled without limit.
const VARIANCE_FLOOR: f64 = 5e-4;

type Matrix = [[f64; LEN]; LEN];

/// A direction among patches, and how much they vary along it.
struct Component {
    variance: f64,
    direction: [f64; LEN],
}

/// The patch whose first pixel is at `y` and `x` of an image of `[size, size, 3]`.
fn patch_at(image: &[f32], size: usize, y: usize, x: usize) -> [f64; LEN] {
    // A row of the patch is nine consecutive values.
    std::array::from_fn(|at| image[3 * ((y + at / 9) * size + x) + at % 9].into())
}

fn covariance(images: &[Vec<f32>], size: usize) -> Matrix {
    let mut products = [[0.0; LEN]; LEN];
    let mut sums = [0.0; LEN];
    let mut count = 0.0f64;
    for image in images {
        for y in 0..size - 2 {
            for x in 0..size - 2 {
                let patch = patch_at(image, size, y, x);
                for ((row, sum), value) in products.iter_mut().zip(&mut sums).zip(patch) {
                    *sum += value;
                    for (product, other) in row.iter_mut().zip(patch) {
                        *product += value * other;
                    }
                }
                count += 1.0;
            }
        }
    }
    let count = count.max(1.0);
    std::array::from_fn(|row| {
        std::array::from_fn(|column| (products[row][column] - sums[row] * sums[column] / count) / count)
    })
}

/// A rotation in the plane of axes `p` and `q`.
struct Rotation {
    p: usize,
    q: usize,
    sin: f64,
    cos: f64,
}

impl Rotation {
    /// The one that makes `matrix[p][q]` zero when it is applied to both rows and columns.
    fn zeroing(matrix: &Matrix, p: usize, q: usize) -> Self {
        let angle = 0.5 * (2.0 * matrix[p][q] / (matrix[q][q] - matrix[p][p])).atan();
        let (sin, cos) = angle.sin_cos();
        Self { p, q, sin, cos }
    }

    fn apply_to_rows(&self, matrix: &mut Matrix) {
        let Self { p, q, sin, cos } = *self;
        let row_p = matrix[p];
        let row_q = matrix[q];
        matrix[p] = std::array::from_fn(|at| cos * row_p[at] - sin * row_q[at]);
        matrix[q] = std::array::from_fn(|at| sin * row_p[at] + cos * row_q[at]);
    }
}

/// A covariance matrix's eigenvalues and eigenvectors, largest first, by Jacobi's rotations.
fn principal_components(mut matrix: Matrix) -> Vec<Component> {
    const SWEEPS: usize = 12;
    let mut vectors: Matrix = std::array::from_fn(|row| std::array::from_fn(|column| f64::from(row == column)));
    for _ in 0..SWEEPS {
        for p in 0..LEN {
            for q in p + 1..LEN {
                if matrix[p][q] != 0.0 {
                    let rotation = Rotation::zeroing(&matrix, p, q);
                    rotation.apply_to_rows(&mut vectors);
                    rotation.apply_to_rows(&mut matrix);
                    matrix = std::array::from_fn(|row| std::array::from_fn(|column| matrix[column][row]));
                    rotation.apply_to_rows(&mut matrix);
                }
            }
        }
    }
    let mut components: Vec<_> =
        (0..LEN).map(|at| Component { variance: matrix[at][at], direction: vectors[at] }).collect();
    components.sort_by(|a, b| b.variance.total_cmp(&a.variance));
    components
}

impl Weights {
    pub fn needs_whitening(&self) -> bool {
        self.architecture.initialization == Initialization::Whitened
    }

    /// Sets the stem to the strongest directions in `images`, each `[size, size, 3]`. Every
    /// direction comes with both signs, so that the ReLU loses nothing.
    pub fn whiten(&mut self, images: &[Vec<f32>], size: usize) {
        let components = principal_components(covariance(images, size));
        let outputs = self.architecture.units[0].outputs;
        for (at, row) in self.parameters[0].chunks_mut(outputs).enumerate() {
            for (pair, Component { variance, direction }) in row.chunks_mut(2).zip(&components) {
                let weight = (direction[at] / (variance.max(0.0) + VARIANCE_FLOOR).sqrt()) as f32;
                pair.copy_from_slice(&[weight, -weight]);
            }
        }
    }
}
