//! A residual network as a description, which training, scoring and checkpoints all read.

use std::ops::Range;

use crate::compute::{ConvShape, Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// Before and after, for height and then width.
    Explicit([(usize, usize); 2]),
    /// TensorFlow's `SAME`: just enough to keep every input, with any odd pixel going last.
    Same,
}

/// A square window, before the input's size is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sliding {
    pub size: usize,
    pub stride: usize,
    pub padding: Padding,
}

impl Sliding {
    /// Padded equally on every side, as PyTorch does it.
    pub fn centred(size: usize, stride: usize) -> Self {
        Self { size, stride, padding: Padding::Explicit([(size / 2, size / 2); 2]) }
    }

    pub fn same(size: usize, stride: usize) -> Self {
        Self { size, stride, padding: Padding::Same }
    }

    pub fn over(&self, [_, height, width, _]: [usize; 4]) -> Window {
        let Self { size, stride, .. } = *self;
        let padding = match self.padding {
            Padding::Explicit(padding) => padding,
            Padding::Same => [height, width].map(|extent| {
                let total = ((extent.div_ceil(stride) - 1) * stride + size).saturating_sub(extent);
                (total / 2, total - total / 2)
            }),
        };
        Window { size, stride, padding }
    }
}

/// A convolution and its batch norm, then perhaps a residual, then perhaps a ReLU.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub conv_name: String,
    pub norm_name: String,
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub window: Sliding,
    pub relu: bool,
}

impl Unit {
    pub fn over(&self, input: [usize; 4]) -> ConvShape {
        let [batch, height, width, _] = input;
        let Self { inputs, outputs, groups, .. } = *self;
        ConvShape { batch, height, width, inputs, outputs, groups, window: self.window.over(input) }
    }
}

/// Indices into [`Architecture::units`]. The shortcut joins in the last unit of the main path.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub main: Range<usize>,
    pub projection: Option<usize>,
}

/// How training starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Initialization {
    /// He-normal by fan-in.
    FanIn,
    /// He-normal by fan-out, with each block's last gamma at zero.
    FanOutZeroGamma,
}

/// A stem (the first unit), perhaps a max pool, blocks, an average pool and a linear classifier.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub units: Vec<Unit>,
    pub pool: Option<Sliding>,
    pub blocks: Vec<Block>,
    pub classes: usize,
    pub epsilon: f32,
    pub initialization: Initialization,
}

/// One way of running the layers.
pub trait Layers {
    type Value: Clone;

    fn unit(&mut self, index: usize, unit: &Unit, input: Self::Value, residual: Option<Self::Value>) -> Self::Value;

    fn pool(&mut self, window: Sliding, input: Self::Value) -> Self::Value;
}

impl Architecture {
    /// The channels that reach the classifier.
    pub fn features(&self) -> usize {
        self.units[self.blocks.last().map_or(0, |block| block.main.end - 1)].outputs
    }

    /// Runs everything before the average pool.
    pub fn run<L: Layers>(&self, layers: &mut L, images: L::Value) -> L::Value {
        let mut value = layers.unit(0, &self.units[0], images, None);
        if let Some(window) = self.pool {
            value = layers.pool(window, value);
        }
        for Block { main, projection } in &self.blocks {
            let mut shortcut = Some(match *projection {
                Some(index) => layers.unit(index, &self.units[index], value.clone(), None),
                None => value.clone(),
            });
            for index in main.clone() {
                let residual = shortcut.take_if(|_| index + 1 == main.end);
                value = layers.unit(index, &self.units[index], value, residual);
            }
        }
        value
    }

    /// Each unit's convolution for a batch of square images, in the order of `units`.
    pub fn shapes(&self, batch: usize, size: usize) -> Vec<ConvShape> {
        struct Shapes(Vec<(usize, ConvShape)>);

        impl Layers for Shapes {
            type Value = [usize; 4];

            fn unit(&mut self, index: usize, unit: &Unit, input: [usize; 4], _: Option<[usize; 4]>) -> [usize; 4] {
                self.0.push((index, unit.over(input)));
                unit.over(input).output_dims()
            }

            fn pool(&mut self, window: Sliding, input: [usize; 4]) -> [usize; 4] {
                let [height, width] = window.over(input).output([input[1], input[2]]);
                [input[0], height, width, input[3]]
            }
        }

        let mut shapes = Shapes(Vec::new());
        self.run(&mut shapes, [batch, size, size, 3]);
        shapes.0.sort_by_key(|(index, _)| *index);
        shapes.0.into_iter().map(|(_, shape)| shape).collect()
    }

    /// The fewest images that give the last layers enough pixels to be worth reading their weights.
    pub fn cache_friendly_batch(&self, size: usize) -> usize {
        const PIXELS: usize = 192;
        PIXELS.div_ceil(self.shapes(1, size).iter().map(ConvShape::output_pixels).min().unwrap_or(1))
    }

    /// Bytes of activations that one training step keeps for its backward pass.
    pub fn training_bytes(&self, batch: usize, size: usize) -> u64 {
        let floats: usize = self.shapes(batch, size).iter().map(ConvShape::output_len).sum();
        (2 * floats * size_of::<f32>()) as u64
    }
}
