//! A residual network as a description, which training, scoring and checkpoints all read.

use std::ops::Range;

use crate::compute::ops::{Layers, Wiring};
use crate::compute::{ConvShape, Summary, UnitShape, Window};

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

/// A convolution and its batch norm, then perhaps a residual, a ReLU and a max pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub conv_name: String,
    pub norm_name: String,
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub window: Sliding,
    pub relu: bool,
    pub pool: Option<Sliding>,
}

/// What is added in the last unit of a block's main path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    Absent,
    Identity,
    Projection(usize),
}

/// Indices into [`Architecture::units`].
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub main: Range<usize>,
    pub shortcut: Shortcut,
}

/// How training starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Initialization {
    /// He-normal by fan-in.
    FanIn,
    /// He-normal by fan-out, with each block's last gamma at zero.
    FanOutZeroGamma,
    /// A stem that whitens the data's patches and never learns; the other kernels start near the identity.
    Whitened,
}

/// Blocks, of which the first is the stem; a pool over the whole map; and a linear classifier.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub units: Vec<Unit>,
    pub blocks: Vec<Block>,
    pub summary: Summary,
    pub classes: usize,
    pub epsilon: f32,
    pub initialization: Initialization,
}

impl Block {
    pub fn run<L: Layers>(&self, layers: &mut L, mut value: L::Value) -> L::Value {
        let mut shortcut = match self.shortcut {
            Shortcut::Absent => None,
            Shortcut::Identity => Some(value.clone()),
            Shortcut::Projection(index) => Some(layers.unit(index, value.clone(), None)),
        };
        for index in self.main.clone() {
            value = layers.unit(index, value, shortcut.take_if(|_| index + 1 == self.main.end));
        }
        value
    }
}

impl Wiring for Architecture {
    fn run<L: Layers>(&self, layers: &mut L, images: L::Value) -> L::Value {
        self.blocks.iter().fold(images, |value, block| block.run(layers, value))
    }

    fn summary(&self) -> Summary {
        self.summary
    }
}

impl Architecture {
    /// The channels that reach the classifier.
    pub fn features(&self) -> usize {
        self.blocks.last().map_or(3, |block| self.units[block.main.end - 1].outputs)
    }

    pub fn learns(&self, unit: usize) -> bool {
        unit > 0 || self.initialization != Initialization::Whitened
    }

    /// Each unit's shape for a batch of square images, in the order of `units`.
    pub fn shapes(&self, batch: usize, size: usize) -> Vec<UnitShape> {
        struct Shapes<'a>(&'a Architecture, Vec<(usize, UnitShape)>);

        impl Layers for Shapes<'_> {
            type Value = [usize; 4];

            fn unit(
                &mut self,
                index: usize,
                input @ [batch, height, width, _]: [usize; 4],
                _: Option<[usize; 4]>,
            ) -> [usize; 4] {
                let Unit { inputs, outputs, groups, window, relu, pool, .. } = self.0.units[index];
                let conv = ConvShape { batch, height, width, inputs, outputs, groups, window: window.over(input) };
                let pool = pool.map(|pool| pool.over(conv.output_dims()));
                let shape = UnitShape { conv, epsilon: self.0.epsilon, relu, pool };
                self.1.push((index, shape));
                shape.output_dims()
            }
        }

        let mut shapes = Shapes(self, Vec::new());
        self.run(&mut shapes, [batch, size, size, 3]);
        shapes.1.sort_by_key(|(index, _)| *index);
        shapes.1.into_iter().map(|(_, shape)| shape).collect()
    }

    /// Bytes of activations that one training step keeps for its backward pass.
    pub fn training_bytes(&self, batch: usize, size: usize) -> u64 {
        let lens: Vec<_> = self.shapes(batch, size).iter().map(|shape| shape.conv.output_len()).collect();
        let joined = self.blocks.iter().filter(|block| block.shortcut != Shortcut::Absent);
        let floats = lens.iter().sum::<usize>() + joined.map(|block| lens[block.main.end - 1]).sum::<usize>() / 2;
        (floats * size_of::<f32>()) as u64
    }
}
