//! Convolution of any shape: a block of pixels' patches is gathered in cache, then multiplied.

use std::ops::Range;

use pulp::Simd;

use super::buffer::{Buffer, staggered, with_scratch};
use super::conv::{Forward, batch_parts, sum_parts, transpose};
use super::finish::{Finish, Writer};
use super::gemm::{Panels, Product, ROW_MULTIPLE};
use super::parallel::{self, Disjoint, block, blocks, even_block};
use super::simd;
use crate::shape::ConvShape;

/// Floats of patches gathered at once: well inside a second-level cache.
const PATCH_BUDGET: usize = 64 * 1024;

/// The patch matrix of one group: a row for each output pixel, a column for each weight.
#[derive(Clone, Copy)]
struct Patches<'a> {
    shape: &'a ConvShape,
    channels: usize,
    depth: usize,
}

impl<'a> Patches<'a> {
    fn new(shape: &'a ConvShape) -> Self {
        let channels = shape.inputs / shape.groups;
        Self { shape, channels, depth: shape.window.size.pow(2) * channels }
    }

    /// Whether the input, as it lies, is the patch matrix.
    fn is_the_input(&self) -> bool {
        let window = self.shape.window;
        window.size == 1 && window.stride == 1 && window.padding == [(0, 0); 2]
    }

    fn block_rows(&self) -> usize {
        (PATCH_BUDGET / self.depth).clamp(2 * ROW_MULTIPLE, 8 * ROW_MULTIPLE)
    }

    /// Visits a block of the matrix in runs that are consecutive in the input: the run's offset
    /// in a copy of the block with rows `stride` apart, its offset in the input (`None` in the
    /// padding), and its length.
    #[inline(always)]
    fn runs(
        &self,
        (group, rows, columns): (usize, Range<usize>, Range<usize>),
        stride: usize,
        mut visit: impl FnMut(usize, Option<usize>, usize),
    ) {
        let ConvShape { height, width, inputs, window, .. } = *self.shape;
        let [out_height, out_width] = window.output([height, width]);
        let line = rows.start / out_width;
        let (mut image, mut y, mut x) = (line / out_height, line % out_height, rows.start % out_width);
        let span = window.size * self.channels;
        let tap_rows = columns.start / span..columns.end.div_ceil(span);
        let is_whole = self.shape.groups == 1 && columns.len() == self.depth;
        for row in 0..rows.len() {
            let unbroken = self.shape.groups == 1
                && window.source(1, x, 0, width).is_some()
                && window.source(1, x, window.size - 1, width).is_some();
            if unbroken && is_whole {
                let column = x * window.stride - window.padding[1].0;
                for tap_y in 0..window.size {
                    let source =
                        window.source(0, y, tap_y, height).map(|y| ((image * height + y) * width + column) * inputs);
                    visit(row * stride + tap_y * span, source, span);
                }
            } else {
                let (pieces, len) = if unbroken { (1, span) } else { (window.size, self.channels) };
                for tap_y in tap_rows.clone() {
                    let source_y = window.source(0, y, tap_y, height);
                    for tap_x in 0..pieces {
                        let first = tap_y * span + tap_x * len;
                        let (start, end) = (first.max(columns.start), (first + len).min(columns.end));
                        if start < end {
                            let source = source_y.zip(window.source(1, x, tap_x, width)).map(|(y, x)| {
                                ((image * height + y) * width + x) * inputs + group * self.channels + start - first
                            });
                            visit(row * stride + start - columns.start, source, end - start);
                        }
                    }
                }
            }
            x += 1;
            if x == out_width {
                (x, y) = (0, y + 1);
                if y == out_height {
                    (y, image) = (0, image + 1);
                }
            }
        }
    }

    fn gather(&self, part: (usize, Range<usize>, Range<usize>), input: &[f32], (target, stride): (&mut [f32], usize)) {
        vectorized!(|simd| self.runs(
            part,
            stride,
            #[inline(always)]
            |offset, source, len| match source {
                Some(at) => simd::copy(simd, &mut target[offset..][..len], &input[at..][..len]),
                None => target[offset..][..len].fill(0.0),
            }
        ));
    }

    /// Adds a block of patches back where `gather` would take it from. `target` begins at
    /// offset `base` of the whole input.
    fn scatter(
        &self,
        part: (usize, Range<usize>, Range<usize>),
        (patches, stride): (&[f32], usize),
        (target, base): (&mut [f32], usize),
    ) {
        vectorized!(|simd| self.runs(
            part,
            stride,
            #[inline(always)]
            |offset, source, len| if let Some(at) = source {
                simd::add(simd, &mut target[at - base..][..len], &patches[offset..][..len]);
            }
        ));
    }
}

/// Packs each group's `[depth, outputs]` matrix into panels, padded with zeros.
pub fn pack(shape: &ConvShape, weights: &[f32]) -> Buffer {
    let (depth, outputs) = (Patches::new(shape).depth, shape.outputs / shape.groups);
    let panels = Panels::new(outputs);
    let mut packed = Buffer::new(shape.groups * depth * panels.columns);
    parallel::for_each_chunk(&mut packed, depth * panels.width, |index, panel| {
        let columns = block(index % panels.count(), panels.width, outputs);
        let first = index / panels.count() * outputs + columns.start;
        for (line, source) in panel.chunks_mut(panels.width).zip(weights.chunks(shape.outputs)) {
            line[..columns.len()].copy_from_slice(&source[first..first + columns.len()]);
            line[columns.len()..].fill(0.0);
        }
    });
    packed
}

/// Packs each group's `[outputs, depth]` matrix likewise.
fn pack_transposed(shape: &ConvShape, weights: &[f32]) -> Buffer {
    let (depth, outputs) = (Patches::new(shape).depth, shape.outputs / shape.groups);
    let panels = Panels::new(depth);
    let mut packed = Buffer::new(shape.groups * outputs * panels.columns);
    parallel::for_each_chunk(&mut packed, outputs * panels.width, |index, panel| {
        let rows = block(index % panels.count(), panels.width, depth);
        if rows.len() < panels.width {
            panel.fill(0.0);
        }
        let source = &weights[rows.start * shape.outputs + index / panels.count() * outputs..];
        transpose(rows.len(), outputs, (source, shape.outputs), (panel, panels.width));
    });
    packed
}

pub fn forward(pass: &Forward, output: &mut [f32]) -> Vec<f64> {
    let shape = pass.shape;
    let patches = Patches::new(shape);
    let (depth, outputs, pixels) = (patches.depth, shape.outputs / shape.groups, shape.output_pixels());
    let panels = Panels::new(outputs);
    let block_rows = even_block(pixels, patches.block_rows(), ROW_MULTIPLE);
    let (stride, parts) = (staggered(depth), panels.parts(pixels.div_ceil(block_rows)));
    pass.run_tasks(output, pixels.div_ceil(block_rows) * parts.len(), &|task, output, finish| {
        let (rows, columns) = (block(task / parts.len(), block_rows, pixels), &parts[task % parts.len()]);
        with_scratch(block_rows * (stride + columns.len()), |scratch| {
            let (gathered, wide) = scratch.split_at_mut(block_rows * stride);
            for group in 0..shape.groups {
                let left = if patches.is_the_input() {
                    (&pass.input[rows.start * shape.inputs + group * depth..], shape.inputs)
                } else {
                    patches.gather((group, rows.clone(), 0..depth), pass.input, (gathered, stride));
                    (&*gathered, stride)
                };
                let right = &pass.packed[group * depth * panels.columns..];
                let channel = group * outputs + columns.start;
                let offset = rows.start * shape.outputs + channel;
                let (output, finish) = (output.wrapping_add(offset), finish.at(offset, channel));
                let product = |target| Product::packed(rows.len(), depth, panels, left, right, target).only(columns);
                // SAFETY: this task alone writes these channels of these rows; `wide` holds whole
                // vectors for each row.
                unsafe {
                    if columns.end <= outputs {
                        product((output, shape.outputs)).run(&finish);
                    } else {
                        product((wide.as_mut_ptr(), columns.len())).run(&Finish::NOTHING);
                        let wide = (&wide[..rows.len() * columns.len()], columns.len());
                        finish_narrow(wide, outputs - columns.start, (output, shape.outputs), finish);
                    }
                }
            }
        });
    })
}

/// Finishes, one float at a time, rows whose `channels` do not fill whole vectors.
///
/// # Safety
/// As for [`Writer::new`], for each row of `wide` and each channel.
unsafe fn finish_narrow(
    (wide, wide_stride): (&[f32], usize),
    channels: usize,
    (output, output_stride): (*mut f32, usize),
    finish: Finish,
) {
    let scalar = pulp::Scalar::new();
    for channel in 0..channels {
        // SAFETY: the caller's promise.
        let mut writer = unsafe { Writer::new(scalar, finish.at(channel, channel), output.add(channel)) };
        for (row, values) in wide.chunks(wide_stride).enumerate() {
            writer.write(row * output_stride, scalar.splat_f32s(values[channel]));
        }
        writer.close();
    }
}

pub fn input_gradient(shape: &ConvShape, gradient: &[f32], weights: &[f32], (result, accumulate): (&mut [f32], bool)) {
    let patches = Patches::new(shape);
    let (depth, outputs, pixels) = (patches.depth, shape.outputs / shape.groups, shape.output_pixels());
    let panels = Panels::new(depth);
    let packed = pack_transposed(shape, weights);
    let product = |group: usize, rows: &Range<usize>, target: (*mut f32, usize)| {
        let left = (&gradient[rows.start * shape.outputs + group * outputs..], shape.outputs);
        let right = &packed[group * outputs * panels.columns..];
        Product::packed(rows.len(), outputs, panels, left, right, target)
    };
    if patches.is_the_input() && panels.columns == shape.inputs && shape.groups == 1 {
        let wanted = (PATCH_BUDGET / outputs).clamp(2 * ROW_MULTIPLE, 8 * ROW_MULTIPLE);
        let block_rows = even_block(pixels, wanted, ROW_MULTIPLE);
        let (parts, result) = (panels.parts(pixels.div_ceil(block_rows)), Disjoint::new(result));
        return parallel::for_each(pixels.div_ceil(block_rows) * parts.len(), &|task| {
            let (rows, columns) = (block(task / parts.len(), block_rows, pixels), &parts[task % parts.len()]);
            let target = (result.start().wrapping_add(rows.start * depth + columns.start), depth);
            // SAFETY: this task alone has these columns of these rows.
            unsafe { Product { accumulate, ..product(0, &rows, target).only(columns) }.run(&Finish::NOTHING) }
        });
    }
    // Patches overlap within an image, so each task takes whole images.
    let (image_pixels, image_len) = (pixels / shape.batch, shape.input_len() / shape.batch);
    let images = even_block(shape.batch, patches.block_rows().div_ceil(image_pixels), 1);
    let stride = staggered(panels.columns);
    parallel::for_each_chunk(result, images * image_len, |task, target| {
        if !accumulate {
            target.fill(0.0);
        }
        let task_rows = block(task, images * image_pixels, pixels);
        let block_rows = task_rows.len().div_ceil(task_rows.len().div_ceil(patches.block_rows()));
        let block_rows = block_rows.next_multiple_of(ROW_MULTIPLE);
        with_scratch(block_rows * stride, |spread| {
            for rows in blocks(task_rows, block_rows) {
                for group in 0..shape.groups {
                    // SAFETY: `spread` holds `block_rows` rows of whole vectors.
                    unsafe { product(group, &rows, (spread.as_mut_ptr(), stride)).run(&Finish::NOTHING) }
                    let part = (group, rows.clone(), 0..depth);
                    patches.scatter(part, (spread, stride), (target, task * images * image_len));
                }
            }
        });
    });
}

pub fn weight_gradient(shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
    // A task's slice of the weights, and the pixels it takes at once, fit its cache together.
    const SLICE_DEPTH: usize = 288;
    const SLICE_OUTPUTS: usize = 256;
    const PIXELS: usize = 128;

    let patches = Patches::new(shape);
    let (depth, outputs, pixels) = (patches.depth, shape.outputs / shape.groups, shape.output_pixels());
    let slice_depth = depth.div_ceil(depth.div_ceil(SLICE_DEPTH)).next_multiple_of(16);
    let slices: Vec<_> = (0..shape.groups)
        .flat_map(|group| blocks(0..depth, slice_depth).map(move |rows| (group, rows)))
        .flat_map(|(group, rows)| blocks(0..outputs, SLICE_OUTPUTS).map(move |columns| (group, rows.clone(), columns)))
        .collect();
    let part_pixels = pixels.div_ceil(batch_parts(slices.len(), pixels.div_ceil(4 * PIXELS)));
    let part_count = pixels.div_ceil(part_pixels);
    let mut parts = Buffer::new(part_count * shape.weight_len());
    let shared = Disjoint::new(&mut parts);
    parallel::for_each(part_count * slices.len(), &|task| {
        let (part, (group, rows, columns)) = (task / slices.len(), &slices[task % slices.len()]);
        let (panels, stride) = (Panels::new(columns.len()), staggered(rows.len()));
        let first_output = group * outputs + columns.start;
        with_scratch(PIXELS * stride + (PIXELS + rows.len()) * panels.columns, |scratch| {
            let (gathered, scratch) = scratch.split_at_mut(PIXELS * stride);
            let (packed, sums) = scratch.split_at_mut(PIXELS * panels.columns);
            for (index, span) in blocks(block(part, part_pixels, pixels), PIXELS).enumerate() {
                patches.gather((*group, span.clone(), rows.clone()), input, (gathered, stride));
                let source = &gradient[span.start * shape.outputs..span.end * shape.outputs];
                pack_rows((source, shape.outputs), first_output..first_output + columns.len(), panels, packed);
                let product = Product {
                    rows: rows.len(),
                    depth: span.len(),
                    panels,
                    left: gathered.as_ptr(),
                    left_row_stride: 1,
                    left_depth_stride: stride,
                    right: packed.as_ptr(),
                    right_depth_stride: panels.width,
                    right_panel_stride: span.len() * panels.width,
                    output: sums.as_mut_ptr(),
                    output_stride: panels.columns,
                    accumulate: index > 0,
                };
                // SAFETY: the three parts of the scratch space were cut to these sizes, and the second is the first's slack.
                unsafe { product.run(&Finish::NOTHING) }
            }
            for (row, sums) in rows.clone().zip(sums.chunks(panels.columns)) {
                let start = part * shape.weight_len() + row * shape.outputs + first_output;
                // SAFETY: this task alone has this slice of this part.
                let target = unsafe { shared.slice(start..start + columns.len()) };
                target.copy_from_slice(&sums[..columns.len()]);
            }
        });
    });
    sum_parts(parts, shape.weight_len())
}

/// Packs some columns of a row-major matrix into panels, padded with zeros.
fn pack_rows((source, stride): (&[f32], usize), columns: Range<usize>, panels: Panels, packed: &mut [f32]) {
    let panel_len = source.len() / stride * panels.width;
    if panels.columns != columns.len() {
        packed.fill(0.0);
    }
    vectorized!(|simd| for (row, line) in source.chunks(stride).enumerate() {
        for (panel, values) in line[columns.clone()].chunks(panels.width).enumerate() {
            let start = panel * panel_len + row * panels.width;
            simd::copy(simd, &mut packed[start..start + values.len()], values);
        }
    });
}
