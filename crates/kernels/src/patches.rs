//! A convolution's patch matrix, which has a row for each output pixel and a column for each weight of one output.

use std::ops::Range;

use crate::shape::{ConvShape, len_of};
use crate::simd;

/// The patch matrices of a convolution, one for each group. They are never stored whole.
#[derive(Clone, Copy)]
pub struct Patches<'a> {
    shape: &'a ConvShape,
    /// Input channels in a group.
    channels: usize,
    depth: usize,
}

/// A part of one group's patch matrix, and how a copy of it is laid out.
pub struct PatchBlock {
    pub group: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Floats from one row of the copy to the next.
    pub stride: usize,
}

impl<'a> Patches<'a> {
    pub fn new(shape: &'a ConvShape) -> Self {
        let channels = shape.inputs / shape.groups;
        Self { shape, channels, depth: len_of([shape.window.size, shape.window.size, channels]) }
    }

    /// The number of columns.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Whether the input, as it lies, is the patch matrix.
    pub fn is_the_input(&self) -> bool {
        let window = self.shape.window;
        window.size == 1 && window.stride == 1 && window.padding == [(0, 0); 2]
    }

    /// Copies a block from the input.
    pub fn gather(&self, block: &PatchBlock, input: &[f32], copy: &mut [f32]) {
        vectorized!(|simd| self.for_each_run(
            block,
            #[inline(always)]
            move |offset, source, len| match source {
                Some(at) => simd::copy(simd, &mut copy[offset..][..len], &input[at..][..len]),
                None => copy[offset..][..len].fill(0.0),
            }
        ));
    }

    /// Adds a copy of a block back where `gather` would take it from. `target` is the part of an
    /// input that begins at offset `target_start`.
    pub fn scatter(&self, block: &PatchBlock, copy: &[f32], target: &mut [f32], target_start: usize) {
        vectorized!(|simd| self.for_each_run(
            block,
            #[inline(always)]
            move |offset, source, len| if let Some(at) = source {
                simd::add(simd, &mut target[at - target_start..][..len], &copy[offset..][..len]);
            }
        ));
    }

    /// Visits a block in runs that are consecutive in the input. `visit` is given the run's offset
    /// in the copy, its offset in the input (`None` in the padding), and its length.
    #[inline(always)]
    fn for_each_run(&self, block: &PatchBlock, mut visit: impl FnMut(usize, Option<usize>, usize)) {
        let PatchBlock { group, stride, .. } = *block;
        let rows = block.rows.clone();
        let columns = block.columns.clone();
        // Copied, since every store would make the compiler load them again.
        let Self { channels, depth, .. } = *self;
        let ConvShape { height, width, inputs, groups, window, .. } = *self.shape;
        let [out_height, out_width] = window.output([height, width]);
        let mut image = rows.start / out_width / out_height;
        let mut y = rows.start / out_width % out_height;
        let mut x = rows.start % out_width;
        // Columns for one row of the window.
        let span = window.size * channels;
        let tap_rows = columns.start / span..columns.end.div_ceil(span);
        let has_all_columns = columns.len() == depth;
        for row in 0..rows.len() {
            // Whether each row of the window is one run.
            let is_unbroken = groups == 1
                && window.source(1, x, 0, width).is_some()
                && window.source(1, x, window.size - 1, width).is_some();
            if is_unbroken && has_all_columns {
                let source_x = x * window.stride - window.padding[1].0;
                for tap_y in 0..window.size {
                    let source_y = window.source(0, y, tap_y, height);
                    let source = source_y.map(|y| ((image * height + y) * width + source_x) * inputs);
                    visit(row * stride + tap_y * span, source, span);
                }
            } else {
                let pieces = if is_unbroken { 1 } else { window.size };
                let len = if is_unbroken { span } else { channels };
                for tap_y in tap_rows.clone() {
                    let source_y = window.source(0, y, tap_y, height);
                    for tap_x in 0..pieces {
                        let first = tap_y * span + tap_x * len;
                        let start = first.max(columns.start);
                        let end = (first + len).min(columns.end);
                        if start < end {
                            let source = source_y.zip(window.source(1, x, tap_x, width)).map(|(y, x)| {
                                ((image * height + y) * width + x) * inputs + group * channels + start - first
                            });
                            visit(row * stride + start - columns.start, source, end - start);
                        }
                    }
                }
            }
            x += 1;
            if x == out_width {
                x = 0;
                y += 1;
                if y == out_height {
                    y = 0;
                    image += 1;
                }
            }
        }
    }
}
