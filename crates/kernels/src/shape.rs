//! The sizes of a convolution or a pooling, resolved for one input.

/// The floats in a tensor. A count that overflows is `usize::MAX`, which no slice or allocation can match.
#[inline]
pub fn len_of<const D: usize>(dims: [usize; D]) -> usize {
    dims.into_iter().fold(1, usize::saturating_mul)
}

/// A square window sliding over a `[batch, height, width, channels]` tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    /// Padding before and after, for height and then width.
    pub padding: [(usize, usize); 2],
}

impl Window {
    /// Output height and width for an input of this height and width. Panics unless the window fits.
    pub fn output(&self, input: [usize; 2]) -> [usize; 2] {
        assert!(self.size > 0 && self.stride > 0, "the window has no size or no stride");
        [0, 1].map(|axis| {
            let (before, after) = self.padding[axis];
            let padded = input[axis].checked_add(before).and_then(|extent| extent.checked_add(after));
            let last_start = padded.and_then(|extent| extent.checked_sub(self.size));
            last_start.expect("the window does not fit its padded input") / self.stride + 1
        })
    }

    /// The same for a whole tensor, whose batch and channels stay as they are.
    pub(crate) fn output_dims(&self, input: [usize; 4]) -> [usize; 4] {
        let [batch, height, width, channels] = input;
        let [height, width] = self.output([height, width]);
        [batch, height, width, channels]
    }

    /// The input coordinate under `tap` at output coordinate `at`, unless that is padding.
    #[inline(always)]
    pub(crate) fn source(&self, axis: usize, at: usize, tap: usize, extent: usize) -> Option<usize> {
        let position = (at * self.stride + tap).wrapping_sub(self.padding[axis].0);
        (position < extent).then_some(position)
    }
}

/// A convolution whose weights are laid out `[size, size, inputs / groups, outputs]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvShape {
    pub batch: usize,
    pub height: usize,
    pub width: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub window: Window,
}

impl ConvShape {
    pub fn input_dims(&self) -> [usize; 4] {
        [self.batch, self.height, self.width, self.inputs]
    }

    pub fn output_dims(&self) -> [usize; 4] {
        let [height, width] = self.window.output([self.height, self.width]);
        [self.batch, height, width, self.outputs]
    }

    pub fn weight_dims(&self) -> [usize; 4] {
        let size = self.window.size;
        [size, size, self.inputs / self.groups, self.outputs]
    }

    pub fn input_len(&self) -> usize {
        len_of(self.input_dims())
    }

    pub fn output_len(&self) -> usize {
        len_of(self.output_dims())
    }

    pub fn weight_len(&self) -> usize {
        len_of(self.weight_dims())
    }

    pub fn output_pixels(&self) -> usize {
        let [batch, height, width, _] = self.output_dims();
        len_of([batch, height, width])
    }

    /// Panics unless this is a convolution of tensors that are not empty.
    pub(crate) fn assert_valid(&self) {
        let divides = self.inputs.is_multiple_of(self.groups) && self.outputs.is_multiple_of(self.groups);
        assert!(self.groups > 0 && divides, "the groups do not divide the channels: {self:?}");
        assert!(self.input_len() > 0 && self.output_len() > 0, "a tensor is empty: {self:?}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nonlinearity {
    Identity,
    Relu,
    /// It never follows a residual.
    Gelu,
}

/// A convolution, its batch norm, perhaps a residual or a max pool, and a nonlinearity.
#[derive(Clone, Copy, Debug)]
pub struct UnitShape {
    pub conv: ConvShape,
    pub epsilon: f32,
    pub nonlinearity: Nonlinearity,
    pub pool: Option<Window>,
    /// Whether the pool comes before the batch norm.
    pub pools_first: bool,
}

impl UnitShape {
    pub fn output_dims(&self) -> [usize; 4] {
        match self.pool {
            Some(window) => window.output_dims(self.conv.output_dims()),
            None => self.conv.output_dims(),
        }
    }

    /// How many values of each channel the batch norm's statistics are taken over.
    pub fn normalised_pixels(&self) -> usize {
        let [batch, height, width, _] = if self.pools_first { self.output_dims() } else { self.conv.output_dims() };
        len_of([batch, height, width])
    }
}

/// How the last map becomes one value for each channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GlobalPool {
    Average,
    Max,
}
