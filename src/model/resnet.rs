//! The two ResNet families, under torchvision's tensor names.

use super::architecture::{Architecture, Block, Initialization, Sliding, Unit};
use crate::config::{Family, ModelName};

/// One block's convolutions: each one's window, outputs and groups.
pub type MainPath = Vec<(Sliding, usize, usize)>;

impl Architecture {
    pub fn named(name: ModelName, classes: usize) -> Self {
        match name.family() {
            Family::Cifar => cifar((name.depth() - 2) / 6, classes),
            Family::ImageNet => imagenet(name.depth(), classes),
        }
    }

    /// A network that is only a stem so far.
    pub fn with_stem(window: Sliding, outputs: usize, pool: Option<Sliding>, classes: usize) -> Self {
        let (conv_name, norm_name) = ("conv1".to_owned(), "bn1".to_owned());
        Self {
            units: vec![Unit { conv_name, norm_name, inputs: 3, outputs, groups: 1, window, relu: true }],
            pool,
            blocks: Vec::new(),
            classes,
            epsilon: 1e-5,
            initialization: Initialization::FanOutZeroGamma,
        }
    }

    /// Adds block `index` of `stage`, both counted from zero.
    pub fn push_block(&mut self, (stage, index): (usize, usize), path: MainPath, projected: bool) {
        let prefix = format!("layer{}.{index}", stage + 1);
        let (block_inputs, first) = (self.features(), self.units.len());
        let stride = path.iter().map(|(window, ..)| window.stride).product();
        let mut inputs = block_inputs;
        for (number, (window, outputs, groups)) in (1..).zip(path) {
            let (conv_name, norm_name) = (format!("{prefix}.conv{number}"), format!("{prefix}.bn{number}"));
            self.units.push(Unit { conv_name, norm_name, inputs, outputs, groups, window, relu: true });
            inputs = outputs;
        }
        let main = first..self.units.len();
        if projected {
            self.units.push(Unit {
                conv_name: format!("{prefix}.downsample.0"),
                norm_name: format!("{prefix}.downsample.1"),
                inputs: block_inputs,
                outputs: inputs,
                groups: 1,
                window: Sliding::centred(1, stride),
                relu: false,
            });
        }
        self.blocks.push(Block { projection: projected.then_some(main.end), main });
    }
}

/// Every stage but the first halves the image in its first block.
pub fn stride_of(stage: usize, index: usize) -> usize {
    if stage > 0 && index == 0 { 2 } else { 1 }
}

/// TensorFlow Model Garden's: `SAME` padding, and a projection at the start of every stage.
fn cifar(blocks_per_stage: usize, classes: usize) -> Architecture {
    let mut network = Architecture::with_stem(Sliding::same(3, 1), 16, None, classes);
    network.initialization = Initialization::FanIn;
    for stage in 0..3 {
        for index in 0..blocks_per_stage {
            let path = [stride_of(stage, index), 1].map(|stride| (Sliding::same(3, stride), 16 << stage, 1));
            network.push_block((stage, index), path.into(), index == 0);
        }
    }
    network
}

/// torchvision's.
fn imagenet(depth: usize, classes: usize) -> Architecture {
    let stages = match depth {
        18 => [2, 2, 2, 2],
        34 | 50 => [3, 4, 6, 3],
        101 => [3, 4, 23, 3],
        152 => [3, 8, 36, 3],
        _ => [3, 24, 36, 3],
    };
    let window = Sliding::centred;
    let mut network = Architecture::with_stem(window(7, 2), 64, Some(window(3, 2)), classes);
    for (stage, blocks) in stages.into_iter().enumerate() {
        for index in 0..blocks {
            let (width, stride) = (64 << stage, stride_of(stage, index));
            let path = if depth < 50 {
                vec![(window(3, stride), width, 1), (window(3, 1), width, 1)]
            } else {
                vec![(window(1, 1), width, 1), (window(3, stride), width, 1), (window(1, 1), 4 * width, 1)]
            };
            let projected = stride > 1 || path[path.len() - 1].1 != network.features();
            network.push_block((stage, index), path, projected);
        }
    }
    network
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameter_counts_are_torchvisions() {
        for (name, published) in [
            ("resnet18", 11_689_512),
            ("resnet34", 21_797_672),
            ("resnet50", 25_557_032),
            ("resnet101", 44_549_160),
            ("resnet152", 60_192_808),
        ] {
            assert_eq!(Architecture::named(name.parse().unwrap(), 1000).parameter_count(), published, "{name}");
        }
    }

    #[test]
    fn same_padding_puts_the_odd_pixel_last() {
        let padding = |extent| Sliding::same(3, 2).over([1, extent, extent, 1]).padding[0];
        assert_eq!([padding(32), padding(7)], [(0, 1), (1, 1)]);
    }
}
