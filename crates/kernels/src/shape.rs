//! The sizes of a convolution or a pooling, resolved for one input.

/// A square window sliding over a `[batch, height, width, channels]` tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    /// Padding before and after, for height and then width.
    pub padding: [(usize, usize); 2],
}

impl Window {
    /// Output height and width for an input of this height and width.
    pub fn output(&self, input: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| {
            let (before, after) = self.padding[axis];
            (input[axis] + before + after - self.size) / self.stride + 1
        })
    }

    /// The input coordinate under `tap` at output coordinate `at`, unless that is padding.
    #[inline(always)]
    pub fn source(&self, axis: usize, at: usize, tap: usize, extent: usize) -> Option<usize> {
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
        self.input_dims().iter().product()
    }

    pub fn output_len(&self) -> usize {
        self.output_dims().iter().product()
    }

    pub fn weight_len(&self) -> usize {
        self.weight_dims().iter().product()
    }

    pub fn output_pixels(&self) -> usize {
        self.output_len() / self.outputs
    }
}

/// A convolution, its batch norm, perhaps a residual, perhaps a ReLU, and perhaps a max pool.
#[derive(Clone, Copy, Debug)]
pub struct UnitShape {
    pub conv: ConvShape,
    pub epsilon: f32,
    pub relu: bool,
    pub pool: Option<Window>,
}

impl UnitShape {
    pub fn output_dims(&self) -> [usize; 4] {
        let [batch, height, width, channels] = self.conv.output_dims();
        let [height, width] = self.pool.map_or([height, width], |pool| pool.output([height, width]));
        [batch, height, width, channels]
    }
}

/// How the last map becomes one value for each channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Summary {
    Average,
    Max,
}

/// One SGD update, as PyTorch defines it.
#[derive(Clone, Copy, Debug)]
pub struct SgdStep {
    pub rate: f32,
    pub momentum: f32,
    pub nesterov: bool,
    pub weight_decay: f32,
}
