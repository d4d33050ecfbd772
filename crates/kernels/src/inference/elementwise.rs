//! Functions of each value, arithmetic with broadcasting, and reductions along an axis.

use pulp::Simd;

use super::function::{Function, apply_in_place};
use super::geometry::items_in;
use super::movement::{Offsets, Step};
use super::rows::sum_of;
use crate::buffer::Buffer;
use crate::parallel;
use crate::shape::len_of;

/// Floats that are copied and then changed while they are in the first-level cache.
const PIECE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Max,
    Min,
    /// 1 where the left is greater, and otherwise 0.
    Greater,
    /// The right where the left is not 0, and otherwise 0.
    Mask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
}

impl Arithmetic {
    /// `Max` and `Min` give a NaN if either side is one.
    #[inline(always)]
    pub fn of(self, left: f32, right: f32) -> f32 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Max if (right > left) | right.is_nan() => right,
            Self::Min if (right < left) | right.is_nan() => right,
            Self::Max | Self::Min => left,
            Self::Greater => f32::from(left > right),
            Self::Mask if left == 0.0 => 0.0,
            Self::Mask => right,
        }
    }
}

pub fn map(function: Function, input: &[f32]) -> Buffer {
    let mut output = Buffer::new(input.len());
    parallel::for_each_chunk(&mut output, PIECE, |index, output| {
        output.copy_from_slice(&input[index * PIECE..][..output.len()]);
        apply_in_place(function, output);
    });
    output
}

/// The shapes have the same number of axes. Where they differ, one extent is 1, and that operand repeats.
pub fn combine(arithmetic: Arithmetic, operands: [&[f32]; 2], shapes: [&[usize]; 2]) -> Buffer {
    assert_eq!(shapes[0].len(), shapes[1].len(), "the shapes have different numbers of axes");
    // From the innermost axis outwards. Neighbours that broadcast alike become one.
    let mut steps: [Vec<Step>; 2] = Default::default();
    let mut lens = [1usize; 2];
    let mut previous = None;
    for (&left, &right) in shapes[0].iter().zip(shapes[1]).rev().filter(|&(&left, &right)| left != 1 || right != 1) {
        assert!(left.min(right) > 0 && (left == right || left.min(right) == 1), "the shapes do not broadcast");
        let extent = left.max(right);
        let moves = [left > 1, right > 1];
        for side in 0..2 {
            match steps[side].last_mut() {
                Some(step) if previous == Some(moves) => step.count = step.count.saturating_mul(extent),
                _ => {
                    steps[side].push(Step { count: extent, stride: if moves[side] { lens[side] as isize } else { 0 } })
                }
            }
            lens[side] = lens[side].saturating_mul([left, right][side]);
        }
        previous = Some(moves);
    }
    assert_eq!(operands.map(<[f32]>::len), lens, "an operand has the wrong length");
    let mut output = Buffer::new(steps[0].iter().fold(1, |len, step| step.count.saturating_mul(len)));
    let sides = [0, 1].map(|side| {
        let inner = steps[side].first().copied().unwrap_or(Step { count: 1, stride: 1 });
        let outer: Vec<Step> = steps[side].iter().skip(1).rev().copied().collect();
        Side { values: operands[side], inner, starts: Offsets::new(0, &outer) }
    });
    vectorized!(|_| match arithmetic {
        Arithmetic::Add => combine_rows(Arithmetic::Add, sides, &mut output),
        Arithmetic::Subtract => combine_rows(Arithmetic::Subtract, sides, &mut output),
        Arithmetic::Multiply => combine_rows(Arithmetic::Multiply, sides, &mut output),
        Arithmetic::Divide => combine_rows(Arithmetic::Divide, sides, &mut output),
        Arithmetic::Max => combine_rows(Arithmetic::Max, sides, &mut output),
        rarer => combine_rows(rarer, sides, &mut output),
    });
    output
}

/// An operand, as it is read for each row of the output.
struct Side<'a> {
    values: &'a [f32],
    inner: Step,
    starts: Offsets,
}

#[inline(always)]
fn combine_rows(arithmetic: Arithmetic, [left, right]: [Side; 2], output: &mut [f32]) {
    for ((row, left_start), right_start) in output.chunks_mut(left.inner.count).zip(left.starts).zip(right.starts) {
        let lefts = &left.values[left_start..];
        let rights = &right.values[right_start..];
        if left.inner.stride == 0 {
            let left = lefts[0];
            for (output, &right) in row.iter_mut().zip(rights) {
                *output = arithmetic.of(left, right);
            }
        } else if right.inner.stride == 0 {
            let right = rights[0];
            for (output, &left) in row.iter_mut().zip(lefts) {
                *output = arithmetic.of(left, right);
            }
        } else {
            for ((output, &left), &right) in row.iter_mut().zip(lefts).zip(rights) {
                *output = arithmetic.of(left, right);
            }
        }
    }
}

/// Reduces each `[along, inner]` matrix to one row.
pub fn reduce(reduction: Reduction, input: &[f32], along: usize, inner: usize) -> Buffer {
    let item_len = len_of([along, inner]);
    let mut output = Buffer::new(items_in(input, item_len) * inner);
    vectorized!(|simd| for (item, output) in input.chunks(item_len).zip(output.chunks_mut(inner)) {
        if inner == 1 && reduction != Reduction::Max {
            output[0] = sum_of(simd, item, 0.0, std::convert::identity);
            continue;
        }
        let (first, others) = item.split_at(inner);
        output.copy_from_slice(first);
        if reduction == Reduction::Max {
            for row in others.chunks(inner) {
                keep_larger(simd, output, row);
            }
        } else {
            crate::simd::add_rows(simd, output, others);
        }
    });
    if reduction == Reduction::Mean {
        for sum in output.iter_mut() {
            *sum /= along as f32;
        }
    }
    output
}

#[inline(always)]
pub(super) fn keep_larger<S: Simd>(simd: S, largest: &mut [f32], values: &[f32]) {
    let (largest, largest_rest) = S::as_mut_simd_f32s(largest);
    let (values, values_rest) = S::as_simd_f32s(values);
    for (largest, &value) in largest.iter_mut().zip(values) {
        let larger = simd.select_f32s(simd.less_than_f32s(*largest, value), value, *largest);
        *largest = simd.select_f32s(simd.equal_f32s(value, value), larger, value);
    }
    for (largest, &value) in largest_rest.iter_mut().zip(values_rest) {
        *largest = Arithmetic::Max.of(*largest, value);
    }
}
