//! ResNets under torchvision's names, which timm shares, or under those of Hugging Face.

use std::collections::BTreeSet;

use super::{OTHER_NETWORKS, Recognised, Shapes, WeightSet, missing, no_such_weights};
use crate::config::{BlockLayout, ConvLayout, Layout, MAX_BLOCKS, MAX_STAGES, Place, stride_of};

/// The most networks looked at in one file.
const MAX_COPIES: usize = 16;

/// What tensors cannot show, and a Hugging Face configuration may change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strides {
    pub in_first_stage: bool,
    /// On a bottleneck's first convolution, and not on its 3×3.
    pub before_bottleneck: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Dialect {
    Torchvision,
    HuggingFace,
}

impl Dialect {
    /// Of the convolution, and of its batch norm.
    fn layers(self, place: Place) -> [String; 2] {
        let Place::Block { stage, block, conv } = place else {
            return match self {
                Self::Torchvision => ["conv1", "bn1"].map(String::from),
                Self::HuggingFace => {
                    ["convolution", "normalization"].map(|layer| format!("resnet.embedder.embedder.{layer}"))
                }
            };
        };
        match (self, conv) {
            (Self::Torchvision, Some(conv)) => {
                ["conv", "bn"].map(|layer| format!("layer{}.{block}.{layer}{}", stage + 1, conv + 1))
            }
            (Self::Torchvision, None) => [0, 1].map(|layer| format!("layer{}.{block}.downsample.{layer}", stage + 1)),
            (Self::HuggingFace, _) => {
                let part = conv.map_or("shortcut".into(), |conv| format!("layer.{conv}"));
                ["convolution", "normalization"]
                    .map(|layer| format!("resnet.encoder.stages.{stage}.layers.{block}.{part}.{layer}"))
            }
        }
    }
}

/// One network among a file's tensors: all whose names have this prefix.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Network<'a> {
    prefix: &'a str,
    dialect: Dialect,
}

impl<'a> Network<'a> {
    fn all(shapes: &'a Shapes) -> BTreeSet<Self> {
        let mut found = BTreeSet::new();
        for dialect in [Dialect::Torchvision, Dialect::HuggingFace] {
            // By either of two tensors, so that the absence of one can be named.
            for layer in dialect.layers(Place::Block { stage: 0, block: 0, conv: Some(0) }) {
                let suffix = format!("{layer}.weight");
                let prefixes = shapes.keys().filter_map(|name| name.strip_suffix(&suffix));
                let whole = prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.'));
                found.extend(whole.take(MAX_COPIES).map(|prefix| Self { prefix, dialect }));
            }
        }
        found
    }

    fn weight_set(&self, all: &BTreeSet<Self>) -> WeightSet {
        // With weight averaging, Lightning puts the average where the model would be.
        let is_lightnings_raw = |network: &Self| network.prefix.starts_with("current_model_state.");
        let is_average = |word: &str| word.eq_ignore_ascii_case("ema");
        match all.iter().any(is_lightnings_raw) {
            true if !is_lightnings_raw(self) => WeightSet::Ema,
            false if self.prefix.split(['.', '_', '-']).any(is_average) => WeightSet::Ema,
            _ => WeightSet::Raw,
        }
    }

    fn names(&self, place: Place) -> [String; 5] {
        let [conv, norm] = self.dialect.layers(place);
        [(&conv, "weight"), (&norm, "weight"), (&norm, "bias"), (&norm, "running_mean"), (&norm, "running_var")]
            .map(|(layer, part)| format!("{}{layer}.{part}", self.prefix))
    }

    /// The median of what a unit's tensors say, so that a misshapen one is outvoted and then named.
    fn outputs(&self, shapes: &Shapes, place: Place) -> Option<usize> {
        let mut votes: Vec<usize> =
            self.names(place).iter().filter_map(|name| shapes.get(name)?.first().copied()).collect();
        votes.sort_unstable();
        votes.get(votes.len() / 2).copied()
    }

    fn layout(&self, shapes: &Shapes, strides: Strides) -> Result<Layout, String> {
        let outputs = |place| self.outputs(shapes, place).ok_or_else(|| missing(&self.names(place)[0]));
        let is_there =
            |stage, block, conv| self.outputs(shapes, Place::Block { stage, block, conv: Some(conv) }).is_some();
        let [stem, ..] = self.names(Place::Stem);
        match shapes.get(&stem).map(Vec::as_slice) {
            Some([_, 3, 7, 7]) => {}
            None => return Err(format!("{}. {OTHER_NETWORKS}", missing(&stem))),
            Some(shape) => {
                return Err(format!(
                    "the tensor {stem} has shape {shape:?}, not that of a 7×7 stem for RGB, and tensors do not tell \
                     another stem's stride and pooling. {OTHER_NETWORKS}"
                ));
            }
        }
        let mut layout = Layout { stem_outputs: outputs(Place::Stem)?, same_pooling: false, stages: Vec::new() };
        let (sizes, mut inputs) = (if is_there(0, 0, 2) { &[1, 3, 1][..] } else { &[3, 3] }, layout.stem_outputs);
        let strided = usize::from(sizes.len() == 3 && !strides.before_bottleneck);
        for stage in (0..MAX_STAGES).take_while(|&stage| is_there(stage, 0, 0)) {
            let mut blocks = Vec::new();
            for block in (0..MAX_BLOCKS).take_while(|&block| is_there(stage, block, 0)) {
                let (block_inputs, mut path) = (inputs, Vec::new());
                for (conv, &size) in sizes.iter().enumerate() {
                    let place = Place::Block { stage, block, conv: Some(conv) };
                    let (outputs, per_group) =
                        (outputs(place)?, shapes.get(&self.names(place)[0]).and_then(|shape| shape.get(1)));
                    let groups = per_group
                        .and_then(|&per_group| inputs.checked_div(per_group))
                        .filter(|_| sizes.len() == 3 && size == 3);
                    let groups =
                        groups.filter(|&groups| inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups));
                    let stride =
                        if conv == strided { stride_of(stage + usize::from(strides.in_first_stage), block) } else { 1 };
                    path.push(ConvLayout { size, stride, outputs, groups: groups.unwrap_or(1) });
                    inputs = outputs;
                }
                blocks.push(BlockLayout::new(block_inputs, path));
            }
            layout.stages.push(blocks);
        }
        if layout.is_sound() {
            Ok(layout)
        } else {
            Err("a layer has no channels, or more than the limit of 16,384".into())
        }
    }

    /// Fine-tuning often puts a dropout before the last layer, which then has a number.
    fn classifier(&self, shapes: &Shapes) -> [String; 2] {
        let layers = if self.dialect == Dialect::HuggingFace { &["classifier.1"][..] } else { &["fc", "fc.1"] };
        let names = |layer: &&str| ["weight", "bias"].map(|part| format!("{}{layer}.{part}", self.prefix));
        layers.iter().map(names).find(|[weights, _]| shapes.contains_key(weights)).unwrap_or_else(|| names(&layers[0]))
    }
}

/// Without a wish, the raw weights are taken if there are any.
pub fn recognise(shapes: &Shapes, wanted: Option<WeightSet>, strides: Strides) -> Result<Recognised, String> {
    let all = Network::all(shapes);
    let Some(any) = all.first() else {
        let seen =
            shapes.keys().next().map_or("it has no tensors".into(), |first| format!("its first tensor is {first}"));
        return Err(format!(
            "it holds no ResNet under torchvision's, timm's or Hugging Face's names ({seen}). {OTHER_NETWORKS}"
        ));
    };
    let has_raw = all.iter().any(|network| network.weight_set(&all) == WeightSet::Raw);
    let weight_set = wanted.unwrap_or(if has_raw { WeightSet::Raw } else { any.weight_set(&all) });
    let network = match all.iter().filter(|network| network.weight_set(&all) == weight_set).collect::<Vec<_>>()[..] {
        [] => return Err(no_such_weights(weight_set)),
        [network] => network,
        [a, b, ..] => {
            return Err(format!(
                "it holds several networks, under `{}` and `{}`; save the one to score alone, or use --eval_command",
                a.prefix, b.prefix
            ));
        }
    };
    let (layout, classifier) = (network.layout(shapes, strides)?, network.classifier(shapes));
    let classes = classifier.iter().rev().find_map(|name| shapes.get(name)?.first().copied());
    let classes = classes.ok_or_else(|| missing(&classifier[0]))?;
    let units = layout.places().into_iter().map(|place| network.names(place)).collect();
    let owner = |name: &str| all.iter().rfind(|other| name.starts_with(other.prefix));
    let its_own = shapes.keys().filter(|name| owner(name) == Some(network) && !name.ends_with(".num_batches_tracked"));
    Recognised { layout, classes, weight_set, units, classifier }
        .covering(its_own.filter(|name| !name.ends_with("n_averaged")))
}
