//! The families of networks that the trainer builds, under torchvision's tensor names.

use dawnwatch_core::config::{ConvLayout, Family, Layout, ModelSpec, stride_of};
use dawnwatch_kernels::{GlobalPool, Nonlinearity};

use super::architecture::{Architecture, Block, Initialization, Shortcut, Unit, WindowSpec};

/// One convolution on a block's main path.
#[derive(Clone, Copy)]
struct Conv {
    window: WindowSpec,
    outputs: usize,
    groups: usize,
}

impl Conv {
    /// With a ReLU, and no pool.
    fn unit(self, conv_name: String, norm_name: String, inputs: usize) -> Unit {
        let Self { window, outputs, groups } = self;
        Unit { conv_name, norm_name, inputs, outputs, groups, window, nonlinearity: Nonlinearity::Relu, pool: None }
    }
}

/// A residual block, before it is given its units.
struct BlockPlan {
    /// The stage, and the block's place in it. Both count from zero.
    stage: usize,
    index: usize,
    main: Vec<Conv>,
    projected: bool,
}

impl Architecture {
    pub fn of(model: &ModelSpec, classes: usize) -> Self {
        match model {
            ModelSpec::Named(name) if name.family() == Family::Cifar => cifar((name.depth() - 2) / 6, classes),
            ModelSpec::Named(name) if name.family() == Family::SpeedRun => speed_run(classes),
            ModelSpec::Named(name) if name.family() == Family::Plain => plain(classes),
            ModelSpec::Named(name) => imagenet(&Layout::torchvision(name.depth()), classes),
            ModelSpec::Described(layout) => imagenet(layout, classes),
        }
    }

    /// A network that is only a stem so far.
    fn with_stem(window: WindowSpec, outputs: usize, pool: Option<WindowSpec>, classes: usize) -> Self {
        let mut network = Self {
            units: Vec::new(),
            blocks: Vec::new(),
            pools_first: false,
            summary: GlobalPool::Average,
            classes,
            epsilon: 1e-5,
            initialization: Initialization::FanOutZeroGamma,
        };
        network.push_plain(1, window, outputs, pool);
        network
    }

    /// Adds a block of one unit.
    fn push_plain(&mut self, number: usize, window: WindowSpec, outputs: usize, pool: Option<WindowSpec>) {
        let index = self.units.len();
        let conv = Conv { window, outputs, groups: 1 };
        let unit = conv.unit(format!("conv{number}"), format!("bn{number}"), self.features());
        self.units.push(Unit { pool, ..unit });
        self.blocks.push(Block { main: index..index + 1, shortcut: Shortcut::Absent });
    }

    fn push_residual(&mut self, plan: BlockPlan) {
        let prefix = format!("layer{}.{}", plan.stage + 1, plan.index);
        let block_inputs = self.features();
        let first = self.units.len();
        let mut channels = block_inputs;
        for (number, conv) in (1..).zip(&plan.main) {
            self.units.push(conv.unit(format!("{prefix}.conv{number}"), format!("{prefix}.bn{number}"), channels));
            channels = conv.outputs;
        }
        let main = first..self.units.len();
        if plan.projected {
            let stride = plan.main.iter().map(|conv| conv.window.stride).product();
            let conv = Conv { window: WindowSpec::centred(1, stride), outputs: channels, groups: 1 };
            let unit = conv.unit(format!("{prefix}.downsample.0"), format!("{prefix}.downsample.1"), block_inputs);
            self.units.push(Unit { nonlinearity: Nonlinearity::Identity, ..unit });
        }
        let shortcut = if plan.projected { Shortcut::Projection(main.end) } else { Shortcut::Identity };
        self.blocks.push(Block { main, shortcut });
    }
}

/// TensorFlow Model Garden's: `SAME` padding, and a projection at the start of every stage.
fn cifar(blocks_per_stage: usize, classes: usize) -> Architecture {
    let mut network = Architecture::with_stem(WindowSpec::same(3, 1), 16, None, classes);
    network.initialization = Initialization::FanIn;
    for stage in 0..3 {
        let conv = |stride| Conv { window: WindowSpec::same(3, stride), outputs: 16 << stage, groups: 1 };
        for index in 0..blocks_per_stage {
            let main = vec![conv(stride_of(stage, index)), conv(1)];
            network.push_residual(BlockPlan { stage, index, main, projected: index == 0 });
        }
    }
    network
}

/// David Page's nine layers at half the width, with a whitening stem.
fn speed_run(classes: usize) -> Architecture {
    let window = WindowSpec::centred(3, 1);
    let mut network = Architecture::with_stem(window, 32, None, classes);
    for (stage, outputs) in [64, 128, 256].into_iter().enumerate() {
        network.push_plain(stage + 2, window, outputs, Some(WindowSpec::same(2, 2)));
        if stage != 1 {
            let main = vec![Conv { window, outputs, groups: 1 }; 2];
            network.push_residual(BlockPlan { stage, index: 0, main, projected: false });
        }
    }
    Architecture { summary: GlobalPool::Max, initialization: Initialization::Whitened, ..network }
}

/// Keller Jordan's network for 94% on CIFAR-10, with the stem of [`speed_run`]. Its maps keep even sides, which fill
/// Winograd's tiles.
fn plain(classes: usize) -> Architecture {
    let window = WindowSpec::centred(3, 1);
    let mut network = Architecture::with_stem(window, 32, None, classes);
    for outputs in [64, 256, 256] {
        for pool in [Some(WindowSpec::same(2, 2)), None] {
            network.push_plain(network.units.len() + 1, window, outputs, pool);
        }
    }
    for unit in &mut network.units {
        unit.nonlinearity = Nonlinearity::Gelu;
    }
    Architecture { pools_first: true, summary: GlobalPool::Max, initialization: Initialization::Whitened, ..network }
}

fn imagenet(layout: &Layout, classes: usize) -> Architecture {
    let pool = if layout.same_pooling { WindowSpec::same(3, 2) } else { WindowSpec::centred(3, 2) };
    let mut network = Architecture::with_stem(WindowSpec::centred(7, 2), layout.stem_outputs, Some(pool), classes);
    let centred = |conv: &ConvLayout| Conv {
        window: WindowSpec::centred(conv.size, conv.stride),
        outputs: conv.outputs,
        groups: conv.groups,
    };
    for (stage, blocks) in layout.stages.iter().enumerate() {
        for (index, block) in blocks.iter().enumerate() {
            let main = block.convolutions.iter().map(centred).collect();
            network.push_residual(BlockPlan { stage, index, main, projected: block.projected });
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
            assert_eq!(
                Architecture::of(&ModelSpec::Named(name.parse().unwrap()), 1000).parameter_count(),
                published,
                "{name}"
            );
        }
    }

    #[test]
    fn same_padding_puts_the_odd_pixel_last() {
        let padding = |extent| WindowSpec::same(3, 2).over([1, extent, extent, 1]).padding[0];
        assert_eq!([padding(32), padding(7)], [(0, 1), (1, 1)]);
    }
}
