//! Softmax and layer norm, which work on each row by itself.

use std::f32::consts::LOG2_E;

use pulp::Simd;

use super::function::power_of_two;
use super::geometry::items_in;
use super::group::Group;
use crate::buffer::Buffer;
use crate::parallel;
use crate::simd::{load_some, store_some};

/// Floats that are worth a task.
const TASK_LEN: usize = 32 * 1024;

/// Calls `work` with some whole rows of the input, and the same rows of the output.
fn in_tasks(input: &[f32], width: usize, work: impl Fn(&[f32], &mut [f32]) + Sync) -> Buffer {
    items_in(input, width);
    let task_len = TASK_LEN.next_multiple_of(width);
    let mut output = Buffer::new(input.len());
    parallel::for_each_chunk(&mut output, task_len, |task, output| {
        work(&input[task * task_len..][..output.len()], output);
    });
    output
}

pub fn softmax(input: &[f32], width: usize) -> Buffer {
    in_tasks(input, width, |input, output| {
        output.copy_from_slice(input);
        vectorized!(|simd| for row in output.chunks_mut(width) {
            let factor = 1.0 / exponentiate(simd, row);
            for value in row {
                *value *= factor;
            }
        });
    })
}

/// Makes a row proportional to its softmax, and returns its sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, row: &mut [f32]) -> f32 {
    const AT_ONCE: usize = 4;
    let (vectors, rest) = S::as_mut_simd_f32s(row);
    let (groups, others) = vectors.as_chunks_mut::<AT_ONCE>();
    let mut largest = [simd.splat_f32s(f32::NEG_INFINITY); AT_ONCE];
    for group in &*groups {
        for at in 0..AT_ONCE {
            largest[at] = simd.max_f32s(largest[at], group[at]);
        }
    }
    let mut largest = simd.max_f32s(simd.max_f32s(largest[0], largest[1]), simd.max_f32s(largest[2], largest[3]));
    for &vector in &*others {
        largest = simd.max_f32s(largest, vector);
    }
    let largest = rest.iter().copied().fold(simd.reduce_max_f32s(largest), f32::max);
    let mut sums = Group::new(simd, [simd.splat_f32s(0.0); AT_ONCE]);
    for group in groups {
        let powers = power_of_two((Group::new(simd, *group) - largest) * LOG2_E);
        *group = powers.vectors;
        sums = sums + powers;
    }
    let [first, second, third, fourth] = sums.vectors;
    let mut sum = simd.add_f32s(simd.add_f32s(first, second), simd.add_f32s(third, fourth));
    for vector in others {
        [*vector] = power_of_two((Group::new(simd, [*vector]) - largest) * LOG2_E).vectors;
        sum = simd.add_f32s(sum, *vector);
    }
    if !rest.is_empty() {
        let [powers] = power_of_two((Group::new(simd, [load_some(simd, rest)]) - largest) * LOG2_E).vectors;
        store_some(simd, rest, powers);
    }
    simd.reduce_sum_f32s(sum) + rest.iter().sum::<f32>()
}

/// The sum of `term` of each value. It is given vectors, of which a last one is filled up with `neutral`.
#[inline(always)]
pub(super) fn sum_of<S: Simd>(simd: S, values: &[f32], neutral: f32, term: impl Fn(S::f32s) -> S::f32s) -> f32 {
    let (vectors, rest) = S::as_simd_f32s(values);
    let (fours, others) = vectors.as_chunks::<4>();
    let mut sums = [simd.splat_f32s(0.0); 4];
    for four in fours {
        for index in 0..4 {
            sums[index] = simd.add_f32s(sums[index], term(four[index]));
        }
    }
    let mut sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    for &vector in others {
        sum = simd.add_f32s(sum, term(vector));
    }
    if !rest.is_empty() {
        let mut last = [simd.splat_f32s(neutral)];
        bytemuck::cast_slice_mut(&mut last)[..rest.len()].copy_from_slice(rest);
        sum = simd.add_f32s(sum, term(last[0]));
    }
    simd.reduce_sum_f32s(sum)
}

/// Rows are as long as `scale` and `bias`.
pub fn layer_norm(input: &[f32], scale: &[f32], bias: &[f32], epsilon: f32) -> Buffer {
    #[inline(always)]
    fn normalize<S: Simd>(simd: S, row: &[f32], output: &mut [f32], [scale, bias]: [&[f32]; 2], epsilon: f32) {
        let width = row.len();
        let mean = sum_of(simd, row, 0.0, std::convert::identity) / width as f32;
        let squares = sum_of(
            simd,
            row,
            mean,
            #[inline(always)]
            |vector| {
                let difference = simd.sub_f32s(vector, simd.splat_f32s(mean));
                simd.mul_f32s(difference, difference)
            },
        );
        let factor = 1.0 / (squares / width as f32 + epsilon).sqrt();
        for (((output, value), scale), bias) in output.iter_mut().zip(row).zip(scale).zip(bias) {
            *output = (value - mean) * factor * scale + bias;
        }
    }
    let width = scale.len();
    assert_eq!(bias.len(), width, "the bias has the wrong length");
    in_tasks(input, width, |input, output| {
        vectorized!(|simd| for (row, output) in input.chunks(width).zip(output.chunks_mut(width)) {
            normalize(simd, row, output, [scale, bias], epsilon);
        });
    })
}
