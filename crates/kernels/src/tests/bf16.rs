use dawnwatch_testing::seeded;
use half::bf16;
use proptest::prelude::*;

use super::Random;
use crate::bf16::{pair_rows, paired_columns};
use crate::matrix::{Matrix, MatrixMut};

/// Halfway between two neighbours in bf16, rounding down and up; too large for it; and what is no number.
const AWKWARD: [f32; 6] = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, f32::MAX, f32::NEG_INFINITY, f32::NAN, -0.0];

/// Asserts that `pair` holds these two numbers, rounded. A missing one is zero.
#[track_caller]
fn assert_holds(pair: f32, numbers: [Option<&f32>; 2]) {
    let halves = [pair.to_bits() as u16, (pair.to_bits() >> 16) as u16].map(bf16::from_bits);
    for (found, number) in halves.into_iter().zip(numbers) {
        let expected = bf16::from_f32(number.copied().unwrap_or(0.0));
        let is_same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
        assert!(is_same, "{number:?} became {found}");
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn pairs_are_rounded_to_the_nearest(rows in 1..6usize, columns in 1..80usize, gap in 0..3usize, seed: u64) {
        let stride = columns + gap;
        let mut values = Random::new(seed).values((rows - 1) * stride + columns);
        for (value, awkward) in values.iter_mut().step_by(5).zip(AWKWARD) {
            *value = awkward;
        }
        let matrix = Matrix::new(&values, rows, columns, stride);
        let at = |row: usize, column: usize| if row < rows { matrix.row(row).get(column) } else { None };

        let width = columns.div_ceil(2);
        let pairs = paired_columns(matrix);
        prop_assert_eq!(pairs.len(), rows * width);
        for (index, &pair) in pairs.iter().enumerate() {
            assert_holds(pair, [0, 1].map(|half| at(index / width, index % width * 2 + half)));
        }

        let mut pairs = vec![1.0; rows.div_ceil(2) * columns];
        pair_rows(matrix, MatrixMut::dense(&mut pairs, rows.div_ceil(2), columns));
        for (index, &pair) in pairs.iter().enumerate() {
            assert_holds(pair, [0, 1].map(|half| at(index / columns * 2 + half, index % columns)));
        }
    }
}
