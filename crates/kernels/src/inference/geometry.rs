//! The sizes of a convolution or a pooling whose window may be oblong or dilated.

use crate::shape::{ConvShape, Window, len_of};

/// A window that slides over an image. Each field is for the height and then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sliding {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Before and after.
    pub padding: [(usize, usize); 2],
}

impl Sliding {
    pub const POINT: Self = Self { size: [1; 2], stride: [1; 2], dilation: [1; 2], padding: [(0, 0); 2] };

    /// From the first tap to the last, inclusive.
    pub fn span(&self, axis: usize) -> usize {
        self.size[axis].saturating_sub(1).saturating_mul(self.dilation[axis]).saturating_add(1)
    }

    /// With TensorFlow's `SAME` padding: just enough to keep every input, with any odd pixel going last.
    pub fn padded_to_cover(self, input: [usize; 2]) -> Self {
        let padding = [0, 1].map(|axis| {
            let last_start = (input[axis].div_ceil(self.stride[axis]) - 1) * self.stride[axis];
            let total = (last_start + self.span(axis)).saturating_sub(input[axis]);
            (total / 2, total - total / 2)
        });
        Self { padding, ..self }
    }

    /// The output's height and width. `None` unless the window fits.
    pub fn checked_output(&self, input: [usize; 2]) -> Option<[usize; 2]> {
        let along = |axis: usize| {
            let (before, after) = self.padding[axis];
            let last_start = input[axis].checked_add(before)?.checked_add(after)?.checked_sub(self.span(axis))?;
            let is_window = self.size[axis] > 0 && self.dilation[axis] > 0;
            Some(last_start.checked_div(self.stride[axis]).filter(|_| is_window)? + 1)
        };
        Some([along(0)?, along(1)?])
    }

    /// Panics unless the window fits.
    pub fn output(&self, input: [usize; 2]) -> [usize; 2] {
        self.checked_output(input).expect("the window does not fit its padded input")
    }

    /// The input coordinate under `tap` at output coordinate `at`, unless that is padding.
    #[inline(always)]
    pub fn source(&self, axis: usize, at: usize, tap: usize, extent: usize) -> Option<usize> {
        let position = (at * self.stride[axis] + tap * self.dilation[axis]).wrapping_sub(self.padding[axis].0);
        (position < extent).then_some(position)
    }

    /// Those of all the taps.
    #[inline(always)]
    pub(super) fn sources(&self, axis: usize, at: usize, extent: usize) -> impl Iterator<Item = usize> {
        (0..self.size[axis]).filter_map(move |tap| self.source(axis, at, tap, extent))
    }
}

impl From<Window> for Sliding {
    fn from(window: Window) -> Self {
        Self { size: [window.size; 2], stride: [window.stride; 2], dilation: [1; 2], padding: window.padding }
    }
}

/// A convolution of one image, with weights laid out `[height, width, inputs / groups, outputs]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution {
    pub pixels: [usize; 2],
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub window: Sliding,
}

impl Convolution {
    /// A linear layer over `rows` rows.
    pub fn linear(rows: usize, inputs: usize, outputs: usize) -> Self {
        Self { pixels: [rows, 1], inputs, outputs, groups: 1, window: Sliding::POINT }
    }

    pub fn output_pixels(&self) -> [usize; 2] {
        self.window.output(self.pixels)
    }

    pub fn input_len(&self) -> usize {
        len_of(self.pixels).saturating_mul(self.inputs)
    }

    pub fn output_len(&self) -> usize {
        len_of(self.output_pixels()).saturating_mul(self.outputs)
    }

    /// The weights of one output.
    pub fn depth(&self) -> usize {
        len_of(self.window.size).saturating_mul(self.inputs / self.groups)
    }

    /// At least the floats that it needs for these images, besides its input and its output.
    pub fn working_len(&self, images: usize) -> usize {
        let Self { pixels, inputs, window, .. } = *self;
        let [height, width] = [0, 1].map(|axis| pixels[axis] + window.padding[axis].0 + window.padding[axis].1);
        if !self.is_depthwise() {
            return if [height, width] == pixels { 0 } else { len_of([images, height, width, inputs]) };
        }
        // Planes of whole vectors with room for a last tile, and the table of their rows.
        let planes = len_of([height, width + 8 * window.stride[1], inputs.next_multiple_of(16)]);
        planes.saturating_add(len_of([4, height, window.size[0]]))
    }

    pub fn is_linear(&self) -> bool {
        self.window == Sliding::POINT && self.groups == 1
    }

    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.inputs && self.groups == self.outputs
    }

    /// The same in the training kernels' terms, if they have such a window.
    pub(super) fn as_square(&self, batch: usize) -> Option<ConvShape> {
        let Self { pixels: [height, width], inputs, outputs, groups, window } = *self;
        let square = Window { size: window.size[0], stride: window.stride[0], padding: window.padding };
        let shape = ConvShape { batch, height, width, inputs, outputs, groups, window: square };
        (Sliding::from(square) == window).then_some(shape)
    }
}

impl From<ConvShape> for Convolution {
    fn from(shape: ConvShape) -> Self {
        let ConvShape { height, width, inputs, outputs, groups, window, .. } = shape;
        Self { pixels: [height, width], inputs, outputs, groups, window: window.into() }
    }
}

/// How many items of `item_len` floats there are. Panics unless that is a whole number, and at least one.
pub(super) fn items_in(values: &[f32], item_len: usize) -> usize {
    assert!(!values.is_empty() && values.len().is_multiple_of(item_len), "the input has the wrong length");
    values.len() / item_len
}
