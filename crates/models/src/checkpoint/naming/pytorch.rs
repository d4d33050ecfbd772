//! ResNets under torchvision's names, which timm shares, or under those of Hugging Face.

use std::collections::{BTreeMap, BTreeSet};

use dawnwatch_core::config::{BlockLayout, ConvLayout, Layout, MAX_BLOCKS, MAX_STAGES, Place, WeightSet, stride_of};

use super::prefixes;
use super::recognised::{OTHER_NETWORKS, QUANTIZER, RecognisedNetwork, Shapes, fake_quantized, missing};

/// How many layers a `Sequential` head may have.
const MAX_HEAD_LAYERS: usize = 8;

/// Where the network has strides. Tensors cannot show this, and a Hugging Face configuration may change it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strides {
    pub in_first_stage: bool,
    /// On a bottleneck's first convolution, and not on its 3×3.
    pub before_bottleneck: bool,
}

/// If `wanted` is `None`, the raw weights are taken where there are any.
pub fn recognise(shapes: &Shapes, wanted: Option<WeightSet>, strides: Strides) -> Result<RecognisedNetwork, String> {
    if let Some(name) = shapes.keys().find(|name| name.ends_with(QUANTIZER)) {
        return Err(fake_quantized(name));
    }
    let networks = find_networks(shapes);
    if networks.is_empty() {
        let seen = match shapes.keys().next() {
            Some(first) => format!("its first tensor is {first}"),
            None => "it has no tensors".to_owned(),
        };
        return Err(format!(
            "it holds no ResNet under torchvision's, timm's or Hugging Face's names ({seen}). {OTHER_NETWORKS}"
        ));
    }
    let all: BTreeSet<&str> = networks.keys().copied().collect();
    let (prefix, weight_set) = prefixes::choose(&all, wanted)?;
    let network = Network { shapes, prefix, scheme: networks[prefix], strides };

    let layout = network.layout()?;
    let classifier = network.classifier();
    let [weights, bias] = &classifier;
    let classes = first_extent(shapes, bias).or(first_extent(shapes, weights)).ok_or_else(|| missing(weights))?;
    let units = layout.places().into_iter().map(|place| network.tensor_names(place)).collect();
    let recognised = RecognisedNetwork { layout, classes, weight_set, units, classifier };

    // timm's `--split-bn` uses these further batch norms only in training.
    let own = shapes.keys().filter(|name| prefixes::is_weight_of(prefix, name, &all) && !name.contains(".aux_bn."));
    recognised.check_no_extras(own)?;
    Ok(recognised)
}

/// By prefix.
fn find_networks(shapes: &Shapes) -> BTreeMap<&str, NamingScheme> {
    let mut networks = BTreeMap::new();
    for scheme in [NamingScheme::Torchvision, NamingScheme::HuggingFace] {
        // By either of two tensors, so that the absence of one can be named.
        for layer in scheme.layer_names(Place::Block { stage: 0, block: 0, conv: Some(0) }) {
            networks.extend(prefixes::before(&format!("{layer}.weight"), shapes.keys()).map(|prefix| (prefix, scheme)));
        }
    }
    networks
}

fn first_extent(shapes: &Shapes, name: &str) -> Option<usize> {
    shapes.get(name)?.first().copied()
}

#[derive(Clone, Copy)]
enum NamingScheme {
    Torchvision,
    HuggingFace,
}

impl NamingScheme {
    /// The names of a convolution and of its batch norm.
    fn layer_names(self, place: Place) -> [String; 2] {
        let hugging_face = |parent: &str| [format!("{parent}.convolution"), format!("{parent}.normalization")];
        match (self, place) {
            (Self::Torchvision, Place::Stem) => ["conv1".into(), "bn1".into()],
            (Self::Torchvision, Place::Block { stage, block, conv }) => {
                let parent = format!("layer{}.{block}", stage + 1);
                match conv {
                    Some(conv) => [format!("{parent}.conv{}", conv + 1), format!("{parent}.bn{}", conv + 1)],
                    None => [format!("{parent}.downsample.0"), format!("{parent}.downsample.1")],
                }
            }
            (Self::HuggingFace, Place::Stem) => hugging_face("resnet.embedder.embedder"),
            (Self::HuggingFace, Place::Block { stage, block, conv }) => {
                let parent = format!("resnet.encoder.stages.{stage}.layers.{block}");
                match conv {
                    Some(conv) => hugging_face(&format!("{parent}.layer.{conv}")),
                    None => hugging_face(&format!("{parent}.shortcut")),
                }
            }
        }
    }
}

/// One network among a file's tensors: all whose names have this prefix.
#[derive(Clone, Copy)]
struct Network<'a> {
    shapes: &'a Shapes,
    prefix: &'a str,
    scheme: NamingScheme,
    strides: Strides,
}

impl Network<'_> {
    /// In the order of [`RecognisedNetwork::units`].
    fn tensor_names(&self, place: Place) -> [String; 5] {
        let prefix = self.prefix;
        let [conv, norm] = self.scheme.layer_names(place);
        [
            format!("{prefix}{conv}.weight"),
            format!("{prefix}{norm}.weight"),
            format!("{prefix}{norm}.bias"),
            format!("{prefix}{norm}.running_mean"),
            format!("{prefix}{norm}.running_var"),
        ]
    }

    fn kernel_name(&self, place: Place) -> String {
        let [kernel, ..] = self.tensor_names(place);
        kernel
    }

    /// A unit's output channels: the median over its tensors, so that a misshapen one is the one reported later.
    fn outputs(&self, place: Place) -> Result<usize, String> {
        let names = self.tensor_names(place);
        let mut extents: Vec<usize> = names.iter().filter_map(|name| first_extent(self.shapes, name)).collect();
        extents.sort_unstable();
        extents.get(extents.len() / 2).copied().ok_or_else(|| missing(&names[0]))
    }

    fn has_convolution(&self, stage: usize, block: usize, conv: usize) -> bool {
        self.outputs(Place::Block { stage, block, conv: Some(conv) }).is_ok()
    }

    fn check_stem(&self) -> Result<(), String> {
        let stem = self.kernel_name(Place::Stem);
        match self.shapes.get(&stem).map(Vec::as_slice) {
            Some([_, 1 | 3, 7, 7]) => Ok(()),
            Some(shape) => Err(format!(
                "the tensor {stem} has shape {shape:?}, not that of a 7×7 stem for RGB or grey, and tensors do not tell \
                 another stem's stride and pooling. {OTHER_NETWORKS}"
            )),
            None => Err(format!("{}. {OTHER_NETWORKS}", missing(&stem))),
        }
    }

    fn layout(&self) -> Result<Layout, String> {
        self.check_stem()?;
        let stem_outputs = self.outputs(Place::Stem)?;
        let mut layout = Layout { stem_outputs, same_pooling: false, stages: Vec::new() };
        let mut inputs = stem_outputs;
        for stage in (0..MAX_STAGES).take_while(|&stage| self.has_convolution(stage, 0, 0)) {
            let mut blocks = Vec::new();
            for block in (0..MAX_BLOCKS).take_while(|&block| self.has_convolution(stage, block, 0)) {
                let convolutions = self.main_path(stage, block, inputs)?;
                let outputs = convolutions[convolutions.len() - 1].outputs;
                blocks.push(BlockLayout::new(inputs, convolutions));
                inputs = outputs;
            }
            layout.stages.push(blocks);
        }
        if !layout.is_sound() {
            return Err("a layer has no channels, or more than the limit of 16,384".into());
        }
        Ok(layout)
    }

    /// A block's convolutions, without its projection. `inputs` is the number of channels that enter the block.
    fn main_path(&self, stage: usize, block: usize, mut inputs: usize) -> Result<Vec<ConvLayout>, String> {
        let is_bottleneck = self.has_convolution(0, 0, 2);
        let sizes: &[usize] = if is_bottleneck { &[1, 3, 1] } else { &[3, 3] };
        let strided_conv = if is_bottleneck && !self.strides.before_bottleneck { 1 } else { 0 };
        let block_stride = stride_of(stage + usize::from(self.strides.in_first_stage), block);
        let mut convolutions = Vec::new();
        for (conv, &size) in sizes.iter().enumerate() {
            let place = Place::Block { stage, block, conv: Some(conv) };
            let outputs = self.outputs(place)?;
            let stride = if conv == strided_conv { block_stride } else { 1 };
            let may_be_grouped = is_bottleneck && size == 3;
            let groups = if may_be_grouped { self.groups(place, inputs, outputs) } else { None };
            convolutions.push(ConvLayout { size, stride, outputs, groups: groups.unwrap_or(1) });
            inputs = outputs;
        }
        Ok(convolutions)
    }

    /// `None` if the kernel's shape does not divide the channels evenly.
    fn groups(&self, place: Place, inputs: usize, outputs: usize) -> Option<usize> {
        let inputs_per_group = *self.shapes.get(&self.kernel_name(place))?.get(1)?;
        let groups = inputs.checked_div(inputs_per_group)?;
        (inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups)).then_some(groups)
    }

    /// The names of the last layer's weights and bias.
    fn classifier(&self) -> [String; 2] {
        let names = |layer: &str| ["weight", "bias"].map(|part| format!("{}{layer}.{part}", self.prefix));
        let exists = |layer: &str| self.shapes.contains_key(&names(layer)[0]);
        match self.scheme {
            NamingScheme::HuggingFace => names("classifier.1"),
            NamingScheme::Torchvision if exists("fc") => names("fc"),
            // In a `Sequential`, with a dropout before it or a softmax after it, the layer has a number.
            NamingScheme::Torchvision => {
                let numbered = (0..MAX_HEAD_LAYERS).map(|number| format!("fc.{number}")).rfind(|layer| exists(layer));
                names(numbered.as_deref().unwrap_or("fc"))
            }
        }
    }
}
