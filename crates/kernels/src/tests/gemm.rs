use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::{Random, assert_close, widen};
use crate::bf16::Precision::F32;
use crate::gemm::{self, TRANSPOSED_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, WriteMode};
use crate::panels::{PanelMatrix, Panels};

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    depth: usize,
    /// Before rounding up to whole vectors.
    columns: usize,
    /// Floats between the rows of the left matrix, and between those of the output.
    gap: usize,
    mode: WriteMode,
    seed: u64,
}

/// In a slice that ends with its last row.
struct Strided {
    values: Vec<f32>,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Strided {
    fn new(random: &mut Random, rows: usize, columns: usize, gap: usize) -> Self {
        let stride = columns + gap;
        Self { values: random.values(rows * stride - gap), rows, columns, stride }
    }

    fn view(&self) -> Matrix<'_> {
        Matrix::new(&self.values, self.rows, self.columns, self.stride)
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.stride + column]
    }
}

impl Case {
    /// Compares the whole output, so that a write between its rows is seen too.
    fn check(
        &self,
        left: impl Fn(usize, usize) -> f32,
        right: impl Fn(usize, usize) -> f32,
        multiply: impl Fn(MatrixMut),
    ) {
        let columns = Panels::new(self.columns).columns();
        let mut output = Strided::new(&mut Random::new(!self.seed), self.rows, columns, self.gap);
        let mut expected = widen(&output.values);
        for row in 0..self.rows {
            for column in 0..columns {
                let sum: f64 =
                    (0..self.depth).map(|step| f64::from(left(row, step)) * f64::from(right(step, column))).sum();
                let value = &mut expected[row * output.stride + column];
                *value = if self.mode == WriteMode::Add { *value + sum } else { sum };
            }
        }
        multiply(MatrixMut::new(&mut output.values, self.rows, columns, output.stride));
        assert_close("the product", &output.values, &expected);
    }

    fn check_plain(&self) {
        let mut random = Random::new(self.seed);
        let panels = Panels::new(self.columns);
        let left = Strided::new(&mut random, self.rows, self.depth, self.gap);
        let right = random.values(self.depth * panels.columns());
        self.check(
            |row, step| left.at(row, step),
            |step, column| right[self.packed_index(panels, step, column)],
            |output| {
                gemm::multiply(left.view(), PanelMatrix::packed(&right, self.depth, panels), output, self.mode, F32)
            },
        );
    }

    fn check_transposed(&self) {
        let mut random = Random::new(self.seed);
        let panels = Panels::new(self.columns);
        let mut left = Strided::new(&mut random, self.depth, self.rows.next_multiple_of(TRANSPOSED_MULTIPLE), self.gap);
        // The padding must reach no result.
        for row in left.values.chunks_mut(left.stride) {
            row[self.rows..].fill(f32::NAN);
        }
        let right = random.values(self.depth * panels.columns());
        let multiply = |right, output: MatrixMut| gemm::multiply_transposed(left.view(), right, output, self.mode, F32);
        self.check(
            |row, step| left.at(step, row),
            |step, column| right[self.packed_index(panels, step, column)],
            |output| multiply(PanelMatrix::packed(&right, self.depth, panels), output),
        );
        self.check(
            |row, step| left.at(step, row),
            |step, column| right[step * panels.columns() + column],
            |output| {
                multiply(PanelMatrix::unpacked(Matrix::dense(&right, self.depth, panels.columns()), panels), output)
            },
        );
    }

    fn packed_index(&self, panels: Panels, step: usize, column: usize) -> usize {
        (column / panels.width() * self.depth + step) * panels.width() + column % panels.width()
    }
}

fn any_case() -> impl Strategy<Value = Case> {
    let depth = prop_oneof![3 => 1..20usize, 2 => prop_oneof![Just(16), Just(32)], 1 => 250..270usize, 1 => Just(513)];
    let columns = prop_oneof![1..100usize, Just(64), Just(128)];
    let mode = prop_oneof![Just(WriteMode::Replace), Just(WriteMode::Add)];
    (1..28usize, depth, columns, 0..3usize, mode, any::<u64>())
        .prop_map(|(rows, depth, columns, gap, mode, seed)| Case { rows, depth, columns, gap, mode, seed })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn plain_product(case in any_case()) {
        case.check_plain();
    }

    #[test]
    fn transposed_product(case in any_case()) {
        case.check_transposed();
    }
}

/// A last tile that is partly empty is where a product could read too far.
#[test]
fn every_height_of_last_tile() {
    for rows in 1..=gemm::ROW_MULTIPLE {
        for columns in [1, 2, 8, 16, 32, 64] {
            let case = Case { rows, depth: 5, columns, gap: 0, mode: WriteMode::Add, seed: 1 };
            case.check_plain();
            case.check_transposed();
        }
    }
}
