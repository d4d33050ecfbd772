//! A convolution or a linear layer as direct products.

use std::ops::Range;

use super::depthwise::Expansion;
use super::function::Function;
use super::geometry::{Convolution, Sliding, items_in};
use super::layer::{Layer, Operands, Rounded};
use super::movement::pad;
use super::product::{Addend, Left, Reach, Right, Tasks};
use super::tile::Rows;
use crate::bf16::{Precision, paired_columns};
use crate::buffer::Buffer;
use crate::matrix::{Matrix, SharedMatrix};
use crate::parallel;
use crate::scratch::with_scratch;
use crate::shape::len_of;

/// One product for each group.
pub struct Products {
    /// With the input as the products read it: already padded, and perhaps in pairs.
    conv: Convolution,
    groups: Vec<Right>,
    reach: Reach,
    pub precision: Precision,
    /// See [`in_pixel_pairs`].
    has_pixel_pairs: bool,
}

/// An odd number of channels cannot be paired. With an even stride, each two pixels of the padded input can count as one.
fn in_pixel_pairs(conv: &Convolution) -> Option<Convolution> {
    let Convolution { pixels: [height, width], inputs, groups, window, .. } = *conv;
    let Sliding { size, stride, dilation, padding: [vertical, horizontal] } = window;
    let applies = inputs % 2 == 1 && groups == 1 && stride[1].is_multiple_of(2) && dilation[1] == 1;
    applies
        .then(|| Convolution {
            pixels: [vertical.0 + height + vertical.1, (horizontal.0 + width + horizontal.1 + size[1] % 2) / 2],
            inputs: 2 * inputs,
            window: Sliding {
                size: [size[0], size[1].div_ceil(2)],
                stride: [stride[0], stride[1] / 2],
                dilation,
                padding: [(0, 0); 2],
            },
            ..*conv
        })
        // The input is padded, and never cut.
        .filter(|widened| 2 * widened.pixels[1] >= horizontal.0 + width)
}

impl Products {
    pub fn pack(original: &Convolution, weights: &[f32], bias: &[f32], precision: Precision) -> Self {
        if let Some(widened) = in_pixel_pairs(original).filter(|_| precision == Precision::Bf16) {
            let [row_len, widened_len] =
                [original, &widened].map(|conv| conv.window.size[1] * conv.inputs * conv.outputs);
            let weights = pad(weights, &[row_len], &[(0, widened_len - row_len)], 0.0);
            return Self { has_pixel_pairs: true, ..Self::pack(&widened, &weights, bias, precision) };
        }
        let Convolution { outputs, groups, window, .. } = *original;
        let precision = if (original.inputs / groups).is_multiple_of(2) { precision } else { Precision::F32 };
        let mut conv = Convolution { inputs: original.inputs / precision.packing(), ..*original };
        for axis in 0..2 {
            conv.pixels[axis] += window.padding[axis].0 + window.padding[axis].1;
            conv.window.padding[axis] = (0, 0);
        }
        // Without groups or gaps, each row of the window is one run.
        let taps_in_run = if groups == 1 && window.dilation[1] == 1 { window.size[1] } else { 1 };
        let mut offsets = Vec::new();
        for y in 0..window.size[0] {
            for x in (0..window.size[1]).step_by(taps_in_run) {
                offsets.push((y * window.dilation[0] * conv.pixels[1] + x * window.dilation[1]) * conv.inputs);
            }
        }
        let reach = Reach::new(offsets, taps_in_run * conv.inputs / groups);
        let weights = Matrix::dense(weights, original.depth(), outputs);
        let pack = |columns: Range<usize>| {
            Right::pack(weights.block(0..weights.rows(), columns.clone()), &bias[columns], precision)
        };
        Self {
            conv,
            groups: parallel::blocks(0..outputs, outputs / groups).map(pack).collect(),
            reach,
            precision,
            has_pixel_pairs: false,
        }
    }

    pub fn can_round(&self) -> Rounded {
        Rounded {
            input: self.precision == Precision::Bf16 && !self.has_pixel_pairs,
            output: matches!(&self.groups[..], [only] if only.can_give_pairs(&self.reach)),
        }
    }

    pub fn as_expansion(&self, function: Function) -> Expansion<'_> {
        Expansion { weights: &self.groups[0], reach: &self.reach, inputs: self.conv.inputs, function }
    }

    /// `None` if the products can read the input as it is.
    pub fn prepared(&self, original: &Convolution, input: &[f32], is_rounded: bool) -> Option<Buffer> {
        let paired = |values: &[f32]| paired_columns(Matrix::dense(values, 1, values.len()));
        let [vertical, horizontal] = original.window.padding;
        if self.has_pixel_pairs {
            let [height, width] = original.pixels;
            let amounts = [vertical, (horizontal.0, 2 * self.conv.pixels[1] - horizontal.0 - width), (0, 0)];
            return Some(paired(&pad(input, &[height, width, original.inputs], &amounts, 0.0)));
        }
        let pairs = (self.precision == Precision::Bf16 && !is_rounded).then(|| paired(input));
        if [vertical, horizontal] == [(0, 0); 2] {
            return pairs;
        }
        let shape = [original.pixels[0], original.pixels[1], self.conv.inputs];
        Some(pad(pairs.as_deref().unwrap_or(input), &shape, &[vertical, horizontal, (0, 0)], 0.0))
    }

    pub fn run(&self, layer: &Layer, operands: Operands, rounded: Rounded) -> Buffer {
        assert!(!rounded.input || self.can_round().input, "the input cannot be rounded");
        assert!(
            !rounded.output || self.can_round().output && operands.residual.is_none(),
            "the output cannot be rounded"
        );
        let Convolution { inputs, outputs, groups, .. } = self.conv;
        let prepared = self.prepared(&layer.conv, operands.input, rounded.input);
        let input = prepared.as_deref().unwrap_or(operands.input);
        let rows = items_in(input, self.conv.input_len()) * len_of(self.conv.output_pixels());
        let packing = if rounded.output { 2 } else { 1 };
        let mut output = Buffer::new(len_of([rows, outputs / packing]));
        assert!(
            operands.residual.is_none_or(|values| values.len() == output.len()),
            "the residual has the wrong length"
        );
        let residual = operands.residual.map(|values| Matrix::dense(values, rows, outputs));

        let shared = SharedMatrix::new(&mut output, outputs / packing);
        Tasks::new(rows, &self.reach, &self.groups[0]).for_each(&|rows, panels| {
            self.with_rows(input, operands.gate, rows.clone(), |values, starts| {
                for (group, weights) in self.groups.iter().enumerate() {
                    let left = Left::new(&values[group * (inputs / groups)..], starts, &self.reach);
                    let columns = weights.columns(&panels);
                    let first = group * (outputs / groups);
                    let channels = first + columns.start..first + columns.end;
                    let addend = residual.map_or(Addend::Nothing, |residual| {
                        Addend::Residual(residual.block(rows.clone(), channels.clone()))
                    });
                    // SAFETY: two tasks have different rows, or different columns of each group.
                    let mut target =
                        unsafe { shared.block(rows.clone(), channels.start / packing..channels.end / packing) };
                    if rounded.output {
                        weights.multiply_into_pairs(left, panels.clone(), &mut target, layer.function);
                    } else {
                        weights.multiply(left, panels.clone(), &mut target, addend, layer.function);
                    }
                }
            });
        });
        output
    }

    /// Lends the values that hold the patches of some output pixels, and where each patch starts.
    fn with_rows(&self, input: &[f32], gate: Option<&[f32]>, rows: Range<usize>, work: impl FnOnce(&[f32], Rows)) {
        let inputs = self.conv.inputs;
        let even = Rows::even(rows.len(), inputs);
        if let Some(gate) = gate {
            let image_rows = len_of(self.conv.pixels);
            return with_scratch(rows.len() * inputs, |gated| {
                vectorized!(|simd| for (row, target) in rows.zip(gated.chunks_mut(inputs)) {
                    let factors = &gate[row / image_rows * inputs..][..inputs];
                    crate::simd::multiply(simd, target, &input[row * inputs..][..inputs], factors);
                });
                work(gated, even);
            });
        }
        if self.conv.is_linear() {
            return work(&input[rows.start * inputs..], even);
        }
        let [height, width] = self.conv.pixels;
        let [output_height, output_width] = self.conv.output_pixels();
        let [down, across] = self.conv.window.stride;
        let mut starts = Vec::with_capacity(rows.len());
        for line in rows.start / output_width..rows.end.div_ceil(output_width) {
            let first = line * output_width;
            let line_start = (line / output_height * height + line % output_height * down) * width;
            let columns = rows.start.saturating_sub(first)..output_width.min(rows.end - first);
            starts.extend(columns.map(|x| (line_start + x * across) * inputs));
        }
        work(input, Rows::listed(&starts));
    }
}
