//! A convolutional network as a description, which training, scoring and checkpoints all read.

use std::collections::BTreeMap;
use std::ops::Range;

use dawnwatch_core::config::ImageSize;
use dawnwatch_graph::Sliding;
use dawnwatch_kernels::{ConvShape, GlobalPool, Nonlinearity, UnitShape, Window};

use super::wiring::{Layers, Wiring};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// Before and after, for height and then width.
    Explicit([(usize, usize); 2]),
    /// TensorFlow's `SAME`: just enough to keep every input, with any odd pixel going last.
    Same,
}

/// A square window, before the input's size is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSpec {
    pub size: usize,
    pub stride: usize,
    pub padding: Padding,
}

impl WindowSpec {
    /// Padded equally on every side, as PyTorch does it.
    pub fn centred(size: usize, stride: usize) -> Self {
        Self { size, stride, padding: Padding::Explicit([(size / 2, size / 2); 2]) }
    }

    pub fn same(size: usize, stride: usize) -> Self {
        Self { size, stride, padding: Padding::Same }
    }

    /// The window on an input of `[batch, height, width, channels]`.
    pub fn over(&self, input: [usize; 4]) -> Window {
        let [_, height, width, _] = input;
        let Self { size, stride, .. } = *self;
        let padding = match self.padding {
            Padding::Explicit(padding) => padding,
            Padding::Same => {
                Sliding::from(Window { size, stride, padding: [(0, 0); 2] }).padded_to_cover([height, width]).padding
            }
        };
        Window { size, stride, padding }
    }
}

/// A convolution and its batch norm, then perhaps a residual or a max pool, and a nonlinearity.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub conv_name: String,
    pub norm_name: String,
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub window: WindowSpec,
    pub nonlinearity: Nonlinearity,
    pub pool: Option<WindowSpec>,
}

/// What is added in the last unit of a block's main path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    Absent,
    Identity,
    /// Through the unit with this index.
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
    /// Whether pools come before their batch norms. Every gamma then stays one: a negative gamma could not be folded
    /// into the kernel across a pool.
    pub pools_first: bool,
    pub summary: GlobalPool,
    pub classes: usize,
    pub epsilon: f32,
    pub initialization: Initialization,
}

impl Block {
    /// The unit that gives the block's output.
    pub fn last_unit(&self) -> usize {
        self.main.end - 1
    }

    pub fn run<L: Layers>(&self, layers: &mut L, mut value: L::Value) -> L::Value {
        let mut shortcut = match self.shortcut {
            Shortcut::Absent => None,
            Shortcut::Identity => Some(value.clone()),
            Shortcut::Projection(index) => Some(layers.unit(index, value.clone(), None)),
        };
        for index in self.main.clone() {
            let residual = if index == self.last_unit() { shortcut.take() } else { None };
            value = layers.unit(index, value, residual);
        }
        value
    }
}

impl Wiring for Architecture {
    fn run<L: Layers>(&self, layers: &mut L, images: L::Value) -> L::Value {
        self.blocks.iter().fold(images, |value, block| block.run(layers, value))
    }

    fn summary(&self) -> GlobalPool {
        self.summary
    }
}

impl Architecture {
    /// The channels that reach the classifier.
    pub fn features(&self) -> usize {
        self.blocks.last().map_or(3, |block| self.units[block.last_unit()].outputs)
    }

    pub fn learns(&self, unit: usize) -> bool {
        unit > 0 || self.initialization != Initialization::Whitened
    }

    /// Each unit's shape for a batch of images, in the order of `units`.
    pub fn shapes(&self, batch: usize, size: ImageSize) -> Vec<UnitShape> {
        let mut tracer = ShapeTracer { architecture: self, shapes: BTreeMap::new() };
        self.run(&mut tracer, size.batch_dims(batch));
        tracer.shapes.into_values().collect()
    }

    /// Bytes of activations that one training step keeps for its backward pass.
    pub fn training_bytes(&self, batch: usize, size: usize) -> u64 {
        let lens: Vec<_> = self
            .shapes(batch, ImageSize::square(size))
            .iter()
            .map(|shape| shape.normalised_pixels() * shape.conv.outputs)
            .collect();
        let convolved: usize = lens.iter().sum();
        let residual_blocks = self.blocks.iter().filter(|block| block.shortcut != Shortcut::Absent);
        let block_outputs: usize = residual_blocks.map(|block| lens[block.last_unit()]).sum();
        // Of large outputs, the tape keeps every other one.
        let floats = convolved + block_outputs / 2;
        (floats * size_of::<f32>()) as u64
    }
}

/// Runs a network on dimensions instead of tensors, and notes each unit's shape by its index.
struct ShapeTracer<'a> {
    architecture: &'a Architecture,
    shapes: BTreeMap<usize, UnitShape>,
}

impl Layers for ShapeTracer<'_> {
    type Value = [usize; 4];

    fn unit(&mut self, index: usize, input: [usize; 4], _residual: Option<[usize; 4]>) -> [usize; 4] {
        let [batch, height, width, _] = input;
        let Unit { inputs, outputs, groups, window, nonlinearity, pool, .. } = self.architecture.units[index];
        let conv = ConvShape { batch, height, width, inputs, outputs, groups, window: window.over(input) };
        let pool = pool.map(|pool| pool.over(conv.output_dims()));
        let Architecture { epsilon, pools_first, .. } = *self.architecture;
        let shape = UnitShape { conv, epsilon, nonlinearity, pool, pools_first };
        self.shapes.insert(index, shape);
        shape.output_dims()
    }
}
