//! Attention, which reads each head where it lies, and keeps the scores of only a few queries at a time.
//!
//! The scores are transposed, with a row for each key. Each lane is then one query, so the softmax crosses no lanes.

use std::f32::consts::LOG2_E;

use pulp::Simd;

use super::function::power_of_two;
use super::geometry::items_in;
use super::group::Group;
use super::matrices::ProductShape;
use crate::arena::LINE;
use crate::bf16::{Precision, pair_columns, pair_rows};
use crate::buffer::Buffer;
use crate::gemm::{self, TRANSPOSED_MULTIPLE};
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels, widest_tile};
use crate::parallel::{self, block};
use crate::scratch::with_scratch;
use crate::shape::len_of;
use crate::simd::{self, load_some, prefetch};

/// One head: `softmax(scale · queries · keysᵀ + bias) · values`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    /// Of the queries times the transposed keys.
    pub scores: ProductShape,
    pub value_width: usize,
    /// Positive.
    pub scale: f32,
    /// So many heads lie side by side in each row of an operand, and of the output.
    pub heads: usize,
    /// Of the queries, the keys and the values.
    pub places: [HeadPlace; 3],
}

/// Where an operand's heads are in its rows, which may hold the other operands too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadPlace {
    pub first: usize,
    pub row_len: usize,
}

impl AttentionShape {
    /// With each head's matrices by themselves.
    pub fn dense(scores: ProductShape, value_width: usize, scale: f32) -> Self {
        let places = [scores.depth, scores.depth, value_width].map(|row_len| HeadPlace { first: 0, row_len });
        Self { scores, value_width, scale, heads: 1, places }
    }

    /// The rows and the columns of one head's queries, keys and values.
    pub fn sizes(&self) -> [[usize; 2]; 3] {
        let ProductShape { rows, depth, columns } = self.scores;
        [[rows, depth], [columns, depth], [columns, self.value_width]]
    }

    /// How many sets of heads there are. `None` unless operands of these lengths all have as many.
    pub fn sets(&self, lens: [usize; 3]) -> Option<usize> {
        let [sets, of_keys, of_values] = [0, 1, 2].map(|operand| {
            let (HeadPlace { first, row_len }, [rows, width]) = (self.places[operand], self.sizes()[operand]);
            let (set_len, end) = (len_of([rows, row_len]), len_of([self.heads, width]).saturating_add(first));
            (end <= row_len && lens[operand].is_multiple_of(set_len)).then(|| lens[operand].checked_div(set_len))?
        });
        sets.filter(|_| sets == of_keys && sets == of_values)
    }
}

/// `bias` has a transposed matrix for each head. It may have fewer, which then repeat.
pub fn attention(shape: AttentionShape, operands: [&[f32]; 3], bias: Option<&[f32]>, precision: Precision) -> Buffer {
    let AttentionShape { scores: ProductShape { rows, columns, .. }, value_width, heads, .. } = shape;
    let sets = shape.sets(operands.map(<[f32]>::len)).expect("the operands have the wrong lengths");
    let bias = bias.map(|bias| (bias, items_in(bias, len_of([columns, rows]))));
    let mut output = Buffer::new(len_of([sets, rows, heads, value_width]));
    let shared = SharedMatrix::new(&mut output, heads * value_width);
    let head = |index: usize| {
        let [queries, keys, values] = [0, 1, 2].map(|operand| {
            let (HeadPlace { first, row_len }, [rows, width]) = (shape.places[operand], shape.sizes()[operand]);
            let start = index / heads * rows * row_len + first + index % heads * width;
            Matrix::new(&operands[operand][start..], rows, width, row_len)
        });
        let bias = bias.map(|(bias, count)| &bias[index % count * columns * rows..]);
        Head { queries, keys, values, bias, scale: shape.scale, precision }
    };
    parallel::for_each(sets * heads, &|index| {
        let (own_rows, own_columns) =
            (block(index / heads, rows, usize::MAX), block(index % heads, value_width, usize::MAX));
        let next = (index + 1 < sets * heads).then(|| head(index + 1));
        // SAFETY: two tasks have different rows or different columns.
        head(index).run(unsafe { shared.block(own_rows, own_columns) }, next);
    });
    output
}

#[derive(Clone, Copy)]
struct Head<'a> {
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    /// It begins with `[keys, queries]`.
    bias: Option<&'a [f32]>,
    scale: f32,
    precision: Precision,
}

impl Head<'_> {
    /// The `next` head is fetched meanwhile, since a core does not foresee reads that are so far apart.
    fn run(&self, mut output: MatrixMut, mut next: Option<Self>) {
        let Self { queries, keys, precision, .. } = *self;
        let lanes = simd::lanes();
        let widest = (widest_tile() * lanes).max(TRANSPOSED_MULTIPLE);
        let (depth, key_rows) = (precision.packed(keys.columns()), precision.packed(keys.rows()));
        let value_panels = Panels::new(self.values.columns());
        let value_width = value_panels.columns();
        let lens = [
            key_rows * value_width,
            keys.rows() * depth,
            widest * depth,
            depth * widest,
            keys.rows() * widest,
            widest * value_width,
            widest,
        ]
        .map(|len| len.next_multiple_of(lanes));
        with_scratch(lens.iter().sum(), |mut scratch| {
            let [values, key_pairs, query_pairs, transposed, scores, weighted, sums] =
                lens.map(|len| scratch.split_off_mut(..len).expect("the parts add up"));
            let values = PanelMatrix::unpacked(self.padded_values(values, value_width), value_panels);
            let keys = self.rounded(keys, key_pairs);
            let mut first = 0;
            while first < queries.rows() {
                // One panel.
                let width = lanes << (queries.rows() - first).div_ceil(lanes).min(widest_tile()).ilog2();
                let (count, stride) = (width.min(queries.rows() - first), width.max(TRANSPOSED_MULTIPLE));
                let own = self.rounded(queries.block(first..first + count, 0..queries.columns()), query_pairs);
                if count < width {
                    transposed.fill(0.0);
                }
                own.transpose_into(transposed, width);
                let right = PanelMatrix::packed(transposed, depth, Panels::new(width));
                gemm::multiply(
                    keys,
                    right,
                    MatrixMut::new(scores, keys.rows(), width, stride),
                    WriteMode::Replace,
                    precision,
                );
                self.exponentiate(&mut scores[..keys.rows() * stride], first, &mut sums[..width], next.take());
                let shares = Matrix::new(scores, key_rows, count.next_multiple_of(TRANSPOSED_MULTIPLE), stride);
                let target = MatrixMut::dense(weighted, count, value_width);
                gemm::multiply_transposed(shares, values, target, WriteMode::Replace, precision);
                // The output has fewer numbers to divide than the scores have.
                vectorized!(|simd| for (row, (weighted, sum)) in
                    weighted.chunks(value_width).zip(&sums[..count]).enumerate()
                {
                    scale_into(simd, output.row_mut(first + row), weighted, 1.0 / sum);
                });
                first += count;
            }
        });
    }

    #[inline(always)]
    fn prefetch_row(&self, row: usize) {
        let fetch = |start: *const f32, stride: usize, len: usize| {
            for line in 0..len.div_ceil(LINE) {
                prefetch(start.wrapping_add(row * stride + line * LINE));
            }
        };
        for matrix in [&self.queries, &self.keys, &self.values] {
            fetch(matrix.start(), matrix.stride(), matrix.columns());
        }
        if let Some(bias) = self.bias {
            fetch(bias.as_ptr(), self.queries.rows(), self.queries.rows());
        }
    }

    /// In bf16, with each two columns as one.
    fn rounded<'a>(&self, matrix: Matrix<'a>, room: &'a mut [f32]) -> Matrix<'a> {
        if self.precision == Precision::F32 {
            return matrix;
        }
        pair_columns(matrix, room);
        Matrix::dense(room, matrix.rows(), matrix.columns().div_ceil(2))
    }

    /// In bf16, with each two rows as one.
    fn padded_values<'a>(&self, room: &'a mut [f32], width: usize) -> Matrix<'a> {
        let (rows, columns) = (self.precision.packed(self.values.rows()), self.values.columns());
        if columns < width {
            room.fill(0.0);
        }
        let mut target = MatrixMut::new(room, rows, columns, width);
        match self.precision {
            Precision::F32 => vectorized!(|simd| for row in 0..rows {
                simd::copy(simd, target.row_mut(row), self.values.row(row));
            }),
            Precision::Bf16 => pair_rows(self.values, target),
        }
        Matrix::dense(room, rows, width)
    }

    /// Makes the scores of the queries from `first` on proportional to their softmax, and gives each one's sum. In
    /// bf16, each two rows become one.
    fn exponentiate(&self, scores: &mut [f32], first: usize, sums: &mut [f32], next: Option<Self>) {
        match sums.len() / simd::lanes() {
            1 => vectorized!(|simd| self.exponentiate_with::<_, 1>(simd, scores, first, sums, next)),
            2 => vectorized!(|simd| self.exponentiate_with::<_, 2>(simd, scores, first, sums, next)),
            _ => vectorized!(|simd| self.exponentiate_with::<_, 4>(simd, scores, first, sums, next)),
        }
    }

    #[inline(always)]
    fn exponentiate_with<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        scores: &mut [f32],
        first: usize,
        sums: &mut [f32],
        next: Option<Self>,
    ) {
        let (scores, keys) = (S::as_mut_simd_f32s(scores).0, self.keys.rows());
        let stride = scores.len() / keys;
        let zeros = Group::new(simd, [simd.splat_f32s(0.0); VECTORS]);
        let mut largest = zeros.all(f32::NEG_INFINITY).vectors;
        for (key, row) in scores.chunks_exact_mut(stride).enumerate() {
            let row = &mut row[..VECTORS];
            for at in 0..VECTORS {
                if let Some(bias) = self.bias {
                    // Lanes that have no query get the next key's terms.
                    let terms = load_some(simd, &bias[key * self.queries.rows() + first + at * S::F32_LANES..]);
                    row[at] = simd.mul_add_e_f32s(row[at], simd.splat_f32s(self.scale), terms);
                }
                largest[at] = simd.max_f32s(largest[at], row[at]);
            }
        }
        let factor = LOG2_E * if self.bias.is_some() { 1.0 } else { self.scale };
        let (mut total, mut earlier) = (zeros, zeros);
        for key in 0..keys {
            if let Some(next) = &next {
                next.prefetch_row(key);
            }
            let row = *scores[key * stride..].first_chunk().expect("the row is whole");
            let powers = power_of_two((Group::new(simd, row) - Group::new(simd, largest)) * factor);
            total = total + powers;
            let (place, result) = match (self.precision, key % 2) {
                (Precision::F32, _) => (key, powers),
                (Precision::Bf16, 0) if key + 1 < keys => {
                    earlier = powers;
                    continue;
                }
                (Precision::Bf16, 0) => (key / 2, powers.paired_with(zeros)),
                (Precision::Bf16, _) => (key / 2, earlier.paired_with(powers)),
            };
            *scores[place * stride..].first_chunk_mut().expect("the row is whole") = result.vectors;
        }
        S::as_mut_simd_f32s(sums).0.copy_from_slice(&total.vectors);
    }
}

/// `from` is at least as long as `to`.
#[inline(always)]
fn scale_into<S: Simd>(simd: S, to: &mut [f32], from: &[f32], factor: f32) {
    for (to, &from) in to.chunks_mut(S::F32_LANES).zip(S::as_simd_f32s(from).0) {
        simd::store_some(simd, to, simd.mul_f32s(from, simd.splat_f32s(factor)));
    }
}
