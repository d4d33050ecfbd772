//! An ImageNet-style ResNet of any depth, width and grouping, as other trainers' checkpoints show it.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::model_name::ModelName;

const WIDTHS: RangeInclusive<usize> = 1..=16_384;
pub const MAX_STAGES: usize = 8;
pub const MAX_BLOCKS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConvLayout {
    pub size: usize,
    pub stride: usize,
    pub outputs: usize,
    pub groups: usize,
}

impl ConvLayout {
    fn is_sound(&self, inputs: usize) -> bool {
        let groups_divide = inputs.is_multiple_of(self.groups) && self.outputs.is_multiple_of(self.groups);
        groups_divide && WIDTHS.contains(&self.outputs) && [1, 3].contains(&self.size) && [1, 2].contains(&self.stride)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockLayout {
    pub convolutions: Vec<ConvLayout>,
    pub projected: bool,
}

impl BlockLayout {
    /// With a projection if the shortcut would not fit otherwise.
    pub fn new(inputs: usize, convolutions: Vec<ConvLayout>) -> Self {
        Self { projected: needs_projection(inputs, &convolutions), convolutions }
    }
}

fn needs_projection(inputs: usize, convolutions: &[ConvLayout]) -> bool {
    let keeps_width = convolutions.last().is_some_and(|last| last.outputs == inputs);
    !keeps_width || convolutions.iter().any(|conv| conv.stride > 1)
}

/// A 7×7 stem and a max pool, each of stride 2, and then stages of blocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub stem_outputs: usize,
    /// Whether the pool has TensorFlow's `SAME` padding.
    pub same_pooling: bool,
    pub stages: Vec<Vec<BlockLayout>>,
}

/// The position of a convolution and its batch norm. Everything counts from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Stem,
    /// `conv` is `None` for the projection.
    Block {
        stage: usize,
        block: usize,
        conv: Option<usize>,
    },
}

/// Every stage but the first halves the image in its first block.
pub fn stride_of(stage: usize, block: usize) -> usize {
    if stage > 0 && block == 0 { 2 } else { 1 }
}

impl Layout {
    pub fn torchvision(depth: usize) -> Self {
        let counts = match depth {
            18 => [2, 2, 2, 2],
            34 | 50 => [3, 4, 6, 3],
            101 => [3, 4, 23, 3],
            152 => [3, 8, 36, 3],
            _ => [3, 24, 36, 3],
        };
        let mut stages = vec![Vec::new(); 4];
        let mut inputs = 64;
        for (stage, count) in counts.into_iter().enumerate() {
            for block in 0..count {
                let width = 64 << stage;
                let stride = stride_of(stage, block);
                let conv = |size, stride, outputs| ConvLayout { size, stride, outputs, groups: 1 };
                let path = match depth {
                    ..50 => vec![conv(3, stride, width), conv(3, 1, width)],
                    _ => vec![conv(1, 1, width), conv(3, stride, width), conv(1, 1, 4 * width)],
                };
                let outputs = path[path.len() - 1].outputs;
                stages[stage].push(BlockLayout::new(inputs, path));
                inputs = outputs;
            }
        }
        Self { stem_outputs: 64, same_pooling: false, stages }
    }

    /// tensorflow/tpu's, in which the first stage has a projection at every depth.
    pub fn tpu(depth: usize) -> Self {
        let mut layout = Self { same_pooling: true, ..Self::torchvision(depth) };
        layout.stages[0][0].projected = true;
        layout
    }

    /// In the order of a network's units: each block's main path, then its projection.
    pub fn places(&self) -> Vec<Place> {
        let mut places = vec![Place::Stem];
        for (stage, blocks) in self.stages.iter().enumerate() {
            for (block, layout) in blocks.iter().enumerate() {
                for conv in 0..layout.convolutions.len() {
                    places.push(Place::Block { stage, block, conv: Some(conv) });
                }
                if layout.projected {
                    places.push(Place::Block { stage, block, conv: None });
                }
            }
        }
        places
    }

    /// Whether a network can be built from it.
    pub fn is_sound(&self) -> bool {
        let has_sound_outline = WIDTHS.contains(&self.stem_outputs)
            && (1..=MAX_STAGES).contains(&self.stages.len())
            && self.stages.iter().all(|blocks| blocks.len() <= MAX_BLOCKS);
        if !has_sound_outline {
            return false;
        }
        let mut channels = self.stem_outputs;
        for block in self.stages.iter().flatten() {
            let lacks_projection = !block.projected && needs_projection(channels, &block.convolutions);
            if lacks_projection || !(2..=3).contains(&block.convolutions.len()) {
                return false;
            }
            for conv in &block.convolutions {
                if !conv.is_sound(channels) {
                    return false;
                }
                channels = conv.outputs;
            }
        }
        true
    }
}

/// The network of a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ModelSpec {
    Named(ModelName),
    Described(Layout),
}

impl ModelSpec {
    /// By name if it has one.
    pub fn of(layout: Layout) -> Self {
        let name = ModelName::imagenet_family().find(|name| Layout::torchvision(name.depth()) == layout);
        name.map_or(Self::Described(layout), Self::Named)
    }

    pub fn depth(&self) -> usize {
        match self {
            Self::Named(name) => name.depth(),
            Self::Described(layout) => {
                2 + layout.stages.iter().flatten().map(|block| block.convolutions.len()).sum::<usize>()
            }
        }
    }
}

impl fmt::Display for ModelSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::Described(layout) if layout.same_pooling => write!(f, "tensorflow/tpu's resnet{}", self.depth()),
            Self::Described(_) => write!(f, "a variant of resnet{}", self.depth()),
        }
    }
}
